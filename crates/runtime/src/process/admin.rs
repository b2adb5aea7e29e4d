//! The admin port: `/metrics`, `/healthz` and `/readyz`.

use std::net::SocketAddr;

use anyhow::Context;
use axum::{
    Router,
    extract::State,
    response::{IntoResponse, Response},
    routing::get,
};
use http::{StatusCode, header::CONTENT_TYPE};
use prometheus::{TEXT_FORMAT, TextEncoder};

use super::{Manager, listen};

/// Binds the port now, so that a clash stops the start, and returns the server.
pub(super) async fn bind(address: SocketAddr, manager: Manager) -> anyhow::Result<impl Future<Output = ()> + use<>> {
    let listener = listen(address)
        .await
        .with_context(|| format!("cannot listen on {address}; choose another with --admin-addr"))?;
    let routes = Router::new()
        // Liveness depends on nothing outside: a restart does not repair an apiserver.
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readyz))
        .route("/metrics", get(metrics))
        .with_state(manager);
    Ok(async move {
        if let Err(error) = axum::serve(listener, routes).await {
            tracing::error!(%error, "the admin port stopped");
        }
    })
}

async fn readyz(State(manager): State<Manager>) -> (StatusCode, String) {
    match (manager.0.health.failing().as_slice(), manager.0.health.failed().as_slice()) {
        ([], []) => (StatusCode::OK, "ok\n".to_owned()),
        ([], parts) => (StatusCode::OK, format!("ok, without: {}\n", parts.join(", "))),
        (parts, _) => (StatusCode::SERVICE_UNAVAILABLE, format!("waiting for: {}\n", parts.join(", "))),
    }
}

async fn metrics(State(manager): State<Manager>) -> Response {
    manager.0.metrics.leader.set(manager.is_leader().into());
    manager.0.metrics.ready.set(manager.is_ready().into());
    manager.0.watches.export(&manager.0.metrics.watch_up);
    match TextEncoder::new().encode_to_string(&manager.registry().gather()) {
        Ok(text) => ([(CONTENT_TYPE, TEXT_FORMAT)], text).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}

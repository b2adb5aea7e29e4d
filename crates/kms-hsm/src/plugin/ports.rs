//! The health port and the metrics port. Anyone may read them, so they give a failure's reason and no details.

use std::{
    net::SocketAddr,
    sync::{Arc, atomic::Ordering},
};

use anyhow::Context;
use axum::{Router, routing::get};
use handover_runtime::process;
use http::{StatusCode, Uri, header::CONTENT_TYPE};
use prometheus::{IntGauge, Registry, TEXT_FORMAT, TextEncoder};
use tokio::time::Instant;

use super::{options::Options, service::Service, socket::Socket};
use crate::{VERSION, metrics};

const SOCKET_LOST: &str = "SocketLost";

/// Binds both ports, and serves them for as long as the process lives.
pub(super) async fn serve(
    options: &Options,
    service: &Arc<Service>,
    socket: &Arc<Socket>,
    registry: Registry,
) -> anyhow::Result<()> {
    listen(options.health_address, "--healthz-port", health(options, service.clone(), socket.clone())).await?;
    listen(options.metrics_address, "--metrics-addr", metrics(service.clone(), socket.clone(), registry)?).await
}

async fn listen(address: SocketAddr, flag: &str, routes: Router) -> anyhow::Result<()> {
    let listener = process::listen(address).await;
    let listener = listener.with_context(|| format!("cannot listen on {address}; choose another port with {flag}"))?;
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(())
}

fn health(options: &Options, service: Arc<Service>, socket: Arc<Socket>) -> Router {
    let (liveness, timeout) = (options.liveness_path.clone(), options.intervals.check_deadline);
    // As in Go, a path that ends in a slash stands for all below it.
    let is_liveness = move |path: &str| {
        path == liveness || (liveness.ends_with('/') && path.starts_with(&liveness) && path != "/readyz")
    };
    // The path is compared by hand, because the router panics on some that a user could pass.
    Router::new().fallback(async move |uri: Uri| match uri.path() {
        // Only a restart mounts a folder again that was removed on the host, but it would cut off whoever is connected.
        path if is_liveness(path) && !socket.is_reachable() && !socket.has_clients() => {
            (StatusCode::SERVICE_UNAVAILABLE, SOCKET_LOST.to_owned())
        }
        // A restart does not repair a key store, and in a sidecar it may take the apiserver down too.
        path if is_liveness(path) => (StatusCode::OK, "ok".to_owned()),
        "/readyz" if !socket.is_reachable() => (StatusCode::SERVICE_UNAVAILABLE, SOCKET_LOST.to_owned()),
        "/readyz" => match service.status(Instant::now() + timeout).await {
            Ok(status) if status.healthz == "ok" => (StatusCode::OK, status.healthz),
            Ok(status) => (StatusCode::SERVICE_UNAVAILABLE, status.healthz),
            Err(error) => (StatusCode::SERVICE_UNAVAILABLE, error.reason),
        },
        _ => (StatusCode::NOT_FOUND, String::new()),
    })
}

fn metrics(service: Arc<Service>, socket: Arc<Socket>, registry: Registry) -> prometheus::Result<Router> {
    process::register_build_info(&registry, "kms-hsm-plugin", VERSION)?;
    let epoch: IntGauge = metrics::KEYRING_EPOCH.register(&registry)?;
    let ignored: IntGauge = metrics::KEYRING_FILE_IGNORED.register(&registry)?;
    let healthy: IntGauge = metrics::PLUGIN_HEALTHY.register(&registry)?;
    let scrape = async move || {
        epoch.set(service.keys.current().map_or(-1, |keyring| keyring.epoch));
        ignored.set(service.keys.problem().is_some().into());
        healthy.set((service.healthy.load(Ordering::Relaxed) && socket.is_reachable()).into());
        match TextEncoder::new().encode_to_string(&registry.gather()) {
            Ok(text) => Ok(([(CONTENT_TYPE, TEXT_FORMAT)], text)),
            Err(error) => Err((StatusCode::INTERNAL_SERVER_ERROR, error.to_string())),
        }
    };
    Ok(Router::new().route("/metrics", get(scrape)))
}

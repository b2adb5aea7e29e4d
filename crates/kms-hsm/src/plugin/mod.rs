//! The KMS plugin. It needs a key store and a file, and nothing of Kubernetes: the apiserver needs it in order to start.

mod authority;
mod encodings;
mod error;
mod grpc;
mod health;
mod keys;
mod options;
mod ports;
mod service;
mod single_flight;
mod socket;
mod uses;
mod v1;
mod writers;

use std::{pin::pin, sync::Arc, time::Duration};

use anyhow::Context;
use futures::TryStreamExt;
use prometheus::Registry;
use tokio::{
    sync::oneshot,
    time::{Instant, sleep, timeout},
};
use tracing::info;

pub(crate) use self::options::{Intervals, Options};
use self::{service::Service, socket::Socket, v1::KmsV1};
use crate::store::KeyStore;

const RELOAD_INTERVAL: Duration = Duration::from_secs(1);
const DRAIN_DEADLINE: Duration = Duration::from_secs(5);

/// Serves KMS until `terminated`.
pub(crate) async fn serve(
    options: &Options,
    store: Arc<dyn KeyStore>,
    registry: Registry,
    terminated: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let service = Arc::new(Service::new(options, store, &registry)?);
    service.reload();
    let routes = grpc::routes(service.clone(), KmsV1::new(service.clone(), options), &registry)?;
    let (socket, connections) = Socket::claim(&options.socket).await?;
    let listener = connections.map_ok(|(connection, client)| authority::relay(connection, client));
    ports::serve(options, &service, &socket, registry).await?;
    tokio::spawn(follow_keyring(service, options.intervals.check_deadline));
    info!(version = crate::VERSION, socket = %options.socket.display(), "serving");

    let (stop, stopped) = oneshot::channel::<()>();
    let server = tonic::transport::Server::builder().add_routes(routes);
    let mut server = pin!(server.serve_with_incoming_shutdown(listener, async { _ = stopped.await }));
    tokio::select! {
        result = &mut server => return result.context("the gRPC server stopped"),
        () = terminated => {}
    }
    // The path is freed first, so that a successor can bind it while the calls under way finish.
    socket.release();
    drop(stop);
    timeout(DRAIN_DEADLINE, server).await.unwrap_or(Ok(())).context("the gRPC server failed while stopping")
}

async fn follow_keyring(service: Arc<Service>, check_deadline: Duration) {
    // Signing in can take longer than an apiserver's first call allows, so it starts now. A failure is logged.
    let first = service.clone();
    tokio::spawn(async move { _ = first.status(Instant::now() + check_deadline).await });
    loop {
        // A new keyring may change the encoding, which is logged and recorded now, and not at the next call.
        _ = service.encoding();
        sleep(RELOAD_INTERVAL).await;
        service.reload();
    }
}

//! The KMS plugin. It needs a vault and a file, and nothing of Kubernetes: the apiserver needs it in order to start.

mod authority;
mod encodings;
pub mod envelope;
mod flags;
mod grpc;
mod health;
mod keys;
mod merge;
mod ports;
mod refusal;
mod service;
mod socket;
mod uses;
mod v1;
mod writers;

use std::{pin::pin, sync::Arc, time::Duration};

use anyhow::Context;
use futures::TryStreamExt;
use handover_runtime::process::{logs, termination};
use prometheus::Registry;
use rustix::process::{Resource, Rlimit, setrlimit};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep, timeout},
};
use tracing::info;

pub use self::flags::{PluginArgs, from_go_syntax};
use self::{
    health::{Health, Timing},
    keys::Keys,
    service::Service,
    socket::Socket,
};
use crate::vault::{AzureConfig, Vaults};

const RELOAD_INTERVAL: Duration = Duration::from_secs(1);
const DRAIN_DEADLINE: Duration = Duration::from_secs(5);

/// Serves KMS until the process is told to stop.
pub async fn run(args: &PluginArgs) -> anyhow::Result<()> {
    args.check()?;
    logs::init(&args.logs())?;
    args.warn();
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }).context("cannot forbid core dumps")?;
    let terminated = termination()?;

    let registry = Registry::new();
    let service = Arc::new(assemble(args, &registry)?);
    service.keys.reload(&service.vaults);
    let routes = grpc::routes(service.clone(), &registry)?;
    let (socket, connections) = Socket::claim(&args.listen_addr).await?;
    let listener = connections.map_ok(|(connection, client)| authority::mend(connection, client));
    ports::serve(args, &service, &socket, registry).await?;
    tokio::spawn(follow_keyring(service, args.healthz_timeout));
    info!(version = crate::VERSION, socket = %args.listen_addr.display(), "serving");

    let (stop, stopped) = oneshot::channel::<()>();
    let server = tonic::transport::Server::builder().add_routes(routes);
    let mut server = pin!(server.serve_with_incoming_shutdown(listener, async { _ = stopped.await }));
    tokio::select! {
        result = &mut server => return result.context("the gRPC server stopped"),
        () = terminated => {}
    }
    // The path is freed first, so that a successor can bind it while the calls in hand finish.
    socket.release();
    drop(stop);
    timeout(DRAIN_DEADLINE, server).await.unwrap_or(Ok(())).context("the gRPC server failed while stopping")
}

fn assemble(args: &PluginArgs, registry: &Registry) -> anyhow::Result<Service> {
    let (allowed, key) = args.keys(AzureConfig::load(&args.config_file_path)?.cloud()?)?;
    let vaults = Arc::new(Vaults::new(allowed, &args.config_file_path, &args.route, registry)?);
    let timing = Timing {
        trial_cache: args.health_cache,
        trial_deadline: args.healthz_timeout,
        attribute_cache: args.attribute_cache,
    };
    Ok(Service {
        v1: v1::V1::new(key.clone(), args.v1_key.clone()),
        keys: Keys::new(args.keyring.clone(), key, !args.requires_keyring(), registry)?,
        health: Health::new(vaults.clone(), timing),
        encodings: encodings::Encodings::new(args.ciphertext_encoding, &args.listen_addr, registry)?,
        decryptions: merge::Merger::default(),
        healthy: false.into(),
        uses: uses::Uses::default(),
        vaults,
    })
}

async fn follow_keyring(service: Arc<Service>, trial_deadline: Duration) {
    // Signing in can take longer than an apiserver's first call allows, so it starts now. A failure is logged.
    let first = service.clone();
    tokio::spawn(async move { _ = first.status(Instant::now() + trial_deadline).await });
    loop {
        // A new keyring may change the encoding, which is logged and recorded now, and not at the next call.
        _ = service.encoding();
        sleep(RELOAD_INTERVAL).await;
        service.keys.reload(&service.vaults);
    }
}

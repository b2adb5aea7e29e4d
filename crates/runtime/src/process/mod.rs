//! The process around a controller: flags, logs, probes, metrics, watches, the work queue and the Lease.
//!
//! [`run`] sets all of it up and hands the controller a [`Manager`]. The controller starts its watches with
//! [`Manager::watch`], feeds a [`Queue`] from them, and awaits [`Queue::run`], which returns after SIGTERM once the
//! running reconciles have ended.

mod admin;
mod args;
mod client;
mod component;
mod events;
mod health;
mod lease;
pub mod logs;
mod managed_fields;
mod manager;
mod metrics;
mod middleware;
mod port;
mod queue;
mod redact;
mod schedule;
mod throttle;
mod watch;

use std::{pin::pin, sync::Arc, time::Duration};

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tracing::{info, warn};

pub use self::{
    args::{ClusterArgs, RunArgs},
    client::{ReplyLimit, connect},
    component::Component,
    events::EventType,
    health::Check,
    lease::{NotLeading, lost_lease},
    manager::Manager,
    metrics::{ALL as METRICS, register_build_info},
    port::listen,
    queue::Queue,
    schedule::Next,
    watch::{Namespaced, Watch, WatchHealth},
};
use self::{
    events::Recorder, health::Health, lease::Leadership, manager::Parts, metrics::Metrics, throttle::Throttle,
    watch::Watches,
};

/// Less than the 30 s that a kubelet allows by default, which leaves time to release the Lease.
const DRAIN_DEADLINE: Duration = Duration::from_secs(20);
/// How long a leader that lost its Lease to throttling stays to send its Events. `Retry-After` is at most 32 s.
const EVENTS_DEADLINE: Duration = Duration::from_secs(60);

/// Runs `controller` until it ends, the process is told to stop, or the Lease is lost.
pub async fn run(
    component: Component,
    args: &RunArgs,
    controller: impl AsyncFnOnce(Manager) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    logs::init(&args.logs)?;
    let terminated = termination()?;
    let metrics = Metrics::new(component)?;
    let direct = connect(&args.cluster).await?;
    let host = std::env::var("HOSTNAME").unwrap_or_else(|_| component.name.to_owned());
    // A restarted container keeps its host name, and must not pass for its predecessor.
    let identity = format!("{}_{:08x}", handover_common::truncate(&host, 100), fastrand::u32(..));
    let leadership = Leadership::new(args.leader_elect);
    let elector = args.leader_elect.then(|| lease::Elector::new(&direct, component, args, &identity, &leadership));
    let throttle = Throttle::default();
    let wrap = |leadership| throttle.apply(client::leader_only(direct.clone(), leadership, metrics.requests.clone()));
    let (client, health) = (wrap(leadership.clone()), Health::default());
    let manager = Manager(Arc::new(Parts {
        recorder: Recorder::new(component, identity, client.clone(), wrap(Leadership::new(false))),
        watches: Watches::new(client.clone(), health.clone(), metrics.watch_errors.clone()),
        client,
        throttle,
        namespaces: args.namespaces(),
        metrics,
        health,
        leadership,
        stop: CancellationToken::new(),
    }));
    let _admin = AbortOnDropHandle::new(tokio::spawn(admin::bind(args.admin_addr, manager.clone()).await?));
    info!(component = component.name, version = component.version, "started");

    let work = async {
        let mut controller = pin!(controller(manager.clone()));
        tokio::select! {
            result = &mut controller => return result,
            () = terminated => info!("stopping: finishing the running reconciles"),
        }
        manager.0.stop.cancel();
        let drain = async {
            controller.await?;
            manager.0.recorder.throttled_ones_sent().await;
            Ok(())
        };
        tokio::time::timeout(DRAIN_DEADLINE, drain).await.unwrap_or_else(|_| {
            warn!("some reconciles did not finish in time; they run again at the next start");
            Ok(())
        })
    };
    let Some(elector) = elector else { return work.await };
    let result = tokio::select! {
        result = work => Ok(result),
        // A replica that cannot work must not keep the others from it.
        lost = elector.lead(manager.0.health.ready()) => Err(lost),
    };
    match result {
        Ok(_) => elector.release().await,
        Err(_) => _ = tokio::time::timeout(EVENTS_DEADLINE, manager.0.recorder.throttled_ones_sent()).await,
    }
    result?
}

/// Listens for SIGTERM and SIGINT from now on. The future completes at the first.
pub fn termination() -> anyhow::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate()).context("cannot listen for SIGTERM")?;
    let mut interrupt = signal(SignalKind::interrupt()).context("cannot listen for SIGINT")?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// Picks the TLS provider. Call it first thing in `main`.
pub fn install_tls_provider() {
    // The only failure is that it is installed already.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
}

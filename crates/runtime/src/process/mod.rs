//! The process around a controller: flags, logs, probes, metrics, watches, the work queue and the Lease.
//!
//! [`run`] sets all of it up and hands the controller a [`Manager`]. The controller starts its watches with
//! [`Manager::watch`], feeds a [`Queue`] from them, and awaits [`Queue::run`], which returns after SIGTERM once the
//! work in hand is done.

mod admin;
mod args;
mod client;
mod events;
mod health;
mod lease;
pub mod logs;
mod metrics;
mod port;
mod queue;
mod schedule;
mod throttle;
mod watch;

use std::{pin::pin, sync::Arc, time::Duration};

use anyhow::Context;
use kube::Client;
use prometheus::Registry;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tracing::{info, warn};

pub use self::{
    args::{ClusterArgs, RunArgs},
    client::{ReplyLimit, connect},
    events::EventType,
    health::Check,
    lease::{NotLeading, lost_lease},
    metrics::register,
    port::listen,
    queue::Queue,
    schedule::Next,
    watch::{Namespaced, Watch, WatchHealth},
};
use self::{events::Outbox, health::Health, lease::Leadership, metrics::Metrics, throttle::Throttle, watch::Watches};

/// Less than the 30 s that a kubelet allows by default, which leaves time to vacate the Lease.
const DRAIN_DEADLINE: Duration = Duration::from_secs(20);
/// Throttling can cost a leader its Lease. Its Events then outwait the apiserver's longest `Retry-After`, of 32 s.
const EVENTS_DEADLINE: Duration = Duration::from_secs(60);

/// Which program is running.
#[derive(Debug, Clone, Copy)]
pub struct Component {
    /// Its name, which is also the default name of its Lease.
    pub name: &'static str,
    /// Its version.
    pub version: &'static str,
}

/// What a controller has of the process around it. Cheap to clone.
#[derive(Clone)]
pub struct Manager(Arc<Parts>);

struct Parts {
    component: Component,
    identity: String,
    client: Client,
    namespaces: Vec<String>,
    metrics: Metrics,
    health: Health,
    watches: Watches,
    throttle: Throttle,
    outbox: Outbox,
    leadership: Leadership,
    stop: CancellationToken,
}

impl Manager {
    /// The client. Each call has a deadline and is tried once. Writes are refused unless this replica surely leads.
    /// After a 429, like calls fail at once until its `Retry-After` has passed: see [`crate::calls::throttled_for`].
    pub fn client(&self) -> Client {
        self.0.client.clone()
    }

    /// The namespaces to work in. Empty means all.
    pub fn namespaces(&self) -> &[String] {
        &self.0.namespaces
    }

    /// The registry behind `/metrics`.
    pub fn registry(&self) -> &Registry {
        &self.0.metrics.registry
    }

    /// Adds a part that `/readyz` waits for, until the returned handle is dropped. It starts as not ready.
    pub fn check(&self, name: impl Into<String>) -> Check {
        self.0.health.add(name.into(), None)
    }

    /// Whether this replica can work: the caches are filled and the watches are alive, in one namespace at least.
    pub fn is_ready(&self) -> bool {
        self.0.health.failing().is_empty()
    }

    /// Why the caches do not show `namespace` as it is, if they do not. Separable and optional kinds do not count.
    pub fn unseen(&self, namespace: &str) -> Option<String> {
        self.0.health.unseen(namespace)
    }

    /// Puts another client under the rules of [`Self::client`]: it is counted and throttled, and does not write without the Lease.
    pub fn gate(&self, client: Client) -> Client {
        self.0.throttle.apply(client::gated(client, self.0.leadership.clone(), self.0.metrics.requests.clone()))
    }

    /// Call this right before each write to a system other than Kubernetes.
    pub fn ensure_leading(&self) -> Result<(), NotLeading> {
        self.is_leader().then_some(()).ok_or(NotLeading)
    }

    /// Whether this replica may write now. Always true without `--leader-elect`.
    pub fn is_leader(&self) -> bool {
        self.0.leadership.is_certain()
    }

    /// Waits until this replica is ready and leads. Returns false if it is told to stop first.
    pub async fn take_charge(&self) -> bool {
        let waited = async {
            self.0.leadership.acquired().await;
            self.0.health.ready().await;
        };
        self.0.stop.run_until_cancelled(waited).await.is_some()
    }

    /// Completes when the process is told to stop.
    pub async fn stopping(&self) {
        self.0.stop.cancelled().await;
    }
}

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
    let gate = |leadership| throttle.apply(client::gated(direct.clone(), leadership, metrics.requests.clone()));
    let manager = Manager(Arc::new(Parts {
        component,
        identity,
        client: gate(leadership.clone()),
        outbox: Outbox::new(gate(leadership.clone()), gate(Leadership::new(false))),
        throttle,
        namespaces: args.namespaces(),
        metrics,
        health: Health::default(),
        watches: Watches::default(),
        leadership,
        stop: CancellationToken::new(),
    }));
    let _admin = AbortOnDropHandle::new(tokio::spawn(admin::bind(args.admin_addr, manager.clone()).await?));
    info!(component = component.name, version = component.version, "started");

    let work = async {
        let mut controller = pin!(controller(manager.clone()));
        tokio::select! {
            result = &mut controller => return result,
            () = terminated => info!("told to stop: finishing the work in hand"),
        }
        manager.0.stop.cancel();
        let drain = async {
            controller.await?;
            manager.0.outbox.throttled_ones_sent().await;
            Ok(())
        };
        tokio::time::timeout(DRAIN_DEADLINE, drain).await.unwrap_or_else(|_| {
            warn!("some work did not finish in time; the next start takes it up");
            Ok(())
        })
    };
    let Some(elector) = elector else { return work.await };
    let result = tokio::select! {
        result = work => Ok(result),
        // A replica that cannot work must not keep the others from it.
        lost = elector.hold(manager.0.health.ready()) => Err(lost),
    };
    match result {
        Ok(_) => elector.vacate().await,
        Err(_) => _ = tokio::time::timeout(EVENTS_DEADLINE, manager.0.outbox.throttled_ones_sent()).await,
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

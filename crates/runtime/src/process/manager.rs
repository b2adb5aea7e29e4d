//! The handle through which a controller uses its process.

use std::{fmt::Debug, sync::Arc};

use k8s_openapi::api::core::v1::ObjectReference;
use kube::{Api, Client, Resource, runtime::watcher};
use prometheus::Registry;
use serde::de::DeserializeOwned;
use tokio_util::sync::CancellationToken;

use super::{
    client,
    events::{EventType, Recorder},
    health::{Check, Health},
    lease::{Leadership, NotLeading},
    metrics::Metrics,
    throttle::Throttle,
    watch::{Namespaced, Reach, Watch, Watches, merge},
};

/// What a controller has of the process around it. Cheap to clone.
#[derive(Clone)]
pub struct Manager(pub(super) Arc<Parts>);

pub(super) struct Parts {
    pub client: Client,
    pub namespaces: Vec<String>,
    pub metrics: Metrics,
    pub health: Health,
    pub watches: Watches,
    pub throttle: Throttle,
    pub recorder: Recorder,
    pub leadership: Leadership,
    pub stop: CancellationToken,
}

impl Manager {
    /// The client. Each call has a deadline and is tried once. Writes are refused unless this replica surely leads.
    /// After a 429, similar calls fail at once until its `Retry-After` has passed: see [`crate::calls::throttled_for`].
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

    /// Watches a namespaced kind in the namespaces of `--namespaces`. Readiness waits for it, except in a namespace
    /// where it fails: see [`Manager::unseen`].
    pub fn watch<K>(&self, kind: &K::DynamicType, config: &watcher::Config) -> Watch<K>
    where
        K: Resource<Scope: Namespaced<K>> + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        if self.namespaces().is_empty() {
            return self.watch_cluster(kind, config);
        }
        merge(self.namespaces().iter().map(|namespace| {
            self.0
                .watches
                .start(kind, Reach::Listed(namespace), config, |client| K::Scope::api(client, namespace, kind))
        }))
    }

    /// Watches a kind in one namespace, whatever `--namespaces` says.
    pub fn watch_namespace<K>(&self, kind: &K::DynamicType, namespace: &str, config: &watcher::Config) -> Watch<K>
    where
        K: Resource<Scope: Namespaced<K>> + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        self.0.watches.start(kind, Reach::Named(namespace), config, |client| K::Scope::api(client, namespace, kind))
    }

    /// Watches a kind in the whole cluster, whatever `--namespaces` says.
    pub fn watch_cluster<K>(&self, kind: &K::DynamicType, config: &watcher::Config) -> Watch<K>
    where
        K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        self.0.watches.start(kind, Reach::Cluster, config, |client| Api::all_with(client, kind))
    }

    /// Logs an Event and publishes it on `regarding`. If the apiserver is busy or down, it is published later. That
    /// neither fails nor delays a reconcile.
    pub async fn event(&self, regarding: ObjectReference, type_: EventType, reason: &str, note: &str) {
        self.0.recorder.publish(regarding, type_, reason, note).await;
    }

    /// Adds a part that `/readyz` waits for, until the returned handle is dropped. It starts as not ready.
    pub fn check(&self, name: impl Into<String>) -> Check {
        self.0.health.add(name.into(), None)
    }

    /// Whether this replica can work: the caches are filled and the watches are alive, in one namespace at least.
    pub fn is_ready(&self) -> bool {
        self.0.health.failing().is_empty()
    }

    /// Why the caches do not show `namespace` as it is, if they do not. A watch that is [`Watch::separable`] or
    /// [`Watch::optional`] does not count.
    pub fn unseen(&self, namespace: &str) -> Option<String> {
        self.0.health.unseen(namespace)
    }

    /// Puts another client under the rules of [`Self::client`]: it is counted and throttled, and does not write without the Lease.
    pub fn wrap_client(&self, client: Client) -> Client {
        self.0.throttle.apply(client::leader_only(client, self.0.leadership.clone(), self.0.metrics.requests.clone()))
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
    pub async fn wait_until_leading(&self) -> bool {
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

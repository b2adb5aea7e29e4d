//! What the reconciles share, and what each leaves for the next.

use std::{collections::BTreeMap, sync::Mutex, time::Duration};

use handover_runtime::{
    cache::Key as ResourceKey,
    clock,
    process::{ClusterArgs, Manager, connect},
};
use jiff::{SignedDuration, Timestamp};
use kube::Api;
use tokio::time::Instant;

use super::requeue::Requeue;
use crate::{
    api::EtcdEncryption,
    cluster::{
        Cluster,
        resource::ResourceReader,
        usage::UsageCounter,
        watch::{Cache, Digest},
    },
    key::Key,
    metrics::Metrics,
};

/// The flags of `run`, with their defaults filled in.
pub(crate) struct Settings {
    pub write_drain: Duration,
    pub canary_namespace: String,
    pub cluster: ClusterArgs,
    /// This release's Lease, as `NAMESPACE/NAME`. There is none without leader election.
    pub own_lease: Option<String>,
}

pub(super) struct Context {
    pub manager: Manager,
    pub settings: Settings,
    pub metrics: Metrics,
    pub reader: ResourceReader,
    pub cache: Mutex<Cache>,
    /// A reconcile takes its resource's entry out while it runs.
    pub memories: Mutex<BTreeMap<ResourceKey, ResourceMemory>>,
}

/// What is kept of one resource between reconciles. None of it is progress, which is all in the status.
#[derive(Default)]
pub(super) struct ResourceMemory {
    pub requeue: Requeue,
    /// The version of another release's Lease, and since when we have seen that.
    pub other_lease: Option<(Option<String>, Instant)>,
    /// Why the last reconcile served nothing.
    pub idle: Option<&'static str>,
    /// How far the cluster's clock is ahead of this machine's, while the apiservers' clocks differ.
    pub cluster_ahead: Option<SignedDuration>,
    /// The end of the apiserver's last `Retry-After`.
    pub quiet_until: Option<Instant>,
    /// What the watches showed when the last reconcile began, unless they have queued another since.
    pub seen: Option<Digest>,
    /// The resource's version as that reconcile left it.
    pub version: Option<String>,
    /// The keys whose use by a plugin calls for a reconcile.
    pub watched_keys: Vec<Key>,
}

impl Context {
    pub(super) fn new(manager: &Manager, settings: Settings) -> prometheus::Result<Self> {
        let (metrics, reader) = (Metrics::new(manager.registry())?, ResourceReader::new(manager));
        let (cache, memories) = Default::default();
        Ok(Self { manager: manager.clone(), settings, metrics, reader, cache, memories })
    }

    /// The cluster that `resource` rotates, which is the one that it is in.
    pub(super) fn cluster_of<'a>(&'a self, resource: &EtcdEncryption, usage: &'a UsageCounter) -> Cluster<'a> {
        let client = usage.attach(self.manager.client());
        let connect =
            move || async move { Ok(usage.attach(self.manager.wrap_client(connect(&self.settings.cluster).await?))) };
        Cluster {
            reports: Api::all(client.clone()),
            client,
            connect: Box::new(move || Box::pin(connect())),
            api_servers: resource.spec.api_servers,
            canary_namespace: self.settings.canary_namespace.clone(),
        }
    }
}

impl ResourceMemory {
    /// The time by the cluster's clock.
    pub(super) fn now(&self) -> Timestamp {
        self.cluster_ahead.and_then(|ahead| clock::local().checked_add(ahead).ok()).unwrap_or_else(clock::now)
    }
}

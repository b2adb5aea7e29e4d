//! The guard's queues, and what their workers share.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use handover_runtime::{
    cache::Key,
    lock,
    process::{Manager, Queue},
};

use super::{
    memory::{NamespaceMemory, placement::Placement},
    snapshot::Snapshot,
};
use crate::{api::CredentialGuard, cluster::Index, metrics::Metrics};

/// Lets a burst of changes end in one set of live reads and one status.
pub const DEBOUNCE: Duration = Duration::from_millis(250);

/// They are separate so that a hold waits neither behind a release nor behind another Secret.
#[derive(Clone)]
pub struct Queues {
    /// The namespaces in which holds may have to be placed.
    pub place: Queue<Arc<str>>,
    /// The Secrets whose holds are to be written, and those for which that has failed before.
    pub write: Queue<Key>,
    pub rewrite: Queue<Key>,
    /// The namespaces to release holds in, and to report on.
    pub reconcile: Queue<Arc<str>>,
}

impl Default for Queues {
    fn default() -> Self {
        let of_secrets = || Queue::shared_fairly(|secret: &Key| secret.namespace.clone());
        let of_namespaces = || Queue::shared_fairly(Arc::clone);
        Self { place: of_namespaces(), write: of_secrets(), rewrite: of_secrets(), reconcile: of_namespaces() }
    }
}

impl Queues {
    pub fn trigger(&self, namespace: &Arc<str>) {
        self.place.add(namespace.clone());
        self.reconcile.add_after(namespace.clone(), DEBOUNCE);
    }
}

type ByNamespace<T> = Mutex<BTreeMap<Arc<str>, T>>;

pub struct Context<'a> {
    pub manager: &'a Manager,
    pub index: &'a Index,
    pub metrics: &'a Metrics,
    pub queues: &'a Queues,
    pub placements: ByNamespace<BTreeMap<Box<str>, Placement>>,
    pub memories: ByNamespace<NamespaceMemory>,
    /// The guards as last listed while their watch is down.
    pub listed: ByNamespace<Vec<Arc<CredentialGuard>>>,
}

impl Context<'_> {
    /// The namespace as the caches have it.
    pub fn cached(&self, namespace: &str) -> Snapshot {
        let listed = self.index.guards_failure(namespace).and_then(|_| lock(&self.listed).get(namespace).cloned());
        Snapshot::cached(self.index, namespace, listed.unwrap_or_else(|| self.index.guards(namespace)))
    }
}

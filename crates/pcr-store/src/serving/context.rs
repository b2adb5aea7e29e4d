//! Which namespaces this release serves, as far as it knows.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
    time::Instant,
};

use handover_runtime::{
    lock,
    process::{Manager, Queue},
};
use tokio::sync::mpsc::UnboundedSender;

use crate::intervals::Intervals;

pub struct Context {
    pub(super) manager: Manager,
    /// The same for each replica of a release, and after a restart.
    pub(super) release: String,
    pub(super) intervals: Intervals,
    /// The queue of this reconciler.
    queue: Queue<Arc<str>>,
    /// Gets each namespace for which the answer has changed.
    changed: UnboundedSender<Arc<str>>,
    seen: Mutex<BTreeMap<Arc<str>, SeenLease>>,
    /// The namespaces that have been warned of a refusal that still lasts.
    refused: Mutex<BTreeSet<Arc<str>>>,
}

#[derive(Clone)]
pub struct SeenLease {
    pub is_ours: bool,
    /// The version of the Lease, and when we first saw it.
    pub version: Option<String>,
    pub since: Instant,
}

impl Context {
    pub fn new(
        manager: Manager,
        name: &str,
        intervals: Intervals,
        queue: Queue<Arc<str>>,
        changed: UnboundedSender<Arc<str>>,
    ) -> Self {
        let release = format!("{}/{name}", manager.client().default_namespace());
        Self { manager, release, intervals, queue, changed, seen: Mutex::default(), refused: Mutex::default() }
    }

    /// Whether this release serves `namespace`. If that is not known yet, it is found out.
    pub fn serves(&self, namespace: &Arc<str>) -> bool {
        let is_ours = lock(&self.seen).get(namespace).map(|seen| seen.is_ours);
        if is_ours.is_none() {
            self.queue.add(namespace.clone());
        }
        is_ours.unwrap_or(false)
    }

    pub(super) fn last_seen(&self, namespace: &str) -> Option<SeenLease> {
        lock(&self.seen).get(namespace).cloned()
    }

    /// Notes who serves the namespace, by this version of its Lease.
    pub fn note(&self, namespace: &Arc<str>, is_ours: bool, version: Option<String>) {
        let mut all = lock(&self.seen);
        let before = all.get(namespace);
        let since = before.filter(|seen| seen.version == version).map_or_else(Instant::now, |seen| seen.since);
        if before.is_none_or(|seen| seen.is_ours != is_ours) {
            // The only failure is that the process is ending.
            let _ = self.changed.send(namespace.clone());
        }
        all.insert(namespace.clone(), SeenLease { is_ours, version, since });
    }

    pub(super) fn serve_unless_known(&self, namespace: &Arc<str>) {
        if self.last_seen(namespace).is_none() {
            self.note(namespace, true, None);
        }
    }

    /// Returns whether the refusal is new.
    pub(super) fn note_refusal(&self, namespace: &Arc<str>) -> bool {
        lock(&self.refused).insert(namespace.clone())
    }

    pub(super) fn forget_refusal(&self, namespace: &str) {
        lock(&self.refused).remove(namespace);
    }

    pub(super) fn forget(&self, namespace: &str) {
        lock(&self.seen).remove(namespace);
        self.forget_refusal(namespace);
    }
}

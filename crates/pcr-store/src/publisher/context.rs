//! What the reconciles of namespaces share, and what is remembered of a namespace between them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, OnceLock},
    time::Instant,
};

use handover_runtime::{
    backoff::Retry,
    egress::Egress,
    lock,
    process::{Manager, Next, WatchHealth},
};
use tokio::sync::{Notify, Semaphore};

use super::connection::Connection;
use crate::{
    api::{Finding, Reason},
    cluster::Refusals,
    concurrency::WeakMap,
    intervals::Intervals,
    metrics::Metrics,
    trustee::client::Kbs,
    upstream::{self, KeySecrets},
};

/// What the flags of `run` say.
pub struct Options {
    pub egress: Egress,
    pub intervals: Intervals,
    /// The image of a managed Trustee, or why none is deployed.
    pub managed_image: Result<String, Finding>,
    pub external_only: bool,
}

/// How many namespaces are listed at once. A reconcile that waits for its Trustee is not among them.
const PARALLEL_LISTS: usize = 8;

pub struct Context {
    pub(super) manager: Manager,
    pub(super) metrics: Arc<Metrics>,
    pub(super) options: Options,
    /// The watches that tell of a change.
    pub(super) watches: Vec<WatchHealth>,
    /// Those of upstream's kinds, once these are known to exist.
    pub(super) upstream_watches: OnceLock<Vec<WatchHealth>>,
    pub(super) upstream_found: Notify,
    pub(super) lists: Semaphore,
    changed: Mutex<BTreeSet<Arc<str>>>,
    states: Mutex<BTreeMap<Arc<str>, NamespaceState>>,
    /// By URL.
    trustee_locks: WeakMap<tokio::sync::Mutex<()>>,
}

/// How the last reconcile left a namespace. It saves work, and justifies no withdrawal.
#[derive(Default)]
pub struct NamespaceState {
    pub connection: Option<Connection>,
    /// Whether the Trustees could not be listed, so that there is nothing to test for.
    pub are_trustees_unknown: bool,
    pub unwatched_since: Option<Instant>,
    /// Why a change would go unnoticed, once a watch has been down for long enough to say so.
    pub watch_failure: Option<Finding>,
    /// How many images and keys there were when they were last listed.
    pub counts: BTreeMap<&'static str, usize>,
    pub key_secrets: KeySecrets,
    /// By UID, the reason that an Event has last given for the wait of each of upstream's objects.
    pub node_blockers: BTreeMap<Option<String>, Reason>,
    pub refusals: Refusals,
    pub retry: Retry,
    resync_at: Option<Instant>,
}

impl NamespaceState {
    /// Whether it is time for a resync, or to try unfinished work again.
    pub fn is_due(&self, now: Instant) -> bool {
        [self.retry.due(), self.resync_at].into_iter().flatten().any(|at| at <= now)
    }

    /// Notes how a reconcile has ended.
    pub fn schedule(&mut self, intervals: Intervals, is_unfinished: bool, began: Instant) {
        intervals.schedule(&mut self.retry, is_unfinished, began);
        self.resync_at = Some(began + intervals.resync());
    }
}

impl Context {
    pub fn new(manager: Manager, metrics: Arc<Metrics>, options: Options, watches: Vec<WatchHealth>) -> Self {
        Self {
            manager,
            metrics,
            options,
            watches,
            upstream_watches: OnceLock::new(),
            upstream_found: Notify::new(),
            lists: Semaphore::new(PARALLEL_LISTS),
            changed: Mutex::default(),
            states: Mutex::default(),
            trustee_locks: WeakMap::default(),
        }
    }

    /// Says that an object of the namespace has changed.
    pub fn note_change(&self, namespace: &Arc<str>) {
        lock(&self.changed).insert(namespace.clone());
    }

    /// Whether one has since this was last asked.
    pub(super) fn take_change(&self, namespace: &str) -> bool {
        lock(&self.changed).remove(namespace)
    }

    /// Completes once upstream's kinds were found to exist. They are asked for at the start too, as its objects may
    /// have our finalizer in a namespace that has nothing of ours left.
    pub async fn upstream_found(&self) {
        let client = self.manager.client();
        let at_start = async {
            for kind in upstream::NODE_KINDS {
                loop {
                    match upstream::served_as(&client, kind).await {
                        Ok(Some(_)) => return,
                        Ok(None) => break,
                        Err(_) => tokio::time::sleep(self.options.intervals.discovery()).await,
                    }
                }
            }
            std::future::pending::<()>().await;
        };
        tokio::select! {
            () = at_start => {}
            () = self.upstream_found.notified() => {}
        }
    }

    /// Says which watches follow those kinds from now on.
    pub fn follow_upstream(&self, watches: Vec<WatchHealth>) {
        self.upstream_watches.get_or_init(|| watches);
    }

    /// Drops what is known of a namespace that another release serves, and its metrics.
    pub fn forget(&self, namespace: &str) {
        lock(&self.states).remove(namespace);
        self.metrics.forget(namespace);
        self.metrics.replace(namespace, &[]);
    }

    pub(super) fn take_state(&self, namespace: &str) -> NamespaceState {
        lock(&self.states).remove(namespace).unwrap_or_default()
    }

    /// Keeps the state if there is a Trustee to check or work to retry, and returns when to come back.
    pub(super) fn keep_state(&self, namespace: Arc<str>, state: NamespaceState) -> Next {
        let intervals = self.options.intervals;
        let interval = match &state.connection {
            None if state.retry.failures() == 0 => return Next::OnChange,
            Some(connection) if connection.is_contested => intervals.contested_check(),
            _ => intervals.check,
        };
        lock(&self.states).insert(namespace, state);
        Next::After(interval)
    }

    /// Two namespaces may name one Trustee, and a test of one must not meet a read of the other.
    pub(super) async fn lock_trustee(&self, kbs: &Kbs) -> tokio::sync::OwnedMutexGuard<()> {
        self.trustee_locks.get(&kbs.url("")).lock_owned().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retries_thin_out_however_many_events_come_between_them() {
        let (mut state, start, mut retries) = (NamespaceState::default(), Instant::now(), Vec::new());
        for second in 0..900 {
            let now = start + std::time::Duration::from_secs(second);
            retries.extend(state.is_due(now).then_some(second));
            state.schedule(Intervals::DEFAULT, true, now);
        }
        assert!(retries[0] == 1 && (21..=41).contains(&retries[1]) && retries.len() == 6, "{retries:?}");
        state.schedule(Intervals::DEFAULT, false, start);
        assert_eq!(state.retry.due(), None);
    }
}

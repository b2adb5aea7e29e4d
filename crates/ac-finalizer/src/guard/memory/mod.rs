//! What the reconciles of one namespace remember. Losing it costs requests and time, and never a hold.

pub mod placement;
pub mod releases;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use handover_runtime::backoff::Retry;
use kube::ResourceExt;

use self::releases::Releases;
use super::snapshot::{Snapshot, expiry::Expiries};
use crate::{
    api::GuardReason,
    cluster::{Failure, Known, Listing, Lookup},
};

/// How long the holds of a deleted guard wait for one that takes its place.
const SUCCESSOR_GRACE: Duration = Duration::from_secs(10);

/// How long a status waits for writes that are under way, or for a watch to come back.
pub const STATUS_DELAY: Duration = Duration::from_secs(10);
/// How soon a state that changes within seconds is checked again.
pub const RECHECK: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct NamespaceMemory {
    /// The UIDs of the guards, and when one last disappeared. At a start, one may have gone a moment ago.
    guards: Option<(BTreeSet<String>, Instant)>,
    /// What was last read of the things that no watch shows, and when they are read again.
    pub terminating: bool,
    pub listings: BTreeMap<Lookup, Known<Listing>>,
    pub poll: Retry,
    pub releases: Releases,
    pub expiries: Expiries,
    /// By Secret, the failure that an Event has told of.
    pub announced: BTreeMap<Box<str>, GuardReason>,
    /// By guard, the version whose status could not be stored.
    pub statuses: BTreeMap<String, (Option<String>, Retry)>,
    /// Since when each Secret has lacked holds, the status has waited, and the watch of Secrets has been down.
    pub placing: BTreeMap<Box<str>, Instant>,
    pub waiting_since: Option<Instant>,
    pub unwatched_since: Option<Instant>,
    /// Of the reconcile that is under way.
    pub requeue: Requeue,
}

/// When the next reconcile is due.
#[derive(Default)]
pub struct Requeue {
    pub after: Option<Duration>,
    /// The first request that failed.
    pub failure: Option<Failure>,
}

impl Requeue {
    pub fn within(&mut self, wait: impl Into<Option<Duration>>) {
        self.after = self.after.into_iter().chain(wait.into()).min();
    }

    pub fn fail(&mut self, failure: Failure) {
        self.failure.get_or_insert(failure);
    }
}

impl NamespaceMemory {
    /// Adds what is remembered of live reads to a snapshot from the caches.
    pub fn complete(&mut self, mut snapshot: Snapshot) -> Snapshot {
        self.note_guards(&snapshot);
        (snapshot.view.terminating, snapshot.listings) = (self.terminating, self.listings.clone());
        snapshot.awaits_successor = self.awaits_successor(&snapshot);
        snapshot
    }

    fn note_guards(&mut self, snapshot: &Snapshot) {
        let now = uids(snapshot);
        let (before, missed) = self.guards.get_or_insert_with(|| (BTreeSet::new(), Instant::now()));
        if !before.is_subset(&now) {
            *missed = Instant::now();
        }
        // A namespace that is being deleted takes no new guard.
        self.terminating &= now.is_subset(before);
        if *before != now {
            self.poll = Retry::default();
        }
        *before = now;
    }

    pub fn awaits_successor(&self, snapshot: &Snapshot) -> bool {
        let is_recent = |(known, missed): &(BTreeSet<_>, Instant)| {
            missed.elapsed() < SUCCESSOR_GRACE || !known.is_subset(&uids(snapshot))
        };
        !snapshot.view.terminating && self.guards.as_ref().is_none_or(is_recent)
    }

    /// Whether the status may wait any longer. The first call starts the time.
    pub fn may_delay_status(&mut self) -> bool {
        self.waiting_since.get_or_insert_with(Instant::now).elapsed() < STATUS_DELAY
    }
}

fn uids(snapshot: &Snapshot) -> BTreeSet<String> {
    let in_force = snapshot.guards.iter().filter(|guard| guard.metadata.deletion_timestamp.is_none());
    in_force.filter_map(|guard| guard.uid()).collect()
}

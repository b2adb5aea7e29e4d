//! The guard's I/O, in lanes of their own so that a hold waits neither behind a release nor behind another Secret.
//!
//! `place` works from the caches and only adds. `settle` releases, after planning again from live reads, and reports.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use handover_runtime::{
    cache::Key,
    calls::{is_refusal, status_code},
    clock, lock,
    process::{Manager, Queue, lost_lease},
};
use kube::Client;
use tracing::info;

use super::{
    holds::{self, Hold},
    place::Placement,
    plan::{Origin, Plan, SecretPlan, plan},
    settle::Memory,
};
use crate::{
    api::CredentialGuard,
    cluster::{Failure, Index, Reason, SecretInfo, Snapshot, live, presence},
    metrics::Metrics,
};

/// Lets a burst of changes end in one round of live reads and one status.
pub(super) const SETTLE_DELAY: Duration = Duration::from_millis(250);
const NAMESPACES_AT_ONCE: usize = 4;
/// A namespace that waits for a slow webhook keeps its place meanwhile.
const SETTLED_AT_ONCE: usize = 8;
const PLACED_AT_ONCE: usize = 16;
pub(super) const WRITES_AT_ONCE: usize = 8;

#[derive(Clone)]
pub struct Lanes {
    place: Queue<Arc<str>>,
    /// The Secrets whose holds are to be written, and those for which that has failed before.
    pub(super) write: Queue<Key>,
    pub(super) rewrite: Queue<Key>,
    pub(super) settle: Queue<Arc<str>>,
}

impl Default for Lanes {
    fn default() -> Self {
        let of_secrets = || Queue::shared_fairly(|secret: &Key| secret.namespace.clone());
        let of_namespaces = || Queue::shared_fairly(Arc::clone);
        Self { place: of_namespaces(), write: of_secrets(), rewrite: of_secrets(), settle: of_namespaces() }
    }
}

impl Lanes {
    pub fn trigger(&self, namespace: &Arc<str>) {
        self.place.add(namespace.clone());
        self.settle.add_after(namespace.clone(), SETTLE_DELAY);
    }
}

type ByNamespace<T> = Mutex<BTreeMap<Arc<str>, T>>;

pub struct Guard<'a> {
    pub(super) manager: &'a Manager,
    pub(super) index: &'a Index,
    pub(super) metrics: &'a Metrics,
    pub(super) lanes: &'a Lanes,
    pub(super) placements: ByNamespace<BTreeMap<Box<str>, Placement>>,
    pub(super) memories: ByNamespace<Memory>,
    /// The guards as last listed while their watch is down.
    pub(super) listed: ByNamespace<Vec<Arc<CredentialGuard>>>,
}

/// Why a write did not take effect.
pub(super) enum Setback {
    /// A race was lost, or the Lease. Neither is anything for users to hear of.
    Lost,
    /// Admission, validation or RBAC will say the same until someone changes something.
    Refused(Failure),
    Failed(Failure),
}

impl Setback {
    /// `what` says what could not be done.
    pub fn of(what: &str, error: &(dyn std::error::Error + 'static)) -> Self {
        let failure = Failure::of_call(Reason::WriteFailed, what, error);
        match status_code(error) {
            Some(404 | 409) => Self::Lost,
            _ if lost_lease(error) => Self::Lost,
            _ if is_refusal(error) => Self::Refused(failure),
            _ => Self::Failed(failure),
        }
    }
}

/// What a write does with a Secret's plan.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Write {
    Place,
    Release,
    /// A dry run of the release.
    Rehearse,
}

impl<'a> Guard<'a> {
    pub fn new(manager: &'a Manager, index: &'a Index, metrics: &'a Metrics, lanes: &'a Lanes) -> Self {
        let (placements, memories, listed) = Default::default();
        Self { manager, index, metrics, lanes, placements, memories, listed }
    }

    pub async fn run(&self) {
        let Self { manager, lanes, .. } = self;
        tokio::join!(
            lanes.place.run(manager, "guard-place", NAMESPACES_AT_ONCE, async |namespace| self.place(&namespace)),
            lanes.write.run(manager, "guard-write", PLACED_AT_ONCE, |key| self.write_placement(key, false)),
            lanes.rewrite.run(manager, "guard-rewrite", WRITES_AT_ONCE, |key| self.write_placement(key, true)),
            lanes.settle.run(manager, "guard-settle", SETTLED_AT_ONCE, |namespace| self.settle(namespace)),
        );
    }

    /// The namespace as the caches have it.
    pub(super) fn cached(&self, namespace: &str) -> Snapshot {
        let listed = self.index.gap_in_guards(namespace).and_then(|_| lock(&self.listed).get(namespace).cloned());
        self.index.partial_snapshot(namespace, listed)
    }

    pub(super) async fn write(&self, namespace: &str, planned: &SecretPlan, write: Write) -> Result<(), Setback> {
        let secret = &planned.secret;
        let after = if write == Write::Place { planned.all() } else { planned.kept() };
        let after: Vec<&Hold> = after.iter().map(Cow::as_ref).collect();
        let what = format!("cannot {} Secret {}", if write == Write::Place { "hold" } else { "release" }, secret.name);
        match holds::send(&self.manager.client(), namespace, secret, &after, write == Write::Rehearse).await {
            Ok(true) if write == Write::Rehearse => {}
            Ok(true) => self.count(planned, &after, write),
            Ok(false) => {
                return Err(Setback::Refused(Failure::new(Reason::WriteFailed, format!("{what}: {}", holds::UNDONE))));
            }
            Err(error) => return Err(Setback::of(&what, &error)),
        }
        Ok(())
    }

    fn count(&self, planned: &SecretPlan, after: &[&Hold], write: Write) {
        let secret = &*planned.secret.name;
        let placed = planned.entries().filter(|entry| entry.origin == Origin::New);
        let placed = placed.inspect(|entry| info!(secret, holder = %entry.hold.holder, "placed a hold")).count();
        self.metrics.placed.inc_by(placed as u64);
        if write == Write::Release {
            for entry in planned.entries().filter(|entry| entry.verdict.lifts()) {
                let what = if entry.hold.summary().is_some() { "members of a summary" } else { "a hold" };
                info!(secret, holder = %entry.hold.holder, "released {what}");
            }
            let size = |hold: &Hold| hold.summary().map_or(1, |summary| summary.members.count());
            let before = planned.secret.holds().iter().map(size).sum::<usize>() + placed;
            self.metrics.released.inc_by(before.saturating_sub(after.iter().copied().map(size).sum()) as u64);
        }
    }
}

/// Plans from live reads alone, looking up whatever the first attempt asks about.
pub async fn plan_live(
    client: &Client,
    namespace: &str,
    secrets: Vec<Arc<SecretInfo>>,
    awaits_heir: impl FnOnce(&Snapshot) -> bool,
) -> kube::Result<(Snapshot, Plan)> {
    let mut snapshot = live::snapshot(client, namespace, secrets).await?;
    let awaits_heir = awaits_heir(&snapshot);
    let first = plan(&snapshot, clock::now(), awaits_heir);
    if first.inquiries.is_empty() {
        return Ok((snapshot, first));
    }
    snapshot.presence = presence::look_up(client, namespace, &first.inquiries).await;
    let second = plan(&snapshot, clock::now(), awaits_heir);
    Ok((snapshot, second))
}

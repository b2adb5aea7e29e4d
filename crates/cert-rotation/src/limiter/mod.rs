//! Limits rollouts: how many run at once, in which order, and none onto a content that keeps failing.
//!
//! The limiter stores nothing in the cluster. Each plan gives its workload's [`SlotStatus`], so after a restart the
//! limiter is complete again once every workload has been reconciled. Until then a namespace waits for its own
//! workloads alone, and those of other namespaces that may be rolling count against the cap.

mod fair_queue;
mod slot;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use self::fair_queue::FairQueue;
pub use self::slot::{Admission, Outcome, Rank, Slot, SlotRequest, SlotStatus};
use crate::{material::Digest, source::SourceId, workload::WorkloadId};

/// The limiter's flags.
#[derive(Debug, Clone, Copy, clap::Args)]
pub struct Limits {
    /// How many rollouts may be in progress at once, across all namespaces. 0 means no limit.
    #[arg(long, env = "HANDOVER_MAX_ROLLOUTS", default_value_t = 10, value_name = "N")]
    pub max_rollouts: usize,
    /// Stop rolling workloads onto a source's new content once this many rollouts onto it have stalled, unless as
    /// many have completed. 0 means never.
    #[arg(long, env = "HANDOVER_MAX_FAILURES", default_value_t = 2, value_name = "N")]
    pub max_failures: usize,
}

/// One content of one source, with its namespace.
type ContentId = (Arc<str>, SourceId, Digest);

/// How the rollouts onto one content have ended.
#[derive(Default)]
struct Tally {
    failed: BTreeSet<WorkloadId>,
    completed: usize,
}

pub struct RolloutLimiter {
    limits: Limits,
    /// The workloads that have yet to report since the start, by namespace.
    unreported: BTreeMap<Arc<str>, BTreeSet<WorkloadId>>,
    statuses: BTreeMap<WorkloadId, SlotStatus>,
    queue: FairQueue,
    held_back: BTreeSet<WorkloadId>,
    tallies: BTreeMap<ContentId, Tally>,
}

impl RolloutLimiter {
    pub fn new(limits: Limits) -> Self {
        let (unreported, statuses, queue, held_back, tallies) = Default::default();
        Self { limits, unreported, statuses, queue, held_back, tallies }
    }

    /// Names the workloads that must report before any of their namespace is admitted, and whether each may be rolling.
    pub fn expect(&mut self, workloads: impl Iterator<Item = (WorkloadId, bool)>) {
        for (id, may_be_rolling) in workloads {
            if may_be_rolling {
                self.replace(&id, SlotStatus { slot: Slot::Taken, outcome: None });
            }
            self.unreported.entry(id.key.namespace.clone()).or_default().insert(id);
        }
    }

    /// How many rollouts are in progress.
    pub fn in_progress(&self) -> usize {
        self.queue.taken()
    }

    /// A workload that is admitted keeps its slot until it reports otherwise.
    pub fn admit(&mut self, id: &WorkloadId, request: &SlotRequest) -> Admission {
        if let Some(failures) = request.onto.iter().find_map(|(source, digest)| self.failures(id, source, *digest)) {
            return Admission::HeldBack(failures);
        }
        let status = self.statuses.get(id).cloned().unwrap_or_default();
        let skips_queue = status.slot == Slot::Taken || self.limits.max_rollouts == 0;
        if !(skips_queue && self.is_open(&id.key.namespace)) {
            self.replace(id, SlotStatus { slot: Slot::Waiting(request.rank), ..status.clone() });
            if !self.due().contains(id) {
                return Admission::Queued;
            }
        }
        self.replace(id, SlotStatus { slot: Slot::Taken, ..status });
        Admission::Granted
    }

    /// Takes note of a workload's status, and returns the workloads that may now be admitted.
    pub fn report(&mut self, id: &WorkloadId, status: SlotStatus) -> Vec<WorkloadId> {
        let opened = self.unreported.get_mut(&id.key.namespace).is_some_and(|ids| ids.remove(id) && ids.is_empty());
        if opened {
            self.unreported.remove(&id.key.namespace);
        }
        let old = self.replace(id, status.clone());
        let mut woken = Vec::new();
        if opened || (self.limits.max_rollouts > 0 && old.slot != status.slot) {
            woken.extend(self.next());
        }
        if opened || old.outcome != status.outcome {
            woken.extend(self.held_back.iter().cloned());
        }
        woken
    }

    /// For a workload whose reconcile has failed. It leaves the queue, and keeps a slot only if it is rolling.
    pub fn suspend(&mut self, id: &WorkloadId, is_rolling: bool) -> Vec<WorkloadId> {
        let outcome = self.statuses.get(id).and_then(|status| status.outcome.clone());
        self.report(id, SlotStatus { slot: if is_rolling { Slot::Taken } else { Slot::None }, outcome })
    }

    /// The workloads that get the free slots. An admission can change that, as it counts against its namespace.
    pub fn due(&self) -> Vec<WorkloadId> {
        if self.limits.max_rollouts == 0 { Vec::new() } else { self.next() }
    }

    /// Whether all workloads of the namespace have reported since the start.
    fn is_open(&self, namespace: &str) -> bool {
        !self.unreported.contains_key(namespace)
    }

    fn next(&self) -> Vec<WorkloadId> {
        let free = match self.limits.max_rollouts {
            0 => usize::MAX,
            cap => cap.saturating_sub(self.queue.taken()),
        };
        self.queue.next(free, |namespace| self.is_open(namespace))
    }

    fn failures(&self, id: &WorkloadId, source: &SourceId, digest: Digest) -> Option<String> {
        let Tally { failed, completed } = self.tallies.get(&(id.key.namespace.clone(), source.clone(), digest))?;
        let is_bad =
            self.limits.max_failures > 0 && failed.len() >= self.limits.max_failures && failed.len() > *completed;
        let names: Vec<String> =
            failed.iter().take(3).map(|id| format!("{} {}", id.kind.name(), id.key.name)).collect();
        is_bad.then(|| format!("{source} failed ({})", names.join(", ")))
    }

    /// Replaces a workload's status, and returns the old one.
    fn replace(&mut self, id: &WorkloadId, status: SlotStatus) -> SlotStatus {
        let old = self.statuses.remove(id).unwrap_or_default();
        self.queue.change(id, old.slot, status.slot);
        self.remove_status(id, &old);
        self.add_status(id, &status);
        if status != SlotStatus::default() {
            self.statuses.insert(id.clone(), status);
        }
        old
    }

    fn add_status(&mut self, id: &WorkloadId, status: &SlotStatus) {
        if status.slot == Slot::HeldBack {
            self.held_back.insert(id.clone());
        }
        for (content, failed) in outcomes(id, status) {
            let tally = self.tallies.entry(content).or_default();
            if failed {
                tally.failed.insert(id.clone());
            } else {
                tally.completed += 1;
            }
        }
    }

    fn remove_status(&mut self, id: &WorkloadId, status: &SlotStatus) {
        self.held_back.remove(id);
        for (content, failed) in outcomes(id, status) {
            let Some(tally) = self.tallies.get_mut(&content) else { continue };
            if failed {
                tally.failed.remove(id);
            } else {
                tally.completed = tally.completed.saturating_sub(1);
            }
            if tally.failed.is_empty() && tally.completed == 0 {
                self.tallies.remove(&content);
            }
        }
    }
}

/// The contents that a status names, and whether the rollout onto them failed.
fn outcomes(id: &WorkloadId, status: &SlotStatus) -> impl Iterator<Item = (ContentId, bool)> {
    status.outcome.iter().flat_map(|outcome| {
        outcome
            .onto
            .iter()
            .map(|(source, digest)| ((id.key.namespace.clone(), source.clone(), *digest), outcome.failed))
    })
}

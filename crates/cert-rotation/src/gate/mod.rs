//! Decides which workloads may roll now: the cap, its order, and holding back after failures.
//!
//! The gate stores nothing. Each plan says what seat its workload has, so after a restart the gate is whole again once
//! every workload has been looked at. Until then a namespace waits for its own workloads alone, and those of other
//! namespaces that may be rolling count against the cap.

mod line;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;

use self::line::Line;
use crate::{material::Digest, source::SourceId, workload::WorkloadId};

/// The flags of the gate.
#[derive(Debug, Clone, Copy, clap::Args)]
pub struct Limits {
    /// The most rollouts in progress at once. 0 means no cap.
    #[arg(long, env = "HANDOVER_MAX_ROLLOUTS", default_value_t = 10, value_name = "N")]
    pub max_rollouts: usize,
    /// This many failed rollouts onto one content hold the others back, unless as many succeeded. 0 means never.
    #[arg(long, env = "HANDOVER_MAX_FAILURES", default_value_t = 2, value_name = "N")]
    pub max_failures: usize,
}

/// The order within a namespace: whose certificate expires first, then who has waited longest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub expires: Timestamp,
    pub since: Timestamp,
}

/// A request to roll.
#[derive(Debug, Clone)]
pub struct Ticket {
    pub rank: Rank,
    /// The contents whose record of failures counts against it.
    pub onto: Vec<(SourceId, Digest)>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Admission {
    Granted,
    Queued,
    /// With the source and the workloads that failed, in words.
    HeldBack(String),
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Seat {
    pub place: Place,
    pub outcome: Option<Outcome>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Place {
    #[default]
    None,
    Waiting(Rank),
    HeldBack,
    Holding,
}

/// How a workload's rollout onto the present contents ended.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Outcome {
    pub failed: bool,
    pub onto: Vec<(SourceId, Digest)>,
}

/// One content of one source, with its namespace.
type Content = (Arc<str>, SourceId, Digest);

#[derive(Default)]
struct Tally {
    failed: BTreeSet<WorkloadId>,
    landed: usize,
}

pub struct Gate {
    limits: Limits,
    /// The workloads that have yet to report since the start, by namespace.
    unseen: BTreeMap<Arc<str>, BTreeSet<WorkloadId>>,
    seats: BTreeMap<WorkloadId, Seat>,
    line: Line,
    held_back: BTreeSet<WorkloadId>,
    tallies: BTreeMap<Content, Tally>,
}

impl Gate {
    pub fn new(limits: Limits) -> Self {
        let (unseen, seats, line, held_back, tallies) = Default::default();
        Self { limits, unseen, seats, line, held_back, tallies }
    }

    /// Names the workloads that must report before any of their namespace is admitted, and whether each may be rolling.
    pub fn expect(&mut self, workloads: impl Iterator<Item = (WorkloadId, bool)>) {
        for (id, may_be_rolling) in workloads {
            if may_be_rolling {
                self.seat(&id, Seat { place: Place::Holding, outcome: None });
            }
            self.unseen.entry(id.key.namespace.clone()).or_default().insert(id);
        }
    }

    /// How many rollouts are in progress.
    pub fn in_progress(&self) -> usize {
        self.line.holding()
    }

    /// Answers a ticket. A workload that is admitted holds its place until it reports another seat.
    pub fn admit(&mut self, id: &WorkloadId, ticket: &Ticket) -> Admission {
        if let Some(failures) = ticket.onto.iter().find_map(|(source, digest)| self.failures(id, source, *digest)) {
            return Admission::HeldBack(failures);
        }
        let seat = self.seats.get(id).cloned().unwrap_or_default();
        let needs_no_turn = seat.place == Place::Holding || self.limits.max_rollouts == 0;
        if !(needs_no_turn && self.is_open(&id.key.namespace)) {
            self.seat(id, Seat { place: Place::Waiting(ticket.rank), ..seat.clone() });
            if !self.due().contains(id) {
                return Admission::Queued;
            }
        }
        self.seat(id, Seat { place: Place::Holding, ..seat });
        Admission::Granted
    }

    /// Takes note of a workload's seat, and returns the workloads whose turn may have come.
    pub fn report(&mut self, id: &WorkloadId, seat: Seat) -> Vec<WorkloadId> {
        let opened =
            self.unseen.get_mut(&id.key.namespace).is_some_and(|unseen| unseen.remove(id) && unseen.is_empty());
        if opened {
            self.unseen.remove(&id.key.namespace);
        }
        let old = self.seat(id, seat.clone());
        let mut woken = Vec::new();
        if opened || (self.limits.max_rollouts > 0 && old.place != seat.place) {
            woken.extend(self.next());
        }
        if opened || old.outcome != seat.outcome {
            woken.extend(self.held_back.iter().cloned());
        }
        woken
    }

    /// For a workload whose reconcile has failed. It leaves the queue, and holds a place only if it is rolling.
    pub fn stand_aside(&mut self, id: &WorkloadId, is_rolling: bool) -> Vec<WorkloadId> {
        let outcome = self.seats.get(id).and_then(|seat| seat.outcome.clone());
        self.report(id, Seat { place: if is_rolling { Place::Holding } else { Place::None }, outcome })
    }

    /// The workloads whose turn it is. An admission can change that, as it counts against its namespace.
    pub fn due(&self) -> Vec<WorkloadId> {
        if self.limits.max_rollouts == 0 { Vec::new() } else { self.next() }
    }

    fn is_open(&self, namespace: &str) -> bool {
        !self.unseen.contains_key(namespace)
    }

    fn next(&self) -> Vec<WorkloadId> {
        let free = match self.limits.max_rollouts {
            0 => usize::MAX,
            cap => cap.saturating_sub(self.line.holding()),
        };
        self.line.next(free, |namespace| self.is_open(namespace))
    }

    fn failures(&self, id: &WorkloadId, source: &SourceId, digest: Digest) -> Option<String> {
        let Tally { failed, landed } = self.tallies.get(&(id.key.namespace.clone(), source.clone(), digest))?;
        let is_bad = self.limits.max_failures > 0 && failed.len() >= self.limits.max_failures && failed.len() > *landed;
        let names: Vec<String> =
            failed.iter().take(3).map(|id| format!("{} {}", id.kind.name(), id.key.name)).collect();
        is_bad.then(|| format!("{source} failed ({})", names.join(", ")))
    }

    /// Replaces a workload's seat, and returns the old one.
    fn seat(&mut self, id: &WorkloadId, seat: Seat) -> Seat {
        let old = self.seats.remove(id).unwrap_or_default();
        self.line.change(id, old.place, seat.place);
        self.unseat(id, &old);
        self.enter(id, &seat);
        if seat != Seat::default() {
            self.seats.insert(id.clone(), seat);
        }
        old
    }

    fn enter(&mut self, id: &WorkloadId, seat: &Seat) {
        if seat.place == Place::HeldBack {
            self.held_back.insert(id.clone());
        }
        for (content, failed) in verdicts(id, seat) {
            let tally = self.tallies.entry(content).or_default();
            if failed {
                tally.failed.insert(id.clone());
            } else {
                tally.landed += 1;
            }
        }
    }

    fn unseat(&mut self, id: &WorkloadId, seat: &Seat) {
        self.held_back.remove(id);
        for (content, failed) in verdicts(id, seat) {
            let Some(tally) = self.tallies.get_mut(&content) else { continue };
            if failed {
                tally.failed.remove(id);
            } else {
                tally.landed = tally.landed.saturating_sub(1);
            }
            if tally.failed.is_empty() && tally.landed == 0 {
                self.tallies.remove(&content);
            }
        }
    }
}

/// The contents that a seat speaks of, and whether the rollout onto them failed.
fn verdicts(id: &WorkloadId, seat: &Seat) -> impl Iterator<Item = (Content, bool)> {
    seat.outcome.iter().flat_map(|outcome| {
        outcome
            .onto
            .iter()
            .map(|(source, digest)| ((id.key.namespace.clone(), source.clone(), *digest), outcome.failed))
    })
}

//! What has passed through the proxy, and whether the fault is due. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{
    call::{Call, Nature},
    refusal::Refusal,
    throttling::Throttling,
};
use crate::{
    fault::{Fault, Kind, Place},
    normal::without_times,
};

/// Each failure in a row doubles a controller's back-off.
const MOST_READS_STRUCK: usize = 6;
/// kms-hsm's agents repeat their report to show that they are alive.
const HEARTBEAT: &str = "patch:keyringreports";

#[derive(Debug, Clone, Default)]
pub struct Journal {
    /// The labels of the writes that were made. One that lost a race is not among them, as it may not be in the next run.
    pub writes: Vec<String>,
    /// Every write that was attempted, and what came of it.
    pub attempts: Vec<String>,
    pub reads: BTreeSet<String>,
    /// The labels of the calls that the fault struck.
    pub struck: Vec<String>,
    /// The labels of the controller's writes that had no precondition, so that only the Lease guards them.
    pub unconditional: Vec<String>,
    pub refusal: Option<Refusal>,
    pub throttling: Option<Throttling>,
    pub watch_events: usize,
    pub spared: bool,
    /// How many writes there were at the last strike.
    struck_after: usize,
    /// By caller, the last report.
    reports: BTreeMap<usize, String>,
}

impl Journal {
    pub fn has_watches(&self) -> bool {
        self.reads.iter().any(|label| label.starts_with("watch:"))
    }

    /// Whether this write counts: it is no heartbeat, and does not merely set the scene.
    pub fn counts(&self, call: &Call, caller: usize, body: &[u8]) -> bool {
        let repeats = call.label == HEARTBEAT && self.reports.get(&caller) == Some(&report(body));
        !repeats && !self.spared
    }

    pub fn note_write(&mut self, call: &Call, caller: usize, body: &[u8], status: u16) {
        if self.counts(call, caller, body) {
            self.writes.extend((status != 409).then(|| call.label.clone()));
            self.attempts.push(format!("{} {status}", call.label));
        }
        if call.label == HEARTBEAT && status < 300 {
            self.reports.insert(caller, report(body));
        }
    }

    /// The fault, if it strikes this call.
    ///
    /// A write is struck once. A kind of read is struck again after each further write: its first use may only fill a
    /// cache, and a later one be the evidence for a release.
    pub fn strike(&mut self, fault: &Fault, call: &Call, caller: usize) -> Option<Kind> {
        let is_due = match &fault.place {
            Place::Write(number) => {
                let can_strike = match fault.kind {
                    Kind::RewoundWatch => self.watch_events > 0,
                    Kind::DelayedWatch | Kind::Watch410 => self.has_watches(),
                    // The later callers are agents, which elect nobody.
                    Kind::FrozenLeader => caller == 0,
                    Kind::RefusedWrites | Kind::Throttled => call.concerns_objects(),
                    Kind::UndoneWrite => call.is_patch(),
                    _ => true,
                };
                call.nature == Nature::Write && self.struck.is_empty() && self.writes.len() + 1 >= *number && can_strike
            }
            Place::Read(label) => {
                let most = if fault.kind == Kind::HungRead || fault.kind.lasts() { 1 } else { MOST_READS_STRUCK };
                let is_fresh = self.struck.is_empty() || self.writes.len() > self.struck_after;
                call.label == *label && is_fresh && self.struck.len() < most
            }
        };
        (is_due && !self.spared).then(|| {
            self.struck.push(call.label.clone());
            self.attempts.push(format!("{} is struck by {}", call.label, fault.kind));
            self.struck_after = self.writes.len();
            fault.kind
        })
    }
}

fn report(body: &[u8]) -> String {
    without_times(&serde_json::from_slice::<Value>(body).unwrap_or_default().to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn call(nature: Nature, label: &str) -> Call {
        Call { nature, label: label.to_owned() }
    }

    #[test]
    fn a_write_is_struck_once_and_lost_races_do_not_move_it() {
        let (fault, write) =
            (Fault { kind: Kind::KillAfter, place: Place::Write(2), seed: 0 }, call(Nature::Write, "w"));
        let mut journal = Journal::default();
        let struck = [409, 200, 200, 200].map(|status| {
            let struck = journal.strike(&fault, &write, 0).is_some();
            journal.note_write(&write, 0, b"", status);
            struck
        });
        assert_eq!(struck, [false, false, true, false]);
    }

    #[test]
    fn a_read_is_struck_again_only_after_a_write() {
        let fault = Fault { kind: Kind::Read500, place: Place::Read("list:pods".to_owned()), seed: 0 };
        let (mut journal, read) = (Journal::default(), call(Nature::Read, "list:pods"));
        assert!(journal.strike(&fault, &call(Nature::Read, "list:jobs"), 0).is_none());
        assert!(journal.strike(&fault, &read, 0).is_some() && journal.strike(&fault, &read, 0).is_none());
        journal.note_write(&call(Nature::Write, "w"), 0, b"", 200);
        assert!(journal.strike(&fault, &read, 0).is_some());
    }

    #[test]
    fn a_report_counts_only_if_it_says_something_new() {
        let (mut journal, report) = (Journal::default(), call(Nature::Write, HEARTBEAT));
        journal.note_write(&report, 1, br#"{"at": "2026-01-01T00:00:00Z", "epoch": 1}"#, 200);
        assert!(!journal.counts(&report, 1, br#"{"at": "2026-01-01T00:00:15.5Z", "epoch": 1}"#));
        assert!(journal.counts(&report, 1, br#"{"at": "2026-01-01T00:00:15.5Z", "epoch": 2}"#));
    }
}

//! What has passed through the proxy, and whether the fault is due. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{
    call::{Call, CallClass},
    refusal::Refusal,
    throttling::Throttling,
};
use crate::{
    fault::{Fault, InjectionPoint, Kind},
    normal::without_times,
};

/// How often a read fault is injected in one run. Each failure in a row doubles a controller's back-off.
const MOST_READ_FAULTS: usize = 6;
/// kms-hsm's agents repeat their report to show that they are alive.
const HEARTBEAT: &str = "patch:keyringreports";

#[derive(Debug, Clone, Default)]
pub struct Journal {
    /// The labels of the writes that were made. One that lost a race is not among them, as it may not be in the next
    /// run.
    pub writes: Vec<String>,
    /// Every write that was attempted, and what came of it.
    pub attempts: Vec<String>,
    pub reads: BTreeSet<String>,
    /// The labels of the calls into which the fault was injected.
    pub injected: Vec<String>,
    /// The labels of the controller's writes that had no precondition, so that only the Lease guards them.
    pub unconditional: Vec<String>,
    pub refusal: Option<Refusal>,
    pub throttling: Option<Throttling>,
    pub watch_events: usize,
    pub faults_suspended: bool,
    /// How many writes there were at the last injection.
    injected_after: usize,
    /// By caller, the last report.
    reports: BTreeMap<usize, String>,
}

impl Journal {
    pub fn has_watches(&self) -> bool {
        self.reads.iter().any(|label| label.starts_with("watch:"))
    }

    /// Whether this write counts: it is no heartbeat, and no part of the test's setup.
    pub fn counts(&self, call: &Call, caller: usize, body: &[u8]) -> bool {
        let repeats = call.label == HEARTBEAT && self.reports.get(&caller) == Some(&report(body));
        !repeats && !self.faults_suspended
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

    /// Records and returns the fault, if it is to be injected into this call.
    ///
    /// A write fault is injected once. A read fault is injected again after each further write: the first such read may
    /// only fill a cache, and a later one be the evidence for a release.
    pub fn inject(&mut self, fault: &Fault, call: &Call, caller: usize) -> Option<Kind> {
        let is_due = match &fault.point {
            InjectionPoint::Write(number) => {
                let can_inject = match fault.kind {
                    Kind::RewoundWatch => self.watch_events > 0,
                    Kind::DelayedWatch | Kind::Watch410 => self.has_watches(),
                    // The later callers are agents, which have no leader election.
                    Kind::FrozenLeader => caller == 0,
                    Kind::RefusedWrites | Kind::Throttled => call.concerns_objects(),
                    Kind::UndoneWrite => call.is_patch(),
                    _ => true,
                };
                call.class == CallClass::Write
                    && self.injected.is_empty()
                    && self.writes.len() + 1 >= *number
                    && can_inject
            }
            InjectionPoint::Read(label) => {
                let most = if fault.kind == Kind::HungRead || fault.kind.lasts() { 1 } else { MOST_READ_FAULTS };
                let is_fresh = self.injected.is_empty() || self.writes.len() > self.injected_after;
                call.label == *label && is_fresh && self.injected.len() < most
            }
        };
        (is_due && !self.faults_suspended).then(|| {
            self.injected.push(call.label.clone());
            self.attempts.push(format!("{} gets the fault {}", call.label, fault.kind));
            self.injected_after = self.writes.len();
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

    fn call(class: CallClass, label: &str) -> Call {
        Call { class, label: label.to_owned() }
    }

    #[test]
    fn a_write_fault_is_injected_once_and_lost_races_do_not_move_it() {
        let (fault, write) =
            (Fault { kind: Kind::KillAfter, point: InjectionPoint::Write(2), seed: 0 }, call(CallClass::Write, "w"));
        let mut journal = Journal::default();
        let injected = [409, 200, 200, 200].map(|status| {
            let injected = journal.inject(&fault, &write, 0).is_some();
            journal.note_write(&write, 0, b"", status);
            injected
        });
        assert_eq!(injected, [false, false, true, false]);
    }

    #[test]
    fn a_read_fault_is_injected_again_only_after_a_write() {
        let fault = Fault { kind: Kind::Read500, point: InjectionPoint::Read("list:pods".to_owned()), seed: 0 };
        let (mut journal, read) = (Journal::default(), call(CallClass::Read, "list:pods"));
        assert!(journal.inject(&fault, &call(CallClass::Read, "list:jobs"), 0).is_none());
        assert!(journal.inject(&fault, &read, 0).is_some() && journal.inject(&fault, &read, 0).is_none());
        journal.note_write(&call(CallClass::Write, "w"), 0, b"", 200);
        assert!(journal.inject(&fault, &read, 0).is_some());
    }

    #[test]
    fn a_report_counts_only_if_it_says_something_new() {
        let (mut journal, report) = (Journal::default(), call(CallClass::Write, HEARTBEAT));
        journal.note_write(&report, 1, br#"{"at": "2026-01-01T00:00:00Z", "epoch": 1}"#, 200);
        assert!(!journal.counts(&report, 1, br#"{"at": "2026-01-01T00:00:15.5Z", "epoch": 1}"#));
        assert!(journal.counts(&report, 1, br#"{"at": "2026-01-01T00:00:15.5Z", "epoch": 2}"#));
    }
}

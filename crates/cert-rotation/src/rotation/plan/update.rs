//! Turns a decision into the record to store, whether to write that, and what to report.

use std::{sync::Arc, time::Duration};

use handover_common::conditions::Because;
use jiff::Timestamp;

use super::{
    history,
    planner::{Planner, TimedFinding, after},
    roll::{self, RollAction},
    slot,
};
use crate::{
    api::{
        Finding, Reason, Report, State,
        record::{Pending, Record},
    },
    limiter::SlotStatus,
    material::Digest,
    rotation::memory::Step,
};

/// What is ordinary for a moment is worth an Event only when it lasts this long.
const BRIEF: Duration = Duration::from_secs(30);

pub enum Decision {
    /// None is owed, or a source is unusable.
    NoRoll(TimedFinding),
    /// One is owed, and blocked.
    Wait(TimedFinding, Pending),
    Roll,
}

#[derive(Debug)]
pub struct Update {
    /// The record to go by from now on. `None` for a workload that has none and follows nothing.
    pub record: Option<Arc<Record>>,
    pub write: RecordWrite,
    /// Made in the same patch as the record, so that the two cannot disagree.
    pub roll: Option<RollAction>,
    pub report: Report,
    pub slot: SlotStatus,
    /// When to reconcile again, if nothing changes first.
    pub wake: Option<Timestamp>,
}

/// Whether the record is written to the workload. It is kept in memory in any case.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RecordWrite {
    /// The stored one will do, or something keeps erasing it.
    Skip,
    /// Its last write failed, and the back-off has not ended.
    Postpone,
    Send,
    /// The roll is patched without it.
    LeaveOut,
}

pub fn build(planner: &Planner<'_>, decision: Decision) -> Update {
    let (snapshot, now) = (planner.snapshot, planner.now);
    let mut record = planner.record.clone();
    record.pending = None;
    let mut action = None;
    let timed = match decision {
        Decision::NoRoll(timed) => timed,
        Decision::Wait(blocker, pending) => {
            record.pending = Some(pending);
            blocker
        }
        Decision::Roll => {
            let (recorded, made) = roll::roll(planner);
            (record.roll, record.resumed, action) = (Some(recorded), None, Some(made));
            if snapshot.pods.is_empty() {
                // We will not see the assumed pod go, so we assume that too.
                record.sources.iter_mut().for_each(|history| history::mark_all_current(history, &[]));
            }
            let stalls_at = after(now, snapshot.intervals.rollout_timeout);
            TimedFinding::new(Reason::Rollout, "the rollout has begun").until(stalls_at)
        }
    };

    let reason = timed.finding.reason;
    if reason.state() != State::Waiting {
        record.request.clone_from(&planner.policy.request);
    }
    if let Some(roll) = record.roll.as_mut().filter(|_| reason.state() == State::Current) {
        roll.completed = true;
    }
    record.finding = reason.is_recorded().then_some(reason);
    let (slot, slot_until) = slot::status(planner, &timed, record.pending, action.is_some());
    let quiet_until = quiet_until(planner, reason, record.pending);
    let mut report = report(planner, timed.finding, quiet_until.is_none());
    if let Some(failure) = snapshot.memory.failure(Step::Roll).filter(|_| reason == Reason::Queued) {
        // It queues only to try again.
        (report.finding.reason, report.event_key) = (failure, None);
    }
    // A certificate's expiry changes its verdict.
    let expiries =
        planner.sources.iter().filter_map(|source| Some(after(source.leaf()?.expires, Duration::from_secs(1))));
    let wakes = [timed.until, slot_until, quiet_until].into_iter().flatten().chain(expiries);
    let (record, write) = record_write(planner, record, action.is_some());
    Update { record, write, roll: action, report, slot, wake: wakes.filter(|wake| *wake > now).min() }
}

fn record_write(planner: &Planner<'_>, mut record: Record, rolls: bool) -> (Option<Arc<Record>>, RecordWrite) {
    let (snapshot, workload, memory) = (planner.snapshot, planner.workload, &planner.snapshot.memory);
    if !workload.annotated && record.sources.is_empty() {
        return (None, RecordWrite::Skip);
    }
    if let Some(stored) = workload.record.as_ref().filter(|stored| !record.supersedes(stored)) {
        // The cache and the memory share one copy where they can.
        return (Some(if **stored == record { stored.clone() } else { Arc::new(record) }), RecordWrite::Skip);
    }
    record.serial = record.serial.saturating_add(1);
    let write = if rolls {
        // A policy may forbid the annotation, or the others may leave it no room. The roll matters more.
        if snapshot.refusal.is_some() { RecordWrite::LeaveOut } else { RecordWrite::Send }
    } else if memory.is_erased_from(workload) && memory.restores_paused_for(snapshot.instant).is_some() {
        RecordWrite::Skip
    } else if memory.backs_off(Step::Record, snapshot.instant).is_some() {
        RecordWrite::Postpone
    } else {
        RecordWrite::Send
    };
    (Some(Arc::new(record)), write)
}

/// Until when this reason is too ordinary for an Event.
fn quiet_until(planner: &Planner<'_>, reason: Reason, pending: Option<Pending>) -> Option<Timestamp> {
    let since = match reason {
        Reason::Settling | Reason::Queued | Reason::AwaitingStatus => pending?.since,
        Reason::PodsNotFound => planner.snapshot.active_at,
        _ => return None,
    };
    Some(after(since, BRIEF)).filter(|until| planner.now < *until)
}

/// For a roll that waits after a failure. That has had its Event.
pub fn failure_report(planner: &Planner<'_>, reason: Reason) -> Report {
    report(planner, reason.because("a roll is due, and its last patch failed"), false)
}

fn report(planner: &Planner<'_>, finding: Finding, is_worth_an_event: bool) -> Report {
    let Finding { reason, message } = &finding;
    // Counts and times in a message are no news. Another fault in a source is.
    let detail = if [Reason::Rejected, Reason::SourceMissing].contains(reason) { message.as_str() } else { "" };
    let event_key = is_worth_an_event.then(|| Digest::of([format!("{reason:?} {} {detail}", planner.record.changes)]));
    let (pods, states) = (planner.snapshot.pods.len(), &planner.states);
    let old_pods = states.pods.iter().filter(|(pod, state)| planner.is_in_doubt(pod, *state)).count().min(pods);
    let sources = states.sources.iter().filter_map(|source| source.report(planner.now)).collect();
    Report { finding, event_key, pods, old_pods, sources }
}

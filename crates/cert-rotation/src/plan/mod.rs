//! Decides what to do about one workload. No I/O, and the time is an argument.
//!
//! A roll is owed while some pod started with a content that we saw change, and no rollout is replacing it. That is a
//! statement about pods, not about events, so nothing is lost by a restart and nothing is repeated after one.

mod action;
mod census;
mod history;
mod holds;
mod report;
mod rollout;
mod seat;
mod snapshot;
mod standing;
#[cfg(any(test, feature = "fuzz"))]
pub mod tests;

use std::time::Duration;

use jiff::Timestamp;

use self::census::Census;
pub use self::{
    action::{Action, Method},
    report::{Reason, Report, SourceReport, State},
    snapshot::{Pace, Served, Snapshot, Source},
};
use crate::{
    gate::Seat,
    record::{Record, Roll},
    workload::Pod,
};

/// How often we stamp for one change while something keeps taking the stamp off.
const MOST_TRIES: u8 = 3;
/// A stamp that goes sooner than this was taken by a controller, which may let go. Later, by a person, who meant it.
const REVERT_REFLEX: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub struct Plan {
    /// The record that the workload should carry.
    pub record: Record,
    /// Made in the same write as the record, so that the two cannot disagree.
    pub roll: Option<Action>,
    pub report: Report,
    pub seat: Seat,
    /// When to look again, if nothing changes first.
    pub wake: Option<Timestamp>,
}

/// A reason, in words, and when it may cease to apply.
struct Finding {
    reason: Reason,
    message: String,
    until: Option<Timestamp>,
}

impl Finding {
    fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), until: None }
    }

    fn until(self, until: impl Into<Option<Timestamp>>) -> Self {
        Self { until: until.into(), ..self }
    }
}

/// A snapshot with its histories up to date.
struct Case<'a> {
    snapshot: &'a Snapshot<'a>,
    record: &'a Record,
    census: Census<'a>,
    now: Timestamp,
}

pub fn plan(snapshot: &Snapshot<'_>, now: Timestamp) -> Plan {
    let pods = pods_to_reckon_with(snapshot);
    let (updated, changed) = updated_record(snapshot, &pods, now);
    let case =
        Case { snapshot, record: &updated, census: Census::take(snapshot.sources, &updated.sources, &pods), now };

    let mut record = updated.clone();
    let mut action = None;
    record.pending = None;
    let finding = if let Some(unusable) = case.unusable_source() {
        unusable
    } else if !case.owes_roll() {
        case.standing()
    } else if let Some(hold) = case.hold(case.pending(changed)) {
        record.pending = Some(case.pending(changed));
        hold
    } else {
        let (roll, made) = case.make_roll(case.pending(changed));
        (record.roll, record.resumed, action) = (Some(roll), None, Some(made));
        if snapshot.pods.is_empty() {
            // We will not see the supposed pod go, so we suppose that too.
            record.sources.iter_mut().for_each(|history| history::forget_the_past(history, &[]));
        }
        Finding::new(Reason::Rollout, "the rollout has begun").until(after(now, snapshot.pace.rollout_timeout))
    };

    if finding.reason.state() != State::Waiting {
        record.request.clone_from(&snapshot.policy.request);
    }
    if let Some(roll) = record.roll.as_mut().filter(|_| finding.reason.state() == State::Current) {
        roll.landed = true;
    }
    record.finding = finding.reason.is_finding().then_some(finding.reason);
    let (seat, seat_until) = case.seat(&finding, record.pending, action.is_some());
    let finding_until = finding.until;
    let (report, quiet_until) = case.report(finding, record.pending);
    // A certificate's expiry changes its verdict.
    let expiries =
        snapshot.sources.iter().filter_map(|source| Some(after(source.leaf()?.expires, Duration::from_secs(1))));
    let wakes = [finding_until, seat_until, quiet_until].into_iter().flatten().chain(expiries);
    Plan { record, roll: action, report, seat, wake: wakes.filter(|wake| *wake > now).min() }
}

/// The pods that we see or, where we see none and cannot tell that there are none, one as old as the record.
fn pods_to_reckon_with(snapshot: &Snapshot<'_>) -> Vec<Pod> {
    let progress = snapshot.progress;
    if snapshot.pods.is_empty() {
        let may_have_pods = progress.observed.map_or(progress.desired, |_| progress.replicas) > 0;
        let histories = snapshot.record.into_iter().flat_map(|record| &record.sources);
        let first_look = histories.filter_map(|history| Some(history.eras.first()?.since)).max();
        return first_look.filter(|_| may_have_pods).map(Pod::supposed).into_iter().collect();
    }
    // A pod of the present template that seems to lack a source was rewritten by a webhook; no rollout would help.
    let all_are_updated = progress.observed != Some(false) && progress.updated >= progress.replicas;
    let reckon =
        |pod: &Pod| Pod { uses: pod.uses.clone().filter(|_| pod.deleted.is_some() || !all_are_updated), ..*pod };
    snapshot.pods.iter().map(reckon).collect()
}

/// The record with its histories up to date, and whether a content has changed.
fn updated_record(snapshot: &Snapshot<'_>, pods: &[Pod], now: Timestamp) -> (Record, bool) {
    let mut record = snapshot.record.cloned().unwrap_or_default();
    record.correct_future_times(now);
    let (histories, changes): (Vec<_>, Vec<bool>) =
        snapshot.sources.iter().map(|source| history::update(snapshot, &record, source, pods, now)).unzip();
    record.key_secret = histories.iter().any(|history| history.key.is_some()).then(|| snapshot.key_secret.into());
    record.served_by = Some(snapshot.key_secret.into());
    record.sources = histories;
    if let Some(roll) = record.roll.as_mut().filter(|_| snapshot.undone) {
        roll.tries = MOST_TRIES;
    }
    if record.finding.is_some_and(Reason::is_obstacle) && snapshot.progress.obstacle.is_none() {
        record.resumed = Some(now);
    }
    let changed = changes.contains(&true);
    if changed {
        (record.changes, record.finding) = (record.changes.wrapping_add(1), None);
    }
    (record, changed)
}

impl Case<'_> {
    fn is_requested(&self) -> bool {
        self.snapshot.policy.request.is_some() && self.snapshot.policy.request != self.record.request
    }

    fn owes_roll(&self) -> bool {
        if self.is_requested() {
            return self.census.staying().any(|(pod, standing)| self.is_in_doubt(pod, standing));
        }
        let may_retry =
            |roll: &Roll| self.is_reverted() && roll.tries < MOST_TRIES && self.now < after(roll.at, REVERT_REFLEX);
        self.census.changed().next().is_some() && self.roll().is_none_or(may_retry) && !self.is_covered()
    }
}

/// Times and spans come from annotations, so the sum must not overflow.
fn after(time: Timestamp, span: Duration) -> Timestamp {
    time.checked_add(span).unwrap_or(Timestamp::MAX)
}

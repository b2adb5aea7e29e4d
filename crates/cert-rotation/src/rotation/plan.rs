//! Decides whether a workload rolls. No I/O, and the time is an argument.
//!
//! **A roll is owed while some pod started with a content that we saw change, and no rollout is replacing it.** That is
//! a statement about pods, not about events, so nothing is lost by a restart and nothing is repeated after one.
//!
//! # Why does a workload not roll?
//!
//! [`plan`] checks these in order, and the first that applies is the answer. Each is a function of this file.
//!
//! | Check | It does not roll, because | Reason |
//! |---|---|---|
//! | [`not_opted_in`] | it has no opt-in, is being deleted, or is in an ignored namespace | none |
//! | [`watch_down`] | a watch that it needs is down | `NotWatched`, `Throttled` |
//! | [`cache_behind`] | the cache does not show our last write yet | unchanged |
//! | [`read_backoff`] | a source, or the key of our digests, could not be read | `SourceUnreadable`, `Throttled` |
//! | [`other_release`] | another release serves it, or may | `OtherRelease`, `Throttled` |
//! | [`rejected_source`] | a source has broken, expired or temporary material | `Rejected` |
//! | [`missing_source`] | a source that the pods need does not exist | `SourceMissing` |
//! | [`early_source`] | a certificate is not valid yet | `NotYetValid` |
//! | not [`owes_roll`] | it follows no source, or not the one that changed | `NothingFollowed`, or it stays current |
//! | | the source changed before we first read it | `StartedBeforeLastWrite`, `PredatesCertificate` |
//! | | we have rolled already, or another rollout will do | `Rollout`, `OtherRollout`, `Stalled`, `StampReverted` |
//! | | we have rolled, and its strategy keeps the old pods | `OnDelete`, `Partition`, `RolloutPaused` |
//! | [`self_reload`] | the pods may still reload by themselves | `SelfReload` |
//! | [`paused`] | it is paused by annotation | `Paused` |
//! | [`window`] | its maintenance window is shut | `Window` |
//! | [`settling`] | its delay, or the settling time, has not passed | `Delay`, `Settling` |
//! | [`late_status`] | its own controller has yet to report | `AwaitingStatus` |
//! | [`roll_backoff`] | our last patch failed | `WriteRefused`, `WriteFailed`, `Throttled` |
//! | [`stale_source_read`] | its sources must first be read again | none: it takes a moment |
//! | [`change_dated_ahead`] | the change is dated up to a second ahead | unchanged |
//! | [`limiter`] | all slots are taken, or may be: we are still reading its namespace after a start | `Queued` |
//! | | others failed on this content | `HeldBack` |

mod history;
mod planner;
mod pod_states;
mod progress;
mod roll;
mod slot;
#[cfg(test)]
mod tests;
mod update;

use std::time::{Duration, Instant};

use handover_runtime::{process::Next, whole_second};
use jiff::Timestamp;

use self::{
    planner::{MOST_TRIES, Planner, TimedFinding, after},
    pod_states::PodStates,
    update::Decision,
};
pub use self::{
    roll::{Method, RollAction},
    update::{RecordWrite, Update},
};
use super::{
    Snapshot,
    memory::Step,
    snapshot::{Evidence, OtherRelease},
};
use crate::{
    api::{
        Reason, Report, Workload,
        annotations::PREFIX,
        record::{Pending, Roll},
    },
    cluster::releases::Liveness,
    limiter::{Admission, SlotRequest},
    material::Verdict,
};

/// A watch that comes back causes no reconcile, so the workloads that need it are reconciled at least this often.
const WHILE_UNWATCHED: Next = Next::Waiting(Duration::from_secs(15));
/// A stamp that goes sooner than this was removed by a controller, which may stop. Later, by a person, who meant it.
const AUTOMATIC_REVERT: Duration = Duration::from_secs(60);
const RELOAD_PROBE_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub enum Plan {
    /// Add this to the snapshot, and plan again.
    Gather(Evidence),
    /// Ask the limiter, and plan again. No [`Update`] has been built yet, so only the checks are repeated.
    RequestSlot(SlotRequest),
    /// Do and report nothing for now.
    Requeue(Next),
    /// We cannot see, read or write. Say so, on top of `report` or the last one, and leave the limiter's queue.
    Suspend { reason: Reason, report: Option<Report>, next: Next },
    /// Leave the workload to another release.
    StandBy { reason: Reason, next: Next },
    /// Drop its metrics and its slot.
    Forget { erase_record: bool, next: Next },
    /// Bring its record up to date, with a roll or without, and report on its pods.
    Update(Update),
}

pub fn plan(snapshot: &Snapshot<'_>, now: Timestamp) -> Plan {
    // Is it ours to decide on, and can we see it?
    let Some((workload, opt_in)) = snapshot.followed() else { return not_opted_in(snapshot) };
    let cannot_decide = watch_down(snapshot)
        .or_else(|| cache_behind(snapshot, workload))
        .or_else(|| read_backoff(snapshot))
        .or_else(|| other_release(snapshot));
    if let Some(plan) = cannot_decide {
        return plan;
    }

    let Some(sources) = &snapshot.sources else { return Plan::Gather(Evidence::Sources) };
    let pods = planner::pods_to_judge(snapshot, workload.progress);
    let (record, has_changed) = history::updated_record(snapshot, workload, sources, &pods, now);
    let states = PodStates::new(sources, &record.sources, &pods);
    let planner = &Planner { snapshot, workload, policy: &opt_in.policy, sources, record: &record, states, now };
    let decide = |decision| Plan::Update(update::build(planner, decision));

    // New pods would start with every source, so one that is unusable blocks the rolls for all.
    if let Some(blocker) = [rejected_source, missing_source, early_source].iter().find_map(|check| check(planner)) {
        return decide(Decision::NoRoll(blocker));
    }
    if !owes_roll(planner) {
        return decide(Decision::NoRoll(progress::progress(planner)));
    }

    // A roll is owed. Is it time?
    let pending = pending(planner, has_changed);
    let blocker = self_reload(planner, pending)
        .or_else(|| paused(planner))
        .or_else(|| window(planner))
        .or_else(|| settling(planner, pending))
        .or_else(|| late_status(planner, pending));
    if let Some(blocker) = blocker {
        return decide(Decision::Wait(blocker, pending));
    }

    // It is time. Can we write it, and is there room?
    roll_backoff(planner)
        .or_else(|| stale_source_read(planner))
        .or_else(|| change_dated_ahead(planner))
        .or_else(|| limiter(planner, pending))
        .unwrap_or_else(|| decide(Decision::Roll))
}

/// One that opted out loses its record, or opting in again would roll it for old changes. Its stamp stays: taking
/// that off would roll it.
fn not_opted_in(snapshot: &Snapshot<'_>) -> Plan {
    let (erase_record, next) = match snapshot.memory.backs_off(Step::Record, snapshot.instant) {
        // Another release may follow it under other flags.
        _ if snapshot.workload.is_none() || snapshot.is_anothers() => (false, Next::OnChange),
        _ if snapshot.watch_gap.is_some() => (false, WHILE_UNWATCHED),
        Some((wait, _)) => (false, Next::After(wait)),
        None => (true, Next::OnChange),
    };
    Plan::Forget { erase_record, next }
}

fn watch_down(snapshot: &Snapshot<'_>) -> Option<Plan> {
    snapshot.watch_gap.map(|reason| Plan::Suspend { reason, report: None, next: WHILE_UNWATCHED })
}

/// The watch event for our write causes the next reconcile.
fn cache_behind(snapshot: &Snapshot<'_>, workload: &Workload) -> Option<Plan> {
    (snapshot.memory.superseded.as_ref() == Some(&workload.version)).then_some(Plan::Requeue(Next::OnChange))
}

fn read_backoff(snapshot: &Snapshot<'_>) -> Option<Plan> {
    let (wait, reason) = snapshot.memory.backs_off(Step::Read, snapshot.instant)?;
    Some(Plan::Suspend { reason, report: None, next: Next::After(wait) })
}

/// The release that the record names serves the workload, for as long as it answers.
///
/// The record is written with a precondition, so two releases never both win it. A takeover from a release that is
/// only slow does no harm: that release reads the record, and stands by in turn.
fn other_release(snapshot: &Snapshot<'_>) -> Option<Plan> {
    snapshot.record.as_ref().filter(|record| record.release() != Some(snapshot.release))?;
    let stand_by = |reason, until: &Instant| {
        Some(Plan::StandBy { reason, next: Next::After(until.saturating_duration_since(snapshot.instant)) })
    };
    match &snapshot.other_release {
        None => Some(Plan::Gather(Evidence::OtherRelease)),
        Some(OtherRelease::Named(Liveness::Alive, until)) => stand_by(Reason::OtherRelease, until),
        // That we cannot ask is no proof of its absence.
        Some(OtherRelease::Named(Liveness::Unknown { is_throttled, .. }, until)) => {
            stand_by(if *is_throttled { Reason::Throttled } else { Reason::OtherRelease }, until)
        }
        Some(OtherRelease::Older(until)) if snapshot.instant <= *until => stand_by(Reason::OtherRelease, until),
        Some(OtherRelease::Named(Liveness::Silent, _) | OtherRelease::Older(_) | OtherRelease::Absent) => None,
    }
}

fn rejected_source(planner: &Planner<'_>) -> Option<TimedFinding> {
    planner.states.sources.iter().find_map(|source| {
        let Verdict::Rejected(cause, detail) = source.verdict(planner.now) else { return None };
        Some(TimedFinding::new(Reason::Rejected, format!("not rolling onto {} ({cause:?}): {detail}", source.id())))
    })
}

fn missing_source(planner: &Planner<'_>) -> Option<TimedFinding> {
    let id = planner.states.sources.iter().find(|source| source.is_missing())?.id();
    Some(TimedFinding::new(Reason::SourceMissing, format!("not rolling while {id} does not exist")))
}

fn early_source(planner: &Planner<'_>) -> Option<TimedFinding> {
    planner.states.sources.iter().find_map(|source| {
        let Verdict::NotYetValid(begins) = source.verdict(planner.now) else { return None };
        let message = format!("the certificate in {} is not valid before {begins}", source.id());
        Some(TimedFinding::new(Reason::NotYetValid, message).until(begins))
    })
}

/// Without a request, a pod that is only in doubt is no cause: adopting a workload must not restart it.
fn owes_roll(planner: &Planner<'_>) -> bool {
    if planner.is_requested() {
        return planner.states.staying().any(|(pod, state)| planner.is_in_doubt(pod, state));
    }
    let has_old_pods = planner.states.changed().next().is_some();
    // We roll once for a change, and a few times more only if a controller takes the stamp off.
    let may_retry = |roll: &Roll| {
        planner.is_reverted() && roll.tries < MOST_TRIES && planner.now < after(roll.at, AUTOMATIC_REVERT)
    };
    has_old_pods && planner.roll().is_none_or(may_retry) && !planner.is_being_replaced()
}

/// Since when the roll is owed, and when its delay or the settling time ends.
fn pending(planner: &Planner<'_>, has_changed: bool) -> Pending {
    let (intervals, earlier) = (planner.snapshot.intervals, planner.record.pending);
    let since = earlier.map_or(planner.now, |pending| pending.since);
    let settled = after(planner.now, intervals.settle).min(after(since, intervals.settle_max.max(intervals.settle)));
    let until = match (planner.policy.delay, earlier) {
        _ if planner.is_requested() => since,
        (Some(delay), _) => after(since, delay),
        // A later time is that of a delay which has since been removed.
        (None, Some(pending)) if !has_changed => pending.until.min(settled),
        (None, _) => settled,
    };
    Pending { since, until }
}

/// With `reload-timeout`, and only if a probe could show the reload.
fn self_reload(planner: &Planner<'_>, pending: Pending) -> Option<TimedFinding> {
    let deadline = after(pending.since, planner.policy.probe.as_ref()?.reload_timeout?);
    let can_be_seen = (planner.states.changed())
        .all(|state| state.old_pods().all(|pod| history::is_visible_to_a_probe(state.source, state.history, pod)));
    (planner.now < deadline && can_be_seen && !planner.is_requested()).then(|| {
        let message = format!("the pods have until {} to serve the new certificate", whole_second(deadline));
        TimedFinding::new(Reason::SelfReload, message).until(deadline.min(after(planner.now, RELOAD_PROBE_INTERVAL)))
    })
}

fn paused(planner: &Planner<'_>) -> Option<TimedFinding> {
    let message = || format!("a roll is due, and waits for {PREFIX}paused to be removed");
    planner.policy.paused.then(|| TimedFinding::new(Reason::Paused, message()))
}

/// A window is ignored if it would open too late: less than an hour before the certificate in use expires.
fn window(planner: &Planner<'_>) -> Option<TimedFinding> {
    let opens = planner.policy.windows.as_ref()?.next_open(planner.now);
    let expiring_from = planner.expiring_from();
    let Some(opens) = opens else {
        let blocker = TimedFinding::new(Reason::Window, "a roll is due, and waits because the window is invalid");
        return expiring_from.is_none_or(|from| planner.now < from).then(|| blocker.until(expiring_from));
    };
    let message = format!("a roll is due, and waits for the window that opens at {opens}");
    (planner.now < opens && expiring_from.is_none_or(|from| opens < from))
        .then(|| TimedFinding::new(Reason::Window, message).until(opens))
}

fn settling(planner: &Planner<'_>, pending: Pending) -> Option<TimedFinding> {
    let reason = if planner.policy.delay.is_some() { Reason::Delay } else { Reason::Settling };
    let message = || format!("a roll is due at {}", whole_second(pending.until));
    (planner.now < pending.until).then(|| TimedFinding::new(reason, message()).until(pending.until))
}

/// Another tool may have just begun a rollout that makes ours needless.
fn late_status(planner: &Planner<'_>, pending: Pending) -> Option<TimedFinding> {
    let until = planner.counts_in_doubt_until()?.min(after(pending.until, planner.snapshot.intervals.rollout_timeout));
    let message = "a roll is due, once the workload's own controller has reported";
    (planner.now < until).then(|| TimedFinding::new(Reason::AwaitingStatus, message).until(until))
}

fn roll_backoff(planner: &Planner<'_>) -> Option<Plan> {
    let (wait, reason) = planner.snapshot.memory.backs_off(Step::Roll, planner.snapshot.instant)?;
    Some(Plan::Suspend { reason, report: Some(update::failure_report(planner, reason)), next: Next::After(wait) })
}

/// A cached reading may trigger a roll, but only a recent one justifies it.
fn stale_source_read(planner: &Planner<'_>) -> Option<Plan> {
    let mut contents = planner.sources.iter().filter_map(|source| source.content.as_deref());
    let is_old = !planner.snapshot.is_reread && contents.any(|content| !content.is_recent(planner.now));
    is_old.then_some(Plan::Gather(Evidence::RecentSources))
}

/// A change with no time of its own is dated by our clock, up to a second late. New pods must start after that date.
fn change_dated_ahead(planner: &Planner<'_>) -> Option<Plan> {
    let wait = planner.record.last_change()?.duration_since(planner.snapshot.earliest_now).try_into().ok()?;
    Some(Plan::Requeue(Next::After(wait)))
}

/// `--max-failures` yields an hour before the certificate in use expires, and `--max-rollouts` 15 minutes before.
fn limiter(planner: &Planner<'_>, pending: Pending) -> Option<Plan> {
    let blocker = match &planner.snapshot.admission {
        _ if planner.is_urgent() => return None,
        None => return Some(Plan::RequestSlot(slot::request(planner, pending))),
        Some(Admission::Granted) => return None,
        Some(Admission::Queued) => {
            let message = "a roll is due, and waits for other rollouts to finish";
            TimedFinding::new(Reason::Queued, message).until(planner.urgent_from())
        }
        Some(Admission::HeldBack(failed)) => {
            let message = format!("held back, because the first rollouts onto {failed}; to go ahead, set {PREFIX}roll");
            TimedFinding::new(Reason::HeldBack, message).until(planner.expiring_from())
        }
    };
    Some(Plan::Update(update::build(planner, Decision::Wait(blocker, pending))))
}

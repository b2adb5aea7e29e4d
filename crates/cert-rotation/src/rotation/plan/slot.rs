//! What the limiter must know of a workload.

use jiff::Timestamp;

use super::planner::{Planner, TimedFinding};
use crate::{
    api::{Reason, State, record::Pending},
    limiter::{Outcome, Rank, Slot, SlotRequest, SlotStatus},
    material::Digest,
    rotation::Source,
    source::SourceId,
};

pub fn request(planner: &Planner<'_>, pending: Pending) -> SlotRequest {
    // Whoever asks for a roll has seen that others failed, and pods that are about to expire have nothing to lose.
    let heeds_failures = !planner.is_requested() && planner.expiring_from().is_none_or(|from| planner.now < from);
    let onto = planner.states.changed().filter(|_| heeds_failures).map(|source| source.id());
    SlotRequest { rank: rank(planner, pending), onto: contents(planner, onto) }
}

fn rank(planner: &Planner<'_>, pending: Pending) -> Rank {
    Rank { expires: planner.states.earliest_old_expiry().unwrap_or(Timestamp::MAX), since: pending.since }
}

/// Whether the workload has a slot or wants one, and when it gives up one that it has.
pub fn status(
    planner: &Planner<'_>,
    timed: &TimedFinding,
    pending: Option<Pending>,
    rolls_now: bool,
) -> (SlotStatus, Option<Timestamp>) {
    let reason = timed.finding.reason;
    let taken_until = if rolls_now { timed.until } else { keeps_slot_until(planner, reason) };
    let slot = match (taken_until, pending) {
        _ if planner.is_urgent() => Slot::None,
        (Some(_), _) => Slot::Taken,
        // Those that are about to be due count too, or many rolls at once would go in the order of their timers.
        (None, Some(pending)) if [Reason::Settling, Reason::Queued].contains(&reason) => {
            Slot::Waiting(rank(planner, pending))
        }
        _ if reason == Reason::HeldBack => Slot::HeldBack,
        _ => Slot::None,
    };
    let outcome = planner.roll().and_then(|roll| {
        let completed = roll.completed || reason.state() == State::Current;
        (completed || reason == Reason::Stalled)
            .then(|| Outcome { failed: !completed, onto: contents(planner, roll.sources.iter()) })
    });
    (SlotStatus { slot, outcome }, taken_until)
}

fn keeps_slot_until(planner: &Planner<'_>, reason: Reason) -> Option<Timestamp> {
    let (roll, progress) = (planner.record.roll.as_ref().filter(|roll| !roll.completed)?, planner.workload.progress);
    // A further change does not stop the rollout that is under way.
    let goes_on =
        reason.state() == State::Waiting && progress.updated < progress.replicas && progress.blocker.is_none();
    let until = planner.stalls_at(Some(roll)).min(planner.record.slot_deadline(roll));
    ((reason == Reason::Rollout || goes_on) && planner.now < until).then_some(until)
}

fn contents<'s>(planner: &Planner<'_>, ids: impl Iterator<Item = &'s SourceId>) -> Vec<(SourceId, Digest)> {
    // A pair's own digest, so that workloads which follow it in different scopes learn from each other.
    let digest = |source: &Source| source.material().and_then(|material| material.digest).or(source.digest());
    let find = |id: &SourceId| planner.sources.iter().find(|source| source.follow.id == *id);
    ids.filter_map(|id| Some((id.clone(), digest(find(id)?)?))).collect()
}

//! What the gate must know of a workload.

use jiff::Timestamp;

use super::{Case, Finding, Reason, Source, State, census::Tracked};
use crate::{
    gate::{Outcome, Place, Rank, Seat, Ticket},
    material::Digest,
    record::Pending,
    source::SourceId,
};

impl Case<'_> {
    pub(super) fn ticket(&self, pending: Pending) -> Ticket {
        let expires = self.census.changed().filter_map(Tracked::earliest_expiry).min().unwrap_or(Timestamp::MAX);
        // Whoever asks for a roll has seen that others failed, and pods that are about to expire have nothing to lose.
        let heeds_failures = !self.is_requested() && self.last_moment().is_none_or(|last| self.now < last);
        let onto = self.census.changed().filter(|_| heeds_failures).map(|tracked| tracked.id());
        Ticket { rank: Rank { expires, since: pending.since }, onto: self.contents(onto) }
    }

    /// The workload's seat, and when its place lapses.
    pub(super) fn seat(
        &self,
        finding: &Finding,
        pending: Option<Pending>,
        rolls_now: bool,
    ) -> (Seat, Option<Timestamp>) {
        let reason = finding.reason;
        let holds_until = if rolls_now { finding.until } else { self.holds_place_until(reason) };
        let place = match (holds_until, pending) {
            _ if self.is_urgent() => Place::None,
            (Some(_), _) => Place::Holding,
            // Those that are about to be due count too, or the order of a storm would be that of its timers.
            (None, Some(pending)) if [Reason::Settling, Reason::Queued].contains(&reason) => {
                Place::Waiting(self.ticket(pending).rank)
            }
            _ if reason == Reason::HeldBack => Place::HeldBack,
            _ => Place::None,
        };
        let outcome = self.roll().and_then(|roll| {
            let landed = roll.landed || reason.state() == State::Current;
            (landed || reason == Reason::Stalled)
                .then(|| Outcome { failed: !landed, onto: self.contents(roll.sources.iter()) })
        });
        (Seat { place, outcome }, holds_until)
    }

    fn holds_place_until(&self, reason: Reason) -> Option<Timestamp> {
        let (roll, progress) = (self.record.roll.as_ref().filter(|roll| !roll.landed)?, self.snapshot.progress);
        // A further change does not stop the rollout that is under way.
        let goes_on =
            reason.state() == State::Waiting && progress.updated < progress.replicas && progress.obstacle.is_none();
        let until = self.stalls_at(Some(roll)).min(self.record.longest_hold(roll));
        ((reason == Reason::Rollout || goes_on) && self.now < until).then_some(until)
    }

    fn contents<'s>(&self, ids: impl Iterator<Item = &'s SourceId>) -> Vec<(SourceId, Digest)> {
        // A pair's own digest, so that workloads which follow it in different scopes learn from each other.
        let digest = |source: &Source| source.material().and_then(|material| material.digest).or(source.digest());
        let find = |id: &SourceId| self.snapshot.sources.iter().find(|source| source.follow.id == *id);
        ids.filter_map(|id| Some((id.clone(), digest(find(id)?)?))).collect()
    }
}

//! Follows a rollout, ours or another tool's.

use std::time::Duration;

use jiff::Timestamp;

use super::{Case, Finding, Reason, after, census::Standing};
use crate::{
    record::Roll,
    workload::{Obstacle, Pod},
};

/// How long the workload's controller gets to report on a new spec, and its counts get to agree with the pods we see.
const STATUS_PATIENCE: Duration = Duration::from_secs(30);
const COUNT_PATIENCE: Duration = Duration::from_secs(5);

impl Case<'_> {
    /// Our last roll, if it was for the present content.
    pub(super) fn roll(&self) -> Option<&Roll> {
        self.record.roll.as_ref().filter(|roll| roll.changes == self.record.changes)
    }

    pub(super) fn is_reverted(&self) -> bool {
        self.roll().and_then(|roll| roll.stamp.as_deref()).is_some_and(|ours| Some(ours) != self.snapshot.stamp)
    }

    /// Whether a rollout that is under way will replace every old pod, whoever began it.
    ///
    /// The pods that have the present template are the newest ones, and a rollout keeps only those. Should that prove
    /// wrong, the look at its end finds it out.
    pub(super) fn is_covered(&self) -> bool {
        let progress = self.snapshot.progress;
        // While no pod is replaced by itself, a stamp restarts nothing and keeps the template true.
        let is_frozen = matches!(progress.obstacle, Some(Obstacle::OnDelete | Obstacle::Paused));
        let wants_stamp = is_frozen && self.snapshot.stamp != Some(&self.census.stamp());
        progress.updated < progress.replicas
            && self.census.newest_first().take(progress.updated).all(|standing| standing != Standing::Old)
            && !wants_stamp
            && !self.snapshot.policy.restart
    }

    /// Until when the counts in the workload's status, or the pods that we see, may simply be late.
    pub(super) fn counts_in_doubt_until(&self) -> Option<Timestamp> {
        let (progress, seen) = (self.snapshot.progress, self.pods_seen());
        let patience = match progress.observed? {
            true if progress.replicas == seen => return None,
            true if seen > 0 => COUNT_PATIENCE,
            _ => STATUS_PATIENCE,
        };
        Some(after(self.snapshot.active_at, patience))
    }

    fn pods_seen(&self) -> usize {
        self.snapshot.pods.iter().filter(|pod| pod.deleted.is_none()).count()
    }

    /// A pod that comes or goes is progress, and so is the end of an obstacle.
    pub(super) fn stalls_at(&self, roll: Option<&Roll>) -> Timestamp {
        let last_change = self.record.sources.iter().filter_map(|history| Some(history.eras.last()?.since)).max();
        let began = roll.map(|roll| roll.at).or(last_change).max(self.record.resumed);
        let steps = self.census.pods.iter().map(|(pod, _)| pod.deleted.unwrap_or(pod.created));
        let timeout = roll.map_or(self.snapshot.pace.rollout_timeout, |roll| roll.timeout.unsigned_abs());
        after(steps.chain(began).max().unwrap_or(self.now), timeout)
    }

    /// Whether a rollout has yet to replace this pod.
    fn is_behind(&self, pod: &Pod, standing: Standing) -> bool {
        let was_rolled = self.roll().is_some_and(|roll| pod.created <= roll.at);
        standing >= Standing::Lacking || (was_rolled && self.is_in_doubt(pod, standing))
    }

    /// Whether fewer pods have come up than our roll set out to replace. Later pods are not its concern.
    fn awaits_new_pods(&self, roll: &Roll) -> bool {
        let (progress, pods) = (self.snapshot.progress, self.snapshot.pods.iter().filter(|pod| pod.deleted.is_none()));
        let up = pods.clone().filter(|pod| !pod.never_ready).count();
        let is_starting = pods.clone().any(|pod| pod.never_ready && pod.created <= self.record.longest_hold(roll));
        let is_being_created = progress.observed.is_some()
            && progress.replicas.max(pods.count()) < progress.desired
            && self.now < after(roll.at, roll.timeout.unsigned_abs());
        !roll.landed && up < roll.replicas.min(progress.desired) && (is_starting || is_being_created)
    }

    pub(super) fn unfinished_rollout(&self) -> Option<Finding> {
        let (roll, pods) = (self.roll(), &self.census.pods);
        let left = match pods.iter().filter(|(pod, standing)| self.is_behind(pod, *standing)).count() {
            0 => roll.filter(|roll| self.awaits_new_pods(roll)).map(|_| "the new pods are not all ready".to_owned())?,
            behind => format!("{behind} of {} pods may still have the old content", pods.len()),
        };
        let stalls_at = self.stalls_at(roll);
        let stalled = (Reason::Stalled, "the rollout makes no progress; look at its newest pods");
        let is_stalled = self.snapshot.progress.failed || stalls_at <= self.now;
        Some(match (self.what_keeps_old_pods().or(is_stalled.then_some(stalled)), roll) {
            (Some((reason, advice)), _) => Finding::new(reason, format!("{left}: {advice}")),
            (None, Some(_)) => Finding::new(Reason::Rollout, left).until(stalls_at),
            (None, None) => {
                let message = format!("{left}; a rollout that is under way replaces them");
                Finding::new(Reason::OtherRollout, message).until(stalls_at)
            }
        })
    }

    fn what_keeps_old_pods(&self) -> Option<(Reason, &'static str)> {
        if self.census.changed().next().is_some() && self.is_reverted() && !self.is_covered() {
            return Some((Reason::StampReverted, "our stamp was taken off the template, and we leave it at that"));
        }
        let some_stay = self.census.staying().any(|(pod, standing)| self.is_behind(pod, standing));
        Some(match self.snapshot.progress.obstacle.filter(|_| some_stay && !self.snapshot.policy.restart)? {
            Obstacle::OnDelete => (Reason::OnDelete, "with OnDelete they stay until they are deleted"),
            Obstacle::Partition => (Reason::Partition, "lower the partition to replace them"),
            Obstacle::Paused => (Reason::RolloutPaused, "resume the rollout to replace them"),
            Obstacle::Step => (Reason::RolloutPaused, "promote the Rollout, or give it the strategy restart"),
        })
    }
}

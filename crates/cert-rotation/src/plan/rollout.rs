//! Follows a rollout, ours or another tool's, and says where the pods stand when none is owed.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::{Case, Finding, Reason, after, census::Standing};
use crate::{
    record::Roll,
    workload::{Obstacle, Pod},
};

/// However much it seems to progress, a rollout holds its place for no more than this many timeouts.
const LONGEST_HOLD: i32 = 6;
/// How long the workload's controller gets to report on a new spec, and its counts get to agree with the pods we see.
const STATUS_PATIENCE: Duration = Duration::from_secs(30);
const COUNT_PATIENCE: Duration = Duration::from_secs(5);
const PROBE_INTERVAL: Duration = Duration::from_secs(30);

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
    /// The pods that have the present template are the newest ones. If there are no more of them than pods that are
    /// not old, every old pod has an earlier template. Should that prove wrong, the next look finds it out.
    pub(super) fn is_covered(&self) -> bool {
        let progress = self.snapshot.progress;
        // Behind an obstacle a stamp restarts nothing more, and keeps the template true.
        let costs_nothing = progress.obstacle.is_some() && self.snapshot.stamp != Some(&self.census.stamp());
        progress.updated < progress.replicas
            && progress.updated <= self.census.count(|standing| standing != Standing::Old)
            && !costs_nothing
            && !self.snapshot.policy.restart
    }

    /// Until when the counts that [`Case::is_covered`] rests on may simply be late.
    pub(super) fn counts_in_doubt_until(&self) -> Option<Timestamp> {
        let progress = self.snapshot.progress;
        let patience = match progress.observed? {
            false => STATUS_PATIENCE,
            true if progress.replicas != self.census.staying().count() => COUNT_PATIENCE,
            true => return None,
        };
        Some(after(self.snapshot.active_at, patience))
    }

    /// Until when our last roll keeps its place among the rollouts in progress.
    pub(super) fn holds_place_until(&self, finding: &Finding) -> Option<Timestamp> {
        let (roll, progress) = (self.record.roll.as_ref()?, self.snapshot.progress);
        // A further change does not stop the rollout that is under way.
        let goes_on = finding.reason.state() == super::State::Waiting
            && progress.updated < progress.replicas
            && progress.obstacle.is_none();
        let until = self.stalls_at(roll.at, roll.timeout).min(longest_hold(roll));
        ((finding.reason == Reason::Rollout || goes_on) && self.now < until).then_some(until)
    }

    fn stalls_at(&self, began: Timestamp, timeout: SignedDuration) -> Timestamp {
        let progressed = self.census.pods.iter().map(|(pod, _)| pod.created).fold(began, Timestamp::max);
        after(progressed, timeout.unsigned_abs())
    }

    /// Whether the pod serves a certificate that none of the sources holds now.
    pub(super) fn serves_another(&self, pod: &Pod) -> bool {
        let served = self.snapshot.served.and_then(|served| served.get(&pod.tag)?.as_ref().ok());
        served.is_some_and(|id| self.leaves().next().is_some() && self.leaves().all(|leaf| leaf != *id))
    }

    fn leaves(&self) -> impl Iterator<Item = crate::material::Digest> {
        self.snapshot.sources.iter().filter_map(|source| Some(source.leaf()?.id))
    }

    /// Where the pods stand, given that no roll is owed.
    pub(super) fn standing(&self) -> Finding {
        (self.unfinished_rollout().or_else(|| self.unproven_pods()).or_else(|| self.on_the_wire())).unwrap_or_else(
            || {
                if self.census.with_content().next().is_none() {
                    Finding::new(Reason::NothingFollowed, "its pods use no Secret with certificate material")
                } else if self.snapshot.pods.is_empty() {
                    Finding::new(
                        Reason::StartedAfterChange,
                        "it has no pods; new ones will start with the present content",
                    )
                } else {
                    Finding::new(Reason::StartedAfterChange, "every pod started with the present content")
                }
            },
        )
    }

    fn unfinished_rollout(&self) -> Option<Finding> {
        let (roll, progress, pods) = (self.roll(), self.snapshot.progress, &self.census.pods);
        let is_doubted = |pod: &Pod, standing| standing != Standing::Fresh || self.serves_another(pod);
        let was_rolled = |pod: &Pod| roll.is_some_and(|roll| pod.created <= roll.at);
        let behind =
            pods.iter().filter(|(pod, s)| *s == Standing::Old || (was_rolled(pod) && is_doubted(pod, *s))).count();
        // Later pods that do not come up are no longer this rollout's failure.
        let is_starting =
            |roll| self.census.staying().any(|(pod, _)| pod.never_ready && pod.created <= longest_hold(roll));
        let is_short = |roll: &Roll| {
            let is_recent = self.now < after(roll.at, roll.timeout.unsigned_abs());
            is_recent && progress.observed.is_some() && self.census.staying().count() < progress.desired
        };
        if behind == 0 && !roll.is_some_and(|roll| is_starting(roll) || is_short(roll)) {
            return None;
        }

        let left = match behind {
            0 => "the new pods are not all ready".to_owned(),
            _ => format!("{behind} of {} pods may still have the old content", pods.len()),
        };
        let stale = |reason, advice: &str| Some(Finding::new(reason, format!("{left}: {advice}")));
        let has_old = self.census.count(|standing| standing == Standing::Old) > 0;
        if has_old && self.is_reverted() && !self.is_covered() {
            return stale(Reason::StampReverted, "our stamp was taken off the template, and we leave it at that");
        }
        let is_kept = self.census.staying().any(|(pod, standing)| is_doubted(pod, standing));
        match progress.obstacle.filter(|_| is_kept && !self.snapshot.policy.restart) {
            Some(Obstacle::OnDelete) => {
                return stale(Reason::OnDelete, "with OnDelete they stay until they are deleted");
            }
            Some(Obstacle::Partition) => return stale(Reason::Partition, "lower the partition to replace them"),
            Some(Obstacle::Paused) => {
                return stale(
                    Reason::RolloutPaused,
                    "resume the rollout or, on an Argo Rollout, set the strategy restart",
                );
            }
            None => {}
        }
        let stalls_at = match roll {
            Some(roll) => self.stalls_at(roll.at, roll.timeout),
            None => {
                let changed = self.record.sources.iter().filter_map(|history| Some(history.eras.last()?.since)).max();
                self.stalls_at(changed.unwrap_or(self.now), self.timeout())
            }
        };
        if progress.failed || stalls_at <= self.now {
            return stale(Reason::Stalled, "the rollout makes no progress; look at its newest pods");
        }
        let finding = match roll {
            Some(_) => Finding::new(Reason::Rollout, left),
            None => Finding::new(Reason::OtherRollout, format!("{left}; a rollout that is under way replaces them")),
        };
        Some(finding.until(stalls_at))
    }

    fn unproven_pods(&self) -> Option<Finding> {
        let worst = self.census.pods.iter().map(|(_, standing)| *standing).max().filter(|s| *s != Standing::Fresh)?;
        let count = self.census.pods.iter().filter(|(_, standing)| *standing == worst).count();
        let source =
            self.census.sources.iter().find(|tracked| tracked.pods.iter().any(|pod| tracked.standing(pod) == worst))?;
        let (reason, event) = match worst {
            Standing::Predates => (Reason::PredatesCertificate, "the certificate in"),
            _ => (Reason::StartedBeforeLastWrite, "the last write to"),
        };
        let (total, id, prefix) = (self.census.pods.len(), source.id(), crate::annotation::PREFIX);
        let message =
            format!("{count} of {total} pods are older than {event} {id}; to roll, set {prefix}roll to a new value");
        Some(self.probing_again(Finding::new(reason, message)))
    }

    fn on_the_wire(&self) -> Option<Finding> {
        let port = self.snapshot.policy.wire.as_ref()?.port;
        self.leaves().next().and(self.census.staying().next())?;
        let Some(served) = self.snapshot.served else {
            let recorded =
                self.record.finding.filter(|reason| [Reason::Served, Reason::WrongCertificate].contains(reason));
            let message = format!("as the controller last found on port {port}");
            return Some(Finding::new(recorded.unwrap_or(Reason::Unreachable), message));
        };
        let wrong = self.census.staying().filter(|(pod, _)| self.serves_another(pod)).count();
        let silent = self.census.staying().find_map(|(pod, _)| match served.get(&pod.tag) {
            Some(result) => result.as_ref().err().map(String::as_str),
            None => Some("it has not been asked yet"),
        });
        Some(match (wrong, silent) {
            (0, None) => {
                Finding::new(Reason::Served, format!("every pod serves the present certificate on port {port}"))
            }
            (0, Some(why)) => self.probing_again(Finding::new(
                Reason::Unreachable,
                format!("a pod shows no certificate on port {port}: {why}"),
            )),
            _ => {
                let message =
                    format!("{wrong} of {} pods serve another certificate on port {port}", self.census.pods.len());
                self.probing_again(Finding::new(Reason::WrongCertificate, message))
            }
        })
    }

    fn probing_again(&self, finding: Finding) -> Finding {
        if self.snapshot.policy.wire.is_some() { finding.until(after(self.now, PROBE_INTERVAL)) } else { finding }
    }
}

fn longest_hold(roll: &Roll) -> Timestamp {
    after(roll.at, roll.timeout.saturating_mul(LONGEST_HOLD).unsigned_abs())
}

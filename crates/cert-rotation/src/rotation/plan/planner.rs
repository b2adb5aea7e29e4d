//! The facts about a workload that several decisions rest on.

use std::time::Duration;

use handover_common::conditions::Because;
use jiff::Timestamp;

use super::pod_states::{PodState, PodStates};
use crate::{
    api::{
        Finding, Reason, Workload,
        annotations::Policy,
        record::{Record, Roll},
    },
    material::Digest,
    rotation::{Snapshot, Source},
    workload::{Pod, Progress, RolloutBlocker},
};

/// How often we stamp for one change while something keeps taking the stamp off.
pub const MOST_TRIES: u8 = 3;
/// This long before the certificate in use expires, windows and failures elsewhere no longer block a roll.
const EXPIRY_MARGIN: Duration = Duration::from_secs(3600);
/// This long before it expires, the cap does not either. Such a roll takes no slot, so it cannot crowd others out.
const URGENT: Duration = Duration::from_secs(15 * 60);
/// How long the workload's controller gets to report on a new spec, and its counts get to agree with the pods we see.
const STATUS_TIMEOUT: Duration = Duration::from_secs(30);
const COUNT_TIMEOUT: Duration = Duration::from_secs(5);

/// A finding, and when it may cease to apply.
pub struct TimedFinding {
    pub finding: Finding,
    pub until: Option<Timestamp>,
}

impl TimedFinding {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { finding: reason.because(message), until: None }
    }

    pub fn until(self, until: impl Into<Option<Timestamp>>) -> Self {
        Self { until: until.into(), ..self }
    }
}

/// A snapshot of a followed workload, with its record up to date and its pods placed in that.
pub struct Planner<'a> {
    pub snapshot: &'a Snapshot<'a>,
    pub workload: &'a Workload,
    pub policy: &'a Policy,
    pub sources: &'a [Source],
    pub record: &'a Record,
    pub states: PodStates<'a>,
    pub now: Timestamp,
}

impl Planner<'_> {
    /// Whether the annotation `roll` has a value that we have not handled.
    pub fn is_requested(&self) -> bool {
        self.policy.request.is_some() && self.policy.request != self.record.request
    }

    /// See [`EXPIRY_MARGIN`].
    pub fn expiring_from(&self) -> Option<Timestamp> {
        self.before_expiry(EXPIRY_MARGIN)
    }

    /// See [`URGENT`].
    pub fn urgent_from(&self) -> Option<Timestamp> {
        self.before_expiry(URGENT)
    }

    pub fn is_urgent(&self) -> bool {
        self.urgent_from().is_some_and(|from| from <= self.now)
    }

    fn before_expiry(&self, margin: Duration) -> Option<Timestamp> {
        Some(self.states.earliest_old_expiry()?.checked_sub(margin).unwrap_or(Timestamp::MIN))
    }

    /// Whether the pod is anything less than proven to have the present content.
    pub fn is_in_doubt(&self, pod: &Pod, state: PodState) -> bool {
        state != PodState::Current || self.serves_another(pod)
    }

    /// Whether the pod serves a certificate that none of the sources contains now.
    pub fn serves_another(&self, pod: &Pod) -> bool {
        let served = self.snapshot.served().and_then(|served| served.get(&pod.uid_prefix)?.as_ref().ok());
        served.is_some_and(|id| self.leaves().next().is_some() && self.leaves().all(|leaf| leaf != *id))
    }

    pub fn leaves(&self) -> impl Iterator<Item = Digest> {
        self.sources.iter().filter_map(|source| Some(source.leaf()?.id))
    }

    /// Our last roll, if it was for the present content.
    pub fn roll(&self) -> Option<&Roll> {
        self.record.roll.as_ref().filter(|roll| roll.changes == self.record.changes)
    }

    /// Whether the stamp of that roll is no longer on the template.
    pub fn is_reverted(&self) -> bool {
        self.roll()
            .and_then(|roll| roll.stamp.as_deref())
            .is_some_and(|ours| Some(ours) != self.workload.stamp.as_deref())
    }

    /// Whether a rollout that is under way will replace every old pod, whoever began it.
    ///
    /// The pods that have the present template are the newest ones, and a rollout keeps only those. Should that prove
    /// wrong, the reconcile at its end finds it out.
    pub fn is_being_replaced(&self) -> bool {
        let progress = self.workload.progress;
        // While no pod is replaced by itself, a stamp restarts nothing and keeps the template true.
        let keeps_all_pods = matches!(progress.blocker, Some(RolloutBlocker::OnDelete | RolloutBlocker::Paused));
        let wants_stamp = keeps_all_pods && self.workload.stamp.as_deref() != Some(&self.states.stamp());
        progress.updated < progress.replicas
            && self.states.newest_first().take(progress.updated).all(|state| state != PodState::Old)
            && !wants_stamp
            && !self.policy.restart
    }

    /// Until when the counts in the workload's status, or the pods that we see, may simply be late.
    pub fn counts_in_doubt_until(&self) -> Option<Timestamp> {
        let (progress, seen) = (self.workload.progress, self.pods_seen());
        let timeout = match progress.observed? {
            true if progress.replicas == seen => return None,
            true if seen > 0 => COUNT_TIMEOUT,
            _ => STATUS_TIMEOUT,
        };
        Some(after(self.snapshot.active_at, timeout))
    }

    fn pods_seen(&self) -> usize {
        self.snapshot.pods.iter().filter(|pod| pod.deleted.is_none()).count()
    }

    /// When the rollout counts as stalled. A pod that comes or goes is progress, and so is the end of a blocker.
    pub fn stalls_at(&self, roll: Option<&Roll>) -> Timestamp {
        let began = roll.map(|roll| roll.at).or(self.record.last_change()).max(self.record.resumed);
        let steps = self.states.pods.iter().map(|(pod, _)| pod.deleted.unwrap_or(pod.created));
        let timeout = roll.map_or(self.snapshot.intervals.rollout_timeout, |roll| roll.timeout.unsigned_abs());
        after(steps.chain(began).max().unwrap_or(self.now), timeout)
    }
}

/// The pods that we see or, where we see none and cannot tell that there are none, one as old as the record.
pub fn pods_to_judge(snapshot: &Snapshot<'_>, progress: Progress) -> Vec<Pod> {
    if snapshot.pods.is_empty() {
        let may_have_pods = progress.observed.map_or(progress.desired, |_| progress.replicas) > 0;
        let histories = snapshot.record.iter().flat_map(|record| &record.sources);
        let adopted_at = histories.filter_map(|history| Some(history.revisions.first()?.since)).max();
        return adopted_at.filter(|_| may_have_pods).map(Pod::assumed).into_iter().collect();
    }
    // A pod of the present template that seems to lack a source was rewritten by a webhook; no rollout would help.
    let all_are_updated = progress.observed != Some(false) && progress.updated >= progress.replicas;
    let to_judge =
        |pod: &Pod| Pod { uses: pod.uses.clone().filter(|_| pod.deleted.is_some() || !all_are_updated), ..*pod };
    snapshot.pods.iter().map(to_judge).collect()
}

/// Times and spans come from annotations, so the sum must not overflow.
pub fn after(time: Timestamp, span: Duration) -> Timestamp {
    time.checked_add(span).unwrap_or(Timestamp::MAX)
}

//! How far the pods are, when no roll is owed: in a rollout, ours or another tool's, in doubt, or current.

use std::time::Duration;

use super::{
    planner::{Planner, TimedFinding, after},
    pod_states::PodState,
};
use crate::{
    api::{Reason, annotations::PREFIX, record::Roll},
    workload::{Pod, RolloutBlocker},
};

const PROBE_INTERVAL: Duration = Duration::from_secs(30);

/// The first of these that applies is reported.
pub fn progress(planner: &Planner<'_>) -> TimedFinding {
    nothing_followed(planner)
        .or_else(|| unseen_pods(planner))
        .or_else(|| unfinished_rollout(planner))
        .or_else(|| unproven_pods(planner))
        .or_else(|| probe_results(planner))
        .unwrap_or_else(|| {
            let message = match planner.snapshot.pods[..] {
                [] => "it has no pods; new ones will start with the current content",
                _ => "every pod started with the current content",
            };
            TimedFinding::new(Reason::StartedAfterChange, message)
        })
}

fn nothing_followed(planner: &Planner<'_>) -> Option<TimedFinding> {
    let message = "it follows no Secret with certificate material, and no named source";
    planner.states.with_content().next().is_none().then(|| TimedFinding::new(Reason::NothingFollowed, message))
}

fn unseen_pods(planner: &Planner<'_>) -> Option<TimedFinding> {
    let replicas = planner.workload.progress.replicas;
    // For a moment in any rollout that first deletes, the status still counts the pod that has just gone.
    let is_between_pods =
        planner.roll().is_some_and(|roll| !roll.completed) && planner.states.changed().next().is_some();
    (planner.snapshot.pods.is_empty() && replicas > 0 && !is_between_pods).then(|| {
        let message =
            format!("it reports {replicas} pods, but none is found; check that its ReplicaSet is named after it");
        TimedFinding::new(Reason::PodsNotFound, message)
    })
}

fn unproven_pods(planner: &Planner<'_>) -> Option<TimedFinding> {
    let states = || planner.states.pods.iter().map(|(_, state)| *state);
    let worst = states().max().filter(|state| *state != PodState::Current)?;
    let (count, total) = (states().filter(|state| *state == worst).count(), planner.states.pods.len());
    let mut sources = planner.states.sources.iter();
    let id = sources.find(|source| source.pods.iter().any(|pod| source.pod_state(pod) == worst))?.id();
    let (reason, event) = match worst {
        PodState::Predates => (Reason::PredatesCertificate, "the certificate in"),
        _ => (Reason::StartedBeforeLastWrite, "the last write to"),
    };
    let message =
        format!("{count} of {total} pods are older than {event} {id}; to roll, set {PREFIX}roll to a new value");
    Some(probing_again(planner, TimedFinding::new(reason, message)))
}

fn probe_results(planner: &Planner<'_>) -> Option<TimedFinding> {
    let port = planner.policy.probe.as_ref()?.port;
    planner.leaves().next().and(planner.snapshot.pods.first())?;
    if planner.states.staying().any(|(pod, _)| pod.has_refused_address()) {
        let message = "a pod has a link-local or metadata address, which is never called";
        return Some(TimedFinding::new(Reason::AddressRefused, message));
    }
    let Some(served) = planner.snapshot.served() else {
        let recorded =
            planner.record.finding.filter(|reason| [Reason::Served, Reason::WrongCertificate].contains(reason));
        return Some(match recorded {
            Some(reason) => TimedFinding::new(reason, format!("this is the result of the last check of port {port}")),
            None => {
                TimedFinding::new(Reason::Unreachable, format!("the controller has seen no certificate on port {port}"))
            }
        });
    };
    let wrong = planner.states.staying().filter(|(pod, _)| planner.serves_another(pod)).count();
    let unanswered = planner.states.staying().find_map(|(pod, _)| match served.get(&pod.uid_prefix) {
        Some(result) => result.as_ref().err().map(String::as_str),
        None => Some("it has not been asked yet"),
    });
    let (reason, message) = match (wrong, unanswered) {
        (0, None) => {
            return Some(TimedFinding::new(
                Reason::Served,
                format!("every pod serves the current certificate on port {port}"),
            ));
        }
        (0, Some(why)) => (Reason::Unreachable, format!("a pod shows no certificate on port {port}: {why}")),
        _ => {
            let total = planner.states.pods.len();
            (Reason::WrongCertificate, format!("{wrong} of {total} pods serve another certificate on port {port}"))
        }
    };
    Some(probing_again(planner, TimedFinding::new(reason, message)))
}

fn probing_again(planner: &Planner<'_>, finding: TimedFinding) -> TimedFinding {
    finding.until(planner.policy.probe.as_ref().map(|_| after(planner.now, PROBE_INTERVAL)))
}

/// Whether a rollout has yet to replace this pod.
fn is_behind(planner: &Planner<'_>, pod: &Pod, state: PodState) -> bool {
    let was_rolled = planner.roll().is_some_and(|roll| pod.created <= roll.at);
    state >= PodState::Lacking || (was_rolled && planner.is_in_doubt(pod, state))
}

/// Whether fewer pods have come up than our roll set out to replace. Later pods are not its concern.
fn awaits_new_pods(planner: &Planner<'_>, roll: &Roll) -> bool {
    let (progress, pods) =
        (planner.workload.progress, planner.snapshot.pods.iter().filter(|pod| pod.deleted.is_none()));
    let up = pods.clone().filter(|pod| !pod.never_ready).count();
    let is_starting = pods.clone().any(|pod| pod.never_ready && pod.created <= planner.record.slot_deadline(roll));
    let is_being_created = progress.observed.is_some()
        && progress.replicas.max(pods.count()) < progress.desired
        && planner.now < after(roll.at, roll.timeout.unsigned_abs());
    !roll.completed && up < roll.replicas.min(progress.desired) && (is_starting || is_being_created)
}

fn unfinished_rollout(planner: &Planner<'_>) -> Option<TimedFinding> {
    let (roll, pods) = (planner.roll(), &planner.states.pods);
    let left = match pods.iter().filter(|(pod, state)| is_behind(planner, pod, *state)).count() {
        0 => roll.filter(|roll| awaits_new_pods(planner, roll)).map(|_| "the new pods are not all ready".to_owned())?,
        behind => format!("{behind} of {} pods may still have the old content", pods.len()),
    };
    let stalls_at = planner.stalls_at(roll);
    let stalled = (Reason::Stalled, "the rollout makes no progress; look at its newest pods");
    let is_stalled = planner.workload.progress.failed || stalls_at <= planner.now;
    Some(match (what_keeps_old_pods(planner).or(is_stalled.then_some(stalled)), roll) {
        (Some((reason, advice)), _) => TimedFinding::new(reason, format!("{left}: {advice}")),
        (None, Some(_)) => TimedFinding::new(Reason::Rollout, left).until(stalls_at),
        (None, None) => {
            let message = format!("{left}; a rollout that is under way replaces them");
            TimedFinding::new(Reason::OtherRollout, message).until(stalls_at)
        }
    })
}

fn what_keeps_old_pods(planner: &Planner<'_>) -> Option<(Reason, &'static str)> {
    if planner.states.changed().next().is_some() && planner.is_reverted() && !planner.is_being_replaced() {
        return Some((Reason::StampReverted, "the hash was removed from the pod template; request a roll"));
    }
    let some_stay = planner.states.staying().any(|(pod, state)| is_behind(planner, pod, state));
    Some(match planner.workload.progress.blocker.filter(|_| some_stay && !planner.policy.restart)? {
        RolloutBlocker::OnDelete => (Reason::OnDelete, "with OnDelete they stay until they are deleted"),
        RolloutBlocker::Partition => (Reason::Partition, "lower the partition to replace them"),
        RolloutBlocker::Paused => (Reason::RolloutPaused, "resume the rollout to replace them"),
        RolloutBlocker::Step => {
            (Reason::RolloutPaused, "promote the Rollout, or set its strategy annotation to restart")
        }
    })
}

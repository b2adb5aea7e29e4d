//! How far a rollout has come, by the workload's own status.

use handover_runtime::workload::{Spec, Status};

/// Why a changed template does not replace every pod.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RolloutBlocker {
    OnDelete,
    Partition,
    Paused,
    /// An Argo Rollout waits at a step of its canary or blue-green.
    Step,
}

/// What the workload's own controller reports.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Progress {
    /// Whether the counts are of the present spec. `None` if no controller has ever reported.
    pub observed: Option<bool>,
    pub desired: usize,
    pub replicas: usize,
    /// How many of `replicas` have the present template.
    pub updated: usize,
    pub blocker: Option<RolloutBlocker>,
    /// It has given up on the rollout.
    pub failed: bool,
}

pub fn progress(generation: Option<i64>, spec: &Spec, status: &Status) -> Progress {
    let observed = status.observed_generation().map(|seen| Some(seen) == generation);
    let blocker = if spec.paused {
        Some(RolloutBlocker::Paused)
    } else if status.phase == "Paused" {
        Some(RolloutBlocker::Step)
    } else if spec.updates_on_delete() {
        Some(RolloutBlocker::OnDelete)
    } else {
        (spec.partition() > 0).then_some(RolloutBlocker::Partition)
    };
    let gave_up =
        status.phase == "Degraded" || status.conditions.iter().any(|c| c.reason == "ProgressDeadlineExceeded");
    Progress {
        observed,
        desired: status.desired_number_scheduled.or(spec.replicas).unwrap_or(1),
        replicas: status.replicas,
        updated: status.updated_replicas,
        blocker,
        failed: gave_up && observed == Some(true),
    }
}

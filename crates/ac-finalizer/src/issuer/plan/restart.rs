//! Which workloads to restart, so that they leave an old credential.

use std::collections::BTreeMap;

use super::{
    planner::{Flow, TaskPlanner},
    step::Step,
};
use crate::{
    api::{ApplicationCredentialStatus, Holder},
    cluster::{NamespaceView, WorkloadKind},
    issuer::usage,
};

pub fn restart(p: &TaskPlanner, cached: &NamespaceView) -> Flow {
    let Some(current) = p.status.current.as_ref().filter(|_| p.spec.restart_consumers && !p.spec.suspend) else {
        return Ok(());
    };
    let due = Vec::from_iter(restarts_due(p.status, cached).into_iter().map(|(id, kind)| (id.clone(), kind)));
    if due.is_empty() { Ok(()) } else { p.end_with(Step::Restart(due, current.id.clone())) }
}

/// The workloads whose pods are from before the current credential, and that have not been restarted for it.
pub fn restarts_due<'a>(
    status: &'a ApplicationCredentialStatus,
    cached: &'a NamespaceView,
) -> BTreeMap<&'a Holder, WorkloadKind> {
    let (Some(current), Ok(workloads)) = (&status.current, &cached.workloads) else { return BTreeMap::new() };
    let (Some(cutoff), secret) = (&current.replaced_content, &current.origin.secret_name) else {
        return BTreeMap::new();
    };
    usage::stale_pods(secret, cutoff, workloads)
        .filter_map(|pod| workloads.workload_of(pod))
        .filter(|workload| workload.kind.rolls() && !workload.terminating)
        .filter(|workload| workload.secrets.iter().any(|name| **name == *secret))
        .filter(|workload| workload.restarted_for.iter().all(|id| **id != current.id))
        .map(|workload| (&workload.id, workload.kind))
        .collect()
}

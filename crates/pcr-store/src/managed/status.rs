//! What is reported of a managed Trustee.

use handover_common::conditions::Because;
use handover_runtime::process::{EventType, Manager};
use k8s_openapi::api::apps::v1::Deployment;
use kube::Resource;

use super::{plan::Plan, rollout::Rollout, snapshot::Snapshot};
use crate::api::{Reason, Trustee};

pub async fn warn_of_new_authority(manager: &Manager, trustee: &Trustee, plan: &Plan<'_>) {
    if plan.has_new_authority {
        let name = trustee.managed_name();
        let note = format!("Trustee has a new CA: nodes cannot connect until they have the ca.crt in ConfigMap {name}");
        manager.event(trustee.object_ref(&()), EventType::Warning, &Reason::NewAuthority.word(), &note).await;
    }
}

/// How far it has come, by its Deployments as they were just applied.
pub fn rollout(snapshot: &Snapshot, plan: &Plan, main: &Deployment, trial: Option<&Deployment>) -> Rollout {
    let mut rollout = plan.images.progress(main, trial);
    let phase = snapshot.claim.as_ref().and_then(|claim| claim.status.as_ref()?.phase.as_deref());
    if let Some(why) = rollout.blocker.as_mut().filter(|_| rollout.serving.is_none() && phase != Some("Bound")) {
        why.message += ". Its PersistentVolumeClaim is not bound yet, which takes a StorageClass or a free volume";
    }
    let stopped =
        snapshot.spec.stopped.then(|| Reason::Stopped.because("managed.stopped is set, so no node is served"));
    rollout.blocker = stopped.or(plan.unusable.clone()).or(rollout.blocker);
    rollout
}

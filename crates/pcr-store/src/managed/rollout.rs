//! Decides which image serves. The volume takes one writer, so a new image first has to start in a pod without it.

use std::collections::BTreeMap;

use handover_common::conditions::Because;
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::{Deployment, DeploymentCondition};
use kube::ResourceExt;

use super::render::PROGRESS_DEADLINE_SECONDS;
use crate::api::{Finding, Reason, TRUSTEE_LABEL};

/// On the Secret, which outlives the Trustee: the last image that served.
pub const LAST_GOOD: &str = "attestation.handover.dev/last-good-image";
/// Likewise: an image that started in its trial, and not with the volume.
pub const FAILED: &str = "attestation.handover.dev/failed-image";

/// How far a managed Trustee has come.
#[derive(Debug, Clone)]
pub struct Rollout {
    /// The image whose pod is available, if one is known to be.
    pub serving: Option<String>,
    /// Why that is not what is asked for, if so.
    pub blocker: Option<Finding>,
}

impl From<Finding> for Rollout {
    fn from(why: Finding) -> Self {
        Self { serving: None, blocker: Some(why) }
    }
}

/// What the two Deployments are to run.
#[derive(Debug, PartialEq, Eq)]
pub struct ImageChoice<'a> {
    /// The image that is asked for.
    pub desired: &'a str,
    /// The one that is to serve now.
    pub serving: &'a str,
    last_good: Option<&'a str>,
    /// Whether the desired one has failed with the volume.
    has_failed: bool,
}

impl<'a> ImageChoice<'a> {
    /// Decides. `failed` is the value of [`FAILED`].
    pub fn new(
        desired: &'a str,
        last_good: Option<&'a str>,
        failed: Option<&str>,
        [main, trial]: [Option<&Deployment>; 2],
        now: Timestamp,
    ) -> Self {
        let [main, trial] = [main, trial].map(|found| found.filter(|found| image(found) == Some(desired)));
        let last_good = if main.is_some_and(is_complete) { Some(desired) } else { last_good };
        let Some(fallback) = last_good.filter(|image| *image != desired) else {
            return Self { desired, last_good, serving: desired, has_failed: false };
        };
        // Until the new pod exists, the condition may be about the one before.
        let has_pod = |main: &&Deployment| main.status.as_ref().is_some_and(|it| it.updated_replicas == Some(1));
        let is_stuck = |main: &Deployment| failure(main).is_some() || is_overdue(main, now);
        let has_failed = failed == Some(desired) || main.filter(has_pod).is_some_and(is_stuck);
        let has_passed = main.is_some() || trial.is_some_and(is_complete);
        Self { desired, last_good, serving: if has_passed && !has_failed { desired } else { fallback }, has_failed }
    }

    /// Whether there is a trial.
    pub fn has_trial(&self) -> bool {
        !self.has_failed && self.last_good.is_some_and(|image| image != self.desired)
    }

    /// What the Secret is to remember.
    pub fn annotations(&self) -> BTreeMap<&'static str, &str> {
        let notes = [(LAST_GOOD, self.last_good), (FAILED, self.has_failed.then_some(self.desired))];
        notes.into_iter().filter_map(|(key, image)| Some((key, image?))).collect()
    }

    /// How far the Deployments have come since this plan was applied to them.
    pub fn progress(&self, main: &Deployment, trial: Option<&Deployment>) -> Rollout {
        let (Self { desired, serving, .. }, serves) = (self, is_complete(main));
        let blocker = if serving == desired {
            (!serves).then(|| waiting(main, desired))
        } else {
            let why = trial.map(|trial| waiting(trial, desired)).unwrap_or_else(|| {
                Reason::DeploymentFailed.because(format!(
                    "{desired} started in its trial but failed with the volume; to try it again, remove the annotation \
                     {FAILED} from Secret {}",
                    main.name_any()
                ))
            });
            let meanwhile = if serves { "serves meanwhile" } else { "is starting in its place" };
            Some(why.reason.because(format!("{}. The last good image, {serving}, {meanwhile}", why.message)))
        };
        Rollout { serving: serves.then(|| (*serving).to_owned()), blocker }
    }
}

fn waiting(deployment: &Deployment, image: &str) -> Finding {
    let (namespace, name) = (deployment.namespace().unwrap_or_default(), deployment.name_any());
    let advice = format!("see `kubectl describe pods --namespace {namespace} --selector {TRUSTEE_LABEL}={name}`");
    match failure(deployment).and_then(|condition| condition.message.as_ref()) {
        Some(why) => Reason::DeploymentFailed
            .because(format!("{image} does not come up: {}; {advice}", why.trim_end_matches('.'))),
        None => Reason::RollingOut.because(format!("waiting for a pod of {image}; if that lasts, {advice}")),
    }
}

fn image(deployment: &Deployment) -> Option<&str> {
    let containers = &deployment.spec.as_ref()?.template.spec.as_ref()?.containers;
    containers.iter().find(|container| container.name == "kbs")?.image.as_deref()
}

fn is_complete(deployment: &Deployment) -> bool {
    deployment.status.as_ref().is_some_and(|status| {
        status.observed_generation >= deployment.metadata.generation
            && [status.replicas, status.updated_replicas, status.available_replicas] == [Some(1); 3]
    })
}

/// If Kubernetes' controller loses a race for the status as a `Recreate` rollout begins, the condition `Progressing`
/// stays at the end of the last rollout, and the deadline is never applied.
fn is_overdue(deployment: &Deployment, now: Timestamp) -> bool {
    let find = |type_| deployment.status.as_ref()?.conditions.iter().flatten().find(|it| it.type_ == type_);
    let is_untimed = find("Progressing").is_some_and(|it| it.reason.as_deref() == Some("NewReplicaSetAvailable"));
    let down_since =
        find("Available").filter(|it| it.status == "False").and_then(|it| it.last_transition_time.as_ref());
    is_untimed
        && down_since.is_some_and(|since| now.duration_since(since.0).as_secs() > PROGRESS_DEADLINE_SECONDS.into())
}

fn failure(deployment: &Deployment) -> Option<&DeploymentCondition> {
    let status = deployment.status.as_ref().filter(|it| it.observed_generation >= deployment.metadata.generation)?;
    status.conditions.iter().flatten().find(|condition| {
        matches!((&*condition.type_, &*condition.status), ("Progressing", "False") | ("ReplicaFailure", "True"))
    })
}

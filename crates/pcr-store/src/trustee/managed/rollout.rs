//! Decides which image serves. The volume takes one writer, so a new image first has to start in a pod without it.

use k8s_openapi::api::apps::v1::{Deployment, DeploymentCondition};
use kube::ResourceExt;

use crate::status::{Reason, Verdict};

/// On the Secret, which outlives the Trustee: the last image that served.
pub const LAST_GOOD: &str = "attestation.handover.dev/last-good-image";
/// On the trial: an image that started there, and not with the volume.
pub const FAILED: &str = "attestation.handover.dev/failed-image";

/// The image that is fully rolled out, or why the wanted one is not.
pub type Rollout = Result<String, Verdict>;

/// What the two Deployments are to run.
#[derive(Debug, PartialEq, Eq)]
pub struct Plan<'a> {
    /// The image that is asked for.
    pub wanted: &'a str,
    /// The last that served.
    pub last_good: Option<&'a str>,
    /// The one that is to serve now.
    pub serving: &'a str,
    /// Whether the wanted one has failed with the volume.
    pub has_failed: bool,
}

impl<'a> Plan<'a> {
    /// Decides.
    pub fn new(
        wanted: &'a str,
        last_good: Option<&'a str>,
        main: Option<&Deployment>,
        trial: Option<&Deployment>,
    ) -> Self {
        let is_marked = trial.is_some_and(|trial| trial.annotations().get(FAILED).is_some_and(|it| it == wanted));
        let [main, trial] = [main, trial].map(|found| found.filter(|found| image(found) == Some(wanted)));
        let last_good = if main.is_some_and(is_complete) { Some(wanted) } else { last_good };
        let Some(fallback) = last_good.filter(|image| *image != wanted) else {
            return Self { wanted, last_good, serving: wanted, has_failed: false };
        };
        // Until the new pod exists, the condition may be about the one before.
        let has_pod = |main: &&Deployment| main.status.as_ref().is_some_and(|it| it.updated_replicas == Some(1));
        let has_failed = is_marked || main.filter(has_pod).and_then(obstacle).is_some();
        let has_passed = main.is_some() || trial.is_some_and(is_complete);
        Self { wanted, last_good, serving: if has_passed && !has_failed { wanted } else { fallback }, has_failed }
    }

    /// Whether there is a trial.
    pub fn has_trial(&self) -> bool {
        self.last_good.is_some_and(|image| image != self.wanted)
    }

    /// How far the Deployments have come since this plan was applied to them.
    pub fn progress(&self, main: &Deployment, trial: Option<&Deployment>) -> Rollout {
        let Self { wanted, serving, .. } = self;
        let Some(trial) = trial.filter(|_| serving != wanted) else {
            return if is_complete(main) { Ok((*wanted).to_owned()) } else { Err(waiting(main, wanted)) };
        };
        let name = trial.name_any();
        let why = if self.has_failed {
            Reason::DeploymentFailed.because(format!(
                "{wanted} started by itself, and not with the volume; delete Deployment {name} to try it again"
            ))
        } else {
            let why = waiting(trial, wanted);
            why.reason.because(format!("in Deployment {name}, {}", why.message))
        };
        let meanwhile = if is_complete(main) { "serves meanwhile" } else { "is starting in its place" };
        Err(why
            .reason
            .because(format!("{}. The last good image, {serving}, {meanwhile}", why.message.trim_end_matches('.'))))
    }
}

fn waiting(deployment: &Deployment, image: &str) -> Verdict {
    match obstacle(deployment).and_then(|condition| condition.message.as_ref()) {
        Some(why) => Reason::DeploymentFailed.because(format!("{image} does not come up: {why}")),
        None => Reason::RollingOut.because(format!("waiting for a pod of {image}")),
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

fn obstacle(deployment: &Deployment) -> Option<&DeploymentCondition> {
    let status = deployment.status.as_ref().filter(|it| it.observed_generation >= deployment.metadata.generation)?;
    status.conditions.iter().flatten().find(|condition| {
        matches!((&*condition.type_, &*condition.status), ("Progressing", "False") | ("ReplicaFailure", "True"))
    })
}

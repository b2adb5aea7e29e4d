//! Writes the objects of a managed Trustee.

use k8s_openapi::api::{apps::v1::Deployment, core::v1::PersistentVolumeClaim};
use kube::{ResourceExt, api::PostParams};
use serde_json::json;

use super::{
    objects::{Objects, failed},
    plan::Plan,
    render::Manifests,
    snapshot::{Snapshot, address_of},
};
use crate::api::Finding;

fn manifests<'a>(snapshot: &'a Snapshot, plan: &'a Plan) -> Manifests<'a> {
    let Snapshot { trustee, spec, .. } = snapshot;
    Manifests { trustee, spec, keys: &plan.keys, credentials: plan.credentials, cluster_ip: None }
}

pub async fn secret(objects: &Objects<'_>, snapshot: &Snapshot<'_>, plan: &Plan<'_>) -> Result<(), Finding> {
    let (seen, mut secret) = (snapshot.secret.clone(), manifests(snapshot, plan).secret(&plan.images.annotations()));
    // A key that someone replaced just now must not be overwritten with the one that we read.
    secret["metadata"]["resourceVersion"] = json!(seen.as_ref().and_then(ResourceExt::resource_version));
    objects.apply(seen, secret).await.map(drop)
}

/// Writes all but the Secret, and returns the main Deployment and that of the trial.
pub async fn workload(
    objects: &Objects<'_>,
    snapshot: &Snapshot<'_>,
    plan: &Plan<'_>,
) -> Result<(Deployment, Option<Deployment>), Finding> {
    let (mut manifests, images) = (manifests(snapshot, plan), &plan.images);
    if plan.creates_claim {
        let claim =
            serde_json::from_value(manifests.claim()).map_err(|error| failed(kube::Error::SerdeError(error)))?;
        objects.api::<PersistentVolumeClaim>().create(&PostParams::default(), &claim).await.map_err(failed)?;
    }
    manifests.cluster_ip = address_of(objects.apply(snapshot.service.clone(), manifests.service()).await?);
    objects.apply(snapshot.config.clone(), manifests.config_map()).await?;
    let main = objects.apply(snapshot.main.clone(), manifests.deployment(images.serving)).await?;
    let trial = match &snapshot.trial {
        seen if images.has_trial() => Some(objects.apply(seen.clone(), manifests.trial(images.desired)).await?),
        Some(seen) => objects.delete(seen).await.map(|()| None)?,
        None => None,
    };
    Ok((main, trial))
}

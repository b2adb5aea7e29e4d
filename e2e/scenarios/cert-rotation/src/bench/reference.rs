//! The least that a controller can do: see a Secret change, and patch the Deployment of the same name.

use anyhow::Result;
use futures::TryStreamExt;
use k8s_openapi::api::{apps::v1::Deployment, core::v1::Secret};
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
    core::PartialObjectMeta,
    runtime::watcher::{self, Event},
};
use serde_json::json;

/// It reads no Secret, keeps no record and sends no Event.
pub async fn run() -> Result<()> {
    let client = Client::try_default().await?;
    let secrets = Api::<PartialObjectMeta<Secret>>::all(client.clone());
    let patch = async |event: Event<PartialObjectMeta<Secret>>| {
        let Event::Apply(secret) = event else { return Ok(()) };
        let api = Api::<Deployment>::namespaced(client.clone(), &secret.namespace().unwrap_or_default());
        let patch =
            json!({"spec": {"template": {"metadata": {"annotations": {"reference": secret.resource_version()}}}}});
        Ok(api.patch_metadata(&secret.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await.map(drop)?)
    };
    let config = watcher::Config::default().fields("type=kubernetes.io/tls");
    watcher::watcher(secrets, config).map_err(anyhow::Error::from).try_for_each_concurrent(16, patch).await
}

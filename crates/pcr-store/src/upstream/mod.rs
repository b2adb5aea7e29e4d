//! The objects of the trusted-execution-clusters operator.

mod cluster;
mod images;
mod keys;
mod machines;
mod nodes;
pub mod operator;
mod secrets;

use anyhow::{Result, bail};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIGroup, OwnerReference};
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams, ObjectMeta},
};

pub use self::{
    cluster::UpstreamCluster,
    images::UpstreamImage,
    keys::{UpstreamKey, is_copy, original_of},
    machines::UpstreamMachine,
    nodes::UpstreamNodes,
    secrets::{KeySecret, KeySecrets},
};
use crate::api::WITHDRAWN;

/// Its API group.
pub const GROUP: &str = "trusted-execution-clusters.io";
/// The name of the CRD of its AttestationKeys.
pub const KEYS_CRD: &str = "attestationkeys.trusted-execution-clusters.io";
/// The CRDs of what owns its keys. Kubernetes deletes the keys with either.
pub const OWNER_CRDS: [&str; 2] =
    ["machines.trusted-execution-clusters.io", "trustedexecutionclusters.trusted-execution-clusters.io"];
/// The kinds that stand for a node.
pub const NODE_KINDS: [&str; 2] = ["AttestationKey", "Machine"];
/// Its kinds.
pub const KINDS: [&str; 4] = ["AttestationKey", "Machine", "ApprovedImage", "TrustedExecutionCluster"];
const VERSION: &str = "v1alpha1";

/// One of its kinds.
pub fn resource(kind: &str) -> ApiResource {
    resource_as(kind, VERSION)
}

/// The same under any version, of which only the metadata can be relied on.
pub fn resource_as(kind: &str, version: &str) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, version, kind))
}

/// The objects of one of its kinds, or `None` if that kind is not installed.
pub async fn list(client: Client, namespace: &str, kind: &str) -> Result<Option<Vec<DynamicObject>>> {
    match Api::namespaced_with(client.clone(), namespace, &resource(kind)).list(&ListParams::default()).await {
        Ok(list) => Ok(Some(list.items)),
        // The answer is the same when the objects live on under another version.
        Err(kube::Error::Api(status)) if status.code == 404 => match served_as(&client, kind).await? {
            Some(version) => bail!("{kind} is served as {version}, and was not found as {VERSION}"),
            None => Ok(None),
        },
        Err(error) => Err(error.into()),
    }
}

/// The version under which one of its kinds is served, if it is installed.
pub async fn served_as(client: &Client, kind: &str) -> Result<Option<String>> {
    let request = http::Request::get(format!("/apis/{GROUP}")).body(Vec::new())?;
    let group: APIGroup = match client.request(request).await {
        Err(kube::Error::Api(status)) if status.code == 404 => return Ok(None),
        group => group?,
    };
    for version in group.versions {
        let served = client.list_api_group_resources(&version.group_version).await?;
        if served.resources.iter().any(|resource| resource.kind == kind) {
            return Ok(Some(version.version));
        }
    }
    Ok(None)
}

/// The owner that is of one of its kinds.
fn owner<'a>(meta: &'a ObjectMeta, kind: &str) -> Option<&'a OwnerReference> {
    meta.owner_references.iter().flatten().find(|it| it.api_version.split('/').next() == Some(GROUP) && it.kind == kind)
}

/// The part of the metadata that we act on. A namespace may have thousands of these objects.
fn essentials(meta: &ObjectMeta) -> ObjectMeta {
    let mark = meta.annotations.as_ref().and_then(|all| all.get_key_value(WITHDRAWN));
    ObjectMeta {
        annotations: mark.map(|(key, value)| [(key.clone(), value.clone())].into()),
        managed_fields: None,
        owner_references: None,
        labels: None,
        ..meta.clone()
    }
}

fn is_true(object: &DynamicObject, condition: &str) -> bool {
    let mut conditions = object.data["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|it| it["type"] == condition && it["status"] == "True")
}

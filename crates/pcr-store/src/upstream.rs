//! The objects of the trusted-execution-clusters operator, which we only read.

use anyhow::{Result, bail};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIGroup;
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams},
};

use crate::api::AttestationKey;

/// Its API group.
pub const GROUP: &str = "trusted-execution-clusters.io";
/// The name of the CRD of its AttestationKeys.
pub const KEYS_CRD: &str = "attestationkeys.trusted-execution-clusters.io";
const VERSION: &str = "v1alpha1";

/// One of its kinds.
pub fn resource(kind: &str) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, VERSION, kind))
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

/// The UID of its AttestationKey that owns `key`. Kubernetes deletes such a copy when the original goes.
pub fn original_of(key: &AttestationKey) -> Option<&str> {
    let is_theirs = |api_version: &str| api_version.split('/').next() == Some(GROUP);
    let owner = key.owner_references().iter().find(|it| is_theirs(&it.api_version) && it.kind == "AttestationKey");
    owner.map(|owner| owner.uid.as_str())
}

/// One of its AttestationKeys.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct UpstreamKey {
    /// Its name.
    pub name: String,
    /// Its UID.
    pub uid: String,
    /// Its `spec.publicKey`. The Secret that upstream makes of it misses later changes.
    pub public_key: String,
    /// Whether it is approved, and not being deleted.
    pub trusted: bool,
}

impl From<&DynamicObject> for UpstreamKey {
    fn from(object: &DynamicObject) -> Self {
        let mut conditions = object.data["status"]["conditions"].as_array().into_iter().flatten();
        Self {
            name: object.name_any(),
            uid: object.uid().unwrap_or_default(),
            public_key: object.data["spec"]["publicKey"].as_str().unwrap_or_default().to_owned(),
            trusted: object.metadata.deletion_timestamp.is_none()
                && conditions.any(|condition| condition["type"] == "Approved" && condition["status"] == "True"),
        }
    }
}

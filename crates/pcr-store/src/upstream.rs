//! The objects of the trusted-execution-clusters operator, which we only read.

use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams},
};

/// Its API group.
pub const GROUP: &str = "trusted-execution-clusters.io";

/// One of its kinds.
pub fn resource(kind: &str) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, "v1alpha1", kind))
}

/// The objects of one of its kinds, or `None` if that kind is not installed.
pub async fn list(client: Client, namespace: &str, kind: &str) -> kube::Result<Option<Vec<DynamicObject>>> {
    match Api::namespaced_with(client, namespace, &resource(kind)).list(&ListParams::default()).await {
        Ok(list) => Ok(Some(list.items)),
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
        Err(error) => Err(error),
    }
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

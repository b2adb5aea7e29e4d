//! Upstream's Machines.

use kube::{
    ResourceExt,
    api::{DynamicObject, ObjectMeta},
};

use super::{essentials, owner};

/// One of its Machines: a node that has registered, and has a disk key.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct UpstreamMachine {
    /// Its name.
    pub name: String,
    /// Its `spec.id`, which its key has as `spec.uuid`.
    pub id: String,
    /// Whether it is being deleted.
    pub is_removed: bool,
    /// The UID of the TrustedExecutionCluster that owns it.
    pub cluster: Option<String>,
    /// What a change of its finalizers needs.
    pub meta: ObjectMeta,
}

impl From<&DynamicObject> for UpstreamMachine {
    fn from(object: &DynamicObject) -> Self {
        Self {
            name: object.name_any(),
            id: object.data["spec"]["id"].as_str().unwrap_or_default().to_owned(),
            is_removed: object.metadata.deletion_timestamp.is_some(),
            cluster: owner(&object.metadata, "TrustedExecutionCluster").map(|owner| owner.uid.clone()),
            meta: essentials(&object.metadata),
        }
    }
}

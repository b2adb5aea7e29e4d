//! The one decoder of pods, and of the workloads that make them. It reads only the fields that we use.
//!
//! The full types would decode every field of every pod in the cluster, which costs more time and memory than all our
//! own work. One [`Spec`] and one [`Status`] serve every kind: a field that a kind lacks has its default.

mod metadata;
mod spec;
mod status;

use std::borrow::Cow;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{
    Resource,
    api::{ApiResource, ObjectMeta},
    core::DynamicResourceScope,
};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::value::RawValue;

pub use self::{
    metadata::TemplateWritten,
    spec::{Reference, ReferenceKind, Spec, Template, Use},
    status::{Condition, ContainerStatus, Status},
};

/// A pod or a workload as the apiserver sends it. Its metadata has no finalizers and no `managedFields`.
///
/// The parameters say how its spec, its status and its `managedFields` are decoded.
#[derive(Debug, Clone, Default, Deserialize)]
pub struct Manifest<Sp = Spec, St = Status, Mf = TemplateWritten, const METADATA_ONLY: bool = false> {
    #[serde(default, bound = "Mf: Deserialize<'de> + Default")]
    metadata: metadata::Metadata<Mf>,
    /// Its spec.
    #[serde(default, bound = "Sp: Deserialize<'de> + Default")]
    pub spec: Sp,
    /// Its status.
    #[serde(default, bound = "St: Deserialize<'de> + Default")]
    pub status: St,
}

/// One whose spec and status are decoded on demand, so that one of another shape cannot break the watch on the others.
pub type RawManifest = Manifest<Option<Box<RawValue>>, Option<Box<RawValue>>, IgnoredAny>;

/// Any object, of which the apiserver is asked for the metadata alone.
pub type MetadataOnly = Manifest<IgnoredAny, IgnoredAny, IgnoredAny, true>;

impl RawManifest {
    /// Its spec.
    pub fn decode_spec(&self) -> serde_json::Result<Spec> {
        self.spec.as_ref().map_or_else(|| Ok(Spec::default()), |raw| serde_json::from_str(raw.get()))
    }

    /// Its status.
    pub fn decode_status(&self) -> serde_json::Result<Status> {
        self.status.as_ref().map_or_else(|| Ok(Status::default()), |raw| serde_json::from_str(raw.get()))
    }
}

impl Manifest {
    /// The apiserver's time for the last write that can have set `spec.template`.
    pub fn template_written(&self) -> Option<Timestamp> {
        self.metadata.managed_fields.as_ref()?.0
    }
}

impl<Sp, St, Mf, const METADATA_ONLY: bool> Manifest<Sp, St, Mf, METADATA_ONLY> {
    /// The owner that controls it.
    pub fn controller(&self) -> Option<&OwnerReference> {
        self.meta().owner_references.as_ref()?.iter().find(|owner| owner.controller == Some(true))
    }

    /// The name of the Deployment behind a pod's ReplicaSet.
    pub fn deployment(&self) -> Option<&str> {
        self.owner_of_replica_set("pod-template-hash")
    }

    /// The name of the Argo Rollout behind a pod's ReplicaSet.
    pub fn rollout(&self) -> Option<&str> {
        self.owner_of_replica_set("rollouts-pod-template-hash")
    }

    /// A ReplicaSet is named after its owner and the hash in its pods' labels, so nobody need watch ReplicaSets.
    fn owner_of_replica_set(&self, hash_label: &str) -> Option<&str> {
        let replica_set = self.controller().filter(|owner| owner.kind == "ReplicaSet")?;
        replica_set.name.strip_suffix(self.meta().labels.as_ref()?.get(hash_label)?.as_str())?.strip_suffix('-')
    }
}

impl<Sp, St, Mf, const METADATA_ONLY: bool> Resource for Manifest<Sp, St, Mf, METADATA_ONLY> {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        resource.kind.as_str().into()
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        resource.group.as_str().into()
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        resource.version.as_str().into()
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        resource.plural.as_str().into()
    }

    fn metadata_api() -> bool {
        METADATA_ONLY
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata.object
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata.object
    }
}

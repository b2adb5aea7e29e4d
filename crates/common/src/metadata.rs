//! Decodes the part of an object's metadata that a watch on many pods or workloads needs.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{OwnerReference, Time};
use kube::api::ObjectMeta;
use serde::{Deserialize, de::IgnoredAny};

/// Metadata whose `managedFields`, which outweigh all the rest, are decoded as `M`: by default, not at all.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LeanMeta<M = IgnoredAny> {
    name: Option<String>,
    namespace: Option<String>,
    uid: Option<String>,
    resource_version: Option<String>,
    generation: Option<i64>,
    creation_timestamp: Option<Time>,
    deletion_timestamp: Option<Time>,
    labels: Option<BTreeMap<String, String>>,
    annotations: Option<BTreeMap<String, String>>,
    owner_references: Option<Vec<OwnerReference>>,
    managed_fields: Option<M>,
}

impl<M> LeanMeta<M> {
    /// The metadata, which has no finalizers, and the managed fields.
    pub fn into_parts(mut self) -> (ObjectMeta, Option<M>) {
        // It repeats the whole object, a Secret's data included.
        self.annotations.as_mut().map(|all| all.remove("kubectl.kubernetes.io/last-applied-configuration"));
        let metadata = ObjectMeta {
            name: self.name,
            namespace: self.namespace,
            uid: self.uid,
            resource_version: self.resource_version,
            generation: self.generation,
            creation_timestamp: self.creation_timestamp,
            deletion_timestamp: self.deletion_timestamp,
            labels: self.labels,
            annotations: self.annotations,
            owner_references: self.owner_references,
            ..ObjectMeta::default()
        };
        (metadata, self.managed_fields)
    }
}

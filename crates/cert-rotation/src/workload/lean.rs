//! Reads only the fields that we use.
//!
//! The full types would decode every field of every workload and pod in the cluster, `managedFields` included, which
//! costs more time and memory than all our own work.

use std::borrow::Cow;

use handover_common::metadata::LeanMeta;
use kube::{
    Resource,
    api::{ApiResource, ObjectMeta},
    core::DynamicResourceScope,
};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

/// Any object. Its spec and status stay undecoded until we know that we need them, so one that does not fit our
/// expectations cannot break the watch on the others. With `METADATA_ONLY`, the apiserver leaves both out.
#[derive(Debug, Clone, Deserialize)]
pub struct Lean<const METADATA_ONLY: bool = false> {
    #[serde(deserialize_with = "metadata")]
    pub metadata: ObjectMeta,
    pub spec: Option<Box<RawValue>>,
    pub status: Option<Box<RawValue>>,
}

pub type Metadata = Lean<true>;

/// Decodes a spec or status. One that is absent has its defaults.
pub fn decode<'a, T: Deserialize<'a> + Default>(raw: Option<&'a RawValue>) -> serde_json::Result<T> {
    raw.map_or_else(|| Ok(T::default()), |raw| serde_json::from_str(raw.get()))
}

fn metadata<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    Ok(<LeanMeta>::deserialize(deserializer)?.into_parts().0)
}

impl<const METADATA_ONLY: bool> Resource for Lean<METADATA_ONLY> {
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
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

//! An object's metadata, less its `managedFields`, which outweigh all the rest.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{OwnerReference, Time};
use kube::api::ObjectMeta;
use serde::{Deserialize, de::IgnoredAny};

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(from = "Sent<Mf>")]
pub(super) struct Metadata<Mf> {
    pub object: ObjectMeta,
    pub managed_fields: Option<Mf>,
}

/// `managedFields`, reduced to the time of the last write that can have set `spec.template`.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(from = "Vec<FieldManager>")]
pub struct TemplateWritten(pub(super) Option<Timestamp>);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Sent<Mf> {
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
    managed_fields: Option<Mf>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct FieldManager {
    time: Option<Timestamp>,
    fields_v1: Option<Fields>,
}

#[derive(Deserialize)]
struct Fields {
    #[serde(rename = "f:spec")]
    spec: Option<SpecFields>,
}

#[derive(Deserialize)]
struct SpecFields {
    #[serde(rename = "f:template")]
    template: Option<IgnoredAny>,
}

impl From<Vec<FieldManager>> for TemplateWritten {
    fn from(managers: Vec<FieldManager>) -> Self {
        Self(managers.into_iter().filter_map(|manager| manager.fields_v1?.spec?.template.and(manager.time)).max())
    }
}

impl<Mf> From<Sent<Mf>> for Metadata<Mf> {
    fn from(mut sent: Sent<Mf>) -> Self {
        // It repeats the whole object, a Secret's data included.
        sent.annotations.as_mut().map(|all| all.remove("kubectl.kubernetes.io/last-applied-configuration"));
        let object = ObjectMeta {
            name: sent.name,
            namespace: sent.namespace,
            uid: sent.uid,
            resource_version: sent.resource_version,
            generation: sent.generation,
            creation_timestamp: sent.creation_timestamp,
            deletion_timestamp: sent.deletion_timestamp,
            labels: sent.labels,
            annotations: sent.annotations,
            owner_references: sent.owner_references,
            ..ObjectMeta::default()
        };
        Self { object, managed_fields: sent.managed_fields }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn only_a_manager_of_the_template_dates_it() {
        let TemplateWritten(written) = from_value(json!([
            {"time": "2030-01-01T00:00:02Z", "fieldsV1": {"f:spec": {"f:template": {"f:metadata": {}}}}},
            {"time": "2030-01-01T00:00:01Z", "fieldsV1": {"f:spec": {"f:template": {"f:spec": {}}}}},
            {"time": "2030-01-01T00:00:03Z", "fieldsV1": {"f:spec": {"f:replicas": {}}}},
            {"time": "2030-01-01T00:00:04Z", "fieldsV1": {"f:status": {}}},
        ]))
        .unwrap();
        assert_eq!(written.unwrap().to_string(), "2030-01-01T00:00:02Z");
    }
}

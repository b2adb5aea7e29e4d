//! The metadata of a pod or a workload, less the field sets of its managers, which outweigh all the rest of it.

use handover_common::metadata::LeanMeta;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::ObjectMeta;
use serde::{Deserialize, de::IgnoredAny};

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(from = "LeanMeta<Vec<Manager>>")]
pub struct Metadata {
    pub object: ObjectMeta,
    /// The apiserver's time for the last write that can have set `spec.template`.
    pub template_written: Option<Timestamp>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Manager {
    time: Option<Time>,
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

impl From<LeanMeta<Vec<Manager>>> for Metadata {
    fn from(sent: LeanMeta<Vec<Manager>>) -> Self {
        let (object, managers) = sent.into_parts();
        let of_template = |manager: Manager| manager.fields_v1?.spec?.template.and(manager.time).map(|time| time.0);
        Self { object, template_written: managers.into_iter().flatten().filter_map(of_template).max() }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn only_a_manager_of_the_template_dates_it() {
        let metadata: Metadata = from_value(json!({"managedFields": [
            {"time": "2030-01-01T00:00:02Z", "fieldsV1": {"f:spec": {"f:template": {"f:metadata": {}}}}},
            {"time": "2030-01-01T00:00:01Z", "fieldsV1": {"f:spec": {"f:template": {"f:spec": {}}}}},
            {"time": "2030-01-01T00:00:03Z", "fieldsV1": {"f:spec": {"f:replicas": {}}}},
            {"time": "2030-01-01T00:00:04Z", "fieldsV1": {"f:status": {}}},
        ]}))
        .unwrap();
        assert_eq!(metadata.template_written.unwrap().to_string(), "2030-01-01T00:00:02Z");
    }
}

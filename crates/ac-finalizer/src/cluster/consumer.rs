//! Profiles, and the consumers that are read through them.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::{api::DynamicObject, core::Expression};
use serde_json::Value;

use super::failure::{Failure, Known};
use crate::{
    api::{Claim, ConsumerProfileSpec, GuardReason},
    field_path::FieldPath,
    labels::{self, Labels},
    name::printable,
};

/// A `ConsumerProfile` that has been checked.
#[derive(Debug, Clone, PartialEq)]
pub struct Profile {
    pub name: String,
    pub spec: ConsumerProfileSpec,
    pub secret_paths: Vec<FieldPath>,
    status_paths: Vec<FieldPath>,
    pods: Option<Vec<Expression>>,
}

/// What matters of one consumer.
#[derive(Debug, Clone, PartialEq)]
pub struct Consumer {
    pub name: String,
    pub uid: String,
    pub generation: i64,
    pub terminating: bool,
    /// The Secrets that its spec names, in the order of the profile's paths.
    pub named: Vec<Reference>,
    /// The Secrets that its status names.
    pub remembered: Vec<String>,
    /// Why it does not count as ready at its current generation.
    pub unready: Option<String>,
    /// Why a path could not be read, which leaves `named` incomplete.
    pub unreadable: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Reference {
    pub secret: String,
    /// An index into the profile's `secret_paths`.
    pub path: usize,
    pub written_at: Option<Timestamp>,
}

impl Profile {
    pub fn parse(name: &str, spec: &ConsumerProfileSpec) -> Known<Self> {
        let invalid = |why: String| Failure::new(GuardReason::InvalidProfile, format!("ConsumerProfile {name}: {why}"));
        let paths = |texts: &[String]| -> Known<Vec<FieldPath>> {
            texts.iter().map(|text| FieldPath::parse(text).map_err(invalid)).collect()
        };
        let pods = spec.pods.clone().map(|pods| {
            labels::parse_selector(&LabelSelector {
                match_labels: pods.match_labels,
                match_expressions: pods.match_expressions,
            })
        });
        Ok(Self {
            name: name.to_owned(),
            spec: spec.clone(),
            secret_paths: paths(&spec.secret_paths)?,
            status_paths: paths(&spec.status_paths)?,
            pods: pods.transpose().map_err(invalid)?,
        })
    }

    /// Whether it still has the path at which the claim was made.
    pub fn reads(&self, claim: &Claim) -> bool {
        self.secret_paths.iter().any(|path| path.as_str() == claim.path)
    }

    pub fn finds_pods(&self) -> bool {
        self.pods.is_some()
    }

    /// The group of pods that these labels put a pod in, if the profile selects it at all.
    pub fn group_of_pod<'a>(&self, labels: &'a Labels) -> Option<&'a str> {
        self.pods.as_ref().filter(|selector| labels.matches(selector))?;
        self.name_label().map_or(Some(""), |key| labels.get(key))
    }

    /// The group of pods that belongs to this consumer. Without a name label, all consumers share one.
    pub fn group_of_consumer<'a>(&self, name: &'a str) -> &'a str {
        if self.name_label().is_some() { name } else { "" }
    }

    fn name_label(&self) -> Option<&str> {
        self.spec.pods.as_ref()?.name_label.as_deref()
    }

    pub fn read(&self, object: DynamicObject) -> Consumer {
        let DynamicObject { metadata, data, .. } = object;
        let mut unreadable = None;
        let mut names = |path: &FieldPath| {
            let found = path.names(&data).map_err(|why| unreadable = Some(why)).unwrap_or_default();
            found.into_iter().map(printable).collect::<Vec<_>>()
        };
        let mut named = Vec::new();
        for (index, path) in self.secret_paths.iter().enumerate() {
            let written_at = path.written_at(metadata.managed_fields.as_deref().unwrap_or_default());
            named.extend(names(path).into_iter().map(|secret| Reference { secret, path: index, written_at }));
        }
        named.shrink_to_fit();
        let remembered = self.status_paths.iter().flat_map(names).collect();
        let generation = metadata.generation.unwrap_or_default();
        Consumer {
            name: metadata.name.unwrap_or_default(),
            uid: metadata.uid.unwrap_or_default(),
            generation,
            terminating: metadata.deletion_timestamp.is_some(),
            named,
            remembered,
            unready: unready(&data["status"], &self.spec.ready_condition, generation),
            unreadable,
        }
    }
}

impl Consumer {
    pub fn names(&self, secret: &str) -> bool {
        self.named.iter().any(|reference| reference.secret == secret)
    }
}

/// A true condition says nothing unless the status, or the condition itself, tells which generation it is about.
fn unready(status: &Value, condition: &str, generation: i64) -> Option<String> {
    let mut conditions = status["conditions"].as_array().into_iter().flatten();
    let Some(found) = conditions.find(|found| found["type"] == condition) else {
        return Some(format!("it has no condition {condition}"));
    };
    let observed: Vec<i64> = [status, found].iter().filter_map(|part| part["observedGeneration"].as_i64()).collect();
    if observed.is_empty() {
        Some(format!("neither its status nor its condition {condition} has an observedGeneration"))
    } else if observed.iter().any(|observed| *observed != generation) {
        Some(format!("its status is not yet about generation {generation}"))
    } else if found["status"] != "True" {
        Some(format!("it is not {condition}"))
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn ready_counts_only_at_the_current_generation() {
        let ready = |top: Option<i64>, own: Option<i64>, value: &str| {
            let condition = json!({"type": "Ready", "status": value, "observedGeneration": own});
            unready(&json!({"observedGeneration": top, "conditions": [condition]}), "Ready", 2).is_none()
        };
        assert!(ready(Some(2), None, "True"));
        assert!(ready(None, Some(2), "True"));
        assert!(!ready(Some(1), None, "True"));
        assert!(!ready(Some(2), Some(1), "True"));
        assert!(!ready(None, None, "True"));
        assert!(!ready(Some(2), None, "Unknown"));
        assert!(unready(&Value::Null, "Ready", 2).is_some());
    }
}

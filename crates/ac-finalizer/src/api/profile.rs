//! The kind `ConsumerProfile`.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelectorRequirement;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::is_default;

/// How to read one kind of consumer.
#[derive(CustomResource, Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "credentials.handover.dev",
    version = "v1alpha1",
    kind = "ConsumerProfile",
    category = "handover",
    doc = "Tells how a kind of resource names its credential Secret, and how it shows that a rollout is over.",
    printcolumn(name = "Group", type_ = "string", json_path = ".spec.group"),
    printcolumn(name = "Kind", type_ = "string", json_path = ".spec.kind"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct ConsumerProfileSpec {
    /// The API group of the kind. Empty for the core group.
    #[serde(default)]
    pub group: String,
    /// The version to read. When absent, the one that the apiserver prefers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// The kind, which must be namespaced.
    #[schemars(length(min = 1))]
    pub kind: String,
    /// The fields that name a Secret, such as `spec.auth.applicationCredentialSecret`. `*` is any key or index.
    #[schemars(length(min = 1, max = 32))]
    pub secret_paths: Vec<String>,
    /// The fields in which the consumer's own operator remembers the previous Secret. They are only read, to find a
    /// rotation that began before the guard did.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub status_paths: Vec<String>,
    /// The condition that is true once a rollout is over.
    #[serde(default = "ready")]
    pub ready_condition: String,
    /// The pods that use the credential, all of which are replaced when it changes. Without it, the only evidence
    /// is readiness, and that no pod refers to the Secret.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pods: Option<PodSelector>,
    /// The consumer reads the Secret anew for each use, so it never keeps a credential that was overwritten.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rereads_secret: bool,
}

/// Finds a consumer's pods in its namespace.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PodSelector {
    /// Labels that the pods have.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub match_labels: Option<BTreeMap<String, String>>,
    /// Requirements that their labels meet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub match_expressions: Option<Vec<LabelSelectorRequirement>>,
    /// A label whose value is the consumer's name, to tell several consumers of one kind apart.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name_label: Option<String>,
}

fn ready() -> String {
    "Ready".to_owned()
}

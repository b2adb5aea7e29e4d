//! The kind `ConsumerProfile`.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelectorRequirement;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::is_default;

/// Tells the controller how one kind of consumer names its Secret, and which pods belong to it. Breaking or deleting a
/// profile releases nothing.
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
    /// The API version to read. The default is the one that the apiserver prefers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// The kind, which must be namespaced.
    #[schemars(length(min = 1))]
    pub kind: String,
    /// Up to 32 fields that name a Secret in the consumer's namespace, such as `spec.auth.applicationCredentialSecret`.
    /// `*` matches any key or index. An absent or empty field is ignored.
    #[schemars(length(min = 1, max = 32))]
    pub secret_paths: Vec<String>,
    /// Up to 32 fields in which the consumer's operator records the previous Secret. They reveal a rotation that began
    /// before the guard existed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub status_paths: Vec<String>,
    /// The condition that is true once a rollout has finished. The status or the condition must have an
    /// `observedGeneration`, and each that exists must be current. Without one, an old Secret is held until the
    /// consumer is deleted.
    #[serde(default = "ready")]
    pub ready_condition: String,
    /// Selects the pods that use the credential. A rotation must replace all of them, through a new template if a
    /// workload creates them. Without it, a release waits only for readiness, which can be stale, and for pods that
    /// refer to the Secret.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pods: Option<PodSelector>,
    /// Set this if the consumer reads the Secret for each use, so that the issuer need not wait for it after an update.
    /// Otherwise, without `pods`, the issuer waits until the old credential expires.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rereads_secret: bool,
}

/// Finds a consumer's pods in its namespace.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PodSelector {
    /// Labels that the pods must have.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub match_labels: Option<BTreeMap<String, String>>,
    /// Requirements that the pods' labels must meet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub match_expressions: Option<Vec<LabelSelectorRequirement>>,
    /// A pod label whose value is the consumer's name. Without it, consumers of one kind wait for each other's pods.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name_label: Option<String>,
}

fn ready() -> String {
    "Ready".to_owned()
}

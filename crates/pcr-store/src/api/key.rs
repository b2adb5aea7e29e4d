//! AttestationKey.

use handover_common::conditions::Condition;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A TPM's attestation key whose quotes are trusted.
#[derive(Debug, Clone, Default, PartialEq, CustomResource, JsonSchema, Serialize, Deserialize)]
#[kube(group = "attestation.handover.dev", version = "v1alpha1", kind = "AttestationKey", namespaced)]
#[kube(
    status = "AttestationKeyStatus",
    category = "handover",
    doc = "A TPM's attestation key whose quotes are trusted."
)]
#[kube(
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#
)]
#[kube(
    printcolumn = r#"{"name":"Reason","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].reason"}"#
)]
#[kube(printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#)]
#[serde(rename_all = "camelCase")]
pub struct AttestationKeySpec {
    /// The public key, in PEM.
    #[schemars(length(max = 8192))]
    pub public_key: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AttestationKeyStatus {
    /// The generation that this status is about.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Ready: Trustee holds the key.
    #[serde(default)]
    #[schemars(schema_with = "super::conditions_schema")]
    pub conditions: Vec<Condition>,
    /// The key as it was last read back from trusted_aks. It stays there while the spec holds no valid key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ak_public: Option<String>,
}

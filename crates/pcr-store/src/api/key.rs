//! AttestationKey.

use handover_common::conditions::Condition;
use kube::{CustomResource, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::MACHINE;
use crate::rsa_key;

/// The attestation key of a trusted node's TPM.
#[derive(Debug, Clone, Default, PartialEq, CustomResource, JsonSchema, Serialize, Deserialize)]
#[kube(group = "attestation.handover.dev", version = "v1alpha1", kind = "AttestationKey", namespaced)]
#[kube(status = "AttestationKeyStatus", category = "handover", doc = "The attestation key of a trusted node's TPM.")]
#[kube(
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#
)]
#[kube(
    printcolumn = r#"{"name":"Reason","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].reason"}"#
)]
#[kube(printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#)]
#[serde(rename_all = "camelCase")]
pub struct AttestationKeySpec {
    /// The RSA public key in PEM, of at least 2048 bits.
    #[schemars(length(max = 8192))]
    pub public_key: String,
    /// The paths of this node's secrets in Trustee, as REPOSITORY/TYPE/TAG, where any part may be `*`. Only keys that
    /// list a path can read it, and it stays reserved after they are deleted. The default is `default/NAME/*`, with
    /// this key's name or, for an imported key, its Machine's id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 16))]
    pub resources: Option<Vec<ResourcePattern>>,
}

/// A path of Trustee's resources, in which a part may be *.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, JsonSchema, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ResourcePattern(
    #[schemars(length(max = 320), regex(pattern = r"^((\*|[\w-][\w.-]*)/){2}(\*|[\w-][\w.-]*)$"))] pub String,
);

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AttestationKeyStatus {
    /// The generation that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Ready means that Trustee trusts the key and reserves its paths.
    #[serde(default)]
    #[schemars(schema_with = "super::schema::conditions_schema")]
    pub conditions: Vec<Condition>,
    /// The key that was last confirmed in Trustee. It stays trusted while the spec has no valid key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ak_public: Option<String>,
    /// Whether this is an imported key whose original the operator no longer admits.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub superseded: bool,
}

impl ResourcePattern {
    /// The paths of one of upstream's Machines, its disk key among them, unless its id cannot be a part of a path.
    pub fn of_machine(id: &str) -> Option<Self> {
        let is_plain = id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
        // Upstream names the disk key's Secret after the id.
        (is_plain && (1..=253).contains(&id.len()) && !id.starts_with('.')).then(|| Self(format!("default/{id}/*")))
    }
}

impl AttestationKey {
    /// Whether a key of it was ever proven to be in a Trustee.
    pub fn was_published(&self) -> bool {
        self.status.as_ref().is_some_and(|status| status.ak_public.is_some())
    }

    /// The key that was last published for it, if that is still valid.
    pub fn published_ak(&self) -> Option<String> {
        self.status.as_ref()?.ak_public.clone().filter(|ak| rsa_key::is_valid_ak(ak))
    }

    /// The key that it stands for: that of its spec, or else the one that was last published.
    pub fn ak(&self) -> Option<String> {
        rsa_key::ak_public(&self.spec.public_key).ok().or_else(|| self.published_ak())
    }

    /// The resources that it names.
    pub fn resources(&self) -> Vec<ResourcePattern> {
        let of_machine = || ResourcePattern::of_machine(self.annotations().get(MACHINE)?);
        let default =
            || vec![of_machine().unwrap_or_else(|| ResourcePattern(format!("default/{}/*", self.name_any())))];
        self.spec.resources.clone().unwrap_or_else(default)
    }
}

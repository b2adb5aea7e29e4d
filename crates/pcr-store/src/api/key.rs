//! AttestationKey.

use handover_common::conditions::Condition;
use kube::{CustomResource, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::MACHINE;
use crate::rsa_key;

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
    /// The RSA public key, in PEM.
    #[schemars(length(max = 8192))]
    pub public_key: String,
    /// The resources that are served only to the keys that name them, as REPOSITORY/TYPE/TAG, where a part may be *.
    /// The default is default/NAME/*, with this key's name or, if it was imported, its Machine's id. They stay reserved
    /// when the key has gone.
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
    /// The generation that this status is about.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Ready: Trustee holds the key, and enforces its resources.
    #[serde(default)]
    #[schemars(schema_with = "super::schema::conditions_schema")]
    pub conditions: Vec<Condition>,
    /// The key as it was last proven to be in Trustee. It stays there while the spec holds no valid key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ak_public: Option<String>,
    /// Whether it was imported, and upstream was last seen not to admit its key.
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

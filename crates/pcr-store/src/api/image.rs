//! ApprovedImage.

use handover_common::conditions::{self, Condition, STALLED};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::{CustomResource, KubeSchema, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{COMMITTED, IMPORTED, Ref};
use crate::boot::{chain::Chain, event::Digest, layout::File, prediction::Prediction, quirks::Overrides};

/// A bootable image that nodes may run.
#[derive(Debug, Clone, Default, PartialEq, CustomResource, KubeSchema, Serialize, Deserialize)]
#[kube(group = "attestation.handover.dev", version = "v1alpha1", kind = "ApprovedImage", namespaced)]
#[kube(status = "ApprovedImageStatus", category = "handover", doc = "A bootable image that nodes may run.")]
#[kube(
    printcolumn = r#"{"name":"Committed","type":"string","jsonPath":".status.conditions[?(@.type==\"Committed\")].status"}"#
)]
#[kube(
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#
)]
#[kube(
    printcolumn = r#"{"name":"Reason","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].reason"}"#
)]
#[kube(printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#)]
#[kube(printcolumn = r#"{"name":"Image","type":"string","jsonPath":".spec.image","priority":1}"#)]
#[serde(rename_all = "camelCase")]
pub struct ApprovedImageSpec {
    /// The image, by digest. It cannot be changed.
    #[x_kube(validation = Rule::new("self == oldSelf").message("image is immutable: approve another one"))]
    #[x_kube(validation = Rule::new("self.matches('^[^@ ]+@sha256:[0-9a-f]{64}$')").message("image must end in @sha256:DIGEST"))]
    #[schemars(length(max = 1024))]
    pub image: String,
    /// Secrets with logins for its registry.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16))]
    pub image_pull_secrets: Vec<Ref>,
    /// The BootPlatforms that it runs on. Without any, the one named default; with neither, it is not published.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16))]
    pub platform_refs: Vec<Ref>,
    /// How it boots, if its files allow more than one way.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub chain: Option<Chain>,
    /// Corrections to what pcr-store knows of its binaries.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overrides: Option<Overrides>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ApprovedImageStatus {
    /// The generation that this status is about.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Committed: the values are stored here. Ready: Trustee holds and enforces them.
    #[serde(default)]
    #[schemars(schema_with = "super::schema::conditions_schema")]
    pub conditions: Vec<Condition>,
    #[serde(flatten)]
    pub first: Prediction,
    /// The values for further platforms and boot stages.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub variants: Vec<Prediction>,
    /// The chain that was predicted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub chain: Option<Chain>,
    /// The files that the prediction rests on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<File>,
    /// A digest of the spec, the platforms and the version of pcr-store that the values were computed from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub inputs: Option<Digest>,
    /// Whether values of this image were ever proven to be in a Trustee.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub published: bool,
    /// The logins that its registry has rejected. Each waits for up to an hour, or until its Secret changes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rejected_logins: Vec<RejectedLogin>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RejectedLogin {
    /// The pull secret.
    pub secret: String,
    /// The version of it that was read.
    pub resource_version: String,
    /// Which of its logins for this image, from 0 for the most specific.
    pub entry: u8,
    /// When.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub at: Option<MicroTime>,
}

impl ApprovedImageStatus {
    /// All that is stored.
    pub fn predictions(&self) -> impl Iterator<Item = &Prediction> {
        [&self.first].into_iter().chain(&self.variants).filter(|prediction| !prediction.pcrs.is_empty())
    }

    /// Replaces all that is stored.
    pub fn set_predictions(&mut self, predictions: Vec<Prediction>) {
        let mut predictions = predictions.into_iter();
        self.first = predictions.next().unwrap_or_default();
        self.variants = predictions.collect();
    }
}

impl ApprovedImage {
    /// All the predictions in its status.
    pub fn predictions(&self) -> impl Iterator<Item = &Prediction> {
        self.status.iter().flat_map(ApprovedImageStatus::predictions)
    }

    /// The digest of the image, which is the same in any registry.
    pub fn digest(&self) -> &str {
        self.spec.image.rsplit('@').next().unwrap_or_default()
    }

    /// Whether the values for its present spec are in its status.
    pub fn is_committed(&self) -> bool {
        self.status.as_ref().is_some_and(|status| {
            conditions::is_true(&status.conditions, COMMITTED) && status.observed_generation == self.metadata.generation
        })
    }

    /// Whether it was refused, and will have no values until it is edited.
    pub fn is_stalled(&self) -> bool {
        self.status.as_ref().is_some_and(|status| conditions::is_true(&status.conditions, STALLED))
    }

    /// Whether values of it were ever proven to be in a Trustee.
    pub fn was_published(&self) -> bool {
        self.status.as_ref().is_some_and(|status| status.published)
    }

    /// Whether it asks for imported values to be kept.
    pub fn keeps_imported(&self) -> bool {
        self.annotations().contains_key(IMPORTED)
    }
}

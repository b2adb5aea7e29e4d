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
    /// The image, as NAME@sha256:DIGEST. It cannot be changed.
    #[x_kube(validation = Rule::new("self == oldSelf").message("image is immutable: approve another one"))]
    #[x_kube(validation = Rule::new("self.matches('^[^@ ]+@sha256:[0-9a-f]{64}$')").message("image must end in @sha256:DIGEST"))]
    #[schemars(length(max = 1024))]
    pub image: String,
    /// Secrets of type kubernetes.io/dockerconfigjson with logins for the registry.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16))]
    pub image_pull_secrets: Vec<Ref>,
    /// The BootPlatforms of the machines that boot this image. If empty, the one named default is used. If that does
    /// not exist either, the image is not published.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16))]
    pub platform_refs: Vec<Ref>,
    /// The boot chain. Set it if the image's files allow more than one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub chain: Option<Chain>,
    /// Settings for boot binaries whose version pcr-store does not know. Check them with pcr-store explain.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overrides: Option<Overrides>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ApprovedImageStatus {
    /// The generation that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Committed means that the predicted values are stored here. Ready means that Trustee enforces them. Stalled means
    /// that the image is refused.
    #[serde(default)]
    #[schemars(schema_with = "super::schema::conditions_schema")]
    pub conditions: Vec<Condition>,
    #[serde(flatten)]
    pub first: Prediction,
    /// The values for further platforms and boot stages.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub variants: Vec<Prediction>,
    /// The boot chain that was used.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub chain: Option<Chain>,
    /// The boot files that were used.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<File>,
    /// A digest of the spec, the platforms and pcr-store's version. The values are computed again when it changes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub inputs: Option<Digest>,
    /// Whether this image's values were ever confirmed in a Trustee.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub published: bool,
    /// The logins that the registry rejected. Each is tried again within an hour, or when its Secret changes.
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
    /// When it was rejected.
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

//! The reference values that we keep in Trustee.

use std::collections::{BTreeMap, BTreeSet};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    api::ResourcePattern,
    boot::{event::Digest, prediction::Prediction},
};

/// The trusted attestation keys, for policies of others. Ours has them from [`ACCESS`].
pub const KEYS: &str = "trusted_aks";
/// Whole combinations of PCR values.
pub const TUPLES: &str = "tpm_pcr_tuples";
/// An [`Access`].
pub const ACCESS: &str = "handover_access";
/// The [`Images`], or null if they are too large.
pub const IMAGES: &str = "handover_images";
/// The values of each of [`PCRS`](crate::boot::event::PCRS).
pub const PCR_LISTS: [&str; 4] = ["tpm_pcr4", "tpm_pcr7", "tpm_pcr11", "tpm_pcr14"];
/// Every value, in the order of writing. An empty one is written as `[]`: Trustee cannot delete one.
pub const NAMES: [&str; 9] =
    [ACCESS, KEYS, IMAGES, TUPLES, "tpm_pcr4", "tpm_pcr7", "tpm_pcr11", "tpm_pcr14", "tpm_svn"];

/// Reference values by name, as compact JSON with sorted keys.
pub type Values = BTreeMap<&'static str, String>;

/// Which key gets which resources.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Access {
    /// What each trusted key names.
    pub keys: BTreeMap<String, BTreeSet<ResourcePattern>>,
    /// What any key names or has named.
    pub reserved: BTreeSet<ResourcePattern>,
    /// The part of `reserved` that is there only while a Machine of upstream's awaits its key.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub awaited: BTreeSet<ResourcePattern>,
    /// Whether each attestation result carries `reserved`, as the resource policy is not ours to write.
    pub reserved_in_verdict: bool,
    /// Whether evidence that names no key is refused.
    pub require_trusted_key: bool,
}

/// What the PCR values were combined from, by the name of each ApprovedImage. A restore may have lost it in the cluster.
pub type Images = BTreeMap<String, Image>;

/// One of [`Images`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Image {
    /// Its `spec.image`.
    pub image: String,
    /// Its published predictions.
    pub predictions: Vec<Prediction>,
}

/// Whether a value comes from the keys, and not from the images.
pub fn is_about_keys(name: &str) -> bool {
    [KEYS, ACCESS].contains(&name)
}

/// Whether no other program has a use for this name.
pub fn is_private(name: &str) -> bool {
    [ACCESS, IMAGES].contains(&name)
}

/// Whether the trusted-execution-clusters operator may write this name. Where it runs, we never do.
pub fn is_upstreams(name: &str) -> bool {
    !is_private(name) && name != TUPLES
}

/// What a list has. Anything else counts as one item.
pub fn items(value: &str) -> BTreeSet<String> {
    serde_json::from_str(value).unwrap_or_else(|_| BTreeSet::from_iter((value != "null").then(|| value.to_owned())))
}

/// The digest of a list, as we write it.
pub fn digest(list: &BTreeSet<String>) -> Digest {
    Digest::of(to_json(list))
}

/// The spelling of a value that was read. A list of strings is a set, and gets the order in which we write it.
pub fn canonical(value: &serde_json::Value) -> String {
    BTreeSet::<String>::deserialize(value).map_or_else(|_| to_json(value), |set| to_json(&set))
}

/// The name of a value's [`copy`].
pub fn copy_name(name: &str) -> String {
    format!("handover_copy_{name}")
}

/// A value with its digest. Trustee's Rego cannot hash, so our policy compares the value with this.
pub fn copy(value: &str) -> String {
    format!(r#"{{"digest":"{}","value":{value}}}"#, Digest::of(value))
}

/// The largest request that a value of `length` bytes takes, which is that of its copy.
pub fn needed_bytes(name: &str, length: usize) -> usize {
    request_size(&copy_name(name), copy("").len() + length)
}

/// A value, if it is there and has the form that we give it.
pub fn parse<T: DeserializeOwned>(values: &Values, name: &str) -> Option<T> {
    serde_json::from_str(values.get(name)?).ok()
}

/// The one spelling of a value, so that what is read back has the digest of what was written.
pub fn to_json(value: &impl Serialize) -> String {
    // Lists and records of strings always serialize.
    let mut value = serde_json::to_value(value).unwrap_or_default();
    value.sort_all_objects();
    value.to_string()
}

/// The body that sets `name` to the JSON text `value`.
pub fn write_request(name: &str, value: &str) -> String {
    let payload = STANDARD.encode(format!("{{\"{name}\":{value}}}"));
    format!(r#"{{"version":"0.1.0","type":"sample","payload":"{payload}"}}"#)
}

/// The length of [`write_request`], for a value of `length` bytes.
pub fn request_size(name: &str, length: usize) -> usize {
    r#"{"version":"0.1.0","type":"sample","payload":""}"#.len() + (name.len() + length + 5).div_ceil(3) * 4
}

//! The annotation in which an issued Secret says which credential it has, and which of its keys are ours.

use std::collections::BTreeMap;

use handover_common::hash::sha256_fields;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::{ResourceExt, api::ObjectMeta};
use serde::{Deserialize, Serialize};

use super::names::ISSUED;
use crate::{
    adopt::{self, Pair, Share},
    render::{ID_KEY, SECRET_KEY},
};

/// What an issued Secret says of itself, in the same write as its data.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Stamp {
    pub version: u32,
    /// The name of the `ApplicationCredential`.
    pub owner: String,
    /// The credential's name in Keystone.
    pub name: String,
    pub id: String,
    pub expires_at: Timestamp,
    /// Whether the Secret was there before this credential.
    pub replaced: bool,
    /// The keys that are ours, and a digest of them.
    pub keys: Vec<String>,
    pub digest: String,
    /// The user's keys that we have a part in.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub shared: BTreeMap<String, Share>,
}

impl Stamp {
    pub const VERSION: u32 = 1;

    pub fn of(secret: &Secret) -> Option<Self> {
        Self::in_metadata(&secret.metadata)
    }

    pub fn in_metadata(meta: &ObjectMeta) -> Option<Self> {
        let text = meta.annotations.as_ref()?.get(ISSUED)?;
        serde_json::from_str(text).ok().filter(|stamp: &Self| stamp.version == Self::VERSION)
    }

    /// Whether our part of the Secret is as we wrote it.
    pub fn is_intact(&self, secret: &Secret) -> bool {
        let credential = self.credential(secret);
        let has_share =
            |(key, share): (&String, &Share)| share.is_intact(value(secret, key).unwrap_or_default(), credential);
        self.digest == digest(secret, &self.keys)
            && secret.labels().contains_key(ISSUED)
            && self.shared.iter().all(has_share)
    }

    pub fn credential<'a>(&'a self, secret: &'a Secret) -> Pair<'a> {
        Pair(&self.id, trimmed(secret, SECRET_KEY))
    }

    /// Whether it also has no key of anyone else's.
    pub fn is_all_ours(&self, secret: &Secret) -> bool {
        self.is_intact(secret) && secret.data.iter().flatten().all(|(key, _)| self.keys.contains(key))
    }
}

/// A digest of these keys.
pub fn digest(secret: &Secret, keys: &[String]) -> String {
    hex::encode(sha256_fields(keys.iter().map(|key| value(secret, key).unwrap_or_default())))
}

pub fn value<'a>(secret: &'a Secret, key: &str) -> Option<&'a [u8]> {
    Some(&secret.data.as_ref()?.get(key)?.0)
}

pub fn trimmed<'a>(secret: &'a Secret, key: &str) -> &'a str {
    value(secret, key).and_then(|bytes| str::from_utf8(bytes).ok()).unwrap_or_default().trim()
}

/// Whether a pod that starts now can read this credential in a key that we write.
pub fn offers(secret: &Secret, id: &str) -> bool {
    let written =
        Stamp::of(secret).into_iter().flat_map(|stamp| stamp.keys.into_iter().chain(stamp.shared.into_keys()));
    let has_it = |key: String| value(secret, &key).is_some_and(|bytes| adopt::contains(bytes, id));
    written.chain([ID_KEY.to_owned()]).any(has_it)
}

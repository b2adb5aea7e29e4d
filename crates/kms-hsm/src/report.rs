//! What a plugin says about itself.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{cause::Cause, encoding::Encoding, key::Key, keyring::Keyring};

/// What a plugin really does.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct PluginReport {
    /// The plugin's version.
    pub version: String,
    /// The keyring that it serves. Absent while it waits for one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keyring: Option<Keyring>,
    /// Why it does not use the keyring file as that now stands.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keyring_problem: Option<String>,
    /// The key that it would write with if it started without its keyring file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fallback: Option<Key>,
    /// The key in its flags, which it always decrypts with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub flagged: Option<Key>,
    /// How it stores ciphertext. Absent if it cannot be told how to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encoding: Option<EncodingReport>,
    /// The keys that it has tried.
    pub trials: Vec<KeyCheck>,
    /// The newest version of the write key, if the agent asked for it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub newest: Option<Key>,
    /// Why it could not look that up.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub newest_problem: Option<String>,
    /// The keys, but for the write key, that its clients have asked it to decrypt with. Absent if it does not count.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uses: Option<Vec<KeyUse>>,
}

/// A plugin's encoding.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct EncodingReport {
    /// The one that it writes. Absent while it waits for a keyring.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub writes: Option<Encoding>,
    /// Its `--ciphertext-encoding`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub flag: Option<Encoding>,
    /// The keys under which it has met the other encoding.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub strays: Vec<EncodingMismatch>,
}

/// A data key that was decrypted, or had been wrapped, in another encoding than the one being written.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct EncodingMismatch {
    /// The key's URL.
    pub key: Key,
    /// When the last one was, by the node's clock.
    #[schemars(with = "String")]
    pub at: Timestamp,
}

/// The decryptions that a plugin was asked for with one key.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct KeyUse {
    /// The key's URL.
    pub key: Key,
    /// How many the process that had the last one has had.
    pub count: i64,
    /// When the last one was, by the node's clock.
    #[schemars(with = "String")]
    pub last_used_at: Timestamp,
    /// Whether the last one failed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub failed: bool,
}

impl PluginReport {
    /// The key in its flags. An earlier release names it only as its fallback.
    pub fn flagged_key(&self) -> Option<&Key> {
        self.flagged.as_ref().or(self.fallback.as_ref())
    }

    /// How the last check of `key` ended.
    pub fn key_check(&self, key: &Key) -> Option<&KeyCheck> {
        self.trials.iter().find(|check| check.key == *key)
    }
}

/// The outcome of wrapping and unwrapping random bytes with a key.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct KeyCheck {
    /// The key's URL.
    pub key: Key,
    /// Why it failed. Absent if it worked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure: Option<Failure>,
    /// When the key stops encrypting.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub expires_at: Option<Timestamp>,
    /// Whether the plugin could not read the key's attributes, and so cannot tell when it expires.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub expiry_unknown: bool,
}

/// Why a trial failed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Failure {
    /// The kind of failure, such as `KeyDisabled`.
    #[schemars(with = "String")]
    pub cause: Cause,
    /// The details, and what to do.
    pub message: String,
}

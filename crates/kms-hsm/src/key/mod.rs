//! The id of a key. It is opaque: only a key store, and the commands that are about that store, look inside it.

pub mod azure;

use std::{borrow::Cow, fmt, str::FromStr};

use handover_common::hash::sha256_hex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use self::azure::AzureKey;
pub use self::azure::InvalidName;
use crate::encoding::Encoding;

/// One version of a key. It is stored as its URL, and two spellings of that are one key.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Key(AzureKey);

impl Key {
    /// The KMS `key_id` that we write, which is that of Azure/kubernetes-kms.
    pub fn id(&self) -> String {
        sha256_hex(self.to_string())
    }

    /// Every `key_id` that stands for this key: OpenShift's fork may lower the URL before it hashes it.
    pub fn ids(&self) -> [String; 2] {
        [self.id(), sha256_hex(self.to_string().to_ascii_lowercase())]
    }

    /// The `key_id` that data passes through on its way to `encoding`. No other plugin reads it.
    pub fn interim_id(&self, encoding: Encoding) -> String {
        format!("{}-{encoding}", self.id())
    }

    /// Those of [`Self::ids`], and the interim ones.
    pub fn every_id(&self) -> impl Iterator<Item = String> + use<> {
        self.ids().into_iter().chain(Encoding::ALL.map(|encoding| self.interim_id(encoding)))
    }

    /// The fingerprint that the status shows.
    pub fn fingerprint(&self) -> String {
        self.0.fingerprint()
    }

    /// The name that HyperShift gives this key's provider.
    pub fn hypershift_provider_name(&self) -> String {
        self.0.provider_name()
    }

    /// Whether both are versions of one key.
    pub fn is_sibling(&self, other: &Self) -> bool {
        self.0.is_sibling(&other.0)
    }

    /// Whether a cluster may rotate from this key to `other`. Azure's cloud and type of vault never change.
    pub fn can_rotate_to(&self, other: &Self) -> bool {
        let (from, to) = (&self.0.vault, &other.0.vault);
        (from.type_, from.cloud) == (to.type_, to.cloud)
    }

    /// The kind of store that has it, in words, such as `KeyVault in AzurePublicCloud`.
    pub fn store_kind(&self) -> String {
        format!("{} in {}", self.0.vault.type_, self.0.vault.cloud.name)
    }

    /// The store that has it, in words, such as `KeyVault prod in AzurePublicCloud`.
    pub fn store_name(&self) -> String {
        let vault = &self.0.vault;
        format!("{} {} in {}", vault.type_, vault.name(), vault.cloud.name)
    }

    /// Its parts, for the code that is about Azure.
    pub fn azure(&self) -> &AzureKey {
        &self.0
    }
}

impl From<AzureKey> for Key {
    fn from(key: AzureKey) -> Self {
        Self(key)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for Key {
    type Err = InvalidName;

    fn from_str(url: &str) -> Result<Self, InvalidName> {
        url.parse().map(Self)
    }
}

impl TryFrom<String> for Key {
    type Error = InvalidName;

    fn try_from(url: String) -> Result<Self, InvalidName> {
        url.parse()
    }
}

impl From<Key> for String {
    fn from(key: Key) -> Self {
        key.to_string()
    }
}

impl JsonSchema for Key {
    fn schema_name() -> Cow<'static, str> {
        "Key".into()
    }

    fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
        String::json_schema(generator)
    }
}

/// A version of one key in one vault, for tests.
#[cfg(test)]
pub(crate) fn example(version: &str) -> Key {
    format!("https://prod.vault.azure.net/keys/etcd/{version}").parse().unwrap()
}

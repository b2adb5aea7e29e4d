//! An apiserver's EncryptionConfiguration, reduced to what may leave its node.
//!
//! The file can hold local keys, so nothing of it is kept or quoted but the names of resources and providers.

use std::collections::BTreeMap;

use anyhow::{Context, anyhow, ensure};
use handover_common::hash::sha256_hex;
use handover_runtime::text;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{
    Deserialize, Serialize,
    de::{DeserializeOwned, IgnoredAny},
};

use crate::GROUP;

/// Apiservers still take the second, and many guides use it.
const KINDS: [&str; 2] = ["EncryptionConfiguration", "EncryptionConfig"];
/// How the name of a KMS provider begins.
pub(crate) const KMS: &str = "kms:";
const OTHER_PROVIDERS: [&str; 4] = ["identity", "aescbc", "aesgcm", "secretbox"];

/// What the file says.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EncryptionConfig {
    /// The file's hash, as an apiserver's metrics give it.
    pub hash: String,
    /// When the file last changed, by the node's clock.
    #[schemars(with = "String")]
    pub changed_at: Timestamp,
    /// Its entries, in order.
    pub entries: Vec<OutlineEntry>,
}

/// Resources that share a list of providers.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct OutlineEntry {
    /// Names and wildcards.
    pub resources: Vec<String>,
    /// Such as `identity`, `aescbc` or `kms:v2:NAME`. The first one writes.
    pub providers: Vec<String>,
}

#[derive(Deserialize)]
struct Document {
    kind: String,
    resources: Vec<DocumentEntry>,
}

#[derive(Deserialize)]
struct DocumentEntry {
    resources: Vec<String>,
    providers: Vec<DocumentProvider>,
}

#[derive(Deserialize)]
struct DocumentProvider {
    kms: Option<Kms>,
    #[serde(flatten)]
    others: BTreeMap<String, Option<IgnoredAny>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Kms {
    api_version: Option<String>,
    name: String,
}

impl DocumentProvider {
    fn name(&self) -> Option<String> {
        if let Some(Kms { api_version, name }) = &self.kms {
            return Some(format!("{KMS}{}:{name}", api_version.as_deref().unwrap_or("v1")));
        }
        let is_set = |kind: &&str| self.others.get(*kind).is_some_and(Option::is_some);
        OTHER_PROVIDERS.into_iter().find(is_set).map(str::to_owned)
    }
}

impl EncryptionConfig {
    /// Parses the file's content. The hash is of the raw bytes, as the apiserver's is.
    pub fn parse(bytes: &[u8], changed_at: Timestamp) -> anyhow::Result<Self> {
        let document = documents::<Document>(bytes)?.into_iter().next().context("it is empty")?;
        ensure!(KINDS.iter().any(|kind| document.kind.eq_ignore_ascii_case(kind)), "it is of another kind");
        let entry = |entry: DocumentEntry| {
            let providers = entry.providers.iter().map(DocumentProvider::name).collect::<Option<_>>();
            Ok(OutlineEntry {
                resources: entry.resources.iter().map(|name| resource_name(name)).collect(),
                providers: providers.context("it has an unknown kind of provider")?,
            })
        };
        let entries = document.resources.into_iter().map(entry).collect::<anyhow::Result<_>>()?;
        Ok(Self { hash: format!("sha256:{}", sha256_hex(bytes)), changed_at, entries })
    }

    /// The names and wildcards that have a KMS provider. One that does not write may have written before, and
    /// another provider's name may hide our keys.
    pub fn under_kms(&self) -> impl Iterator<Item = &String> {
        let has_kms = |entry: &&OutlineEntry| entry.providers.iter().any(|provider| provider.starts_with(KMS));
        self.entries.iter().filter(has_kms).flat_map(|entry| &entry.resources)
    }

    /// Whether it has a KMS v2 provider of this name.
    pub fn has_provider(&self, name: &str) -> bool {
        self.entries.iter().any(|entry| entry.providers.contains(&format!("{KMS}v2:{name}")))
    }
}

/// Its documents, from YAML or JSON.
pub(crate) fn documents<T: DeserializeOwned>(bytes: &[u8]) -> anyhow::Result<Vec<T>> {
    let text = text::decode(bytes)?;
    // The parser's own message quotes the file.
    serde_saphyr::from_multiple(&text).map_err(|error| match error.location() {
        Some(place) => anyhow!("it cannot be parsed at line {}", place.line()),
        None => anyhow!("it cannot be parsed"),
    })
}

/// Whether `name` may be among the encrypted resources.
pub fn check_resource(name: &str) -> Result<(), String> {
    if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-".contains(&byte)) {
        return Err(format!("{name:?} is not the name of one resource, such as secrets or widgets.example.com"));
    }
    if name.ends_with(GROUP) || name == "leases.coordination.k8s.io" {
        return Err(format!("{name} must stay readable without a key"));
    }
    Ok(())
}

/// `secrets.` is `secrets`, while `*.` is how the core group's wildcard is spelled.
pub(crate) fn resource_name(name: &str) -> String {
    name.strip_suffix('.').filter(|name| *name != "*").unwrap_or(name).to_ascii_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = "apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources:
  - resources: [events]
    providers: [{identity: {}, aescbc: null, kms: null}]
  - resources: [secrets., Widgets.example.com]
    providers: &both
      - aescbc: {keys: [{name: first, secret: c2VjcmV0}]}
      - kms: {apiVersion: v2, name: azure, endpoint: 'unix:///run/plugin.sock'}
  - resources: ['*.apps']
    providers: *both
  - resources: ['*.']
    providers: [{kms: {name: former}}]
  - resources: ['*.*']
    providers: [{secretbox: {keys: [{name: first, secret: c2VjcmV0}]}}]
";

    fn parse(text: &str) -> anyhow::Result<EncryptionConfig> {
        EncryptionConfig::parse(text.as_bytes(), Timestamp::UNIX_EPOCH)
    }

    #[test]
    fn only_names_and_the_hash_are_kept() {
        let former_kind = FILE.replace("apiserver.config.k8s.io/", "").replace("Configuration", "Config");
        for text in [FILE.to_owned(), format!("\u{feff}---\r\n{}", FILE.replace('\n', "\r\n")), former_kind] {
            let config = parse(&text).unwrap();
            assert!(config.under_kms().eq(["secrets", "widgets.example.com", "*.apps", "*."]), "{config:?}");
            assert_eq!(config.entries[0].providers, ["identity"]);
            assert_eq!(config.entries[1].providers, ["aescbc", "kms:v2:azure"]);
            assert!(config.has_provider("azure") && !config.has_provider("former"));
            assert_eq!(config.hash, format!("sha256:{}", sha256_hex(&text)));
            let sent = serde_json::to_string(&config).unwrap();
            assert!(!["c2VjcmV0", "first", "plugin.sock"].iter().any(|part| sent.contains(part)), "{sent}");
        }
    }

    #[test]
    fn an_error_never_quotes_the_file() {
        for (bad, cause) in [
            (FILE.replace("c2VjcmV0}]}\n", "c2VjcmV0]}\n"), "at line"),
            (FILE.replace("providers: *both", "providers: c2VjcmV0"), "at line"),
            (FILE.replace("secretbox", "c2VjcmV0"), "unknown kind of provider"),
            (FILE.replace("kind: EncryptionConfiguration", "kind: c2VjcmV0"), "another kind"),
            (String::new(), "empty"),
        ] {
            let error = format!("{:#}", parse(&bad).unwrap_err());
            assert!(error.contains(cause) && !error.contains("c2VjcmV0"), "{error}");
        }
    }
}

//! The entries and providers of an EncryptionConfiguration, in full, and how an apiserver reads them.
//!
//! The file can hold local keys, so no error quotes more of it than the names of resources.

use std::collections::BTreeSet;

use anyhow::{Context, ensure};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::outline::{EncryptionConfig, KMS, documents};

pub(crate) const IDENTITY: &str = "identity";
/// That of Azure's own plugin, as its guides have it.
pub(crate) const USUAL_NAME: &str = "azurekmsprovider";
/// Where our static pod listens.
pub(crate) const ENDPOINT: &str = "unix:///run/kms-hsm/plugin.sock";
/// Where Azure's plugin listens by default, and HyperShift's sidecar of the active key.
pub(crate) const PEERS_ENDPOINTS: [&str; 2] = ["unix:///opt/azurekms.socket", HYPERSHIFT_ENDPOINT];
pub(crate) const HYPERSHIFT_ENDPOINT: &str = "unix:///opt/azurekmsactive.socket";

#[derive(Clone)]
pub(crate) struct Provider {
    /// Such as `aescbc` or `kms:v2:NAME`.
    pub name: String,
    /// All of it, as one line of YAML.
    pub text: String,
    /// A KMS provider's socket, and how long an apiserver waits for it.
    pub endpoint: Option<String>,
    timeout: Option<String>,
    /// The names of a local provider's keys.
    pub keys: Vec<String>,
}

impl Provider {
    pub(crate) fn identity() -> Self {
        let (name, text) = (IDENTITY.to_owned(), "identity: {}".to_owned());
        Self { name, text, endpoint: None, timeout: None, keys: Vec::new() }
    }

    /// The plugin of our static pod, under this name.
    pub(crate) fn ours(name: &str) -> Self {
        Self::kms("v2", name, ENDPOINT, Some("10s"))
    }

    pub(crate) fn kms(version: &str, name: &str, endpoint: &str, timeout: Option<&str>) -> Self {
        // A duration needs no quotes, and anything else must not break out of the line.
        let is_plain = |text: &&str| text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'.');
        let wait = timeout.filter(is_plain).map(|timeout| format!(", timeout: {timeout}")).unwrap_or_default();
        Self {
            name: format!("{KMS}{version}:{name}"),
            text: format!("kms: {{apiVersion: {version}, name: {}, endpoint: {}{wait}}}", json!(name), json!(endpoint)),
            endpoint: Some(endpoint.to_owned()),
            timeout: timeout.map(str::to_owned),
            keys: Vec::new(),
        }
    }

    /// Another provider of the same plugin.
    pub(crate) fn twin(&self, version: &str, name: &str) -> Self {
        Self::kms(version, name, self.endpoint.as_deref().unwrap_or(ENDPOINT), self.timeout.as_deref())
    }

    /// A KMS provider's version and name.
    pub(crate) fn kms_name(&self) -> Option<(&str, &str)> {
        self.name.strip_prefix(KMS)?.split_once(':')
    }

    /// Whether it reads values that an inventory counts under `stored`.
    pub(crate) fn reads(&self, stored: &str) -> bool {
        let key = stored.strip_prefix(&self.name).and_then(|rest| rest.strip_prefix(":v1:"));
        self.name == stored || key.is_some_and(|key| self.keys.iter().any(|known| known == key))
    }

    pub(crate) fn is_at(&self, endpoint: &str) -> bool {
        self.endpoint.as_deref() == Some(endpoint)
    }

    /// JSON, which every YAML parser reads as the same text.
    fn of(name: String, content: &Value) -> anyhow::Result<Self> {
        let text = |value: &Value| value.as_str().map(str::to_owned);
        let keys = content[&name]["keys"].as_array().into_iter().flatten();
        let keys = keys.map(|key| text(&key["name"]).filter(|_| key["secret"].is_string())).collect::<Option<_>>();
        let keys = keys.with_context(|| {
            format!("each {name} key needs a name and a secret, in quotes if they look like numbers")
        })?;
        let (endpoint, timeout) = (text(&content["kms"]["endpoint"]), text(&content["kms"]["timeout"]));
        Ok(Self { name, text: content.to_string(), endpoint, timeout, keys })
    }
}

#[derive(Clone)]
pub(crate) struct Entry {
    pub resources: Vec<String>,
    pub providers: Vec<Provider>,
}

impl Entry {
    /// Those of a file's first document, which is the one that an apiserver reads.
    pub(crate) fn all_of(bytes: &[u8]) -> anyhow::Result<Vec<Self>> {
        let outline =
            EncryptionConfig::parse(bytes, Timestamp::UNIX_EPOCH).context("it is not an EncryptionConfiguration")?;
        let document = documents::<Value>(bytes)?.into_iter().next().unwrap_or_default();
        let mut entries = Vec::new();
        for (at, entry) in outline.entries.into_iter().enumerate() {
            ensure!(!entry.resources.is_empty() && !entry.providers.is_empty(), "entry {} is incomplete", at + 1);
            let contents = &document["resources"][at]["providers"];
            let providers = entry.providers.into_iter().enumerate().map(|(at, name)| Provider::of(name, &contents[at]));
            entries.push(Self { resources: entry.resources, providers: providers.collect::<anyhow::Result<_>>()? });
        }
        Ok(entries)
    }

    pub(crate) fn names(&self, resource: &str) -> bool {
        self.resources.iter().any(|name| name == resource)
    }

    pub(crate) fn is_for(&self, resources: &[String]) -> bool {
        BTreeSet::from_iter(&self.resources) == BTreeSet::from_iter(resources)
    }

    pub(crate) fn has(&self, provider: &Provider) -> bool {
        self.providers.iter().any(|known| known.name == provider.name)
    }
}

/// An EncryptionConfiguration of these entries.
pub(crate) fn render(entries: &[Entry]) -> String {
    let mut text = "apiVersion: apiserver.config.k8s.io/v1\nkind: EncryptionConfiguration\nresources:\n".to_owned();
    for Entry { resources, providers } in entries {
        text += &format!("  - resources: {}\n    providers:\n", json!(resources));
        text.extend(providers.iter().map(|provider| format!("      - {}\n", provider.text)));
    }
    text
}

/// The wildcards that cover `resource`, the narrower first.
pub(crate) fn wildcards(resource: &str) -> [String; 2] {
    [format!("*.{}", resource.split_once('.').unwrap_or_default().1), "*.*".to_owned()]
}

/// What an apiserver reads `resource` with. The first one writes.
pub(crate) fn providers(entries: &[Entry], resource: &str) -> Vec<Provider> {
    let of = |name: String| {
        Vec::from_iter(entries.iter().filter(|entry| entry.names(&name)).flat_map(|entry| entry.providers.clone()))
    };
    let mut lists = [resource.to_owned()].into_iter().chain(wildcards(resource)).map(of);
    lists.find(|list| !list.is_empty()).unwrap_or_else(|| vec![Provider::identity()])
}

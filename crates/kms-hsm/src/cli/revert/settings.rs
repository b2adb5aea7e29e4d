//! What the peer is to run with.

use std::path::Path;

use reqwest::Url;
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    facts::Facts,
    hypershift::{hypershift_resources, reference},
};
use crate::{
    encryption_config::providers::{Entry, HYPERSHIFT_ENDPOINT, Provider, render},
    key::{Key, azure::VaultType},
};

/// The endpoint and the health and metrics ports of HyperShift's sidecars, the active key's first.
const SIDECARS: [(&str, u16, u16); 2] =
    [(HYPERSHIFT_ENDPOINT, 8787, 8095), ("unix:///opt/azurekmsbackup.socket", 8788, 8096)];

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct PeerSettings {
    arguments: Vec<String>,
    /// Those of HyperShift's second sidecar.
    backup_arguments: Option<Vec<String>>,
    /// Absent if it is the present file, and that holds local keys.
    encryption_config: Option<String>,
    /// A merge patch.
    hosted_cluster: Option<Value>,
    notes: Vec<String>,
}

impl PeerSettings {
    pub(super) fn of(facts: &Facts, azure_json: &Path, proxy: Option<&Url>) -> Self {
        let (peer, key) = (facts.peer, facts.key);
        let mut settings = if peer.is_hypershift() {
            Self::of_hypershift(facts)
        } else {
            let socket = facts.provider.endpoint.as_deref().unwrap_or_default();
            let rest = [format!("--listen-addr={socket}"), format!("--config-file-path={}", azure_json.display())];
            let has_local_keys = facts.readers.all().any(|provider| !provider.keys.is_empty());
            Self {
                arguments: arguments(key, rest.into_iter().chain(proxy.into_iter().flat_map(proxy_mode))),
                encryption_config: (!has_local_keys).then(|| render(&facts.readers.entries)),
                notes: vec![
                    format!("{} stays as it is.", facts.file),
                    "Of the present flags, keep only -v, --log-format-json, --healthz-* and --metrics-*. It refuses \
                     ours, such as --keyring and --ciphertext-encoding, and has no /readyz."
                        .to_owned(),
                ],
                ..Self::default()
            }
        };
        let [spelled, lowered] = key.ids();
        if peer.is_fork() && !peer.lower_case_key_id && spelled != lowered {
            let note =
                "The key's URL has capitals. If your build of the fork lowers it, check with --lower-case-key-id.";
            settings.notes.push(note.to_owned());
        }
        if facts.keyrings.iter().any(|keyring| !keyring.superseded.is_empty()) {
            settings
                .notes
                .push(format!("A backup from before the last rotation needs a key that {peer} will not have."));
        }
        settings
    }

    fn of_hypershift(facts: &Facts) -> Self {
        let (key, backup) = (facts.key, facts.backup());
        let sidecars = || [key].into_iter().chain(backup).zip(SIDECARS);
        let mut all_arguments = sidecars().map(|(key, (endpoint, health, metrics))| {
            let own = [
                format!("--listen-addr={endpoint}"),
                format!("--healthz-port={health}"),
                format!("--metrics-addr={metrics}"),
            ];
            let fixed = ["--healthz-path=/healthz", "--config-file-path=/etc/kubernetes/azure.json", "-v=1"];
            arguments(key, own.into_iter().chain(fixed.map(str::to_owned)))
        });
        let providers = sidecars().map(|(key, (endpoint, ..))| {
            Provider::kms(facts.hypershift_version(), &key.azure().provider_name(), endpoint, Some("35s"))
        });
        let providers = providers.chain([Provider::identity()]).collect();
        let mut azure = json!({"activeKey": reference(key), "backupKey": backup.map(reference)});
        if key.azure().vault.type_ == VaultType::ManagedHsm {
            azure["keyVaultType"] = json!(key.azure().vault.type_);
        }
        let mut notes = vec![
            "Patch the HostedCluster, and put this configuration in the Secret kas-secret-encryption-config, before \
             HyperShift manages the control plane again."
                .to_owned(),
        ];
        if facts.peer.rotates_by_itself() {
            notes.push(
                "If HyperShift's status has another key, it runs a rotation of its own from that one. Keep that key \
                 enabled until it has completed."
                    .to_owned(),
            );
        }
        Self {
            arguments: all_arguments.next().unwrap_or_default(),
            backup_arguments: all_arguments.next(),
            encryption_config: Some(render(&[Entry { resources: hypershift_resources(), providers }])),
            hosted_cluster: Some(json!({"spec": {"secretEncryption": {"kms": {"azure": azure}}}})),
            notes,
        }
    }

    pub(super) fn lines(&self) -> Vec<String> {
        let sections = [
            ("Arguments:", Some(self.arguments.join("\n"))),
            ("Arguments of the backup key's sidecar:", self.backup_arguments.as_ref().map(|all| all.join("\n"))),
            ("EncryptionConfiguration:", self.encryption_config.clone()),
            ("Merge patch for the HostedCluster:", self.hosted_cluster.as_ref().map(Value::to_string)),
            ("Notes:", Some(self.notes.join("\n"))),
        ];
        let mut lines = Vec::new();
        for (title, text) in sections.into_iter().filter_map(|(title, text)| Some((title, text?))) {
            lines.extend([String::new(), title.to_owned()]);
            lines.extend(text.lines().map(|line| format!("  {line}")));
        }
        lines
    }
}

fn proxy_mode(proxy: &Url) -> [String; 3] {
    let (host, port) = (proxy.host_str().unwrap_or_default(), proxy.port_or_known_default().unwrap_or_default());
    ["--proxy-mode".to_owned(), format!("--proxy-address={host}"), format!("--proxy-port={port}")]
}

fn arguments(key: &Key, rest: impl IntoIterator<Item = String>) -> Vec<String> {
    let named = [
        ("keyvault-name", key.azure().vault.name()),
        ("key-name", key.azure().name()),
        ("key-version", key.azure().version()),
    ];
    let hsm = (key.azure().vault.type_ == VaultType::ManagedHsm).then(|| "--managed-hsm".to_owned());
    named.into_iter().map(|(flag, value)| format!("--{flag}={value}")).chain(rest).chain(hsm).collect()
}

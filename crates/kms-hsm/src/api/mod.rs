//! The custom resources. Neither may be among the encrypted ones: they must stay readable while no key is.

#![allow(clippy::duplicated_attributes, reason = "each printed column repeats the same settings")]

mod status;

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{CustomResource, CustomResourceExt, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::status::*;
use crate::{
    encoding::Encoding,
    encryption_config::EncryptionConfig,
    key::{
        InvalidName, Key,
        azure::{Cloud, Vault, VaultType},
    },
    keyring::Keyring,
    report::PluginReport,
};

/// The name of the one `EtcdEncryption` in a cluster.
pub const NAME: &str = "cluster";
/// The field manager of our writes.
pub const MANAGER: &str = "kms-hsm";

const DURATION: &str = r"^(0|([0-9]+(\.[0-9]+)?(ns|us|ms|s|m|h|d))+)$";
const AZURE_NAME: &str = "^[A-Za-z0-9-]+$";

/// Both CRDs.
pub fn crds() -> [CustomResourceDefinition; 2] {
    [EtcdEncryption::crd(), KeyringReport::crd()]
}

/// Names the key that encrypts etcd. A cluster has one, named `cluster`.
#[derive(CustomResource, KubeSchema, Debug, Clone, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "kms.handover.dev",
    version = "v1alpha1",
    kind = "EtcdEncryption",
    doc = "Which Azure key encrypts etcd, and what has been proven about the data.",
    status = "EncryptionStatus",
    derive = "PartialEq",
    validation = Rule::new("self.metadata.name == 'cluster'").message("there is one etcd, so the name must be cluster"),
    printcolumn(name = "Key version", type_ = "string", json_path = ".spec.azure.activeKey.keyVersion"),
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Message", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].message"),
    printcolumn(name = "Keys checked", type_ = "date", json_path = ".status.keysCheckedAt"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct EncryptionSpec {
    /// The name of the KMS v2 provider that comes first in the apiservers' EncryptionConfiguration.
    #[schemars(length(min = 1, max = 253), pattern("^[^:]+$"))]
    pub provider_name: String,
    /// The number of apiservers. The controller waits until it sees exactly that many.
    #[schemars(range(min = 1, max = 100))]
    pub api_servers: i32,
    /// Every encrypted resource, as the EncryptionConfiguration names it, such as `secrets` or
    /// `widgets.example.com`. Wildcards are not allowed. Give the chart's `encryptedResources` the same list.
    #[serde(default = "default_resources")]
    #[schemars(length(min = 1, max = 100), inner(length(max = 317), pattern("^[a-z0-9][a-z0-9.-]*$")))]
    pub resources: Vec<String>,
    /// How long you keep etcd backups. A key is retired once it has been unused for this long.
    #[serde(default = "thirty_days")]
    #[schemars(length(max = 32), pattern(DURATION))]
    pub backup_retention: String,
    /// When you last rewrote the data of the plugins' other clients, such as an aggregated apiserver, as in
    /// `2026-01-31T12:00:00Z`. Their earlier uses of a key no longer keep it from retiring. It cannot be in the future.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 64))]
    pub outside_data_rewritten_at: Option<String>,
    /// How long before the write key expires the condition `KeyExpiring` becomes true.
    #[serde(default = "thirty_days")]
    #[schemars(length(max = 32), pattern(DURATION))]
    pub expiry_warning: String,
    /// How many objects to rewrite per second. 0 sets no limit.
    #[serde(default = "default_rate")]
    // The apiserver does not hold a number to its format, and a larger one could not be read.
    #[schemars(range(min = 0, max = 2_147_483_647))]
    pub rewrites_per_second: i32,
    /// Pauses rotating and rewriting. The plugins keep their current keyring.
    #[serde(default)]
    pub suspend: bool,
    /// The keys in Azure.
    pub azure: AzureSpec,
}

impl EncryptionSpec {
    /// The field that names the key store and its keys.
    pub fn store_field(&self) -> &'static str {
        "spec.azure"
    }

    /// The key to write with.
    pub fn active_key(&self) -> Result<Key, InvalidName> {
        self.azure.key(&self.azure.active_key)
    }

    /// A further key to read with.
    pub fn backup_key(&self) -> Result<Option<Key>, InvalidName> {
        let backup = self.azure.backup_key.as_ref().map(|reference| self.azure.key(reference)).transpose()?;
        if let Some(backup) = &backup {
            self.active_key()?.azure().check_backup(backup.azure())?;
        }
        Ok(backup)
    }

    /// Whether to rotate to each new version of the active key.
    pub fn follows_versions(&self) -> bool {
        self.azure.follow_versions
    }

    /// The encoding to enforce, if the spec names one.
    pub fn encoding(&self) -> Option<Encoding> {
        self.azure.ciphertext_encoding
    }
}

fn default_resources() -> Vec<String> {
    vec!["secrets".to_owned()]
}

fn thirty_days() -> String {
    "720h".to_owned()
}

fn default_rate() -> i32 {
    100
}

/// Keys in Azure. This field and its parent are required, so removing them cannot reset `keyVaultType`.
#[derive(KubeSchema, Debug, Clone, PartialEq, Serialize, Deserialize)]
#[x_kube(
    validation = Rule::new("self.keyVaultType == oldSelf.keyVaultType").message("keyVaultType is immutable"),
    validation = Rule::new(
        "!has(self.backupKey) || self.backupKey.keyVaultName.lowerAscii() == self.activeKey.keyVaultName.lowerAscii()"
    ).message("activeKey and backupKey must be in the same vault")
)]
#[serde(rename_all = "camelCase")]
pub struct AzureSpec {
    /// AzurePublicCloud, AzureUSGovernmentCloud, AzureChinaCloud, AzureGermanCloud or AzureBleuCloud. It must stay
    /// the cloud of the keys in use.
    #[serde(default = "default_cloud")]
    #[schemars(length(max = 64))]
    pub cloud: String,
    /// The service that holds the keys. It cannot change, even if you recreate the resource.
    #[serde(default)]
    pub key_vault_type: VaultType,
    /// The key to write with. Changing it starts a rotation.
    pub active_key: KeyRef,
    /// A further key to read with, in the same vault. It is not retired while it is named here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backup_key: Option<KeyRef>,
    /// Rotate to each new version of the active key, such as those that the vault's rotation policy makes. The plugins
    /// look every 10 minutes. You need not update `activeKey` until you turn this off.
    #[serde(default)]
    pub follow_versions: bool,
    /// How RSA ciphertext is stored: `azure` for Azure's plugin to read, `openshift` for OpenShift's from 4.19. Setting
    /// or changing it rewrites all data twice. Without it the plugins' flag decides, or else the data that they find.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ciphertext_encoding: Option<Encoding>,
}

fn default_cloud() -> String {
    "AzurePublicCloud".to_owned()
}

impl AzureSpec {
    /// The key that `reference` means in this cloud and type of vault.
    pub fn key(&self, reference: &KeyRef) -> Result<Key, InvalidName> {
        Vault::new(Cloud::named(&self.cloud)?, self.key_vault_type, &reference.key_vault_name)?
            .key(&reference.key_name, &reference.key_version)
            .map(Key::from)
    }
}

/// One version of a key.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct KeyRef {
    /// The vault's name.
    #[schemars(length(min = 3, max = 24), pattern(AZURE_NAME))]
    pub key_vault_name: String,
    /// The key's name.
    #[schemars(length(min = 1, max = 127), pattern(AZURE_NAME))]
    pub key_name: String,
    /// The key's version.
    #[schemars(length(min = 1, max = 255), pattern(AZURE_NAME))]
    pub key_version: String,
}

/// The state of one node's plugin. The node's agent writes it, and you only read it.
#[derive(CustomResource, JsonSchema, Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "kms.handover.dev",
    version = "v1alpha1",
    kind = "KeyringReport",
    doc = "The state of one node's KMS plugin. Its agent writes it, under the node's name.",
    derive = "PartialEq",
    printcolumn(name = "Epoch", type_ = "integer", json_path = ".spec.plugin.keyring.epoch"),
    printcolumn(name = "Write key", type_ = "string", json_path = ".spec.plugin.keyring.write"),
    printcolumn(name = "Problem", type_ = "string", json_path = ".spec.problem"),
    printcolumn(name = "Reported", type_ = "date", json_path = ".spec.reportedAt")
)]
#[serde(rename_all = "camelCase")]
pub struct ReportSpec {
    /// When the agent asked the plugin, by the apiserver's clock.
    #[schemars(with = "String")]
    pub reported_at: Timestamp,
    /// `reportedAt` by the node's clock, which is used to correct the other times in the report.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub node_time: Option<Timestamp>,
    /// The plugin's answer. Absent if it gave none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plugin: Option<PluginReport>,
    /// The keyring in the node's file, if the plugin does not serve it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unserved: Option<Keyring>,
    /// Whether the socket is served by a plugin that does not support keyrings.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub foreign_plugin: bool,
    /// Why the plugin did not answer, or why the agent did not write the wanted keyring.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
    /// The names in the apiserver's EncryptionConfiguration, with its hash and the time of its last change.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encryption_config: Option<EncryptionConfig>,
    /// Why the EncryptionConfiguration cannot be read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encryption_config_problem: Option<String>,
    /// The node's copy of each key's `outsideUse`, by the key's URL. It survives the loss of the status.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub outside_uses: BTreeMap<String, OutsideUse>,
}

impl ReportSpec {
    /// The keyring that the node's plugin serves.
    pub fn served(&self) -> Option<&Keyring> {
        self.plugin.as_ref()?.keyring.as_ref()
    }

    /// What the agent or else the plugin complains of.
    pub fn any_problem(&self) -> Option<&String> {
        self.problem.as_ref().or_else(|| self.plugin.as_ref()?.keyring_problem.as_ref())
    }

    /// When it was made, by the node's clock. That is all that a report without `nodeTime` knows of.
    pub fn by_node_clock(&self) -> Timestamp {
        self.node_time.unwrap_or(self.reported_at)
    }
}

//! The status of an `EtcdEncryption`. It holds all of the controller's progress, so a kill loses nothing.

use std::collections::{BTreeMap, BTreeSet};

use handover_common::conditions::Condition;
use jiff::Timestamp;
use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{encoding::Encoding, key::Key, keyring::Keyring};

/// The condition that says whether all live data is proven to be under the wanted key.
pub const UP_TO_DATE: &str = "EtcdDataEncryptionUpToDate";
/// The condition that says whether the write key is near its expiry date.
pub const KEY_EXPIRING: &str = "KeyExpiring";

/// What has been proven, and what is in the way.
#[derive(KubeSchema, Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EncryptionStatus {
    /// The generation of the spec that this describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The UID of the resource that this was written for. A status that is restored onto another is verified again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_uid: Option<String>,
    /// The Lease, as `NAMESPACE/NAME`, of the controller that serves this resource. Other releases wait while that
    /// Lease is renewed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub served_by: Option<String>,
    /// The current step of the rotation.
    #[serde(default)]
    pub phase: Phase,
    /// Ready, EtcdDataEncryptionUpToDate and KeyExpiring; Reconciling or Stalled while they are true.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["type".to_owned()]))]
    pub conditions: Vec<Condition>,
    /// The keyring that every node should have.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keyring: Option<Keyring>,
    /// Each key, and whether data may need it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub keys: Vec<KeyStatus>,
    /// When the Unused and Retired keys were last checked. A running controller renews it every 5 to 10 minutes. If it
    /// is older, do not trust those states.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub keys_checked_at: Option<Timestamp>,
    /// A summary of each node's report.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<NodeStatus>,
    /// The rotation under way.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rotation: Option<Rotation>,
    /// The key that waits for the current rotation to end.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub queued_key: Option<Key>,
    /// Whether the plugins have met data that must be rewritten in the keyring's encoding.
    #[serde(default, skip_serializing_if = "Conversion::is_empty")]
    pub conversion: Conversion,
    /// Present once every apiserver is proven to write with the write key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proof: Option<Proof>,
    /// The latest pass over the data.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub progress: Option<Progress>,
    /// Each apiserver's counters when they were last read.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub api_servers: Vec<Baseline>,
    /// Resources that an apiserver was seen to encrypt with KMS, and that `spec.resources` lacks.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    #[schemars(with = "Vec<String>")]
    pub undeclared_resources: BTreeSet<String>,
    /// Resources and wildcards that an apiserver's loaded EncryptionConfiguration has ever encrypted with KMS, and that
    /// `spec.resources` lacks. No key is retired while there is one.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    #[schemars(with = "Vec<String>")]
    pub unchecked_resources: BTreeSet<String>,
    /// The last five finished rotations, newest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<Rotation>,
}

impl EncryptionStatus {
    /// Drops the proof and the pass that rests on it, so that both are made again.
    pub fn void_proof(&mut self) {
        (self.proof, self.progress) = (None, None);
    }

    /// Takes back since when the `concerned` keys have been unused, so that their retention starts again.
    pub fn restart_retention(&mut self, concerned: impl Fn(&Key) -> bool) {
        self.keys.iter_mut().filter(|key| concerned(&key.url)).for_each(|key| key.unused_since = None);
    }
}

/// HyperShift's names for the stages of a rotation.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Phase {
    /// Every plugin learns to read with the new key.
    #[default]
    ReadOnlyDeploy,
    /// Every apiserver switches to writing with it.
    WritePromote,
    /// The data is rewritten, then checked.
    Migrating,
    /// All live data is under the write key.
    Completed,
}

/// Whether the data must be rewritten for its encoding.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Conversion {
    /// Whether some may be in the other encoding, and the rewrite has yet to begin.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub due: bool,
    /// When each node's plugin last met the other encoding, by that node's clock.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(with = "BTreeMap<String, String>")]
    pub last_strays: BTreeMap<String, Timestamp>,
}

impl Conversion {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// One key.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct KeyStatus {
    /// Its URL.
    pub url: Key,
    /// Its fingerprint, as HyperShift computes it.
    pub fingerprint: String,
    /// Only a Retired key is safe to disable.
    pub state: KeyState,
    /// When live data was first proven not to need it. Any later use clears this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub unused_since: Option<Timestamp>,
    /// When the last backup that needs it is gone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub retires_at: Option<Timestamp>,
    /// Whether it was ever reported as Retired. Such a key never becomes the write key.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub once_retired: bool,
    /// What keeps it from being retired, apart from time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub held_by: Option<String>,
    /// When it stops encrypting.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub expires_at: Option<Timestamp>,
    /// When each node's plugin was last asked to decrypt with it, by that node's clock.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(with = "BTreeMap<String, String>")]
    pub last_uses: BTreeMap<String, Timestamp>,
    /// The last use of it that no kube-apiserver counts. It holds the key until `spec.outsideDataRewrittenAt` is later.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub outside_use: Option<OutsideUse>,
}

/// A use of a key by another client of a plugin, such as an aggregated apiserver.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct OutsideUse {
    /// The plugin's node.
    pub node: String,
    /// When it was, by the apiservers' clock.
    #[schemars(with = "String")]
    pub at: Timestamp,
}

/// Where a key stands.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum KeyState {
    /// Wanted, and not yet in the keyring.
    Pending,
    /// In the keyring, and about to become the write key.
    Staged,
    /// The write key.
    Active,
    /// Live data may need it.
    ReadOnly,
    /// It was unused, but that is not proven at the moment.
    Unverified,
    /// No object of `spec.resources` needs it. Backups may, and so may what `heldBy` names.
    Unused,
    /// Neither live data nor a retained backup needs it.
    Retired,
}

impl KeyState {
    /// Whether live data may need the key, or is about to.
    pub fn is_needed(self) -> bool {
        !matches!(self, Self::Unverified | Self::Unused | Self::Retired)
    }
}

/// One node.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeStatus {
    /// Its name.
    pub name: String,
    /// Whether its report is fresh and shows the wanted keyring.
    pub current: bool,
    /// The epoch that its plugin serves.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub epoch: Option<i64>,
    /// The key that its plugin writes with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub write_key: Option<Key>,
    /// The encoding that its plugin writes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encoding: Option<Encoding>,
    /// What is wrong on the node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
}

/// A move from one key to another.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Rotation {
    /// The write key before. Absent for the first verification of a cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from: Option<Key>,
    /// The write key after.
    pub to: Key,
    /// When it began.
    #[schemars(with = "String")]
    pub started_at: Timestamp,
    /// When it was verified.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub completed_at: Option<Timestamp>,
}

/// What was proven, and of whom. It is void as soon as any of that changes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Proof {
    /// When every apiserver was seen to write with the write key.
    #[schemars(with = "String")]
    pub since: Timestamp,
    /// The provider that they wrote under.
    pub provider_name: String,
    /// The resources that they wrote.
    pub resources: Vec<String>,
    /// The nodes that reported.
    pub nodes: Vec<String>,
    /// How many passes over the data have begun since.
    pub passes: i32,
    /// When a whole pass met no other key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub verified_at: Option<Timestamp>,
}

/// A pass that patches every object with `{}`, which makes an apiserver rewrite it if it is stale.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Progress {
    /// Whether it began after the last write under an old key must have landed. Only such a pass can verify.
    pub conclusive: bool,
    /// The resources that it has not finished, starting with the current one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pending: Vec<String>,
    /// Where the list of that resource goes on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cursor: Option<String>,
    /// How many objects were patched or found gone.
    pub settled: i64,
    /// About how many objects of the current resource are left, if the apiserver says.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remaining: Option<i64>,
    /// How many objects could not be patched.
    pub refused: i64,
    /// The first of those.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub refusals: Vec<Refusal>,
    /// Why the current resource cannot be listed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// An object that could not be patched.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Refusal {
    /// Its resource.
    pub resource: String,
    /// Its namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// Its name.
    pub name: String,
    /// The apiserver's answer.
    pub message: String,
}

/// How often one apiserver process has used anything but the write key, by key id hash or by resource and prefix.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Baseline {
    /// The name of its identity Lease.
    pub lease: String,
    /// Its `process_start_time_seconds`.
    pub started: String,
    /// What it read.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub old_reads: BTreeMap<String, i64>,
    /// What it wrote.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub old_writes: BTreeMap<String, i64>,
    /// What it failed to decrypt, by resource.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub failed_reads: BTreeMap<String, i64>,
}

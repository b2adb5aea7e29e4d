//! Evidence as a healthy two-node cluster gives it.

use std::time::Duration;

use jiff::Timestamp;
use kms_hsm::{
    api::{EncryptionSpec, ReportSpec},
    key::Key,
    keyring::Keyring,
    report::{PluginReport, Trial},
    rotation::evidence::{Counters, Lease, Tally, Visit, metric_hash, prefix},
};
use serde_json::json;

pub const NODES: [&str; 2] = ["a", "b"];
pub const PROVIDER: &str = "azure";
pub const DRAIN: Duration = Duration::from_secs(65);
pub const START: Timestamp = Timestamp::constant(1_800_000_000, 0);
pub const KEYS: std::ops::Range<u8> = 0..4;

pub fn key(version: u8) -> Key {
    format!("https://prod.vault.azure.net/keys/etcd/v{version}").parse().unwrap()
}

pub fn spec(active: u8) -> EncryptionSpec {
    let key = json!({"keyVaultName": "prod", "keyName": "etcd", "keyVersion": format!("v{active}")});
    let spec = json!({"providerName": PROVIDER, "apiServers": 2, "backupRetention": "0s", "azure": {"activeKey": key}});
    serde_json::from_value(spec).unwrap()
}

/// The report of a plugin that serves `keyring`, and for which every key works.
pub fn report(keyring: Option<Keyring>, now: Timestamp) -> ReportSpec {
    let trials =
        KEYS.map(|version| Trial { key: key(version), failure: None, expires_at: None, expiry_unknown: false });
    let plugin = PluginReport { keyring, trials: trials.collect(), ..PluginReport::default() };
    ReportSpec { reported_at: now, plugin: Some(plugin), unserved: None, foreign_plugin: false, problem: None }
}

pub fn lease(node: &str, now: Timestamp) -> Lease {
    Lease { name: format!("apiserver-{node}"), host: Some(node.to_owned()), renewed: now }
}

/// An apiserver that has read and written nothing yet.
pub fn visit(node: &str) -> Visit {
    Visit {
        id_hash: Some(metric_hash(&format!("apiserver-{node}"))),
        started: "0".to_owned(),
        version: Some("v1.34.3".to_owned()),
        providers: [PROVIDER.to_owned()].into(),
        counters: Counters::default(),
        canary: None,
    }
}

/// Counts one Secret under `key`.
pub fn count(tally: &mut Tally, key: &Key) {
    *tally.by_key.entry(metric_hash(&key.id())).or_default() += 1;
    *tally.by_prefix.entry(("secrets".to_owned(), prefix(PROVIDER))).or_default() += 1;
}

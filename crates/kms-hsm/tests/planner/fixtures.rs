//! Evidence as a healthy two-node cluster gives it.

use std::{sync::LazyLock, time::Duration};

use jiff::Timestamp;
use kms_hsm::{
    api::{EncryptionSpec, ReportSpec},
    apiserver::{ApiServerMetrics, Counters, Counts, metric_hash, prefix},
    encryption_config::EncryptionConfig,
    heartbeat::Lease,
    key::Key,
    keyring::Keyring,
    report::{KeyCheck, KeyUse, PluginReport},
    rotation::{
        Membership, Snapshot,
        plan::{Plan, plan},
        status::describe,
    },
};
use serde_json::json;

pub const NODES: [&str; 2] = ["a", "b"];
pub const PROVIDER: &str = "azure";
pub const WIDGETS: &str = "widgets.example.com";
pub const DAY: Duration = Duration::from_secs(86_400);
pub const DRAIN: Duration = Duration::from_secs(65);
pub const START: Timestamp = Timestamp::constant(1_800_000_000, 0);
pub const KEYS: std::ops::Range<u8> = 0..4;

/// The real plan, with its status as the controller would store it.
pub fn decide(snapshot: &Snapshot, now: Timestamp) -> Plan {
    let plan = plan(snapshot, now);
    Plan { status: describe(snapshot, &plan), ..plan }
}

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
        KEYS.map(|version| KeyCheck { key: key(version), failure: None, expires_at: None, expiry_unknown: false });
    let plugin = PluginReport { keyring, trials: trials.collect(), uses: Some(Vec::new()), ..PluginReport::default() };
    let encryption_config = Some(SECRETS_ONLY.clone());
    ReportSpec { reported_at: now, plugin: Some(plugin), encryption_config, ..ReportSpec::default() }
}

static SECRETS_ONLY: LazyLock<EncryptionConfig> = LazyLock::new(|| config(&["secrets"]));

/// A file that has had `resources` under our provider since an hour before `START`.
pub fn config(resources: &[&str]) -> EncryptionConfig {
    let providers = json!([{"kms": {"apiVersion": "v2", "name": PROVIDER}}, {"identity": {}}]);
    let file =
        json!({"kind": "EncryptionConfiguration", "resources": [{"resources": resources, "providers": providers}]});
    EncryptionConfig::parse(file.to_string().as_bytes(), START - Duration::from_secs(3600)).unwrap()
}

pub fn plugin<'a>(membership: &'a mut Membership, node: &str) -> &'a mut PluginReport {
    membership.reports.get_mut(node).unwrap().plugin.as_mut().unwrap()
}

/// A plugin's count of one decryption.
pub fn one_use(version: u8, at: Timestamp, failed: bool) -> Option<Vec<KeyUse>> {
    Some(vec![KeyUse { key: key(version), count: 1, last_used_at: at, failed }])
}

pub fn lease(node: &str, now: Timestamp) -> Lease {
    Lease { name: format!("apiserver-{node}"), host: Some(node.to_owned()), renewed: now }
}

/// An apiserver that has read and written nothing yet.
pub fn server(node: &str) -> ApiServerMetrics {
    ApiServerMetrics {
        id_hash: Some(metric_hash(&format!("apiserver-{node}"))),
        started: "0".to_owned(),
        version: Some("v1.34.3".to_owned()),
        config_hash: Some(SECRETS_ONLY.hash.clone()),
        providers: [PROVIDER.to_owned()].into(),
        counters: Counters::default(),
        ..ApiServerMetrics::default()
    }
}

/// Counts one Secret under `key`.
pub fn count(counts: &mut Counts, key: &Key) {
    count_id(counts, &key.id());
}

pub fn count_id(counts: &mut Counts, key_id: &str) {
    *counts.by_key.entry(metric_hash(key_id)).or_default() += 1;
    *counts.by_prefix.entry(("secrets".to_owned(), prefix(PROVIDER))).or_default() += 1;
}

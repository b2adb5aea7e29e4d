//! The part of an apiserver's metrics that shows which keys it uses.

use std::collections::{BTreeMap, BTreeSet};

use handover_common::hash::sha256_hex;
use jiff::{SignedDuration, Timestamp};

/// The outcome of trying to reach every apiserver.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Scrape {
    /// One for each that answered.
    pub servers: Vec<ApiServerMetrics>,
    /// The last failure to reach one.
    pub error: Option<String>,
    /// Whether that was a 429.
    pub throttled: bool,
}

/// One apiserver's metrics.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ApiServerMetrics {
    /// The hash of its Lease's name. It gives one only once a KMS v2 plugin has answered it.
    pub id_hash: Option<String>,
    /// When its process started.
    pub started: String,
    /// How far its clock is ahead of the cluster's.
    pub ahead: SignedDuration,
    /// Its version, such as `v1.34.3`.
    pub version: Option<String>,
    /// The hash of the EncryptionConfiguration that it runs with. It gives one from Kubernetes 1.34 on.
    pub config_hash: Option<String>,
    /// The KMS v2 providers that have answered it.
    pub providers: BTreeSet<String>,
    /// Its counters, after the canary if there was one.
    pub counters: Counters,
    /// Its counters before the canary, or why that could not be written. Absent if none was asked for.
    pub canary: Option<Result<Counters, String>>,
}

impl ApiServerMetrics {
    /// When its process started, by its node's clock. It may be up to a second early.
    pub fn start(&self) -> Option<Timestamp> {
        Timestamp::from_duration(SignedDuration::try_from_secs_f64(self.started.parse().ok()?).ok()?).ok()
    }
}

/// What an apiserver has read from etcd and written to it since it started.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Counters {
    /// Decryptions.
    pub reads: Counts,
    /// Encryptions.
    pub writes: Counts,
    /// When it last decrypted, in seconds, by the hash of the KMS v2 key id.
    pub last_reads: BTreeMap<String, i64>,
    /// Values that it could not decrypt, by resource and by prefix: a KMS provider's, or `unknown`.
    pub failed_reads: BTreeMap<(String, String), i64>,
    /// Whether its metrics count transformations without saying of which resource.
    pub lacks_resources: bool,
}

/// Counts of one direction.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Counts {
    /// By the hash of the KMS v2 key id.
    pub by_key: BTreeMap<String, i64>,
    /// By resource and by the prefix of the stored value.
    pub by_prefix: BTreeMap<(String, String), i64>,
}

impl Counts {
    /// Whether it counts `resource` under `provider`.
    pub fn shows(&self, resource: &str, provider: &str) -> bool {
        self.by_prefix.get(&(resource.to_owned(), prefix(provider))).is_some_and(|count| *count > 0)
    }
}

/// How an apiserver's metrics name a key id or a Lease.
pub fn metric_hash(name: &str) -> String {
    format!("sha256:{}", sha256_hex(name))
}

/// How a value in etcd begins when any KMS provider wrote it.
pub const KMS_PREFIX: &str = "k8s:enc:kms:";

/// How a value in etcd begins when this KMS v2 provider wrote it.
pub fn prefix(provider: &str) -> String {
    format!("{KMS_PREFIX}v2:{provider}:")
}

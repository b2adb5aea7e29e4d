//! The metrics of all three roles. The controller's gauges mirror the status, and go when the resource does.

use handover_runtime::metric::Metric;
use prometheus::{IntCounterVec, IntGaugeVec, Registry};

use crate::api::{EncryptionStatus, KeyState};

handover_runtime::metrics! {
    /// Controller: 1 for the current phase.
    PHASE = "handover_kms_phase" ["phase"];
    /// Controller: 1 for each condition of the EtcdEncryption.
    CONDITION = "handover_kms_condition" ["type", "status", "reason"];
    /// Controller: the number of keys in each state.
    KEYS = "handover_kms_keys" ["state"];
    /// Controller: the number of nodes that do, and that do not, serve the wanted keyring.
    NODES = "handover_kms_nodes" ["current"];
    /// Controller: objects in the latest pass over the data. The outcome is `settled` (rewritten or checked) or
    /// `refused`.
    OBJECTS = "handover_kms_pass_objects" ["outcome"];
    /// Controller: when the write key expires.
    EXPIRY = "handover_kms_key_expiry_timestamp_seconds" [];
    /// Controller: 1 while the leader serves no EtcdEncryption. The reason is `NoResource` or `ServedElsewhere`.
    IDLE = "handover_kms_idle" ["reason"];
    /// Controller: finished reconciles. The result is `ok` or `error`.
    RECONCILES = "handover_kms_reconciles_total" ["result"];
    /// Agent: finished reconciles. The result is `ok` or `error`.
    AGENT_SYNCS = "handover_kms_agent_syncs_total" ["result"];
    /// Plugin: 1 if it has its socket, and the write key worked at the last Status call or `/readyz`.
    PLUGIN_HEALTHY = "handover_kms_plugin_healthy" [];
    /// Plugin: a histogram of the time that a KMS call takes. It replaces `kms_request` of Azure's plugin.
    REQUEST_SECONDS = "handover_kms_request_duration_seconds" ["operation", "code"];
    /// Plugin: calls to the vault, retries included. The result names the kind of failure.
    VAULT_REQUESTS = "handover_kms_vault_requests_total" ["operation", "result"];
    /// Plugin: the epoch of the keyring that it serves. 0 means the key in its flags, and -1 means no key.
    KEYRING_EPOCH = "handover_kms_keyring_epoch" [];
    /// Plugin: 1 if the keyring file is missing or was refused.
    KEYRING_FILE_IGNORED = "handover_kms_keyring_file_ignored" [];
    /// Plugin: 1 if the key in its flags has never been the keyring's write key.
    FLAGS_DISAGREE = "handover_kms_flags_disagree" [];
    /// Plugin: 1 for the encoding that it writes. The source says what chose that encoding.
    CIPHERTEXT_ENCODING = "handover_kms_ciphertext_encoding" ["encoding", "source"];
    /// Plugin: data keys that it found in the encoding that it does not write.
    OTHER_ENCODING = "handover_kms_other_encoding_total" [];
}

/// Counts reconciles as `ok` or `error`.
pub(crate) struct ResultCounter(IntCounterVec);

impl ResultCounter {
    pub(crate) fn new(registry: &Registry, metric: Metric) -> prometheus::Result<Self> {
        metric.register(registry).map(Self)
    }

    pub(crate) fn count<T, E>(&self, result: &Result<T, E>) {
        self.0.with_label_values(&[if result.is_ok() { "ok" } else { "error" }]).inc();
    }
}

pub(crate) struct Metrics {
    pub reconciles: ResultCounter,
    phase: IntGaugeVec,
    condition: IntGaugeVec,
    keys: IntGaugeVec,
    nodes: IntGaugeVec,
    objects: IntGaugeVec,
    expiry: IntGaugeVec,
    idle: IntGaugeVec,
}

impl Metrics {
    pub(crate) fn new(registry: &Registry) -> prometheus::Result<Self> {
        Ok(Self {
            reconciles: ResultCounter::new(registry, RECONCILES)?,
            phase: PHASE.register(registry)?,
            condition: CONDITION.register(registry)?,
            keys: KEYS.register(registry)?,
            nodes: NODES.register(registry)?,
            objects: OBJECTS.register(registry)?,
            expiry: EXPIRY.register(registry)?,
            idle: IDLE.register(registry)?,
        })
    }

    pub(crate) fn show_idle(&self, reason: &str) {
        self.show(None);
        self.idle.with_label_values(&[reason]).set(1);
    }

    pub(crate) fn show(&self, status: Option<&EncryptionStatus>) {
        for gauges in [&self.phase, &self.condition, &self.keys, &self.nodes, &self.objects, &self.expiry, &self.idle] {
            gauges.reset();
        }
        let Some(status) = status else { return };
        self.phase.with_label_values(&[format!("{:?}", status.phase)]).set(1);
        for condition in &status.conditions {
            self.condition.with_label_values(&[&condition.type_, &condition.status, &condition.reason]).set(1);
        }
        for key in &status.keys {
            self.keys.with_label_values(&[format!("{:?}", key.state)]).inc();
            if let Some(end) = key.expires_at.filter(|_| key.state == KeyState::Active) {
                self.expiry.with_label_values::<&str>(&[]).set(end.as_second());
            }
        }
        for node in &status.nodes {
            self.nodes.with_label_values(&[node.current.to_string()]).inc();
        }
        if let Some(progress) = &status.progress {
            self.objects.with_label_values(&["settled"]).set(progress.settled);
            self.objects.with_label_values(&["refused"]).set(progress.refused);
        }
    }
}

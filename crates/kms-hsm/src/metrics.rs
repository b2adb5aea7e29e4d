//! The metrics of the controller and the agent. The gauges mirror the status, and go when the resource does.

use handover_runtime::process::register;
use prometheus::{IntCounterVec, IntGaugeVec, Opts, Registry};

use crate::api::{EncryptionStatus, KeyState};

/// Counts reconciles as `ok` or `error`.
pub(crate) struct ResultCounter(IntCounterVec);

impl ResultCounter {
    pub(crate) fn new(registry: &Registry, name: &str, help: &str) -> prometheus::Result<Self> {
        register(registry, IntCounterVec::new(Opts::new(name, help), &["result"])).map(Self)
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
        let gauges = |name, help, labels| register(registry, IntGaugeVec::new(Opts::new(name, help), labels));
        Ok(Self {
            reconciles: ResultCounter::new(registry, "handover_kms_reconciles_total", "The controller's reconciles.")?,
            phase: gauges("handover_kms_phase", "1 for the present phase.", &["phase"])?,
            condition: gauges("handover_kms_condition", "1 for each condition.", &["type", "status", "reason"])?,
            keys: gauges("handover_kms_keys", "Keys in each state.", &["state"])?,
            nodes: gauges("handover_kms_nodes", "Nodes, by whether they serve the wanted keyring.", &["current"])?,
            objects: gauges("handover_kms_pass_objects", "Objects in the latest pass over the data.", &["outcome"])?,
            expiry: gauges("handover_kms_key_expiry_timestamp_seconds", "When the write key expires.", &[])?,
            idle: gauges("handover_kms_idle", "1 while the leader serves no EtcdEncryption.", &["reason"])?,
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

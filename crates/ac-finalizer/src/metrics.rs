//! Our metrics. A gauge about a namespace or a resource goes away with it.

use handover_common::conditions::{self, READY};
use handover_runtime::{cache::Key, process::register};
use jiff::Timestamp;
use prometheus::{IntCounter, IntCounterVec, IntGaugeVec, Opts, Registry};

use crate::api::{ApplicationCredentialStatus, EXPIRING};

pub struct Metrics {
    pub placed: IntCounter,
    pub released: IntCounter,
    pub issued: IntCounterVec,
    pub revoked: IntCounterVec,
    pub restarts: IntCounter,
    pub issuer_errors: IntCounterVec,
    holds: IntGaugeVec,
    oldest_hold: IntGaugeVec,
    held_expiry: IntGaugeVec,
    unprotected: IntGaugeVec,
    guard_failures: IntGaugeVec,
    expiry: IntGaugeVec,
    unrevoked: IntGaugeVec,
    condition: IntGaugeVec,
}

impl Metrics {
    pub fn new(registry: &Registry) -> prometheus::Result<Self> {
        let opts = |name, help| Opts::new(format!("handover_ac_{name}"), help);
        let counter = |name, help| register(registry, IntCounter::with_opts(opts(name, help)));
        let by_reason = |name, help| register(registry, IntCounterVec::new(opts(name, help), &["reason"]));
        let gauges = |name, help, labels| register(registry, IntGaugeVec::new(opts(name, help), labels));
        Ok(Self {
            placed: counter("holds_placed_total", "Holds that a guard placed.")?,
            released: counter("holds_released_total", "Holds that a guard released.")?,
            issued: by_reason("credentials_issued_total", "Credentials that were published.")?,
            revoked: by_reason("revocations_total", "Credentials that were deleted in Keystone.")?,
            restarts: counter("restarts_total", "Workloads that were restarted for a new credential.")?,
            issuer_errors: by_reason("issuer_errors_total", "Reconciles of an ApplicationCredential that failed.")?,
            holds: gauges("holds", "Holds on Secrets.", &["namespace", "state"])?,
            oldest_hold: gauges(
                "oldest_hold_timestamp_seconds",
                "Since when the oldest hold has been in its state.",
                &["namespace", "state"],
            )?,
            held_expiry: gauges(
                "held_expiry_timestamp_seconds",
                "When the first held credential of keystone-operator expires.",
                &["namespace"],
            )?,
            unprotected: gauges("unprotected_references", "Named Secrets that cannot be held.", &["namespace"])?,
            guard_failures: gauges("guard_failures", "Profiles, lists and records that fail a guard.", &["namespace"])?,
            expiry: gauges(
                "credential_expiry_timestamp_seconds",
                "When the current credential expires, and the first of the previous ones.",
                &["namespace", "name", "state"],
            )?,
            unrevoked: gauges(
                "previous_credentials",
                "Superseded credentials not yet revoked.",
                &["namespace", "name"],
            )?,
            condition: gauges("credential_condition", "1 if the condition is true.", &["namespace", "name", "type"])?,
        })
    }

    /// The default forgets the namespace.
    pub fn observe_namespace(&self, namespace: &str, gauges: &NamespaceGauges) {
        for (state, holds) in [("in_use", gauges.in_use), ("blocked", gauges.blocked)] {
            set(&self.holds, &[namespace, state], holds.count);
            set(&self.oldest_hold, &[namespace, state], holds.oldest);
        }
        set(&self.unprotected, &[namespace], gauges.unprotected);
        set(&self.guard_failures, &[namespace], gauges.failures);
        set(&self.held_expiry, &[namespace], gauges.first_expiry.map(Timestamp::as_second));
    }

    /// `None` forgets the resource.
    pub fn observe_credential(&self, key: &Key, gauges: Option<CredentialGauges>) {
        let (namespace, name) = (&*key.namespace, &*key.name);
        set(&self.expiry, &[namespace, name, "current"], gauges.and_then(|gauges| gauges.current_expiry));
        set(&self.expiry, &[namespace, name, "previous"], gauges.and_then(|gauges| gauges.previous_expiry));
        set(&self.unrevoked, &[namespace, name], gauges.and_then(|gauges| gauges.previous));
        set(&self.condition, &[namespace, name, READY], gauges.map(|gauges| gauges.is_ready.into()));
        set(&self.condition, &[namespace, name, EXPIRING], gauges.map(|gauges| gauges.is_expiring.into()));
    }
}

/// What the metrics tell of the guards of one namespace. A gauge that is `None` is removed.
#[derive(Default)]
pub struct NamespaceGauges {
    pub in_use: HoldGauges,
    pub blocked: HoldGauges,
    pub unprotected: Option<i64>,
    pub failures: Option<i64>,
    pub first_expiry: Option<Timestamp>,
}

/// The holds that are in one state.
#[derive(Clone, Copy, Default)]
pub struct HoldGauges {
    pub count: Option<i64>,
    pub oldest: Option<i64>,
}

/// What the metrics tell of one `ApplicationCredential`.
#[derive(Clone, Copy, PartialEq)]
pub struct CredentialGauges {
    current_expiry: Option<i64>,
    previous_expiry: Option<i64>,
    previous: Option<i64>,
    is_ready: bool,
    is_expiring: bool,
}

impl CredentialGauges {
    pub fn of(status: &ApplicationCredentialStatus) -> Self {
        Self {
            current_expiry: status.current.as_ref().map(|current| current.expires_at.0.as_second()),
            previous_expiry: status.previous.iter().map(|old| old.expires_at.0.as_second()).min(),
            previous: count(status.previous.iter()),
            is_ready: conditions::is_true(&status.conditions, READY),
            is_expiring: conditions::is_true(&status.conditions, EXPIRING),
        }
    }

    /// For a resource that cannot be worked on.
    pub fn unready(self) -> Self {
        Self { is_ready: false, ..self }
    }
}

pub fn count(items: impl Iterator) -> Option<i64> {
    items.count().try_into().ok()
}

fn set(gauge: &IntGaugeVec, labels: &[&str], value: Option<i64>) {
    match value {
        Some(value) => gauge.with_label_values(labels).set(value),
        // The only failure is that it was not there.
        None => _ = gauge.remove_label_values(labels),
    }
}

//! Our metrics. A gauge about a namespace or a resource goes away with it.

use handover_common::conditions::{self, READY};
use handover_runtime::{cache::Key, process::register};
use jiff::Timestamp;
use prometheus::{IntCounter, IntCounterVec, IntGaugeVec, Opts, Registry};

use crate::{
    api::{ApplicationCredentialStatus, EXPIRING},
    guard::plan::{Entry, Plan, SecretPlan, Verdict},
};

const HOLD_STATES: [&str; 2] = ["in_use", "blocked"];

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

    pub fn observe_namespace(&self, namespace: &str, plan: &Plan, first_expiry: Option<Timestamp>) {
        for state in HOLD_STATES {
            let entries = plan.secrets.values().flat_map(SecretPlan::entries).filter(|entry| match entry.verdict {
                Verdict::InUse => state == "in_use",
                Verdict::Blocked(_) => state == "blocked",
                Verdict::Release | Verdict::Waived => false,
            });
            let starts = entries.map(|Entry { hold, .. }| hold.until().map_or(hold.since, |at| at.time.0).as_second());
            set(&self.holds, &[namespace, state], count(starts.clone()));
            set(&self.oldest_hold, &[namespace, state], starts.min());
        }
        let standings = plan.reports.values().flat_map(|report| report.consumers.values());
        let unprotected = count(standings.flat_map(|standing| &standing.unprotected));
        // A consumer that is out of sight may name anything.
        set(&self.unprotected, &[namespace], unprotected.filter(|count| *count > 0 || !plan.is_blind));
        let failures = plan.reports.values().flat_map(|report| &report.failures).chain(plan.unreported.values());
        set(&self.guard_failures, &[namespace], count(failures));
        set(&self.held_expiry, &[namespace], first_expiry.map(Timestamp::as_second));
    }

    /// Its Secrets or its guards cannot be watched, and only the last known expiry still counts.
    pub fn observe_unseen(&self, namespace: &str, first_expiry: Option<Timestamp>) {
        self.forget_namespace(namespace);
        set(&self.held_expiry, &[namespace], first_expiry.map(Timestamp::as_second));
        set(&self.guard_failures, &[namespace], Some(1));
    }

    pub fn forget_namespace(&self, namespace: &str) {
        for state in HOLD_STATES {
            set(&self.holds, &[namespace, state], None);
            set(&self.oldest_hold, &[namespace, state], None);
        }
        for gauge in [&self.unprotected, &self.guard_failures, &self.held_expiry] {
            set(gauge, &[namespace], None);
        }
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

fn count(items: impl Iterator) -> Option<i64> {
    items.count().try_into().ok()
}

fn set(gauge: &IntGaugeVec, labels: &[&str], value: Option<i64>) {
    match value {
        Some(value) => gauge.with_label_values(labels).set(value),
        // The only failure is that it was not there.
        None => _ = gauge.remove_label_values(labels),
    }
}

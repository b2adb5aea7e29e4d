//! Our metrics. A gauge about a namespace or a resource goes away with it.

use handover_common::conditions::{self, READY};
use handover_runtime::cache::Key;
use jiff::Timestamp;
use prometheus::{IntCounter, IntCounterVec, IntGaugeVec, Registry};

use crate::api::{ApplicationCredentialStatus, EXPIRING};

handover_runtime::metrics! {
    /// Holds on Secrets. The state is `in_use` or `blocked`.
    HOLDS = "handover_ac_holds" ["namespace", "state"];
    /// When the oldest hold was placed or, for a consumer with pods, when its Secret was replaced.
    OLDEST_HOLD = "handover_ac_oldest_hold_timestamp_seconds" ["namespace", "state"];
    /// Holds that a guard placed.
    PLACED = "handover_ac_holds_placed_total" [];
    /// Holds that a guard released.
    RELEASED = "handover_ac_holds_released_total" [];
    /// Secrets that a consumer names and that cannot be held. Absent while some consumer cannot be read.
    UNPROTECTED = "handover_ac_unprotected_references" ["namespace"];
    /// Profiles, lists and records that a guard cannot read, and writes that it cannot make.
    GUARD_FAILURES = "handover_ac_guard_failures" ["namespace"];
    /// When the first held credential of keystone-operator expires. For a replaced one it is estimated from
    /// `expirationDays`. While that cannot be read, the guards' `status.firstExpiry` is used.
    HELD_EXPIRY = "handover_ac_held_expiry_timestamp_seconds" ["namespace"];
    /// When the `current` credential expires, and when the first of the `previous` ones does.
    EXPIRY = "handover_ac_credential_expiry_timestamp_seconds" ["namespace", "name", "state"];
    /// Previous credentials that are not yet revoked.
    UNREVOKED = "handover_ac_previous_credentials" ["namespace", "name"];
    /// 1 if the condition `Ready` or `CredentialExpiring` is true. `Ready` is 0 while the resource cannot be read.
    CONDITION = "handover_ac_credential_condition" ["namespace", "name", "type"];
    /// Credentials that were issued. The reason is `First`, `Due`, `Inherited`, `SpecChanged`, `Requested`,
    /// `SecretChanged` or `Refused`.
    ISSUED = "handover_ac_credentials_issued_total" ["reason"];
    /// Credentials that were deleted in Keystone. The reason is `Unused`, `Expired`, `Deleted`, `Abandoned` (never
    /// written to the Secret) or `GaveWay` (expired, and its user was at Keystone's limit).
    REVOKED = "handover_ac_revocations_total" ["reason"];
    /// Workloads that were restarted for a new credential.
    RESTARTS = "handover_ac_restarts_total" [];
    /// Reconciles of an ApplicationCredential that failed, by the reason of `Ready`.
    ISSUER_ERRORS = "handover_ac_issuer_errors_total" ["reason"];
}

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
        Ok(Self {
            placed: PLACED.register(registry)?,
            released: RELEASED.register(registry)?,
            issued: ISSUED.register(registry)?,
            revoked: REVOKED.register(registry)?,
            restarts: RESTARTS.register(registry)?,
            issuer_errors: ISSUER_ERRORS.register(registry)?,
            holds: HOLDS.register(registry)?,
            oldest_hold: OLDEST_HOLD.register(registry)?,
            held_expiry: HELD_EXPIRY.register(registry)?,
            unprotected: UNPROTECTED.register(registry)?,
            guard_failures: GUARD_FAILURES.register(registry)?,
            expiry: EXPIRY.register(registry)?,
            unrevoked: UNREVOKED.register(registry)?,
            condition: CONDITION.register(registry)?,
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

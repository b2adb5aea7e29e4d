//! What the key store last said about each key, so that probes and reports cost no calls of their own.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use handover_runtime::lock;
use tokio::time::{Instant, timeout_at};
use tracing::{info, warn};

use super::{options::Intervals, single_flight::SingleFlight};
use crate::{
    cause::Cause,
    envelope::Algorithm,
    key::Key,
    store::{KeyInfo, KeyStore, StoreError, Version},
};

/// A failure is tried again sooner than a success, so that a repaired key is back quickly.
const FAILURE_CACHE: Duration = Duration::from_secs(3);
const ATTRIBUTE_FAILURE_CACHE: Duration = Duration::from_secs(60);
/// A role without the right to read the key is a lasting set-up, and each refusal is a line in the vault's log.
/// So an expiry date is asked for this many times less often: hourly by default, which is ample for a warning.
const DENIED_EXPIRY_FACTOR: u32 = 6;

type Checked = Result<Algorithm, StoreError>;
type Described = Result<KeyInfo, StoreError>;

pub(super) struct Health {
    store: Arc<dyn KeyStore>,
    intervals: Intervals,
    checks: Mutex<HashMap<String, LastCheck>>,
    running: SingleFlight<String, Checked>,
    attributes: Mutex<HashMap<(String, Version), (Instant, Described)>>,
}

#[derive(Clone)]
struct LastCheck {
    valid_until: Instant,
    outcome: Checked,
    /// A key's type never changes, so what worked once is tried first.
    algorithm: Option<Algorithm>,
}

impl Health {
    pub(super) fn new(store: Arc<dyn KeyStore>, intervals: Intervals) -> Arc<Self> {
        let (checks, running, attributes) = Default::default();
        Arc::new(Self { store, intervals, checks, running, attributes })
    }

    /// Whether `key` encrypts and decrypts. A check outlives a caller with a short deadline, and serves the next.
    pub(super) async fn check(self: &Arc<Self>, key: &Key, deadline: Instant) -> Checked {
        self.store.allow(key)?;
        let last = lock(&self.checks).get(&key.id()).cloned();
        if let Some(record) = last.as_ref().filter(|record| record.valid_until > Instant::now()) {
            return record.outcome.clone();
        }
        let check = self.running.run(key.id(), self.clone().run_check(key.clone(), last.clone()));
        timeout_at(deadline, check).await.ok().flatten().unwrap_or_else(|| {
            let silence = self.store.error(key, Cause::Unreachable, "no answer within the deadline");
            Err(earlier_refusal(last.as_ref()).unwrap_or(silence))
        })
    }

    async fn run_check(self: Arc<Self>, key: Key, last: Option<LastCheck>) -> Checked {
        let known = last.as_ref().and_then(|record| record.algorithm);
        let outcome = match self.store.check(&key, known, Instant::now() + self.intervals.check_deadline).await {
            Err(error) if !error.cause.is_definite() => Err(earlier_refusal(last.as_ref()).unwrap_or(error)),
            outcome => outcome,
        };
        if last.is_none_or(|record| record.outcome != outcome) {
            match &outcome {
                Ok(algorithm) => {
                    info!(%key, algorithm = algorithm.name(), "the key works");
                    // The role that repaired it may also let us read it.
                    lock(&self.attributes).retain(|_, (_, described)| described.is_ok());
                }
                Err(error) => warn!(%error, "the key does not work"),
            }
        }
        let lasts =
            if outcome.is_ok() { self.intervals.check_cache } else { self.intervals.check_cache.min(FAILURE_CACHE) };
        let algorithm = outcome.as_ref().ok().copied().or(known);
        let record = LastCheck { valid_until: Instant::now() + lasts, outcome: outcome.clone(), algorithm };
        lock(&self.checks).insert(key.id(), record);
        outcome
    }

    /// The attributes of `key`, or of its newest version.
    pub(super) async fn describe(&self, key: &Key, version: Version, deadline: Instant) -> Described {
        let question = (key.id(), version);
        if let Some((_, described)) = lock(&self.attributes).get(&question).filter(|(end, _)| *end > Instant::now()) {
            return described.clone();
        }
        let described = self.store.describe(key, version, deadline).await;
        let cache = self.intervals.attribute_cache;
        let lasts = match (described.as_ref().map_err(|error| error.cause), version) {
            (Err(Cause::AccessDenied), Version::Exact) => cache.saturating_mul(DENIED_EXPIRY_FACTOR),
            (Ok(_) | Err(Cause::AccessDenied), _) => cache,
            (Err(_), _) => cache.min(ATTRIBUTE_FAILURE_CACHE),
        };
        lock(&self.attributes).insert(question, (Instant::now() + lasts, described.clone()));
        described
    }
}

/// Silence does not undo a refusal. If it did, the apiserver would resume writing with a revoked key.
fn earlier_refusal(last: Option<&LastCheck>) -> Option<StoreError> {
    last?.outcome.clone().err().filter(|error| error.cause.is_definite())
}

//! What the vault last said about each key, so that probes and reports cost no calls of their own.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use handover_runtime::lock;
use tokio::time::{Instant, timeout_at};
use tracing::{info, warn};

use super::merge::Merger;
use crate::{
    key::Key,
    vault::{Algorithm, Attributes, Cause, VaultError, Vaults},
};

/// A failure is tried again sooner than a success, so that a mended key is back quickly.
const FAILURE_CACHE: Duration = Duration::from_secs(3);
const ATTRIBUTE_FAILURE_CACHE: Duration = Duration::from_secs(60);
/// A role without the right to read the key is a lasting set-up, and each refusal is a line in the vault's log.
/// So an expiry date is asked for this many times less often: hourly by default, which is ample for a warning.
const DENIED_EXPIRY_FACTOR: u32 = 6;

type Outcome = Result<Algorithm, VaultError>;
type Described = Result<Attributes, VaultError>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Version {
    Exact,
    Newest,
}

pub(super) struct Health {
    vaults: Arc<Vaults>,
    timing: Timing,
    trials: Mutex<HashMap<String, Record>>,
    running: Merger<String, Outcome>,
    attributes: Mutex<HashMap<(String, Version), (Instant, Described)>>,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Timing {
    pub trial_cache: Duration,
    pub trial_deadline: Duration,
    pub attribute_cache: Duration,
}

#[derive(Clone)]
struct Record {
    valid_until: Instant,
    outcome: Outcome,
    /// A key's type never changes, so what worked once is tried first.
    algorithm: Option<Algorithm>,
}

impl Health {
    pub(super) fn new(vaults: Arc<Vaults>, timing: Timing) -> Arc<Self> {
        let (trials, running, attributes) = Default::default();
        Arc::new(Self { vaults, timing, trials, running, attributes })
    }

    /// Whether `key` encrypts and decrypts. A trial outlives a caller with a short deadline, and serves the next.
    pub(super) async fn check(self: &Arc<Self>, key: &Key, deadline: Instant) -> Outcome {
        self.vaults.allow(key)?;
        let last = lock(&self.trials).get(&key.id()).cloned();
        if let Some(record) = last.as_ref().filter(|record| record.valid_until > Instant::now()) {
            return record.outcome.clone();
        }
        let trial = self.running.run(key.id(), self.clone().try_out(key.clone(), last.clone()));
        timeout_at(deadline, trial).await.ok().flatten().unwrap_or_else(|| {
            let silence = VaultError::new(key, Cause::Unreachable, "no answer within the deadline");
            Err(standing_refusal(last.as_ref()).unwrap_or(silence))
        })
    }

    async fn try_out(self: Arc<Self>, key: Key, last: Option<Record>) -> Outcome {
        let known = last.as_ref().and_then(|record| record.algorithm);
        let outcome = match self.vaults.try_key(&key, known, Instant::now() + self.timing.trial_deadline).await {
            Err(error) if !error.cause.is_definite() => Err(standing_refusal(last.as_ref()).unwrap_or(error)),
            outcome => outcome,
        };
        if last.is_none_or(|record| record.outcome != outcome) {
            match &outcome {
                Ok(algorithm) => {
                    info!(%key, algorithm = algorithm.name(), "the key works");
                    // The role that mended it may also let us read it.
                    lock(&self.attributes).retain(|_, (_, described)| described.is_ok());
                }
                Err(error) => warn!(%error, "the key does not work"),
            }
        }
        let lasts = if outcome.is_ok() { self.timing.trial_cache } else { self.timing.trial_cache.min(FAILURE_CACHE) };
        let algorithm = outcome.as_ref().ok().copied().or(known);
        let record = Record { valid_until: Instant::now() + lasts, outcome: outcome.clone(), algorithm };
        lock(&self.trials).insert(key.id(), record);
        outcome
    }

    /// The attributes of `key`, or of its newest version.
    pub(super) async fn describe(&self, key: &Key, version: Version, deadline: Instant) -> Described {
        let question = (key.id(), version);
        if let Some((_, described)) = lock(&self.attributes).get(&question).filter(|(end, _)| *end > Instant::now()) {
            return described.clone();
        }
        let described = match version {
            Version::Exact => self.vaults.attributes(key, deadline).await,
            Version::Newest => self.vaults.newest(key, deadline).await,
        };
        let cache = self.timing.attribute_cache;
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
fn standing_refusal(last: Option<&Record>) -> Option<VaultError> {
    last?.outcome.clone().err().filter(|error| error.cause.is_definite())
}

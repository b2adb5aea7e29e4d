//! Reads an `EtcdEncryption`. The controller and the agent are ready while they can.

use std::{
    error::Error,
    time::{Duration, Instant},
};

use handover_runtime::{
    backoff::{Backoff, Retry},
    calls::{is_refusal, throttled_for},
    output::causes,
    process::{Check, Manager},
};
use kube::{Api, Client};
use tokio::time::sleep;
use tracing::warn;

use crate::{
    api::{EtcdEncryption, NAME},
    metrics::ResultCounter,
};

/// Until a replica leads, it confirms this often that it can read the resource.
const PROBE_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
#[error("cannot read the EtcdEncryption")]
pub(crate) struct ReadError(#[from] kube::Error);

pub(crate) struct ResourceReader {
    readable: Check,
}

impl ResourceReader {
    pub(crate) fn new(manager: &Manager) -> Self {
        Self { readable: manager.check("the EtcdEncryption resource") }
    }

    /// `None` means that the resource or its CRD does not exist. Throttling leaves readiness as it is.
    pub(crate) async fn get(&self, client: Client, name: &str) -> Result<Option<EtcdEncryption>, ReadError> {
        let found = Api::all(client).get_opt(name).await;
        if found.as_ref().err().is_none_or(|error| throttled_for(error).is_none()) {
            self.readable.set(found.is_ok());
        }
        Ok(found?)
    }

    /// Keeps readiness current until this replica is ready and leads, or stops. The queue runs no reconcile before.
    pub(crate) async fn probe_until_leading(&self, manager: &Manager, reconciles: &ResultCounter) {
        tokio::select! {
            _ = manager.wait_until_leading() => {}
            () = probe(async || self.get(manager.client(), NAME).await.map(drop), reconciles) => {}
        }
    }
}

/// Each read counts as a reconcile, or a replica that cannot read from its start would show no failures to alert on.
async fn probe(read: impl AsyncFn() -> Result<(), ReadError>, reconciles: &ResultCounter) {
    let mut retry = Retry::default();
    loop {
        let result = read().await;
        reconciles.count(&result);
        let pause = if let Err(error) = result {
            warn!(error = causes(&error), "will try again");
            retry.fail(Backoff::slow(longest_retry(&error)), Instant::now(), throttled_for(&error))
        } else {
            retry = Retry::default();
            PROBE_INTERVAL
        };
        sleep(pause).await;
    }
}

/// The longest pause after `error`. A refusal lasts until someone changes something, so it is tried less often.
pub(crate) fn longest_retry(error: &(dyn Error + 'static)) -> Duration {
    Duration::from_secs(if is_refusal(error) { 30 } else { 8 })
}

#[cfg(test)]
mod tests {
    use prometheus::{Registry, TextEncoder};

    use super::*;

    #[tokio::test]
    async fn a_read_that_is_refused_before_the_first_reconcile_counts_as_a_failure() {
        let registry = Registry::new();
        let reconciles = ResultCounter::new(&registry, crate::metrics::RECONCILES).unwrap();
        let refused = async || Err(kube::Error::Api(kube::core::Status::failure("", "").with_code(403).into()).into());
        tokio::time::timeout(Duration::from_millis(50), probe(refused, &reconciles)).await.unwrap_err();
        let page = TextEncoder::new().encode_to_string(&registry.gather()).unwrap();
        assert!(page.lines().any(|line| line == r#"handover_kms_reconciles_total{result="error"} 1"#), "{page}");
    }
}

//! Reads an `EtcdEncryption`. The controller and the agent are ready while they can.

use std::time::Duration;

use handover_runtime::{
    calls::throttled_for,
    output::causes,
    process::{Check, Manager},
};
use kube::{Api, Client};
use tokio::time::sleep;
use tracing::warn;

use crate::api::{EtcdEncryption, NAME};

/// Until a replica leads, it confirms this often that it can read the resource, and sooner after a failure.
const STANDBY_INTERVAL: Duration = Duration::from_secs(30);
const STANDBY_RETRY: Duration = Duration::from_secs(4);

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

    /// Keeps readiness current until this replica leads or stops. No reconcile does that before.
    pub(crate) async fn stand_by(&self, manager: &Manager) {
        let probe = async {
            loop {
                let Err(error) = self.get(manager.client(), NAME).await else {
                    sleep(STANDBY_INTERVAL).await;
                    continue;
                };
                warn!(error = causes(&error), "will try again");
                sleep(STANDBY_RETRY.max(throttled_for(&error).unwrap_or_default())).await;
            }
        };
        tokio::select! {
            _ = manager.wait_until_leading() => {}
            () = probe => {}
        }
    }
}

//! Which of several releases serves the resource. Each has a Lease of its own, so the status names the Lease of the one
//! that does, and the others stand by for as long as that is renewed.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, Client};
use tokio::time::Instant;

use super::error::Error;

/// The version of another release's Lease, and since when we have seen that. No wall clock plays a part.
#[derive(Default)]
pub(super) struct OtherRelease(Option<(Option<String>, Instant)>);

impl OtherRelease {
    /// Whether its `lease`, as `NAMESPACE/NAME`, is not proven to have lapsed.
    pub(super) async fn is_running(&mut self, client: &Client, lease: &str) -> Result<bool, Error> {
        let Some((namespace, name)) = lease.split_once('/') else { return Ok(false) };
        let found = Api::<Lease>::namespaced(client.clone(), namespace).get_opt(name).await;
        let found = found.map_err(|source| Error::OtherRelease { lease: lease.to_owned(), source })?;
        let Some(Lease { metadata, spec }) = found else { return Ok(false) };
        self.0.take_if(|(version, _)| *version != metadata.resource_version);
        let (_, since) = self.0.get_or_insert((metadata.resource_version, Instant::now()));
        let seconds = spec.and_then(|spec| spec.lease_duration_seconds).unwrap_or_default();
        Ok(since.elapsed() < Duration::from_secs(seconds.unsigned_abs().into()))
    }
}

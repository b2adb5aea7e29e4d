//! Which of several releases serves the resource. Each has a Lease of its own, so the status names the Lease of the one
//! that does, and the others stand by for as long as that is renewed.

use std::time::Duration;

use anyhow::Context;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, Client};
use tokio::time::Instant;

pub(super) struct Rival {
    /// Our own Lease, as `NAMESPACE/NAME`. There is none without leader election.
    pub own: Option<String>,
    /// The version of the other's Lease, and since when we have seen that. No wall clock plays a part.
    sighting: Option<(Option<String>, Instant)>,
}

impl Rival {
    pub(super) fn new(own: Option<String>) -> Self {
        Self { own, sighting: None }
    }

    /// Whether `served_by` is another release's Lease that is not proven to have lapsed.
    pub(super) async fn serves(&mut self, client: &Client, served_by: Option<&str>) -> anyhow::Result<bool> {
        let other = served_by.filter(|lease| Some(*lease) != self.own.as_deref());
        let Some((namespace, name)) = other.and_then(|lease| lease.split_once('/')) else { return Ok(false) };
        let found = Api::<Lease>::namespaced(client.clone(), namespace).get_opt(name).await;
        let found =
            found.with_context(|| format!("cannot tell whether the release of {namespace}/{name} still runs"))?;
        let Some(Lease { metadata, spec }) = found else { return Ok(false) };
        self.sighting.take_if(|(version, _)| *version != metadata.resource_version);
        let (_, since) = self.sighting.get_or_insert((metadata.resource_version, Instant::now()));
        let seconds = spec.and_then(|spec| spec.lease_duration_seconds).unwrap_or_default();
        Ok(since.elapsed() < Duration::from_secs(seconds.unsigned_abs().into()))
    }
}

//! Reads a namespace's Lease.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, ResourceExt};

use super::context::SeenLease;

/// The name of that Lease.
pub const LEASE: &str = "pcr-store.attestation.handover.dev";
/// On the Lease: the mark of a release that asks for the namespace.
pub const WANTED_BY: &str = "attestation.handover.dev/wanted-by";

pub struct Snapshot {
    /// An empty one if there is none.
    pub lease: Lease,
    /// Whether this release served the namespace, unless this is the first reconcile.
    pub was_ours: Option<bool>,
    /// On this process's clock, and likewise absent at first.
    pub unchanged_for: Option<Duration>,
}

impl Snapshot {
    pub async fn gather(api: &Api<Lease>, before: Option<&SeenLease>) -> kube::Result<Self> {
        let lease = api.get_opt(LEASE).await?.unwrap_or_default();
        let age = |seen: &SeenLease| {
            if seen.version == lease.resource_version() { seen.since.elapsed() } else { Duration::ZERO }
        };
        Ok(Self { was_ours: before.map(|seen| seen.is_ours), unchanged_for: before.map(age), lease })
    }

    /// The release that the Lease names, or nothing.
    pub fn holder(&self) -> &str {
        self.lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_deref()).unwrap_or_default()
    }
}

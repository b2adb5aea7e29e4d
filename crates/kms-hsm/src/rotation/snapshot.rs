//! What the plan is given. All of it comes from live reads, but for whose heartbeats are arriving.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use handover_runtime::{calls::throttled_for, lock, output::causes};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1 as coordination;
use kube::{Api, Client, ResourceExt, api::Preconditions};
use tokio::time::Instant;

use super::{
    context::{Context, ResourceMemory},
    error::Error,
};
use crate::{
    api::{EncryptionSpec, EncryptionStatus, EtcdEncryption, ReportSpec},
    apiserver::Scrape,
    cluster::Cluster,
    heartbeat::{Lease, Member},
};

/// Everything that one decision rests on.
#[derive(Debug, Clone, PartialEq)]
pub struct Snapshot {
    /// The resource's UID.
    pub uid: Option<String>,
    /// When it was created.
    pub created: Option<Timestamp>,
    /// Its generation.
    pub generation: Option<i64>,
    /// Its spec.
    pub spec: EncryptionSpec,
    /// Its status.
    pub status: EncryptionStatus,
    /// How many apiservers the cluster must have.
    pub api_servers: i32,
    /// The agents' reports and the apiservers' Leases.
    pub membership: Membership,
    /// What the apiservers say. It is costly, so it is absent until a plan asks for it.
    pub scrape: Option<Scrape>,
    /// The longest that a write can be in flight in an apiserver.
    pub write_drain: Duration,
}

/// The nodes and apiservers that have made themselves known, alive or not.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Membership {
    /// The agents' reports, by node.
    pub reports: BTreeMap<String, ReportSpec>,
    /// The UID and version of each of those.
    pub report_versions: BTreeMap<String, Preconditions>,
    /// The apiservers' identity Leases.
    pub leases: Vec<Lease>,
    /// Why some may be missing. Those that were read can then void a proof, but not make one.
    pub gap: Option<String>,
    /// Whether that is because the apiserver answers 429.
    pub throttled: bool,
    /// Whose heartbeat was just seen to arrive, whatever clock stamped it.
    pub heard: BTreeSet<Member>,
}

/// The Lease of another release of this controller. No wall clock plays a part in it.
#[derive(Debug, Clone, Copy)]
pub(super) struct OtherLease {
    /// How long a renewal is valid.
    pub duration: Duration,
    /// How long we have seen it without one.
    pub unchanged_for: Duration,
}

/// Reads the Lease that `status.servedBy` names, unless that is our own. `None` is also one that does not exist.
pub(super) async fn other_lease(
    context: &Context,
    memory: &mut ResourceMemory,
    client: &Client,
    resource: &EtcdEncryption,
) -> Result<Option<OtherLease>, Error> {
    let served_by = resource.status.as_ref().and_then(|status| status.served_by.as_deref());
    let other = served_by.filter(|_| served_by != context.settings.own_lease.as_deref());
    let Some((namespace, name)) = other.and_then(|lease| lease.split_once('/')) else { return Ok(None) };
    let found = Api::<coordination::Lease>::namespaced(client.clone(), namespace).get_opt(name).await;
    let found = found.map_err(|source| Error::OtherRelease { lease: format!("{namespace}/{name}"), source })?;
    let Some(coordination::Lease { metadata, spec }) = found else { return Ok(None) };
    memory.other_lease.take_if(|(version, _)| *version != metadata.resource_version);
    let (_, since) = memory.other_lease.get_or_insert((metadata.resource_version, Instant::now()));
    let seconds = spec.and_then(|spec| spec.lease_duration_seconds).unwrap_or_default();
    let duration = Duration::from_secs(seconds.unsigned_abs().into());
    Ok(Some(OtherLease { duration, unchanged_for: since.elapsed() }))
}

/// Reads all but the apiservers' metrics. What cannot be read is named in the membership's `gap`.
pub(super) async fn gather(context: &Context, cluster: &Cluster<'_>, resource: &EtcdEncryption) -> Snapshot {
    let mut membership = Membership { heard: lock(&context.cache).heard(), ..Membership::default() };
    for report in membership.or_gap(cluster.list_reports().await) {
        let name = report.name_any();
        match report.0 {
            Ok(report) => {
                let version = Preconditions { uid: report.uid(), resource_version: report.resource_version() };
                membership.report_versions.insert(name.clone(), version);
                membership.reports.insert(name, report.spec);
            }
            // It cannot be skipped, since its node may write with an old key.
            Err(invalid) => {
                let why = format!("KeyringReport {name} cannot be read, so delete it: {}", invalid.error);
                membership.gap.get_or_insert(why);
            }
        }
    }
    membership.leases = membership.or_gap(cluster.list_leases().await);
    let served_by = context.settings.own_lease.clone();
    Snapshot {
        uid: resource.uid(),
        created: resource.creation_timestamp().map(|time| time.0),
        generation: resource.metadata.generation,
        spec: resource.spec.clone(),
        status: EncryptionStatus { served_by, ..resource.status.clone().unwrap_or_default() },
        api_servers: cluster.api_servers,
        membership,
        scrape: None,
        write_drain: context.settings.write_drain,
    }
}

impl Membership {
    /// What was `listed`. The first failure becomes the gap.
    fn or_gap<T>(&mut self, listed: anyhow::Result<Vec<T>>) -> Vec<T> {
        if let (Err(error), None) = (&listed, &self.gap) {
            (self.gap, self.throttled) = (Some(causes(error.as_ref())), throttled_for(error.as_ref()).is_some());
        }
        listed.unwrap_or_default()
    }
}

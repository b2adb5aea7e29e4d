//! What the plan is given. All of it comes from live reads, but for whose heartbeats are arriving.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use handover_runtime::{calls::throttled_for, output::causes};
use jiff::Timestamp;
use kube::{ResourceExt, api::Preconditions};

use super::context::Context;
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
    /// Who is there.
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
    /// Why some may be missing. The others can then disprove, and prove nothing.
    pub gap: Option<String>,
    /// Whether that is because the apiserver answers 429.
    pub throttled: bool,
    /// Whose heartbeat was just seen to arrive, whatever clock stamped it.
    pub heard: BTreeSet<Member>,
}

/// Reads all but the apiservers' metrics. What cannot be read is named in the membership's `gap`.
pub(super) async fn gather(context: &Context, cluster: &Cluster<'_>, resource: &EtcdEncryption) -> Snapshot {
    let mut membership = Membership { heard: context.heard(), ..Membership::default() };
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

//! Reads the agents' reports and the apiservers' Leases.

use anyhow::{Context, bail};
use handover_runtime::{calls::throttled_for, clock, output::causes};
use jiff::SignedDuration;
use k8s_openapi::api::coordination::v1 as coordination;
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams, Preconditions},
    core::DeserializeGuard,
};

use super::evidence::{Lease, Roll};
use crate::api::KeyringReport;

pub(super) const IDENTITY_NAMESPACE: &str = "kube-system";
pub(super) const IDENTITY_LABEL: &str = "apiserver.kubernetes.io/identity=kube-apiserver";
const FORGET_REPORTS_AFTER: SignedDuration = SignedDuration::from_hours(7 * 24);

/// All that can be read. What cannot is named in `gap`.
pub(super) async fn call(client: &Client) -> Roll {
    let mut roll = Roll::default();
    for result in [read_reports(client, &mut roll).await, read_leases(client, &mut roll).await] {
        if let Some(error) = result.err().filter(|_| roll.gap.is_none()) {
            (roll.gap, roll.throttled) = (Some(causes(error.as_ref())), throttled_for(error.as_ref()).is_some());
        }
    }
    roll
}

async fn read_reports(client: &Client, roll: &mut Roll) -> anyhow::Result<()> {
    let reports: Api<DeserializeGuard<KeyringReport>> = Api::all(client.clone());
    let listed = match reports.list(&ListParams::default()).await {
        Err(kube::Error::Api(status)) if status.code == 404 => {
            bail!("cannot list the KeyringReports: their CRD is missing")
        }
        listed => listed.context("cannot list the KeyringReports")?,
    };
    for report in listed {
        let name = report.name_any();
        let report = match report.0 {
            Ok(report) => report,
            // It cannot be skipped, since its node may write with an old key.
            Err(invalid) => {
                roll.gap.get_or_insert(format!("KeyringReport {name} cannot be read, so delete it: {}", invalid.error));
                continue;
            }
        };
        if clock::now().duration_since(report.spec.reported_at) > FORGET_REPORTS_AFTER {
            let same = Preconditions { uid: report.uid(), resource_version: report.resource_version() };
            // It is tried again on the next turn, and a report that stays does no harm.
            reports.delete(&name, &DeleteParams::default().preconditions(same)).await.ok();
        }
        roll.reports.insert(name, report.spec);
    }
    Ok(())
}

async fn read_leases(client: &Client, roll: &mut Roll) -> anyhow::Result<()> {
    let leases: Api<coordination::Lease> = Api::namespaced(client.clone(), IDENTITY_NAMESPACE);
    let identities = ListParams::default().labels(IDENTITY_LABEL);
    for lease in leases.list(&identities).await.context("cannot list the apiservers' Leases")? {
        let Some(renewed) = lease.spec.as_ref().and_then(|spec| spec.renew_time.as_ref()) else { continue };
        let host = lease.labels().get("kubernetes.io/hostname").cloned();
        roll.leases.push(Lease { name: lease.name_any(), host, renewed: renewed.0 });
    }
    Ok(())
}

//! The cluster whose key is rotated, and our resources.

pub(crate) mod objects;
pub(crate) mod resource;
mod scrape;
pub(crate) mod usage;
pub(crate) mod watch;

use anyhow::{Context, bail};
use futures::future::LocalBoxFuture;
use handover_runtime::process::NotLeading;
use k8s_openapi::api::coordination::v1 as coordination;
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams, Preconditions},
    core::DeserializeGuard,
};

use self::{
    scrape::Canary,
    watch::{IDENTITY_LABEL, IDENTITY_NAMESPACE},
};
use crate::{
    api::{EncryptionSpec, KeyringReport},
    apiserver::Scrape,
    heartbeat::Lease,
};

/// The cluster being rotated. A rotation reads and writes its data through this value alone, and always live.
pub(crate) struct Cluster<'a> {
    /// For its objects and its apiservers' Leases.
    pub client: Client,
    /// Makes a client with a connection of its own, which may lead to any one of its apiservers.
    pub connect: Box<dyn Fn() -> LocalBoxFuture<'a, anyhow::Result<Client>> + 'a>,
    /// How many apiservers it must have.
    pub api_servers: i32,
    /// Where its agents report.
    pub reports: Api<DeserializeGuard<KeyringReport>>,
    /// Where its canaries are written.
    pub canary_namespace: String,
}

impl Cluster<'_> {
    pub(crate) async fn list_reports(&self) -> anyhow::Result<Vec<DeserializeGuard<KeyringReport>>> {
        match self.reports.list(&ListParams::default()).await {
            Err(kube::Error::Api(status)) if status.code == 404 => {
                bail!("cannot list the KeyringReports: their CRD is missing")
            }
            listed => Ok(listed.context("cannot list the KeyringReports")?.items),
        }
    }

    pub(crate) async fn delete_report(&self, name: &str, unchanged: Preconditions) -> kube::Result<()> {
        self.reports.delete(name, &DeleteParams::default().preconditions(unchanged)).await.map(drop)
    }

    /// The apiservers' identity Leases.
    pub(crate) async fn list_leases(&self) -> anyhow::Result<Vec<Lease>> {
        let leases: Api<coordination::Lease> = Api::namespaced(self.client.clone(), IDENTITY_NAMESPACE);
        let listed = leases.list(&ListParams::default().labels(IDENTITY_LABEL)).await;
        let reduce = |lease: coordination::Lease| {
            let host = lease.labels().get("kubernetes.io/hostname").cloned();
            Some(Lease { name: lease.name_any(), host, renewed: lease.spec?.renew_time?.0 })
        };
        Ok(listed.context("cannot list the apiservers' Leases")?.into_iter().filter_map(reduce).collect())
    }

    /// Reads every apiserver's metrics. With `canary_for`, it also writes those resources through each.
    pub(crate) async fn scrape(&self, canary_for: Option<&EncryptionSpec>) -> Result<Scrape, NotLeading> {
        let canary = canary_for.map(|spec| Canary { spec, namespace: &self.canary_namespace });
        scrape::all(async || (self.connect)().await, usize::try_from(self.api_servers).unwrap_or_default(), canary)
            .await
    }
}

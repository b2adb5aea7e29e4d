//! Reads all that upstream has about the nodes of a namespace.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use kube::{Api, Client, ResourceExt};

use super::{KeySecrets, UpstreamKey, UpstreamMachine, list};

/// Upstream's nodes in one namespace.
#[derive(Debug, Clone, Default)]
pub struct UpstreamNodes {
    /// Whether the kind of its keys is installed.
    pub has_keys: bool,
    /// Its keys, in the order of their names.
    pub keys: Vec<UpstreamKey>,
    /// Its Machines.
    pub machines: Vec<UpstreamMachine>,
    /// The UIDs of its TrustedExecutionClusters that are not being deleted. Read only while a Machine is.
    pub clusters: BTreeSet<String>,
}

impl UpstreamNodes {
    /// Lists them. A key whose name `matters` refuses is taken to have no Secret.
    ///
    /// Each object is made after the one that is read next, so nothing seems to lack what it was made with.
    pub async fn read(
        client: &Client,
        namespace: &str,
        secrets: &mut KeySecrets,
        matters: impl Fn(&str) -> bool,
    ) -> Result<Self> {
        let list = async |kind: &str| {
            list(client.clone(), namespace, kind).await.with_context(|| format!("cannot list upstream's {kind}s"))
        };
        let keys = list("AttestationKey").await?;
        let machines = Vec::from_iter(list("Machine").await?.iter().flatten().map(UpstreamMachine::from));
        let mut clusters = BTreeSet::new();
        if machines.iter().any(|machine| machine.is_removed) {
            let all = list("TrustedExecutionCluster").await?.into_iter().flatten();
            clusters.extend(all.filter(|it| it.metadata.deletion_timestamp.is_none()).filter_map(|it| it.uid()));
        }
        let needed = Vec::from_iter(keys.iter().flatten().filter(|key| matters(&key.name_any())));
        let api = Api::namespaced(client.clone(), namespace);
        secrets.update(&api, &needed).await.context("cannot read the Secret of one of upstream's keys")?;
        let joined = UpstreamKey::join(keys.iter().flatten().map(|key| (key, secrets.get(&key.name_any()))), &machines);
        Ok(Self { has_keys: keys.is_some(), keys: joined, machines, clusters })
    }
}

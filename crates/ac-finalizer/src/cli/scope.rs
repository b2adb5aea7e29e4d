//! Where the commands for people look.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Debug,
    sync::Arc,
};

use anyhow::{Context, ensure};
use handover_runtime::{calls::or_none, output, process::ClusterArgs};
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client, Resource, ResourceExt, api::PartialObjectMeta, core::NamespaceResourceScope};
use serde::de::DeserializeOwned;

use crate::{
    cluster::{SecretInfo, live},
    name, summarize,
};

/// Where a command for people looks.
#[derive(Debug, clap::Args)]
pub struct Scope {
    #[command(flatten)]
    pub cluster: ClusterArgs,
    /// Work only in these namespaces.
    #[arg(short, long, visible_alias = "namespace", value_delimiter = ',', value_name = "A,B")]
    #[arg(value_parser = namespace)]
    pub namespaces: Vec<String>,
    /// Work in all namespaces or, in the controller's pod, in all that it serves. With `release`, this needs --all.
    #[arg(short = 'A', long, conflicts_with = "namespaces")]
    pub all_namespaces: bool,
    /// The chart sets this in the controller's pod, which has no rights elsewhere.
    #[arg(long, hide = true, env = "HANDOVER_NAMESPACES", value_delimiter = ',')]
    served: Vec<String>,
}

impl Scope {
    /// Lists a kind in each namespace. One that cannot be read adds an error to `unread`, and hides no other.
    pub async fn list<K, T>(
        &self,
        client: &Client,
        unread: &mut Vec<anyhow::Error>,
        extract: impl Fn(K) -> Option<T>,
    ) -> Vec<T>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + DeserializeOwned + Debug,
    {
        let served = self.served.iter().filter_map(|text| namespace(text).ok()).filter(|_| self.namespaces.is_empty());
        let names = BTreeSet::from_iter(self.namespaces.iter().cloned().chain(served));
        let named = names
            .iter()
            .map(|namespace| (Api::namespaced(client.clone(), namespace), format!("namespace {namespace}")));
        let all = (Api::all(client.clone()), "all namespaces, which --namespaces narrows".to_owned());
        let mut found = Vec::new();
        for (api, place) in named.chain(names.is_empty().then_some(all)) {
            let listed = or_none(live::list(&api, &extract).await);
            match listed.with_context(|| format!("cannot list {} in {place}", K::plural(&()))) {
                Ok(listed) => found.extend(listed),
                Err(error) => unread.push(error),
            }
        }
        found
    }

    /// The Secrets of each namespace in which some Secret bears a trace of a hold, by name, and what could not be read.
    pub async fn secrets(&self, client: &Client) -> (BTreeMap<String, Vec<Arc<SecretInfo>>>, Vec<anyhow::Error>) {
        let (mut by_namespace, mut unread) = (BTreeMap::<String, Vec<_>>::new(), Vec::new());
        let read = |secret: PartialObjectMeta<Secret>| Some((secret.namespace()?, SecretInfo::new(&secret.metadata)));
        for (namespace, secret) in self.list(client, &mut unread, read).await {
            by_namespace.entry(namespace).or_default().push(Arc::new(secret));
        }
        by_namespace.retain(|_, secrets| secrets.iter().any(|secret| secret.is_marked()));
        by_namespace.values_mut().for_each(|secrets| secrets.sort_by(|a, b| a.name.cmp(&b.name)));
        (by_namespace, unread)
    }
}

/// Ends a command that has done what it could.
pub fn all_read(unread: &[anyhow::Error]) -> anyhow::Result<()> {
    ensure!(unread.is_empty(), summarize(unread.iter().map(|error| output::causes(error.as_ref()))));
    Ok(())
}

fn namespace(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_lowercase()).filter(|text| name::is_valid(text)).ok_or("that is not the name of a namespace")
}

//! The command line.

mod holds;
mod release;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Debug,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, ensure};
use clap::{Parser, Subcommand, builder::BoolishValueParser};
use handover_common::duration;
use handover_runtime::{
    calls::or_none,
    egress::Egress,
    output,
    process::{self, ClusterArgs, Component, Manager, RunArgs},
};
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client, Resource, ResourceExt, api::PartialObjectMeta, core::NamespaceResourceScope};
use serde::de::DeserializeOwned;

use crate::{
    NAME, api,
    cluster::{Index, SecretInfo, Trigger, live, name},
    guard::controller::{Guard, Lanes},
    issuer::{
        controller::{Inbox, Issuer},
        unserved,
    },
    metrics::Metrics,
    summarize,
};

/// Keeps an OpenStack application credential alive while something still uses it.
#[derive(Debug, Parser)]
#[command(name = NAME, version)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Run the controller.
    Run(Run),
    /// Show who holds which Secret, and why. It looks in all namespaces unless given -n.
    Holds(holds::Args),
    /// Free Secrets without proof that nothing uses them.
    Release(release::Args),
    /// Print the CustomResourceDefinitions as YAML.
    Crds,
}

#[derive(Debug, clap::Args)]
struct Run {
    /// Also issue, renew and revoke credentials for ApplicationCredential resources.
    #[arg(long, env = "HANDOVER_ISSUER", value_parser = BoolishValueParser::new())]
    issuer: bool,
    /// How often the issuer tests that a published credential still logs in.
    #[arg(long, env = "HANDOVER_VERIFY_INTERVAL", default_value = "10m", value_name = "DURATION")]
    #[arg(value_parser = interval)]
    verify_interval: Duration,
    #[command(flatten)]
    egress: Egress,
    #[command(flatten)]
    process: RunArgs,
}

/// Where a command for people looks.
#[derive(Debug, clap::Args)]
struct Scope {
    #[command(flatten)]
    cluster: ClusterArgs,
    /// Only in these namespaces.
    #[arg(short, long, visible_alias = "namespace", value_delimiter = ',', value_name = "A,B")]
    #[arg(value_parser = namespace)]
    namespaces: Vec<String>,
    /// In all namespaces or, in the controller's pod, in all that it serves.
    #[arg(short = 'A', long, conflicts_with = "namespaces")]
    all_namespaces: bool,
    /// The chart sets this in the controller's pod, which has no rights elsewhere.
    #[arg(long, hide = true, env = "HANDOVER_NAMESPACES", value_delimiter = ',')]
    served: Vec<String>,
}

impl Cli {
    /// Carries the command out.
    pub async fn execute(self) -> anyhow::Result<()> {
        match self.command {
            Command::Run(run) => {
                let component = Component { name: NAME, version: env!("CARGO_PKG_VERSION") };
                process::run(component, &run.process, async |manager| run.control(&manager).await).await
            }
            Command::Holds(args) => holds::execute(args).await,
            Command::Release(args) => release::execute(args).await,
            Command::Crds => api::crds()
                .iter()
                .try_for_each(|crd| Ok(output::print(&format!("---\n{}", serde_saphyr::to_string(crd)?))?)),
        }
    }
}

impl Run {
    async fn control(&self, manager: &Manager) -> anyhow::Result<()> {
        let metrics = Metrics::new(manager.registry())?;
        let (lanes, inbox) = (Lanes::default(), self.issuer.then(Arc::<Inbox>::default));
        let (to_guard, to_issuer) = (lanes.clone(), inbox.clone());
        let index = Index::start(manager, move |trigger| {
            if let Trigger::Namespace(namespace) = trigger {
                to_guard.trigger(namespace);
            }
            to_issuer.iter().for_each(|inbox| inbox.trigger(&trigger));
        });
        let issue = async {
            match &inbox {
                Some(inbox) => {
                    Issuer::new(manager, &index, &metrics, self.verify_interval, &self.egress).run(inbox).await;
                }
                None => unserved::watch(manager, &metrics).await,
            }
        };
        let guard = Guard::new(manager, &index, &metrics, &lanes);
        tokio::select! {
            () = index.maintain() => {}
            _ = futures::future::join(issue, guard.run()) => {}
        }
        Ok(())
    }
}

impl Scope {
    /// Lists a kind in each namespace. One that cannot be read adds an error to `unread`, and hides no other.
    async fn list<K, T>(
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
    async fn secrets(&self, client: &Client) -> (BTreeMap<String, Vec<Arc<SecretInfo>>>, Vec<anyhow::Error>) {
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
fn all_read(unread: &[anyhow::Error]) -> anyhow::Result<()> {
    ensure!(unread.is_empty(), summarize(unread.iter().map(|error| output::causes(error.as_ref()))));
    Ok(())
}

fn namespace(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_lowercase()).filter(|text| name::is_valid(text)).ok_or("that is not the name of a namespace")
}

fn interval(text: &str) -> Result<Duration, String> {
    let interval = duration::parse(text).map_err(|error| error.to_string())?;
    if interval >= Duration::from_secs(1) { Ok(interval) } else { Err("the interval is at least 1s".to_owned()) }
}

//! `cert-rotation status`: the controller's own plan, worked out from the cluster alone. It writes nothing, and is
//! also right while the controller is down.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use handover_common::{
    output::OutputArgs,
    process::{self, ClusterArgs},
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod as PodKind, Secret};
use kube::{
    Api, Client,
    api::{ApiResource, ListParams},
};
use serde::Serialize;

use crate::{
    annotation,
    gate::Admission,
    optin::{Follow, OptIn, ReloaderArgs, Rules},
    plan::{Pace, Reason, Report, Snapshot, Source, SourceReport, State, plan},
    record::Record,
    source::{Content, DigestKey, Object},
    workload::{Kind, Lean, Pod, Workload, WorkloadId},
};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The namespace to look in [default: the kubeconfig's].
    #[arg(short, long)]
    namespace: Option<String>,
    /// Look in all namespaces.
    #[arg(short = 'A', long, conflicts_with = "namespace")]
    all_namespaces: bool,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    namespace: Arc<str>,
    kind: Kind,
    name: Arc<str>,
    state: State,
    reason: Reason,
    message: String,
    pods: usize,
    old_pods: usize,
    sources: Vec<SourceReport>,
}

pub async fn run(args: Args) -> Result<()> {
    let client = process::connect(&args.cluster).await?;
    let namespace = args.namespace.unwrap_or_else(|| client.default_namespace().to_owned());
    let cluster = Cluster { client, namespace: (!args.all_namespaces).then_some(namespace) };
    let workloads = cluster.workloads().await?;
    let mut pods: BTreeMap<WorkloadId, Vec<Pod>> = BTreeMap::new();
    for (owner, pod) in cluster.list(&ApiResource::erase::<PodKind>(&()), Pod::parse).await? {
        pods.entry(owner).or_default().push(pod);
    }
    let rows = stream::iter(&workloads)
        .map(|(id, workload)| cluster.row(id, workload, pods.get(id).map_or(&[], Vec::as_slice)));
    let rows: Vec<Row> = rows.buffered(16).try_collect().await?;
    if rows.is_empty() {
        let place = cluster.namespace.map_or("any namespace".to_owned(), |name| format!("the namespace {name}"));
        eprintln!("No workload is followed in {place}. Opt one in with {}auto=true.", annotation::PREFIX);
    }
    let header =
        ["NAMESPACE", "WORKLOAD", "STATE", "REASON", "CURRENT", "SOURCES", "IN USE UNTIL", "STORED UNTIL", "MESSAGE"];
    Ok(args.output.print(&rows, header, rows.iter().map(Row::cells))?)
}

struct Cluster {
    client: Client,
    /// `None` for all.
    namespace: Option<String>,
}

impl Cluster {
    async fn list<T>(&self, resource: &ApiResource, parse: impl Fn(&Lean) -> Option<T>) -> Result<Vec<T>> {
        let api: Api<Lean> = match &self.namespace {
            Some(namespace) => Api::namespaced_with(self.client.clone(), namespace, resource),
            None => Api::all_with(self.client.clone(), resource),
        };
        let (mut found, mut params) = (Vec::new(), ListParams::default().limit(500));
        loop {
            let page = match api.list(&params).await {
                // Argo is not installed.
                Err(kube::Error::Api(status)) if status.code == 404 => return Ok(found),
                page => page.with_context(|| format!("cannot list {}", resource.plural))?,
            };
            found.extend(page.items.iter().filter_map(&parse));
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(found);
            }
        }
    }

    /// Those with a record, and those that ask for one. We cannot know the controller's flags, so Reloader's
    /// annotations count where a record shows that they do.
    async fn workloads(&self) -> Result<BTreeMap<WorkloadId, Workload>> {
        let reloader = ReloaderArgs { reloader_annotations: true, ..ReloaderArgs::default() };
        let with_reloader = Rules { reloader, ..Rules::default() };
        let mut workloads = BTreeMap::new();
        for kind in Kind::ALL {
            let parse = |object: &Lean| {
                let ours = Workload::parse(kind, object, &Rules::default(), annotation::HASH)?;
                let workload = if ours.annotated {
                    Workload::parse(kind, object, &with_reloader, annotation::HASH)?
                } else {
                    ours
                };
                Some((WorkloadId { key: handover_common::cache::Key::of(&object.metadata), kind }, workload))
            };
            match self.list(&kind.resource(), parse).await {
                Ok(found) => workloads.extend(found),
                // Rights are checked before existence, so this is also what most people get without Argo.
                Err(error) if kind == Kind::Rollout && is_forbidden(&error) => {
                    eprintln!("Argo Rollouts are left out: you may not list them.");
                }
                Err(error) => return Err(error),
            }
        }
        Ok(workloads)
    }

    async fn row(&self, id: &WorkloadId, workload: &Workload, pods: &[Pod]) -> Result<Row> {
        let (no_opt_in, no_record) = (OptIn::default(), Record::default());
        let opt_in = workload.opt_in.as_ref().unwrap_or(&no_opt_in);
        let record = workload.record.as_deref().unwrap_or(&no_record);
        let recorded = record.sources.iter().map(|history| Follow {
            id: history.source.clone(),
            scope: history.scope,
            reference: opt_in.reference(&history.source),
        });
        let follows: Vec<Follow> = if workload.record.is_some() { recorded.collect() } else { opt_in.resolve(&()) };
        let key = self.key(record).await;
        let now = Timestamp::now();
        let mut sources = Vec::new();
        for follow in follows {
            let object = Object::get(self.client.clone(), &id.key.namespace, &follow.id).await;
            let object = object.with_context(|| format!("cannot read {} of {id}", follow.id))?;
            let content = object.map(|object| Arc::new(Content::read(&object, key.as_ref(), None, now)));
            sources.push(Source { follow, content });
        }
        let snapshot = Snapshot {
            pace: &Pace::default(),
            policy: &opt_in.policy,
            record: workload.record.as_deref(),
            undone: false,
            // The stamp may be under another key than the default, so the record speaks for it.
            stamp: record
                .roll
                .as_ref()
                .filter(|_| record.finding != Some(Reason::StampReverted))
                .and_then(|roll| roll.stamp.as_deref()),
            progress: workload.progress,
            sources: &sources,
            pods,
            active_at: Timestamp::UNIX_EPOCH,
            served: None,
            admission: match record.finding {
                Some(Reason::HeldBack) => Admission::HeldBack("its new content failed".to_owned()),
                _ => Admission::Queued,
            },
            key_secret: "",
        };
        let mut report = plan(&snapshot, now).report;
        if let Some(secret) = record.key_secret.as_ref().filter(|_| key.is_none()) {
            report.reason = Reason::KeyUnreadable;
            report.message = format!("its digests are keyed, and the key in the Secret {secret} cannot be read");
        }
        Ok(Row::new(id, report))
    }

    async fn key(&self, record: &Record) -> Option<DigestKey> {
        // Without a recorded key there is no digest to compare with, so any key will do.
        let Some(secret) = &record.key_secret else { return Some(DigestKey::new(&[])) };
        let (namespace, name) = secret.split_once('/')?;
        DigestKey::from_secret(&Api::<Secret>::namespaced(self.client.clone(), namespace).get(name).await.ok()?)
    }
}

fn is_forbidden(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.is_forbidden())
}

impl Row {
    fn new(id: &WorkloadId, report: Report) -> Self {
        let Report { reason, message, pods, old_pods, sources, .. } = report;
        let (namespace, name) = (id.key.namespace.clone(), id.key.name.clone());
        Self { namespace, kind: id.kind, name, state: reason.state(), reason, message, pods, old_pods, sources }
    }

    fn cells(&self) -> [String; 9] {
        let earliest = |expiry: fn(&SourceReport) -> Option<Timestamp>| {
            self.sources
                .iter()
                .filter_map(expiry)
                .min()
                .map(|time| time.strftime("%F %H:%MZ").to_string())
                .unwrap_or_default()
        };
        let names: Vec<String> = self.sources.iter().map(|source| source.source.to_string()).collect();
        [
            self.namespace.to_string(),
            format!("{}/{}", self.kind.name().to_lowercase(), self.name),
            self.state.name().to_owned(),
            format!("{:?}", self.reason),
            format!("{}/{}", self.pods - self.old_pods, self.pods),
            names.join(","),
            earliest(|source| source.in_use_expiry),
            earliest(|source| source.stored_expiry),
            if self.state == State::Current { String::new() } else { self.message.clone() },
        ]
    }
}

//! `cert-rotation status`: the controller's own plan, worked out from the cluster alone. It writes nothing, and
//! works while the controller is down.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Result, bail};
use futures::{StreamExt, stream};
use handover_common::conditions::Because;
use handover_runtime::{
    calls, clock,
    output::{OutputArgs, causes},
    process::{self, ClusterArgs},
    workload::RawManifest,
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod as PodKind, Secret};
use kube::{Api, Client, Resource, api::ApiResource};
use serde::Serialize;

use crate::{
    api::{
        Finding, Reason, Report, SourceReport, State, Workload,
        annotations::{self, OptIn, ReloaderArgs, Rules},
        record::Record,
    },
    cluster::contents,
    limiter::Admission,
    rotation::{Intervals, Plan, Snapshot, Source, plan},
    source::{Content, DigestKey},
    workload::{Kind, Pod, WorkloadId},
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
    /// The release that its record names.
    served_by: Option<String>,
    /// What is wrong with its annotations.
    warnings: Vec<String>,
}

pub async fn run(args: Args) -> Result<()> {
    let client = process::connect(&args.cluster).await?;
    let namespace = args.namespace.unwrap_or_else(|| client.default_namespace().to_owned());
    let reader = Reader { client, namespace: (!args.all_namespaces).then_some(namespace) };
    let (workloads, unlisted) = reader.workloads().await;
    let mut pods: BTreeMap<WorkloadId, Vec<Pod>> = BTreeMap::new();
    for (owner, pod) in reader.list(&ApiResource::erase::<PodKind>(&()), Pod::parse).await? {
        pods.entry(owner).or_default().push(pod);
    }
    let rows = stream::iter(&workloads)
        .map(|(id, workload)| reader.row(id, workload, pods.get(id).map_or(&[], Vec::as_slice)));
    let rows: Vec<Row> = rows.buffered(16).collect().await;
    if rows.is_empty() && unlisted.is_none() {
        let scope = reader.namespace.map_or("any namespace".to_owned(), |name| format!("the namespace {name}"));
        eprintln!("No workload is followed in {scope}. Opt one in with {}auto=true.", annotations::PREFIX);
    }
    let header = [
        "NAMESPACE",
        "WORKLOAD",
        "STATE",
        "REASON",
        "CURRENT",
        "SOURCES",
        "IN USE UNTIL",
        "STORED UNTIL",
        "SERVED BY",
        "MESSAGE",
    ];
    args.output.print(&rows, header, rows.iter().map(Row::cells))?;
    unlisted.map_or(Ok(()), Err)
}

struct Reader {
    client: Client,
    /// `None` for all.
    namespace: Option<String>,
}

impl Reader {
    async fn list<T>(&self, resource: &ApiResource, parse: impl Fn(&RawManifest) -> Option<T>) -> Result<Vec<T>> {
        let api: Api<RawManifest> = match &self.namespace {
            Some(namespace) => Api::namespaced_with(self.client.clone(), namespace, resource),
            None => Api::all_with(self.client.clone(), resource),
        };
        // Argo may not be installed.
        let listed = calls::or_none(calls::list(&api, 500, |object| parse(&object)).await);
        listed.with_context(|| format!("cannot list {}", resource.plural))
    }

    /// Those with a record, and those that ask for one. We cannot know the controller's flags, so Reloader's
    /// annotations count where a record shows that they do.
    ///
    /// A kind that cannot be listed hides no other. The first such error comes with them.
    async fn workloads(&self) -> (BTreeMap<WorkloadId, Workload>, Option<anyhow::Error>) {
        let reloader = ReloaderArgs { reloader_annotations: true, ..ReloaderArgs::default() };
        let with_reloader = Rules { reloader, ..Rules::default() };
        let (mut workloads, mut unlisted) = (BTreeMap::new(), None);
        for kind in Kind::ALL {
            let parse = |object: &RawManifest| {
                let ours = Workload::parse(kind, object, &Rules::default(), annotations::HASH)?;
                let workload = if ours.annotated {
                    Workload::parse(kind, object, &with_reloader, annotations::HASH)?
                } else {
                    ours
                };
                Some((WorkloadId { key: handover_runtime::cache::Key::of(object.meta()), kind }, workload))
            };
            match self.list(&kind.resource(), parse).await {
                Ok(found) => workloads.extend(found),
                // Rights are checked before existence, so this is also what most people get without Argo.
                Err(error) if kind == Kind::Rollout && calls::status_code(error.as_ref()) == Some(403) => {
                    eprintln!("Argo Rollouts are left out: you may not list them.");
                }
                Err(error) => _ = unlisted.get_or_insert(error),
            }
        }
        (workloads, unlisted)
    }

    async fn row(&self, id: &WorkloadId, workload: &Workload, pods: &[Pod]) -> Row {
        let opt_in = workload.opt_in.clone().unwrap_or_default();
        let record = workload.record.as_deref();
        let sources = self.sources(id, &opt_in, record).await;
        let report = sources.and_then(|sources| report(id, workload, sources, pods)).unwrap_or_else(|error| {
            let is_throttled = calls::throttled_for(error.as_ref()).is_some();
            let reason = if is_throttled { Reason::Throttled } else { Reason::SourceUnreadable };
            let finding = reason.because(causes(error.as_ref()));
            let sources = record.map(|record| record.expiries(pods)).unwrap_or_default();
            Report { finding, event_key: None, pods: pods.len(), old_pods: pods.len(), sources }
        });
        Row::new(id, report, record.and_then(Record::release), opt_in.warnings)
    }

    async fn sources(&self, id: &WorkloadId, opt_in: &OptIn, record: Option<&Record>) -> Result<Vec<Source>> {
        let key = match record.and_then(|record| record.key_secret.as_deref()) {
            Some(secret) => {
                self.key(secret).await.with_context(|| format!("cannot read the key in the Secret {secret}"))?
            }
            // There is no keyed digest to compare with, so any key will do.
            None => DigestKey::new(&[]),
        };
        let mut sources = Vec::new();
        for follow in record.map_or_else(|| opt_in.resolve(&()), |record| opt_in.recorded(record).collect()) {
            let object = contents::read(self.client.clone(), &id.key.namespace, &follow.id).await?;
            let content = object.map(|object| Arc::new(Content::read(&object, Some(&key), None, clock::latest())));
            sources.push(Source { follow, content });
        }
        Ok(sources)
    }

    async fn key(&self, secret: &str) -> Result<DigestKey> {
        let (namespace, name) = secret.split_once('/').context("it is not of the form NAMESPACE/NAME")?;
        let secret = Api::<Secret>::namespaced(self.client.clone(), namespace).get(name).await?;
        DigestKey::from_secret(&secret).context("it holds no key")
    }
}

/// Plans as the controller would, with the record standing in for what only the controller knows.
fn report(id: &WorkloadId, workload: &Workload, sources: Vec<Source>, pods: &[Pod]) -> Result<Report> {
    let record = workload.record.as_deref();
    let recorded = record.and_then(|record| record.finding);
    // The stamp may be under another key than the default.
    let stamped = record.and_then(|record| record.roll.as_ref()?.stamp.clone());
    let stamp = stamped.filter(|_| recorded != Some(Reason::StampReverted));
    let workload = Workload { stamp, opt_in: Some(workload.opt_in.clone().unwrap_or_default()), ..workload.clone() };
    let admission = Some(match recorded {
        Some(Reason::HeldBack) => Admission::HeldBack("its new content failed".to_owned()),
        _ => Admission::Queued,
    });
    let (intervals, has_sources) = (Intervals::default(), !sources.is_empty());
    let snapshot =
        Snapshot { admission, ..Snapshot::offline(&intervals, id.clone(), workload, sources, pods.to_vec()) };
    let Plan::Update(update) = plan(&snapshot, clock::now()) else { bail!("only the controller can plan for it") };
    let is_pending = update.record.is_some_and(|planned| planned.pending.is_some());
    let finding = match record {
        None if has_sources => Reason::NotAdopted
            .because("it has no record; check that a controller serves this namespace and admission keeps records"),
        Some(record) if update.roll.is_some() || (record.pending.is_none() && is_pending) => Reason::NotRecorded
            .because("a roll is due but not recorded yet; check that the controller runs and may patch the workload"),
        _ => return Ok(update.report),
    };
    Ok(Report { finding, ..update.report })
}

impl Row {
    fn new(id: &WorkloadId, report: Report, served_by: Option<&str>, warnings: Vec<String>) -> Self {
        let Report { finding: Finding { reason, message }, pods, old_pods, sources, .. } = report;
        let (namespace, name) = (id.key.namespace.clone(), id.key.name.clone());
        Self {
            namespace,
            kind: id.kind,
            name,
            state: reason.state(),
            reason,
            message,
            pods,
            old_pods,
            sources,
            served_by: served_by.map(str::to_owned),
            warnings,
        }
    }

    fn cells(&self) -> [String; 10] {
        let earliest = |expiry: fn(&SourceReport) -> Option<Timestamp>| {
            self.sources
                .iter()
                .filter_map(expiry)
                .min()
                .map(|time| time.strftime("%F %H:%MZ").to_string())
                .unwrap_or_default()
        };
        let message = (self.state != State::Current).then_some(&self.message);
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
            self.served_by.clone().unwrap_or_default(),
            self.warnings.iter().chain(message).map(String::as_str).collect::<Vec<_>>().join("; "),
        ]
    }
}

//! Every version of every workload's template, as the apiserver showed them, and the safety rule over them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
};

use anyhow::{Result, ensure};
use futures::StreamExt;
use handover_lab::Stage;
use handover_runtime::lock;
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind},
    runtime::{WatchStreamExt, watcher},
};
use serde_json::Value;
use tokio::task::JoinSet;

use super::{HASH, PREFIX, RECORD};

const RESTARTED_AT: &str = "cert-rotation.handover.dev/restarted-at";

#[derive(Default)]
pub struct Ledger(pub Mutex<Entries>);

#[derive(Default)]
pub struct Entries {
    pub workloads: BTreeMap<String, Versions>,
    /// The hashes of the pairs that were written as unusable.
    pub unusable: BTreeSet<String>,
    /// One entry for each roll that the script has given cause for: the name of a source, or of the workload itself.
    pub causes: Vec<String>,
    watched: BTreeSet<String>,
    watches: JoinSet<()>,
}

#[derive(Default)]
pub struct Versions {
    pub resource: String,
    /// As it was created, in JSON.
    manifest: String,
    pub generation: i64,
    has_record: bool,
    /// Each template that differed from the one before.
    pub templates: Vec<Value>,
}

/// No workload is ever stamped for an unusable pair, or more often than its own sources gave cause for. None is
/// reported as current while it has an old pod.
pub async fn rule(stage: &Stage) -> Result<()> {
    super::claims::no_current_workload_has_an_old_pod(stage).await?;
    let ledger = stage.state::<Ledger>();
    let entries = lock(&ledger.0);
    for (name, versions) in &entries.workloads {
        let ours = |template: &Value| {
            [HASH, RESTARTED_AT].map(|key| template["metadata"]["annotations"][key].as_str().map(str::to_owned))
        };
        let mut marks: Vec<_> = versions.templates.iter().map(ours).collect();
        marks.dedup();
        marks.retain(|marks| *marks != [None, None]);
        let is_harmful =
            marks.iter().any(|[hash, _]| hash.as_ref().is_some_and(|hash| entries.unusable.contains(hash)));
        ensure!(!is_harmful, "{name} was rolled onto an unusable pair");
        let concerns_it = |source: &&String| versions.manifest.contains(&format!("\"{source}\""));
        let causes = entries.causes.iter().filter(concerns_it).count();
        ensure!(marks.len() <= causes, "{name} was stamped {} times for {causes} changes", marks.len());
    }
    Ok(())
}

impl Ledger {
    /// Whether each workload that opts in has its record.
    pub fn all_are_adopted(&self) -> bool {
        lock(&self.0).workloads.values().all(|versions| versions.has_record || !versions.manifest.contains(PREFIX))
    }

    /// Follows the workloads of this one's kind from now on.
    pub fn follow(self: &Arc<Self>, stage: &Stage, app: &super::App) {
        let mut entries = lock(&self.0);
        let versions = entries.workloads.entry(app.name().to_owned()).or_default();
        (versions.resource, versions.manifest) = (app.resource(), app.0.to_string());
        if !entries.watched.insert(app.resource()) {
            return;
        }
        let text = |field: &str| app.0[field].as_str().unwrap_or_default();
        let (group, version) = text("apiVersion").split_once('/').unwrap_or_default();
        let kind = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, text("kind")));
        let api = Api::<DynamicObject>::namespaced_with(stage.cluster().client(), stage.namespace(), &kind);
        let ledger = Arc::downgrade(self);
        entries.watches.spawn(async move {
            let mut objects = watcher(api, watcher::Config::default()).default_backoff().applied_objects().boxed();
            while let (Some(event), Some(ledger)) = (objects.next().await, ledger.upgrade()) {
                let Ok(object) = event else { continue };
                let mut entries = lock(&ledger.0);
                let versions = entries.workloads.entry(object.name_any()).or_default();
                versions.generation = object.metadata.generation.unwrap_or_default();
                versions.has_record = object.annotations().contains_key(RECORD);
                versions.templates.push(object.data["spec"]["template"].clone());
                versions.templates.dedup();
            }
        });
    }
}

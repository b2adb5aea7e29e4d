//! Every version of every workload's template, as the apiserver showed them, and the safety rule over them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
};

use anyhow::{Result, ensure};
use futures::StreamExt;
use handover_common::lock;
use handover_lab::Stage;
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind},
    runtime::{WatchStreamExt, watcher},
};
use serde_json::Value;
use tokio::task::JoinSet;

use super::HASH;

#[derive(Default)]
pub struct Ledger(pub Mutex<Entries>);

#[derive(Default)]
pub struct Entries {
    pub workloads: BTreeMap<String, Versions>,
    /// The hashes of the pairs that were written as unusable.
    pub unusable: BTreeSet<String>,
    /// How many rolls the script has given cause for.
    pub causes: usize,
    watched: BTreeSet<String>,
    watches: JoinSet<()>,
}

#[derive(Default)]
pub struct Versions {
    pub resource: String,
    pub generation: i64,
    /// Each template that differed from the one before.
    pub templates: Vec<Value>,
}

/// No workload is ever stamped for an unusable pair, or more often than the script gave cause for.
pub async fn rule(stage: &Stage) -> Result<()> {
    let ledger = stage.state::<Ledger>();
    let entries = lock(&ledger.0);
    for (name, versions) in &entries.workloads {
        let stamp = |template: &Value| template["metadata"]["annotations"][HASH].as_str().map(str::to_owned);
        let stamps: BTreeSet<String> = versions.templates.iter().filter_map(stamp).collect();
        ensure!(stamps.is_disjoint(&entries.unusable), "{name} was rolled onto an unusable pair");
        ensure!(stamps.len() <= entries.causes, "{name} had {} stamps for {} changes", stamps.len(), entries.causes);
    }
    Ok(())
}

impl Ledger {
    /// Follows the workloads of this one's kind from now on.
    pub fn follow(self: &Arc<Self>, stage: &Stage, app: &super::App) {
        let mut entries = lock(&self.0);
        entries.workloads.entry(app.name().to_owned()).or_default().resource = app.resource();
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
                versions.templates.push(object.data["spec"]["template"].clone());
                versions.templates.dedup();
            }
        });
    }
}

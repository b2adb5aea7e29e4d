//! The cluster under load, and the changes that are made to it.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use futures::{StreamExt, TryStreamExt, stream};
use handover_lab::{TestEnv, until_within};
use handover_runtime::{cache::Key, lock};
use k8s_openapi::api::{apps::v1::Deployment, core::v1::PodTemplateSpec};
use kube::{
    Api,
    runtime::{WatchStreamExt, watcher},
};
use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::fixture::{App, Pair};

pub const PATIENCE: Duration = Duration::from_secs(1800);

struct Seen {
    template: Option<PodTemplateSpec>,
    rolled_at: Option<Instant>,
    settled: bool,
}

#[derive(Default)]
struct TemplateChanges {
    deployments: HashMap<Key, Seen>,
    rolls: usize,
}

/// At scale 1: 10 namespaces, 1,000 Deployments with one pod and one TLS Secret each, 8,000 small Secrets, and 1,000
/// of 100 KB, as Helm leaves them.
pub struct Load {
    pub env: TestEnv,
    /// The Deployments, each named as its Secret, by turns from every namespace.
    pub apps: Vec<Key>,
    changes: Arc<Mutex<TemplateChanges>>,
    _watch: JoinSet<()>,
}

fn noise(bytes: usize) -> Value {
    json!({"value": STANDARD.encode(std::iter::repeat_with(|| fastrand::u8(..)).take(bytes).collect::<Vec<_>>())})
}

impl Load {
    pub async fn populate(env: TestEnv, scale: f64) -> Result<Self> {
        let namespaces: Vec<String> =
            (0..(10.0 * scale).round().max(3.0) as usize).map(|n| format!("team-{n}")).collect();
        let (cluster, pair) = (env.cluster(), Pair::new()?);
        let fill = async |namespace: &String| {
            cluster.create_namespace(namespace).await?;
            let secrets = cluster.objects_in(namespace, "v1/secrets");
            for n in 0..800 {
                secrets.create(&json!({"metadata": {"name": format!("other-{n}")}, "data": noise(200)})).await?;
            }
            for n in 0..100 {
                let (name, release) = (format!("app-{n}"), json!({"name": format!("release-{n}")}));
                secrets
                    .create(&json!({"metadata": release, "type": "helm.sh/release.v1", "data": noise(100_000)}))
                    .await?;
                secrets.create(&pair.secret(&name)).await?;
                let app = App::new(&name, &name).annotated("reloader.stakater.com/auto", "true");
                cluster.objects_in(namespace, &app.resource()).create(&app.0).await?;
            }
            Ok::<_, anyhow::Error>(())
        };
        stream::iter(&namespaces).map(fill).buffer_unordered(4).try_collect::<()>().await?;

        let apps =
            (0..100).flat_map(|n| namespaces.iter().map(move |namespace| Key::new(namespace, &format!("app-{n}"))));
        let (changes, mut watch) = (Arc::<Mutex<TemplateChanges>>::default(), JoinSet::new());
        watch.spawn(follow(Api::all(cluster.client()), changes.clone()));
        let load = Self { apps: apps.collect(), env, changes, _watch: watch };
        load.settled().await?;
        Ok(load)
    }

    /// Waits until every Deployment has finished its rollout.
    pub async fn settled(&self) -> Result<()> {
        until_within(PATIENCE, "the Deployments to settle", async || {
            let settled = lock(&self.changes).deployments.values().filter(|seen| seen.settled).count();
            ensure!(settled == self.apps.len(), "{settled} have");
            Ok(())
        })
        .await
    }

    /// How many template changes there have been in all.
    pub fn rolls(&self) -> usize {
        lock(&self.changes).rolls
    }

    /// Renews the Secrets of `apps` one after another, and returns the time from the first write to the last roll.
    pub async fn renew(&self, apps: &[Key]) -> Result<Duration> {
        let patch = json!({"data": Pair::new()?.data()});
        let began = Instant::now();
        for app in apps {
            self.env.cluster().objects_in(&app.namespace, "v1/secrets").patch(&app.name, &patch).await?;
        }
        until_within(PATIENCE, "the rolls", async || {
            let changes = lock(&self.changes);
            let delay = |app| changes.deployments.get(app)?.rolled_at?.checked_duration_since(began);
            apps.iter()
                .try_fold(Duration::ZERO, |last, app| Some(last.max(delay(app)?)))
                .context("some have not rolled")
        })
        .await
    }

    /// Changes Secrets that no workload uses.
    pub async fn disturb(&self, count: usize) -> Result<()> {
        for (n, app) in self.apps.iter().take(count).enumerate() {
            let secrets = self.env.cluster().objects_in(&app.namespace, "v1/secrets");
            secrets.patch(&format!("other-{n}"), &json!({"data": noise(200)})).await?;
        }
        Ok(())
    }
}

async fn follow(api: Api<Deployment>, changes: Arc<Mutex<TemplateChanges>>) {
    let mut deployments = watcher(api, watcher::Config::default()).default_backoff().applied_objects().boxed();
    while let Some(event) = deployments.next().await {
        let Ok(Deployment { metadata, spec, status }) = event else { continue };
        let (template, status) = (spec.map(|spec| spec.template), status.unwrap_or_default());
        let settled = status.observed_generation == metadata.generation
            && [status.replicas, status.updated_replicas, status.available_replicas] == [Some(1); 3];
        let mut changes = lock(&changes);
        let before = changes.deployments.remove(&Key::of(&metadata));
        let has_rolled = before.as_ref().is_some_and(|before| before.template != template);
        let rolled_at = if has_rolled { Some(Instant::now()) } else { before.and_then(|before| before.rolled_at) };
        changes.rolls += usize::from(has_rolled);
        changes.deployments.insert(Key::of(&metadata), Seen { template, rolled_at, settled });
    }
}

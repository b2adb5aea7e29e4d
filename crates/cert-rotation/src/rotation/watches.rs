//! Starts the watches, and turns their events into reconciles.

use std::time::Duration;

use futures::{
    FutureExt, StreamExt,
    future::{LocalBoxFuture, ready},
    stream::{self, BoxStream, FuturesUnordered},
};
use handover_runtime::{
    cache::Update,
    lock,
    process::{Manager, Watch},
    workload::{MetadataOnly, RawManifest},
};
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Pod, Secret};
use kube::{
    api::{ApiResource, GroupVersionKind},
    runtime::watcher::{Config, Event},
};
use tracing::info;

use super::Context;
use crate::{
    api::Workload,
    cluster::{Cluster, Index, Watched},
    source::SourceKind,
    workload::{Kind, WorkloadId},
};

/// A page is kept in memory whole, and pods and workloads are many times the size of a Secret's metadata.
const FULL_OBJECTS_A_PAGE: u32 = 200;
/// A rollout is a dozen events about a workload and its pods within moments. One reconcile after them is enough.
const DEBOUNCE: Duration = Duration::from_millis(200);
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(15);

/// Starts every watch now, so that readiness waits for all of them. The future feeds the queue and never ends.
pub fn watch(context: &Context<'_>) -> impl Future<Output = ()> {
    let (Cluster { manager, coverage, contents, .. }, settings) = (context.cluster, context.settings);
    let full = Config::default().page_size(FULL_OBJECTS_A_PAGE);
    let pods = coverage.track(Watched::PodsAndSecrets, manager.watch(&ApiResource::erase::<Pod>(&()), &full));
    let mut feeds = vec![feed(context, pods, DEBOUNCE, Index::absorb_pod)];
    for kind in [Kind::Deployment, Kind::StatefulSet, Kind::DaemonSet] {
        feeds.push(feed_workloads(context, kind, manager.watch(&kind.resource(), &full)));
    }
    for kind in SourceKind::ALL {
        let resource = match kind {
            SourceKind::Secret => ApiResource::erase::<Secret>(&()),
            SourceKind::ConfigMap => ApiResource::erase::<ConfigMap>(&()),
        };
        let watch = |config| match (kind, manager.watch(&resource, &config)) {
            (SourceKind::Secret, watch) => coverage.track(Watched::PodsAndSecrets, watch),
            (SourceKind::ConfigMap, watch) => coverage.track(Watched::ConfigMaps, watch),
        };
        feeds.push(feed(context, watch(Config::default()), Duration::ZERO, move |index, update| {
            let (concerned, gone) = index.absorb_source(kind, update, &settings.rules);
            gone.into_iter().for_each(|key| contents.forget(kind, key));
            concerned
        }));
        if let Some(selector) = &settings.rules.reloader.resource_label_selector {
            let selected = watch(Config::default().labels(selector));
            feeds.push(feed(context, selected, Duration::ZERO, move |index, update| {
                index.absorb_selected_source(kind, update)
            }));
        }
    }
    if let Some(selector) = &settings.namespace_selector {
        let selected =
            manager.watch_cluster(&ApiResource::erase::<Namespace>(&()), &Config::default().labels(selector));
        feeds.push(feed(context, selected, Duration::ZERO, Index::absorb_selected_namespace));
    }
    feeds.extend([feed_key(context), feed_rollouts(context, full).boxed_local()]);
    // Unlike a join, this polls only the watch that has an event.
    feeds.into_iter().collect::<FuturesUnordered<_>>().collect::<()>()
}

fn feed<'a, K: 'a>(
    context: &'a Context<'_>,
    watch: Watch<K>,
    delay: Duration,
    absorb: impl Fn(&mut Index, Update<K>) -> Vec<WorkloadId> + 'a,
) -> LocalBoxFuture<'a, ()> {
    let enqueue = move |update| {
        absorb(&mut lock(&context.cluster.index), update).into_iter().for_each(|id| context.queue.add_after(id, delay));
        ready(())
    };
    watch.updates.for_each(enqueue).boxed_local()
}

fn feed_workloads<'a>(context: &'a Context<'_>, kind: Kind, watch: Watch<RawManifest>) -> LocalBoxFuture<'a, ()> {
    let parse = move |object: &RawManifest| {
        Workload::parse(kind, object, &context.settings.rules, &context.settings.hash_annotation)
    };
    let watch = context.cluster.coverage.track(Watched::Workloads(kind), watch);
    feed(context, watch, DEBOUNCE, move |index, update| index.absorb_workload(kind, update, parse))
}

/// Watches the Secret with our key, whose change concerns every record that was made under it.
fn feed_key<'a>(context: &'a Context<'_>) -> LocalBoxFuture<'a, ()> {
    let (cluster, secret) = (context.cluster, &context.cluster.keys.secret);
    let config = Config::default().fields(&format!("metadata.name={}", secret.name));
    let watch =
        cluster.manager.watch_namespace::<MetadataOnly>(&ApiResource::erase::<Secret>(&()), &secret.namespace, &config);
    feed(context, watch.optional(), Duration::ZERO, |index, update| {
        if matches!(update.event, Event::Init | Event::InitApply(_)) {
            return Vec::new();
        }
        cluster.keys.invalidate();
        let is_keyed = |workload: &Workload| workload.record.as_ref().is_some_and(|record| record.key_secret.is_some());
        index.ids().filter(|id| index.workload(id).is_some_and(|workload| is_keyed(workload))).collect()
    })
}

/// Watches Argo's Rollouts for as long as their CRD is there.
async fn feed_rollouts(context: &Context<'_>, config: Config) {
    let cluster = context.cluster;
    let mut installed = rollouts_are_served(&cluster.manager);
    loop {
        until(&mut installed, true).await;
        info!("Argo Rollouts are installed; following them too");
        let watch = cluster.manager.watch(&Kind::Rollout.resource(), &config).optional();
        tokio::select! {
            () = feed_workloads(context, Kind::Rollout, watch) => {}
            () = until(&mut installed, false) => {}
        }
        cluster.coverage.forget(Watched::Workloads(Kind::Rollout));
        for event in [Event::Init, Event::InitDone] {
            let gone = lock(&cluster.index).absorb_workload(Kind::Rollout, Update { scope: None, event }, |_| None);
            gone.into_iter().for_each(|id| context.queue.add(id));
        }
    }
}

async fn until(installed: &mut BoxStream<'static, bool>, wanted: bool) {
    if !installed.any(|present| ready(present == wanted)).await {
        std::future::pending::<()>().await;
    }
}

/// A CRD is cluster-scoped, so with Roles alone we cannot watch it, and ask the discovery API instead.
fn rollouts_are_served(manager: &Manager) -> BoxStream<'static, bool> {
    if manager.namespaces().is_empty() {
        let crds =
            ApiResource::from_gvk(&GroupVersionKind::gvk("apiextensions.k8s.io", "v1", "CustomResourceDefinition"));
        let watch = manager
            .watch_cluster::<MetadataOnly>(&crds, &Config::default().fields("metadata.name=rollouts.argoproj.io"));
        let mut listed = false;
        let installed = watch.optional().updates.filter_map(move |update| {
            listed = (listed && !matches!(update.event, Event::Init)) || matches!(update.event, Event::InitApply(_));
            ready(match update.event {
                Event::Apply(_) => Some(true),
                Event::Delete(_) => Some(false),
                Event::InitDone => Some(listed),
                Event::Init | Event::InitApply(_) => None,
            })
        });
        return installed.boxed();
    }
    let ask = |(client, wait): (kube::Client, Duration)| async move {
        tokio::time::sleep(wait).await;
        let rollouts = Kind::Rollout.resource();
        let present = match client.list_api_group_resources(&rollouts.api_version).await {
            Ok(group) => Some(group.resources.iter().any(|resource| resource.name == rollouts.plural)),
            Err(kube::Error::Api(status)) if status.code == 404 => Some(false),
            Err(_) => None,
        };
        Some((present, (client, DISCOVERY_INTERVAL)))
    };
    stream::unfold((manager.client(), Duration::ZERO), ask).filter_map(ready).boxed()
}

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
use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{ConfigMap, Namespace, Pod, Secret},
};
use kube::{
    api::{ApiResource, GroupVersionKind},
    runtime::watcher::{Config, Event},
};
use tracing::info;

use super::{Controller, coverage::Watched, index::Index, presence};
use crate::{
    source::SourceKind,
    workload::{Kind, Workload, WorkloadId},
};

/// A page is held in memory whole, and pods and workloads are many times the size of a Secret's metadata.
const FULL_OBJECTS_A_PAGE: u32 = 200;
/// A rollout is a dozen events about a workload and its pods within moments. One look after them serves as well.
const GATHER: Duration = Duration::from_millis(200);
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(15);

impl Controller {
    /// Starts every watch now, so that readiness waits for all of them. The future feeds the queue and never ends.
    pub(super) fn watch(&self) -> impl Future<Output = ()> {
        let (manager, args) = (&self.manager, &self.args);
        let full = Config::default().page_size(FULL_OBJECTS_A_PAGE);
        let pods = self.coverage.track(Watched::PodsAndSecrets, manager.watch(&ApiResource::erase::<Pod>(&()), &full));
        let mut feeds = vec![self.feed(pods, GATHER, Index::absorb_pod)];
        for kind in [Kind::Deployment, Kind::StatefulSet, Kind::DaemonSet] {
            feeds.push(self.feed_workloads(kind, manager.watch(&kind.resource(), &full)));
        }
        for kind in SourceKind::ALL {
            let resource = match kind {
                SourceKind::Secret => ApiResource::erase::<Secret>(&()),
                SourceKind::ConfigMap => ApiResource::erase::<ConfigMap>(&()),
            };
            let watch = |config| match (kind, manager.watch(&resource, &config)) {
                (SourceKind::Secret, watch) => self.coverage.track(Watched::PodsAndSecrets, watch),
                (SourceKind::ConfigMap, watch) => self.coverage.track(Watched::ConfigMaps, watch),
            };
            feeds.push(self.feed(watch(Config::default()), Duration::ZERO, move |index, update| {
                let (concerned, gone) = index.absorb_source(kind, update, &args.rules);
                gone.into_iter().for_each(|key| self.contents.forget(kind, key));
                concerned
            }));
            if let Some(selector) = &args.rules.reloader.resource_label_selector {
                let selected = watch(Config::default().labels(selector));
                feeds.push(
                    self.feed(selected, Duration::ZERO, move |index, update| {
                        index.absorb_selected_source(kind, update)
                    }),
                );
            }
        }
        if let Some(selector) = &args.namespace_selector {
            let selected =
                manager.watch_cluster(&ApiResource::erase::<Namespace>(&()), &Config::default().labels(selector));
            feeds.push(self.feed(selected, Duration::ZERO, Index::absorb_selected_namespace));
        }
        feeds.extend([self.feed_key(), self.feed_questions(), self.feed_rollouts(full).boxed_local()]);
        // Unlike a join, this polls only the watch that has news.
        feeds.into_iter().collect::<FuturesUnordered<_>>().collect::<()>()
    }

    fn feed<'a, K: 'a>(
        &'a self,
        watch: Watch<K>,
        delay: Duration,
        absorb: impl Fn(&mut Index, Update<K>) -> Vec<WorkloadId> + 'a,
    ) -> LocalBoxFuture<'a, ()> {
        let take_in = move |update| {
            absorb(&mut lock(&self.index), update).into_iter().for_each(|id| self.queue.add_after(id, delay));
            ready(())
        };
        watch.updates.for_each(take_in).boxed_local()
    }

    fn feed_workloads(&self, kind: Kind, watch: Watch<RawManifest>) -> LocalBoxFuture<'_, ()> {
        let parse =
            move |object: &RawManifest| Workload::parse(kind, object, &self.args.rules, &self.args.hash_annotation);
        let watch = self.coverage.track(Watched::Workloads(kind), watch);
        self.feed(watch, GATHER, move |index, update| index.absorb_workload(kind, update, parse))
    }

    fn feed_key(&self) -> LocalBoxFuture<'_, ()> {
        let secret = &self.keys.secret;
        let config = Config::default().fields(&format!("metadata.name={}", secret.name));
        let watch = self.manager.watch_namespace::<MetadataOnly>(
            &ApiResource::erase::<Secret>(&()),
            &secret.namespace,
            &config,
        );
        self.feed(watch.optional(), Duration::ZERO, |index, update| {
            if matches!(update.event, Event::Init | Event::InitApply(_)) {
                return Vec::new();
            }
            self.keys.invalidate();
            let is_keyed =
                |workload: &Workload| workload.record.as_ref().is_some_and(|record| record.key_secret.is_some());
            index.ids().filter(|id| index.workload(id).is_some_and(|workload| is_keyed(workload))).collect()
        })
    }

    fn feed_questions(&self) -> LocalBoxFuture<'_, ()> {
        let config = Config::default().fields(&format!("metadata.name={}", presence::LEASE));
        let watch = self.manager.watch::<MetadataOnly>(&ApiResource::erase::<Lease>(&()), &config).optional();
        watch.updates.map(|update| self.presence.absorb(update)).collect().boxed_local()
    }

    /// Watches Argo's Rollouts for as long as their CRD is there.
    async fn feed_rollouts(&self, config: Config) {
        let mut presence = rollouts_are_served(&self.manager);
        loop {
            until(&mut presence, true).await;
            info!("Argo Rollouts are installed; following them too");
            let watch = self.manager.watch(&Kind::Rollout.resource(), &config).optional();
            tokio::select! {
                () = self.feed_workloads(Kind::Rollout, watch) => {}
                () = until(&mut presence, false) => {}
            }
            self.coverage.forget(Watched::Workloads(Kind::Rollout));
            for event in [Event::Init, Event::InitDone] {
                let gone = lock(&self.index).absorb_workload(Kind::Rollout, Update { scope: None, event }, |_| None);
                gone.into_iter().for_each(|id| self.queue.add(id));
            }
        }
    }
}

async fn until(presence: &mut BoxStream<'static, bool>, wanted: bool) {
    if !presence.any(|present| ready(present == wanted)).await {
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
        let presence = watch.optional().updates.filter_map(move |update| {
            listed = (listed && !matches!(update.event, Event::Init)) || matches!(update.event, Event::InitApply(_));
            ready(match update.event {
                Event::Apply(_) => Some(true),
                Event::Delete(_) => Some(false),
                Event::InitDone => Some(listed),
                Event::Init | Event::InitApply(_) => None,
            })
        });
        return presence.boxed();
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

//! One watch, and the cache that it fills.

use std::{
    sync::{Arc, Mutex},
    time::Instant,
};

use futures::StreamExt;
use handover_runtime::{
    cache::{self, Change, Key},
    lock,
    process::{Manager, Watch, WatchHealth},
};
use kube::{Resource, runtime::watcher};
use tokio_util::task::AbortOnDropHandle;

use super::{
    failure::{Failure, Known},
    secret::SecretInfo,
};
use crate::api::GuardReason;

/// How many objects a list fetches at a time. A page is held whole in memory.
pub(super) const PAGE_SIZE: u32 = 100;

/// A reason to reconcile.
pub enum Trigger<'a> {
    /// Something that plans depend on has changed in this namespace.
    Namespace(&'a Arc<str>),
    /// This Secret was written, or is gone.
    Secret(&'a Key, Option<&'a SecretInfo>),
}

pub(super) type Listener = Arc<dyn Fn(Trigger<'_>) + Send + Sync>;

/// The objects of one kind, and the task that keeps them up to date for as long as it lives.
pub(super) struct Cache<V> {
    what: String,
    pub(super) objects: Arc<Mutex<cache::Cache<Arc<V>>>>,
    health: WatchHealth,
    _task: AbortOnDropHandle<()>,
}

impl<V: PartialEq + Send + Sync + 'static> Cache<V> {
    pub(super) fn new<K: Resource + Send + 'static>(
        what: &str,
        Watch { mut updates, health }: Watch<K>,
        extract: impl Fn(K) -> Option<V> + Send + 'static,
        changed: impl Fn(&Change<Arc<V>>, Option<&V>) + Send + 'static,
    ) -> Self {
        let objects = Arc::new(Mutex::new(cache::Cache::default()));
        let filled = objects.clone();
        let task = tokio::spawn(async move {
            while let Some(update) = updates.next().await {
                let mut cache = lock(&filled);
                for change in cache.absorb(update, |object| extract(object).map(Arc::new)) {
                    changed(&change, cache.get(&change.key).map(Arc::as_ref));
                }
            }
        });
        Self { what: what.to_owned(), objects, health, _task: AbortOnDropHandle::new(task) }
    }

    /// A cache whose every change concerns the namespace that it happens in.
    pub(super) fn of_namespaces<K: Resource + Send + 'static>(
        what: &str,
        watch: Watch<K>,
        extract: impl Fn(K) -> Option<V> + Send + 'static,
        listener: &Listener,
    ) -> Self {
        let listener = listener.clone();
        Self::new(what, watch, extract, move |change, _| listener(Trigger::Namespace(&change.key.namespace)))
    }

    /// Since when the cache has been complete for this namespace, or why it is not.
    pub(super) fn health(&self, namespace: &str) -> Known<Instant> {
        let health = self.health.in_namespace(namespace);
        health.live_since().ok_or_else(|| match health.error() {
            None => Failure::new(GuardReason::Loading, format!("{} are not yet listed", self.what)),
            Some(error) => {
                let reason = match (health.is_forbidden(), health.is_throttled()) {
                    (true, _) => GuardReason::Forbidden,
                    (_, true) => GuardReason::Throttled,
                    _ => GuardReason::ListFailed,
                };
                Failure::new(reason, format!("cannot read {}: {error}", self.what))
            }
        })
    }

    pub(super) fn cached(&self, namespace: &str) -> Vec<Arc<V>> {
        lock(&self.objects).in_namespace(namespace).map(|(_, value)| value.clone()).collect()
    }

    pub(super) fn read(&self, namespace: &str) -> Known<Vec<Arc<V>>> {
        self.health(namespace).map(|_| self.cached(namespace))
    }
}

pub(super) fn paged() -> watcher::Config {
    watcher::Config::default().page_size(PAGE_SIZE)
}

/// The namespaces that have watches of their own. One watch on the whole cluster has the empty name.
pub(super) fn scopes(manager: &Manager) -> Vec<Arc<str>> {
    match manager.namespaces() {
        [] => vec!["".into()],
        listed => listed.iter().map(|namespace| namespace.as_str().into()).collect(),
    }
}

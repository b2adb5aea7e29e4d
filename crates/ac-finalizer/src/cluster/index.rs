//! The watches, and the caches that they fill.
//!
//! Each watch is judged by namespace and kind. One that fails leaves a gap in that namespace's snapshots, and no other.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use futures::StreamExt;
use handover_runtime::{
    cache::{Cache, Change, Key},
    lock,
    process::{Manager, Watch, WatchHealth},
    workload::Manifest,
};
use k8s_openapi::api::core::v1::Secret;
use kube::{Resource, api::PartialObjectMeta, runtime::watcher};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Failure, Known, PAGE_SIZE, Pod, Reason, Runtime, SecretInfo, Snapshot, Workload, WorkloadKind, profiles::Profiles,
    snapshot::wanted_profiles,
};
use crate::api::CredentialGuard;

const HEALTH_INTERVAL: Duration = Duration::from_millis(250);

/// A reason to look again.
pub enum Trigger<'a> {
    /// Something that plans depend on has changed in this namespace.
    Namespace(&'a Arc<str>),
    /// This Secret was written, or is gone.
    Secret(&'a Key, Option<&'a SecretInfo>),
}

pub(super) type Listener = Arc<dyn Fn(Trigger<'_>) + Send + Sync>;

/// A cache, and the task that keeps it up to date for as long as it lives.
pub(super) struct Mirror<V> {
    what: String,
    pub(super) cache: Arc<Mutex<Cache<Arc<V>>>>,
    health: WatchHealth,
    _task: AbortOnDropHandle<()>,
}

impl<V: PartialEq + Send + Sync + 'static> Mirror<V> {
    pub(super) fn new<K: Resource + Send + 'static>(
        what: &str,
        Watch { mut updates, health }: Watch<K>,
        extract: impl Fn(K) -> Option<V> + Send + 'static,
        changed: impl Fn(&Change<Arc<V>>, Option<&V>) + Send + 'static,
    ) -> Self {
        let cache = Arc::new(Mutex::new(Cache::default()));
        let filled = cache.clone();
        let task = tokio::spawn(async move {
            while let Some(update) = updates.next().await {
                let mut cache = lock(&filled);
                for change in cache.absorb(update, |object| extract(object).map(Arc::new)) {
                    changed(&change, cache.get(&change.key).map(Arc::as_ref));
                }
            }
        });
        Self { what: what.to_owned(), cache, health, _task: AbortOnDropHandle::new(task) }
    }

    /// A mirror whose every change concerns the namespace that it happens in.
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
            None => Failure::new(Reason::Loading, format!("{} are not yet listed", self.what)),
            Some(error) => {
                let reason = match (health.is_forbidden(), health.is_throttled()) {
                    (true, _) => Reason::Forbidden,
                    (_, true) => Reason::Throttled,
                    _ => Reason::ListFailed,
                };
                Failure::new(reason, format!("cannot read {}: {error}", self.what))
            }
        })
    }

    fn cached(&self, namespace: &str) -> Vec<Arc<V>> {
        lock(&self.cache).in_namespace(namespace).map(|(_, value)| value.clone()).collect()
    }

    pub(super) fn read(&self, namespace: &str) -> Known<Vec<Arc<V>>> {
        self.health(namespace).map(|_| self.cached(namespace))
    }
}

pub(super) fn paged() -> watcher::Config {
    watcher::Config::default().page_size(PAGE_SIZE)
}

/// The namespaces that have watches of their own. One watch on the whole cluster answers to the empty name.
pub(super) fn scopes(manager: &Manager) -> Vec<Arc<str>> {
    match manager.namespaces() {
        [] => vec!["".into()],
        listed => listed.iter().map(|namespace| namespace.as_str().into()).collect(),
    }
}

pub struct Index {
    scopes: Vec<Arc<str>>,
    secrets: Mirror<SecretInfo>,
    guards: Mirror<CredentialGuard>,
    pods: Mirror<Pod>,
    workloads: Vec<Mirror<Workload>>,
    profiles: Profiles,
    listener: Listener,
}

impl Index {
    /// Starts the watches. The listener runs while a cache is locked, so it must not call back.
    pub fn start(manager: &Manager, listener: impl Fn(Trigger<'_>) + Send + Sync + 'static) -> Self {
        let listener: Listener = Arc::new(listener);
        let of_secrets = listener.clone();
        let secrets = Mirror::new(
            "secrets",
            manager.watch::<PartialObjectMeta<Secret>>(&(), &paged()),
            |secret| Some(SecretInfo::new(&secret.metadata)),
            move |Change { key, old }, new| {
                of_secrets(Trigger::Secret(key, new));
                if old.as_deref().zip(new).is_none_or(|(old, new)| new.is_marked() || new.differs_from(old)) {
                    of_secrets(Trigger::Namespace(&key.namespace));
                }
            },
        );
        let lighten = |mut guard: CredentialGuard| {
            (guard.metadata.managed_fields, guard.metadata.annotations) = (None, None);
            Some(guard)
        };
        let pods = manager.watch::<Manifest>(&Pod::resource(), &paged()).optional();
        let workloads = WorkloadKind::ALL.map(|kind| {
            let resource = kind.resource();
            let watch = manager.watch::<Manifest>(&resource, &paged()).optional();
            Mirror::of_namespaces(&resource.plural, watch, move |found| Workload::parse(kind, found), &listener)
        });
        // The issuer can do without guards, whose CRD may be missing.
        let guards = manager.watch(&(), &paged()).separable();
        Self {
            scopes: scopes(manager),
            secrets,
            guards: Mirror::of_namespaces("credentialguards", guards, lighten, &listener),
            pods: Mirror::of_namespaces("pods", pods, Pod::parse, &listener),
            workloads: workloads.into(),
            profiles: Profiles::start(manager, &listener),
            listener,
        }
    }

    /// Follows the profiles, and triggers the namespaces of a watch that fails or recovers. Never returns.
    ///
    /// A pass may meet an outage that is over by the next look, so what is compared must show that there was one.
    pub async fn maintain(&self) {
        let follow_health = async {
            let mut last = BTreeMap::new();
            loop {
                for scope in &self.scopes {
                    let workloads: Vec<_> = self.workloads.iter().map(|mirror| mirror.health(scope)).collect();
                    let kinds = [self.secrets.health(scope), self.guards.health(scope), self.pods.health(scope)];
                    let health = (kinds, workloads, self.profiles.health(scope));
                    if last.get(scope) != Some(&health) {
                        let affected = if scope.is_empty() { self.namespaces_in_use() } else { [scope.clone()].into() };
                        affected.iter().for_each(|namespace| (self.listener)(Trigger::Namespace(namespace)));
                        last.insert(scope, health);
                    }
                }
                tokio::time::sleep(HEALTH_INTERVAL).await;
            }
        };
        let listed = || lock(&self.guards.cache).iter().flat_map(|(_, guard)| guard.spec.profiles.clone()).collect();
        tokio::join!(self.profiles.follow(listed), follow_health);
    }

    fn namespaces_in_use(&self) -> BTreeSet<Arc<str>> {
        let (secrets, guards) = (lock(&self.secrets.cache), lock(&self.guards.cache));
        let marked = secrets.iter().filter(|(_, secret)| secret.is_marked() || secret.is_issued()).map(|(key, _)| key);
        marked.chain(guards.iter().map(|(key, _)| key)).map(|key| key.namespace.clone()).collect()
    }

    /// Whether the guard has anything to do with this namespace.
    pub fn is_in_use(&self, namespace: &str) -> bool {
        lock(&self.guards.cache).in_namespace(namespace).next().is_some()
            || lock(&self.secrets.cache)
                .in_namespace(namespace)
                .any(|(_, found)| found.is_marked() || found.is_issued())
    }

    pub fn secrets(&self, namespace: &str) -> Vec<Arc<SecretInfo>> {
        self.secrets.cached(namespace)
    }

    /// Why the cache of this namespace's Secrets cannot be relied on.
    pub fn gap_in_secrets(&self, namespace: &str) -> Option<Failure> {
        self.secrets.health(namespace).err()
    }

    /// Why the cache of its guards cannot.
    pub fn gap_in_guards(&self, namespace: &str) -> Option<Failure> {
        self.guards.health(namespace).err()
    }

    /// With every profile, and with all pods and workloads or none.
    pub fn snapshot(&self, namespace: &str) -> Snapshot {
        Snapshot {
            terminating: false,
            guards_undefined: false,
            guards: self.guards.cached(namespace),
            secrets: self.secrets(namespace),
            runtime: self.runtime(namespace).whole(),
            profiles: self.profiles.consumers(namespace, |_| true),
            presence: BTreeMap::new(),
        }
    }

    /// For the guard: with the profiles that it needs, and with gaps in the runtime. `guards` replace the cached ones.
    pub fn partial_snapshot(&self, namespace: &str, guards: Option<Vec<Arc<CredentialGuard>>>) -> Snapshot {
        let (guards, secrets) = (guards.unwrap_or_else(|| self.guards.cached(namespace)), self.secrets(namespace));
        let profiles = self.profiles.consumers(namespace, wanted_profiles(&guards, &secrets));
        let runtime = self.runtime(namespace);
        // A pod whose Job is about to be listed would get a hold of its own, only to lose it.
        let loading = runtime.gaps().find(|gap| gap.reason == Reason::Loading).cloned();
        let runtime = loading.map_or(Ok(runtime), Err);
        Snapshot {
            terminating: false,
            guards_undefined: false,
            guards,
            secrets,
            runtime,
            profiles,
            presence: BTreeMap::new(),
        }
    }

    fn runtime(&self, namespace: &str) -> Runtime {
        let workloads: Vec<_> = self.workloads.iter().map(|mirror| mirror.read(namespace)).collect();
        Runtime::partial(self.pods.read(namespace), WorkloadKind::ALL.into_iter().zip(workloads))
    }
}

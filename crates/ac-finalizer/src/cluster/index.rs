//! The watches, and the caches that they fill.
//!
//! Secrets and guards must be readable for the process to be ready. Everything else may be missing or forbidden, and
//! then leaves a gap in each snapshot.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use futures::StreamExt;
use handover_common::{
    cache::{Cache, Change, Key},
    lock,
    process::{Shell, Watch, WatchHealth},
};
use k8s_openapi::api::core::v1::Secret;
use kube::{Resource, api::PartialObjectMeta, runtime::watcher};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Failure, Known, PAGE_SIZE, Pod, Reason, Runtime, SecretInfo, Snapshot, Workload, WorkloadKind, profiles::Profiles,
    workload::Manifest,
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

    /// Since when the cache has been complete, or why it is not.
    pub(super) fn health(&self) -> Known<Instant> {
        self.health.live_since().ok_or_else(|| match self.health.error() {
            None => Failure::new(Reason::Loading, format!("{} are not yet listed", self.what)),
            Some(error) => {
                let reason = if error.contains("forbidden") { Reason::Forbidden } else { Reason::ListFailed };
                Failure::new(reason, format!("cannot read {}: {error}", self.what))
            }
        })
    }

    fn cached(&self, namespace: &str) -> Vec<Arc<V>> {
        lock(&self.cache).in_namespace(namespace).map(|(_, value)| value.clone()).collect()
    }

    pub(super) fn read(&self, namespace: &str) -> Known<Vec<Arc<V>>> {
        self.health().map(|_| self.cached(namespace))
    }
}

pub(super) fn paged() -> watcher::Config {
    watcher::Config::default().page_size(PAGE_SIZE)
}

pub struct Index {
    secrets: Mirror<SecretInfo>,
    guards: Mirror<CredentialGuard>,
    pods: Mirror<Pod>,
    workloads: Vec<Mirror<Workload>>,
    profiles: Profiles,
    listener: Listener,
}

impl Index {
    /// Starts the watches. The listener runs while a cache is locked, so it must not call back.
    pub fn start(shell: &Shell, listener: impl Fn(Trigger<'_>) + Send + Sync + 'static) -> Self {
        let listener: Listener = Arc::new(listener);
        let of_secrets = listener.clone();
        let secrets = Mirror::new(
            "secrets",
            shell.watch::<PartialObjectMeta<Secret>>(&(), &paged()),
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
        let pods = shell.watch::<Manifest>(&Manifest::pod_resource(), &paged()).optional();
        let workloads = WorkloadKind::ALL.map(|kind| {
            let resource = kind.resource();
            let watch = shell.watch::<Manifest>(&resource, &paged()).optional();
            Mirror::of_namespaces(&resource.plural, watch, move |found| found.into_workload(kind), &listener)
        });
        Self {
            secrets,
            guards: Mirror::of_namespaces("credentialguards", shell.watch(&(), &paged()), lighten, &listener),
            pods: Mirror::of_namespaces("pods", pods, Manifest::into_pod, &listener),
            workloads: workloads.into(),
            profiles: Profiles::start(shell, &listener),
            listener,
        }
    }

    /// Follows the profiles, and triggers every namespace in use when a watch fails or recovers. Never returns.
    ///
    /// A pass may meet an outage that is over by the next look, so what is compared must show that there was one.
    pub async fn maintain(&self) {
        let follow_health = async {
            let mut last = None;
            loop {
                let workloads: Vec<_> = self.workloads.iter().map(Mirror::health).collect();
                let health = Some((self.pods.health(), workloads, self.profiles.health()));
                if health != last {
                    self.namespaces_in_use()
                        .iter()
                        .for_each(|namespace| (self.listener)(Trigger::Namespace(namespace)));
                    last = health;
                }
                tokio::time::sleep(HEALTH_INTERVAL).await;
            }
        };
        tokio::join!(self.profiles.follow(), follow_health);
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

    pub fn snapshot(&self, namespace: &str) -> Snapshot {
        let runtime = || {
            let workloads: Known<Vec<_>> = self.workloads.iter().map(|mirror| mirror.read(namespace)).collect();
            Ok(Runtime::new(self.pods.read(namespace)?, workloads?.concat()))
        };
        Snapshot {
            terminating: false,
            guards: self.guards.cached(namespace),
            secrets: self.secrets(namespace),
            runtime: runtime(),
            profiles: self.profiles.consumers(namespace),
            presence: BTreeMap::new(),
        }
    }
}

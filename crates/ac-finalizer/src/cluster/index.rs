//! The watches, and the caches that they fill.
//!
//! Each watch is judged by namespace and kind. One that fails makes only that kind in that namespace unknown.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use handover_runtime::{cache::Change, lock, process::Manager, workload::Manifest};
use k8s_openapi::api::core::v1::Secret;
use kube::api::PartialObjectMeta;

use super::{
    failure::{Failure, Known},
    profiles::Profiles,
    secret::SecretInfo,
    view::{Consumers, NamespaceView, Workloads},
    watch::{Cache, Listener, Trigger, paged, scopes},
    workload::{Pod, Workload, WorkloadKind},
};
use crate::api::CredentialGuard;

const HEALTH_INTERVAL: Duration = Duration::from_millis(250);

pub struct Index {
    scopes: Vec<Arc<str>>,
    secrets: Cache<SecretInfo>,
    guards: Cache<CredentialGuard>,
    pods: Cache<Pod>,
    workloads: Vec<Cache<Workload>>,
    profiles: Profiles,
    listener: Listener,
}

impl Index {
    /// Starts the watches. The listener runs while a cache is locked, so it must not call back.
    pub fn start(manager: &Manager, listener: impl Fn(Trigger<'_>) + Send + Sync + 'static) -> Self {
        let listener: Listener = Arc::new(listener);
        let of_secrets = listener.clone();
        let secrets = Cache::new(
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
        let prune = |mut guard: CredentialGuard| {
            (guard.metadata.managed_fields, guard.metadata.annotations) = (None, None);
            Some(guard)
        };
        let pods = manager.watch::<Manifest>(&Pod::resource(), &paged()).optional();
        let workloads = WorkloadKind::ALL.map(|kind| {
            let resource = kind.resource();
            let watch = manager.watch::<Manifest>(&resource, &paged()).optional();
            Cache::of_namespaces(&resource.plural, watch, move |found| Workload::parse(kind, found), &listener)
        });
        // The issuer can do without guards, whose CRD may be missing.
        let guards = manager.watch(&(), &paged()).separable();
        Self {
            scopes: scopes(manager),
            secrets,
            guards: Cache::of_namespaces("credentialguards", guards, prune, &listener),
            pods: Cache::of_namespaces("pods", pods, Pod::parse, &listener),
            workloads: workloads.into(),
            profiles: Profiles::start(manager, &listener),
            listener,
        }
    }

    /// Follows the profiles, and triggers the namespaces of a watch that fails or recovers. Never returns.
    ///
    /// A reconcile may meet an outage that is over by the next check, so what is compared must show that there was one.
    pub async fn maintain(&self) {
        let follow_health = async {
            let mut last = BTreeMap::new();
            loop {
                for scope in &self.scopes {
                    let workloads: Vec<_> = self.workloads.iter().map(|cache| cache.health(scope)).collect();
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
        let listed = || lock(&self.guards.objects).iter().flat_map(|(_, guard)| guard.spec.profiles.clone()).collect();
        tokio::join!(self.profiles.follow(listed), follow_health);
    }

    fn namespaces_in_use(&self) -> BTreeSet<Arc<str>> {
        let (secrets, guards) = (lock(&self.secrets.objects), lock(&self.guards.objects));
        let marked = secrets.iter().filter(|(_, secret)| secret.is_marked() || secret.is_issued()).map(|(key, _)| key);
        marked.chain(guards.iter().map(|(key, _)| key)).map(|key| key.namespace.clone()).collect()
    }

    /// Whether the guard has anything to do with this namespace.
    pub fn is_in_use(&self, namespace: &str) -> bool {
        lock(&self.guards.objects).in_namespace(namespace).next().is_some()
            || lock(&self.secrets.objects)
                .in_namespace(namespace)
                .any(|(_, found)| found.is_marked() || found.is_issued())
    }

    pub fn secrets(&self, namespace: &str) -> Vec<Arc<SecretInfo>> {
        self.secrets.cached(namespace)
    }

    /// Why the cache of this namespace's Secrets cannot be relied on.
    pub fn secrets_failure(&self, namespace: &str) -> Option<Failure> {
        self.secrets.health(namespace).err()
    }

    /// Why the cache of its guards cannot.
    pub fn guards_failure(&self, namespace: &str) -> Option<Failure> {
        self.guards.health(namespace).err()
    }

    pub fn guards(&self, namespace: &str) -> Vec<Arc<CredentialGuard>> {
        self.guards.cached(namespace)
    }

    /// The consumers of the `wanted` profiles.
    pub fn consumers(
        &self,
        namespace: &str,
        wanted: impl Fn(&str) -> bool,
    ) -> Known<BTreeMap<String, Known<Consumers>>> {
        self.profiles.consumers(namespace, wanted)
    }

    /// With every profile, and with all pods and workloads or none.
    pub fn view(&self, namespace: &str) -> NamespaceView {
        NamespaceView {
            terminating: false,
            secrets: self.secrets(namespace),
            workloads: self.workloads(namespace).complete(),
            profiles: self.consumers(namespace, |_| true),
        }
    }

    pub fn workloads(&self, namespace: &str) -> Workloads {
        let workloads: Vec<_> = self.workloads.iter().map(|cache| cache.read(namespace)).collect();
        Workloads::partial(self.pods.read(namespace), WorkloadKind::ALL.into_iter().zip(workloads))
    }
}

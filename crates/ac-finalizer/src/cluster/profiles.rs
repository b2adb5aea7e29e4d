//! Keeps one watch running for each `ConsumerProfile` whose kind is served.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use handover_runtime::{
    backoff::{Backoff, Retry},
    calls::throttled_for,
    lock,
    process::Manager,
};
use kube::{
    CustomResourceExt,
    api::{ApiResource, DynamicObject},
};
use tokio::sync::Notify;
use tracing::info;

use super::{
    consumer::{Consumer, Profile},
    discovery::Discovery,
    failure::{Failure, Known},
    live,
    view::Consumers,
    watch::{Cache, Listener, paged, scopes},
};
use crate::api::{ConsumerProfile, ConsumerProfileSpec, GuardReason};

/// How often to ask whether a missing kind has come, if a guard lists its profile and if none does. Asking needs no
/// right, as watching definitions would.
const LISTED: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(20));
const UNLISTED: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(60));
/// How often to check whether it is time to ask.
const TICK: Duration = Duration::from_millis(500);

pub(super) struct Profiles {
    manager: Manager,
    listener: Listener,
    specs: Cache<ConsumerProfileSpec>,
    edited: Arc<Notify>,
    /// Shows an edit that was undone between two checks.
    edits: Arc<AtomicU64>,
    followed: Mutex<BTreeMap<String, WatchedProfile>>,
    /// Their CRD is gone, so there are none, though their watch fails.
    are_undefined: AtomicBool,
}

struct WatchedProfile {
    spec: Arc<ConsumerProfileSpec>,
    source: Known<ConsumerWatch>,
}

struct ConsumerWatch {
    profile: Arc<Profile>,
    resource: ApiResource,
    consumers: Cache<Consumer>,
}

impl WatchedProfile {
    fn health(&self, namespace: &str) -> Known<Instant> {
        self.source.as_ref().map_err(Clone::clone)?.consumers.health(namespace)
    }
}

impl Profiles {
    pub(super) fn start(manager: &Manager, listener: &Listener) -> Self {
        let (edited, edits) = (Arc::new(Notify::new()), Arc::new(AtomicU64::new(0)));
        let (notify, count) = (edited.clone(), edits.clone());
        let watch = manager.watch_cluster::<ConsumerProfile>(&(), &paged()).optional();
        let specs = Cache::new(
            "consumerprofiles",
            watch,
            |found| Some(found.spec),
            move |_, _| {
                count.fetch_add(1, Ordering::Relaxed);
                notify.notify_one();
            },
        );
        Self {
            manager: manager.clone(),
            listener: listener.clone(),
            specs,
            edited,
            edits,
            followed: Mutex::default(),
            are_undefined: AtomicBool::default(),
        }
    }

    /// `listed` gives the profiles that guards list.
    pub(super) async fn follow(&self, listed: impl Fn() -> BTreeSet<String>) {
        let scopes = scopes(&self.manager);
        let (mut retry, mut asked_before) = (Retry::default(), BTreeSet::new());
        let mut definition = Retry::default();
        loop {
            self.look_for_definition(&mut definition).await;
            let mut missing = self.specs();
            let mut is_edited = false;
            {
                let mut followed = lock(&self.followed);
                followed.retain(|name, followed| missing.get(name) == Some(&followed.spec));
                missing.retain(|name, _| {
                    let Some(followed) = followed.get(name) else {
                        is_edited = true;
                        return true;
                    };
                    // A kind that can be watched anywhere is served, and one that is being listed may be.
                    let has_failed =
                        |scope| followed.health(scope).is_err_and(|failure| failure.reason != GuardReason::Loading);
                    scopes.iter().map(|scope| &**scope).all(has_failed)
                });
            }
            let listed = if missing.is_empty() { BTreeSet::new() } else { listed() };
            let asked_for = BTreeSet::from_iter(missing.keys().map(|name| (name.clone(), listed.contains(name))));
            // The back-off starts afresh for a new profile, and for one that a guard begins to list.
            if is_edited || !asked_for.is_subset(&asked_before) {
                retry = Retry::default();
            }
            if !missing.is_empty() && retry.is_due(Instant::now()) {
                // One list of the API groups answers for all.
                let discovery = Discovery::new(&self.manager.client());
                for (name, spec) in missing {
                    self.resolve(&discovery, name, spec).await;
                }
                let pause = lock(&self.followed).values().filter_map(|it| it.source.as_ref().err()?.retry_after).max();
                let backoff = if asked_for.iter().any(|(_, is_listed)| *is_listed) { LISTED } else { UNLISTED };
                retry.fail(backoff, Instant::now(), pause);
            }
            asked_before = asked_for;
            // Running out of time is the other reason to check again.
            let _ = tokio::time::timeout(TICK, self.edited.notified()).await;
        }
    }

    async fn look_for_definition(&self, retry: &mut Retry) {
        if !self.specs.health("").is_err_and(|failure| failure.reason == GuardReason::ListFailed) {
            self.are_undefined.store(false, Ordering::Relaxed);
            *retry = Retry::default();
        } else if retry.is_due(Instant::now()) {
            let is_defined = live::is_defined(&self.manager.client(), ConsumerProfile::crd_name()).await;
            self.are_undefined.store(matches!(is_defined, Ok(false)), Ordering::Relaxed);
            retry.fail(UNLISTED, Instant::now(), is_defined.err().and_then(|error| throttled_for(&error)));
        }
    }

    async fn resolve(&self, discovery: &Discovery, name: String, spec: Arc<ConsumerProfileSpec>) {
        let resolved = match Profile::parse(&name, &spec) {
            Ok(profile) => discovery.resolve(&profile).await.map(|resource| (Arc::new(profile), resource)),
            Err(failure) => Err(failure),
        };
        let mut followed = lock(&self.followed);
        let watched = followed.get(&name).and_then(|followed| followed.source.as_ref().ok());
        // A watch retries by itself, and stays unless we learn that it is of the wrong resource.
        let is_right = |source: &ConsumerWatch| match &resolved {
            Ok((_, resource)) => source.resource == *resource,
            Err(failure) => matches!(failure.reason, GuardReason::ListFailed | GuardReason::Throttled),
        };
        if watched.is_some_and(is_right) {
            return;
        }
        let source = resolved.map(|(profile, resource)| {
            info!(profile = name, kind = resource.kind, version = resource.api_version, "following a kind");
            let watch = self.manager.watch::<DynamicObject>(&resource, &paged()).optional();
            let reader = profile.clone();
            let read = move |object| Some(reader.read(object));
            ConsumerWatch {
                consumers: Cache::of_namespaces(&resource.plural, watch, read, &self.listener),
                profile,
                resource,
            }
        });
        followed.insert(name, WatchedProfile { spec, source });
    }

    fn specs(&self) -> BTreeMap<String, Arc<ConsumerProfileSpec>> {
        lock(&self.specs.objects).iter().map(|(key, spec)| (key.name.to_string(), spec.clone())).collect()
    }

    /// Differs from its last value whenever snapshots may differ for a reason other than a consumer's own change.
    pub(super) fn health(&self, namespace: &str) -> impl PartialEq + use<> {
        let state = |(name, followed): (&String, &WatchedProfile)| {
            (name.clone(), followed.spec.clone(), followed.health(namespace))
        };
        (
            self.specs.health(namespace),
            self.edits.load(Ordering::Relaxed),
            self.are_undefined.load(Ordering::Relaxed),
            lock(&self.followed).iter().map(state).collect::<Vec<_>>(),
        )
    }

    pub(super) fn consumers(
        &self,
        namespace: &str,
        wanted: impl Fn(&str) -> bool,
    ) -> Known<BTreeMap<String, Known<Consumers>>> {
        if self.are_undefined.load(Ordering::Relaxed) {
            return Ok(BTreeMap::new());
        }
        self.specs.health(namespace)?;
        let (specs, followed) = (self.specs(), lock(&self.followed));
        let read = |name: &String, spec| {
            let loading = || Failure::new(GuardReason::Loading, format!("ConsumerProfile {name} is still loading"));
            let followed = followed.get(name).filter(|followed| followed.spec == spec).ok_or_else(loading)?;
            let ConsumerWatch { profile, resource, consumers } = followed.source.as_ref().map_err(Clone::clone)?;
            let items = consumers.read(namespace)?;
            Ok(Consumers { profile: profile.clone(), resource: resource.plural.clone(), items })
        };
        Ok(specs
            .into_iter()
            .filter(|(name, _)| wanted(name))
            .map(|(name, spec)| (name.clone(), read(&name, spec)))
            .collect())
    }
}

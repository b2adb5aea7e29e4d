//! Keeps one watch running for each `ConsumerProfile` whose kind is served.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use handover_common::{lock, process::Shell};
use kube::api::{ApiResource, DynamicObject};
use tokio::sync::Notify;
use tracing::info;

use super::{
    Consumer, Consumers, Failure, Known, Profile, Reason,
    discovery::Discovery,
    index::{Listener, Mirror, paged},
};
use crate::api::{ConsumerProfile, ConsumerProfileSpec};

/// How often to ask whether a missing kind has come. Asking needs no right, as watching definitions would.
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(3);

pub(super) struct Profiles {
    shell: Shell,
    listener: Listener,
    specs: Mirror<ConsumerProfileSpec>,
    edited: Arc<Notify>,
    /// Shows an edit that was undone before anyone looked.
    edits: Arc<AtomicU64>,
    followed: Mutex<BTreeMap<String, Followed>>,
}

struct Followed {
    spec: Arc<ConsumerProfileSpec>,
    source: Known<Source>,
}

struct Source {
    profile: Arc<Profile>,
    resource: ApiResource,
    consumers: Mirror<Consumer>,
}

impl Followed {
    fn health(&self) -> Known<Instant> {
        self.source.as_ref().map_err(Clone::clone)?.consumers.health()
    }
}

impl Profiles {
    pub(super) fn start(shell: &Shell, listener: &Listener) -> Self {
        let (edited, edits) = (Arc::new(Notify::new()), Arc::new(AtomicU64::new(0)));
        let (notify, count) = (edited.clone(), edits.clone());
        let watch = shell.watch_cluster::<ConsumerProfile>(&(), &paged()).optional();
        let specs = Mirror::new(
            "consumerprofiles",
            watch,
            |found| Some(found.spec),
            move |_, _| {
                count.fetch_add(1, Ordering::Relaxed);
                notify.notify_one();
            },
        );
        Self { shell: shell.clone(), listener: listener.clone(), specs, edited, edits, followed: Mutex::default() }
    }

    pub(super) async fn follow(&self) {
        loop {
            let specs = self.specs();
            lock(&self.followed).retain(|name, followed| specs.get(name) == Some(&followed.spec));
            let discovery = Discovery::new(&self.shell.client());
            for (name, spec) in specs {
                if lock(&self.followed).get(&name).is_none_or(|followed| followed.health().is_err()) {
                    self.resolve(&discovery, name, spec).await;
                }
            }
            // Running out of time is the other reason to go round again.
            let _ = tokio::time::timeout(DISCOVERY_INTERVAL, self.edited.notified()).await;
        }
    }

    async fn resolve(&self, discovery: &Discovery, name: String, spec: Arc<ConsumerProfileSpec>) {
        let resolved = match Profile::parse(&name, &spec) {
            Ok(profile) => discovery.resolve(&profile).await.map(|resource| (Arc::new(profile), resource)),
            Err(failure) => Err(failure),
        };
        let mut followed = lock(&self.followed);
        let watched = followed.get(&name).and_then(|followed| followed.source.as_ref().ok());
        // A watch of the right resource retries by itself.
        if watched.zip(resolved.as_ref().ok()).is_some_and(|(source, (_, resource))| source.resource == *resource) {
            return;
        }
        let source = resolved.map(|(profile, resource)| {
            info!(profile = name, kind = resource.kind, version = resource.api_version, "following a kind");
            let watch = self.shell.watch::<DynamicObject>(&resource, &paged()).optional();
            let reader = profile.clone();
            let read = move |object| Some(reader.read(object));
            Source {
                consumers: Mirror::of_namespaces(&resource.plural, watch, read, &self.listener),
                profile,
                resource,
            }
        });
        followed.insert(name, Followed { spec, source });
    }

    fn specs(&self) -> BTreeMap<String, Arc<ConsumerProfileSpec>> {
        lock(&self.specs.cache).iter().map(|(key, spec)| (key.name.to_string(), spec.clone())).collect()
    }

    /// Differs from its last value whenever snapshots may differ for a reason other than a consumer's own change.
    pub(super) fn health(&self) -> impl PartialEq + use<> {
        let state = |(name, followed): (&String, &Followed)| (name.clone(), followed.spec.clone(), followed.health());
        (
            self.specs.health(),
            self.edits.load(Ordering::Relaxed),
            lock(&self.followed).iter().map(state).collect::<Vec<_>>(),
        )
    }

    pub(super) fn consumers(&self, namespace: &str) -> Known<BTreeMap<String, Known<Consumers>>> {
        self.specs.health()?;
        let (specs, followed) = (self.specs(), lock(&self.followed));
        let read = |name: &String, spec| {
            let loading = || Failure::new(Reason::Loading, format!("ConsumerProfile {name} is not yet followed"));
            let followed = followed.get(name).filter(|followed| followed.spec == spec).ok_or_else(loading)?;
            let Source { profile, resource, consumers } = followed.source.as_ref().map_err(Clone::clone)?;
            let items = consumers.read(namespace)?;
            Ok(Consumers { profile: profile.clone(), resource: resource.plural.clone(), items })
        };
        Ok(specs.into_iter().map(|(name, spec)| (name.clone(), read(&name, spec))).collect())
    }
}

//! Wires watches to the two reconcilers.
//!
//! The watches carry only metadata and only say when to look. Both reconcilers read what they act on from the
//! apiserver, so no decision rests on a cache that is stale or half filled. Each reconcile runs on a thread of its own.

use std::{fmt::Debug, sync::Arc, time::Duration};

use futures::{StreamExt, stream::BoxStream};
use handover_common::{duration, finalizer};
use handover_runtime::{
    cache::{Cache, Key, Update},
    egress::Egress,
    process::{Manager, Next, Queue, Watch, WatchHealth},
};
use k8s_openapi::api::{
    apps::v1::Deployment,
    coordination::v1::Lease,
    core::v1::{ConfigMap, Service},
};
use kube::{
    Resource,
    api::{DynamicObject, PartialObjectMeta},
    core::NamespaceResourceScope,
    runtime::watcher::Config,
};

use crate::{
    api::{ApprovedImage, AttestationKey, BootPlatform, TRUSTEE_LABEL, Trustee},
    approve::Approver,
    image::registry::RegistryArgs,
    metrics::Metrics,
    pace::Pace,
    serving::{LEASE, Serving},
    trustee::publisher::Publisher,
    upstream,
    work::on_own_thread,
};

/// These only talk to the apiserver: images are read in the background.
const PARALLEL_IMAGES: usize = 8;
/// Each has a thread meanwhile. There are so many that those whose Trustee hangs leave room for the rest.
const PARALLEL_NAMESPACES: usize = 256;
const PARALLEL_LEASES: usize = 8;
/// A burst of changes is published together.
const GATHER: Duration = Duration::from_millis(100);

/// The flags of `run` that are pcr-store's own.
#[derive(Debug, Clone, clap::Args)]
pub struct Settings {
    /// How to reach registries.
    #[command(flatten)]
    pub registries: RegistryArgs,
    /// Which Trustees and registries may be called.
    #[command(flatten)]
    pub egress: Egress,
    /// The image of a managed Trustee. Without it none is deployed, and no rights on workloads are needed.
    #[arg(long, env = "RELATED_IMAGE_TRUSTEE", value_name = "IMAGE")]
    pub trustee_image: Option<String>,
    /// Deploy no Trustee, so that no rights on workloads are needed.
    #[arg(long, env = "HANDOVER_EXTERNAL_ONLY", value_parser = clap::builder::BoolishValueParser::new())]
    pub external_only: bool,
    /// Tells this release from others in its namespace. Only one release serves each namespace.
    #[arg(long, env = "HANDOVER_RELEASE_NAME", default_value = crate::NAME, value_name = "NAME")]
    pub release_name: String,
    /// How often to test that Trustee still enforces the policies and values.
    #[arg(long, env = "HANDOVER_CHECK_INTERVAL", default_value = "10s", value_name = "DURATION", value_parser = interval)]
    pub check_interval: Duration,
}

impl Settings {
    /// The image to deploy, if Trustees are deployed at all.
    pub(crate) fn managed_image(&self) -> Option<&str> {
        self.trustee_image.as_deref().map(str::trim).filter(|image| !image.is_empty() && !self.external_only)
    }
}

fn interval(text: &str) -> Result<Duration, String> {
    let interval = duration::parse(text).map_err(|error| error.to_string())?;
    if interval < Duration::from_millis(100) { Err("the shortest is 100ms".to_owned()) } else { Ok(interval) }
}

/// Why a reconcile has to be repeated.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A call to the apiserver failed.
    #[error("a call to the apiserver failed")]
    Kube(#[from] kube::Error),
    /// A finalizer could not be changed.
    #[error("cannot change a finalizer")]
    Finalizer(#[source] finalizer::Error),
    /// A status was accepted, and something else was stored.
    #[error(
        "the apiserver did not keep what was written: an admission webhook or policy changes it, or the CRD is old"
    )]
    NotKept,
}

impl From<finalizer::Error> for Error {
    fn from(error: finalizer::Error) -> Self {
        match error {
            finalizer::Error::Kube(error) => Self::Kube(error),
            other => Self::Finalizer(other),
        }
    }
}

/// Runs the controller until the process is told to stop.
pub async fn run(manager: Manager, settings: Settings) -> anyhow::Result<()> {
    let metrics = Arc::new(Metrics::new(manager.registry())?);
    let (images, namespaces) = (Queue::shared_fairly(|key: &Key| key.namespace.clone()), Queue::<Arc<str>>::default());

    // Without Trustees there is nothing to publish to, though deletions must end without their CRD. Any other kind that
    // cannot be watched is reported in the status.
    let (all, managed, mut watches) = (Config::default(), Config::default().labels(TRUSTEE_LABEL), Vec::new());
    let image_watch = watch::<ApprovedImage>(&manager, &all).separable();
    let mut image_updates = noted(image_watch, &mut watches);
    let mut platform_changes = changes(noted(watch::<BootPlatform>(&manager, &all).separable(), &mut watches));
    let mut other_changes = futures::stream::select_all([
        changes(noted(watch::<AttestationKey>(&manager, &all).separable(), &mut watches)),
        changes(noted(watch::<Trustee>(&manager, &all).may_be_missing(), &mut watches)),
    ]);
    if settings.managed_image().is_some() {
        other_changes.extend([
            changes(watch::<Deployment>(&manager, &managed).separable().updates),
            changes(watch::<Service>(&manager, &managed).separable().updates),
            changes(watch::<ConfigMap>(&manager, &managed).separable().updates),
        ]);
    }

    let named = Config::default().fields(&format!("metadata.name={LEASE}"));
    let mut lease_changes = changes(watch::<Lease>(&manager, &named).separable().updates);
    let (leases, (changed, mut handed_over)) = (Queue::default(), tokio::sync::mpsc::unbounded_channel());
    let pace = Pace::of(settings.check_interval);
    let serving = &Serving::new(manager.clone(), &settings.release_name, pace, leases.clone(), changed);

    let approver = Arc::new(Approver::new(manager.clone(), metrics.clone(), &settings, images.clone()));
    let publisher = Arc::new(Publisher::new(manager.clone(), metrics, settings.clone(), watches));
    let publish = |key: Key| {
        publisher.note_change(&key.namespace);
        namespaces.add_after(key.namespace, GATHER);
    };
    let feed = async {
        let mut known = Cache::default();
        loop {
            tokio::select! {
                Some(update) = image_updates.next() => {
                    for change in known.absorb(update, |image| image.metadata.resource_version) {
                        images.add(change.key.clone());
                        publish(change.key);
                    }
                }
                Some(platform) = platform_changes.next() => {
                    known.in_namespace(&platform.namespace).for_each(|(image, _)| images.add(image.clone()));
                    publish(platform);
                }
                Some(key) = other_changes.next() => publish(key),
                Some(lease) = lease_changes.next() => leases.add(lease.namespace),
                Some(namespace) = handed_over.recv() => {
                    known.in_namespace(&namespace).for_each(|(image, _)| images.add(image.clone()));
                    publisher.note_change(&namespace);
                    namespaces.add(namespace);
                }
            }
        }
    };
    // Upstream's kinds are watched only once they are known to exist, or the log would fill with failures.
    let follow_upstream = async {
        publisher.upstream_found().await;
        let mut health = Vec::new();
        let watch = |kind| manager.watch::<DynamicObject>(&upstream::resource(kind), &all).optional();
        let streams = upstream::KINDS.map(|kind| changes(noted(watch(kind), &mut health)));
        publisher.follow_upstream(health);
        futures::stream::select_all(streams).for_each(async |key| publish(key)).await;
    };
    // One object that cannot be written must not make the back-off stretch the checks of Trustee to minutes.
    let check_again = &|namespace: Arc<str>| namespaces.add_after(namespace, settings.check_interval);
    let deliver = |namespace: Arc<str>| {
        let (publisher, own) = (publisher.clone(), namespace.clone());
        async move {
            if !serving.serves(&namespace) {
                publisher.forget(&namespace);
                return Ok(Next::OnChange);
            }
            on_own_thread(async move || publisher.reconcile(own).await).await.inspect_err(|_| check_again(namespace))
        }
    };
    let approve = |key: Key| {
        let approver = approver.clone();
        async move {
            if !serving.serves(&key.namespace) {
                approver.forget(&key);
                return Ok(Next::OnChange);
            }
            on_own_thread(async move || approver.reconcile(key).await).await
        }
    };
    let work = async {
        tokio::join!(
            images.run(&manager, "approvedimage", PARALLEL_IMAGES, approve),
            namespaces.run(&manager, "trustee", PARALLEL_NAMESPACES, deliver),
            leases.run(&manager, "lease", PARALLEL_LEASES, |namespace| serving.reconcile(namespace)),
        )
    };
    tokio::select! {
        _ = work => Ok(()),
        _ = async { tokio::join!(feed, follow_upstream) } => anyhow::bail!("the watches ended"),
    }
}

fn watch<K>(manager: &Manager, config: &Config) -> Watch<PartialObjectMeta<K>>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + Send + 'static,
{
    manager.watch(&(), config)
}

/// The events of a watch, whose health joins `all`.
fn noted<K>(watch: Watch<K>, all: &mut Vec<WatchHealth>) -> BoxStream<'static, Update<K>> {
    all.push(watch.health);
    watch.updates
}

/// The keys of the objects that change, those that vanished while the watch was down included.
fn changes<K: Resource + Send + 'static>(updates: BoxStream<'static, Update<K>>) -> BoxStream<'static, Key> {
    let mut versions = Cache::default();
    let changed = move |update| versions.absorb(update, |object: K| object.meta().resource_version.clone());
    updates.map(changed).flat_map(futures::stream::iter).map(|change| change.key).boxed()
}

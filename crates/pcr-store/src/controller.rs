//! Wires watches to the two reconcilers.
//!
//! The watches carry only metadata and only say when to look. Both reconcilers read what they act on from the
//! apiserver, so no decision rests on a cache that is stale or half filled.

use std::{fmt::Debug, sync::Arc, time::Duration};

use futures::{StreamExt, TryFutureExt, stream::BoxStream};
use handover_common::{
    cache::{Cache, Key, Update},
    duration, finalizer,
    process::{Queue, Shell},
};
use k8s_openapi::api::{
    apps::v1::Deployment,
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
    trustee::publisher::Publisher,
    upstream,
};

/// Images mostly wait for the registry, or for a turn at reading a layer.
const PARALLEL_IMAGES: usize = 8;
const PARALLEL_NAMESPACES: usize = 8;
/// A burst of changes is published together.
const GATHER: Duration = Duration::from_millis(100);

/// The flags of `run` that are pcr-store's own.
#[derive(Debug, Clone, clap::Args)]
pub struct Settings {
    /// How to reach registries.
    #[command(flatten)]
    pub registries: RegistryArgs,
    /// The image of a managed Trustee.
    #[arg(long, env = "RELATED_IMAGE_TRUSTEE", value_name = "IMAGE")]
    pub trustee_image: Option<String>,
    /// Deploy no Trustee, so that no rights on workloads are needed.
    #[arg(long, env = "HANDOVER_EXTERNAL_ONLY", value_parser = clap::builder::BoolishValueParser::new())]
    pub external_only: bool,
    /// How often to test that Trustee still enforces the policies and values.
    #[arg(long, env = "HANDOVER_CHECK_INTERVAL", default_value = "10s", value_name = "DURATION", value_parser = interval)]
    pub check_interval: Duration,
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
pub async fn run(shell: Shell, settings: Settings) -> anyhow::Result<()> {
    let metrics = Arc::new(Metrics::new(shell.registry())?);
    let approver = Approver::new(shell.clone(), metrics.clone(), settings.registries.clone());
    let publisher = Publisher::new(shell.clone(), metrics, settings.clone());
    let (images, namespaces) = (Queue::<Key>::default(), Queue::<Arc<str>>::default());
    let publish = |key: Key| {
        publisher.note_change(&key.namespace);
        namespaces.add_after(key.namespace, GATHER);
    };

    let (all, managed) = (Config::default(), Config::default().labels(TRUSTEE_LABEL));
    let mut image_updates = shell.watch::<PartialObjectMeta<ApprovedImage>>(&(), &all).updates;
    let mut platform_changes = watch::<BootPlatform>(&shell, &all);
    let mut other_changes =
        futures::stream::select_all([watch::<AttestationKey>(&shell, &all), watch::<Trustee>(&shell, &all)]);
    if !settings.external_only {
        other_changes.extend([
            watch::<Deployment>(&shell, &managed),
            watch::<Service>(&shell, &managed),
            watch::<ConfigMap>(&shell, &managed),
        ]);
    }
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
            }
        }
    };
    // Upstream's kind is watched only once it is known to exist, or the log would fill with failures.
    let follow_upstream = async {
        publisher.upstream_found().await;
        let watch = shell.watch::<DynamicObject>(&upstream::resource("AttestationKey"), &all).optional();
        changes(watch.updates).for_each(async |key| publish(key)).await;
    };
    // One object that cannot be written must not make the back-off stretch the checks of Trustee to minutes.
    let check_again = &|namespace: Arc<str>| namespaces.add_after(namespace, settings.check_interval);
    let deliver =
        |namespace: Arc<str>| publisher.reconcile(namespace.clone()).inspect_err(move |_| check_again(namespace));
    let work = async {
        tokio::join!(
            images.run(&shell, "approvedimage", PARALLEL_IMAGES, |key| approver.reconcile(key)),
            namespaces.run(&shell, "trustee", PARALLEL_NAMESPACES, deliver),
        )
    };
    tokio::select! {
        _ = work => Ok(()),
        _ = async { tokio::join!(feed, follow_upstream) } => anyhow::bail!("the watches ended"),
    }
}

fn watch<K>(shell: &Shell, config: &Config) -> BoxStream<'static, Key>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + Send + 'static,
{
    changes(shell.watch::<PartialObjectMeta<K>>(&(), config).updates)
}

/// The keys of the objects that change, those that vanished while the watch was down included.
fn changes<K: Resource + Send + 'static>(updates: BoxStream<'static, Update<K>>) -> BoxStream<'static, Key> {
    let mut versions = Cache::default();
    let changed = move |update| versions.absorb(update, |object: K| object.meta().resource_version.clone());
    updates.map(changed).flat_map(futures::stream::iter).map(|change| change.key).boxed()
}

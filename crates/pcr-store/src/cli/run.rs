//! `pcr-store run`: wires the watches to the reconcilers.
//!
//! The watches carry only metadata and only trigger reconciles. The reconcilers read what they act on from the
//! apiserver, so no decision rests on a cache that is stale or half filled. Each reconcile runs on a thread of its own.

use std::{fmt::Debug, sync::Arc, time::Duration};

use futures::StreamExt;
use handover_common::{conditions::Because, duration};
use handover_runtime::{
    cache::{Cache, Key},
    egress::Egress,
    process::{Manager, Next, Queue},
};
use k8s_openapi::api::{
    apps::v1::Deployment,
    coordination::v1::Lease,
    core::v1::{ConfigMap, Service},
};
use kube::{api::DynamicObject, runtime::watcher::Config};

use crate::{
    api::{ApprovedImage, AttestationKey, BootPlatform, Finding, Reason, TRUSTEE_LABEL, Trustee},
    approve::{self, Predictor},
    cluster::watch::{self, changes, track_health},
    concurrency::on_own_thread,
    intervals::Intervals,
    metrics::Metrics,
    publisher::{self, Options},
    registry::client::RegistryArgs,
    serving::{self, LEASE},
    upstream,
};

/// These only talk to the apiserver: images are read in the background.
const PARALLEL_IMAGES: usize = 8;
/// Each has a thread meanwhile. There are so many that those whose Trustee hangs leave room for the rest.
const PARALLEL_NAMESPACES: usize = 256;
const PARALLEL_LEASES: usize = 8;
/// A burst of changes is published together.
const DEBOUNCE: Duration = Duration::from_millis(100);

/// The flags of `run` that are pcr-store's own.
#[derive(Debug, Clone, clap::Args)]
pub struct Settings {
    /// How to reach registries.
    #[command(flatten)]
    pub registries: RegistryArgs,
    /// Which Trustees and registries may be called.
    #[command(flatten)]
    pub egress: Egress,
    /// The image of a managed Trustee. Without it, pcr-store deploys none and needs no rights on workloads.
    #[arg(long, env = "RELATED_IMAGE_TRUSTEE", value_name = "IMAGE")]
    pub trustee_image: Option<String>,
    /// Deploy no Trustee, even if an image is set. One that already runs still gets values.
    #[arg(long, env = "HANDOVER_EXTERNAL_ONLY", value_parser = clap::builder::BoolishValueParser::new())]
    pub external_only: bool,
    /// A name that distinguishes this release from others in its namespace. Only one release serves each namespace.
    #[arg(long, env = "HANDOVER_RELEASE_NAME", default_value = crate::NAME, value_name = "NAME")]
    pub release_name: String,
    /// How often to test that Trustee still enforces the policies and values.
    #[arg(long, env = "HANDOVER_CHECK_INTERVAL", default_value = "10s", value_name = "DURATION", value_parser = interval)]
    pub check_interval: Duration,
}

impl Settings {
    /// The image of a managed Trustee, or why none is deployed.
    fn managed_image(&self) -> Result<String, Finding> {
        if self.external_only {
            let why = "pcr-store runs with --external-only (the chart's managedTrustees.enabled is false)";
            return Err(Reason::NotOurs.because(why));
        }
        match self.trustee_image.as_deref().map(str::trim).filter(|image| !image.is_empty()) {
            Some(image) => Ok(image.to_owned()),
            None => Err(Reason::UnusableImage.because(
                "pcr-store has no image for a managed Trustee: set the chart's trusteeImage, which also grants the \
                 rights to deploy it. Without the chart, set RELATED_IMAGE_TRUSTEE and grant those in \
                 deploy/pcr-store/managed",
            )),
        }
    }
}

fn interval(text: &str) -> Result<Duration, String> {
    let interval = duration::parse(text).map_err(|error| error.to_string())?;
    if interval < Duration::from_millis(100) { Err("the shortest is 100ms".to_owned()) } else { Ok(interval) }
}

/// Runs the controller until the process is told to stop.
pub async fn run(manager: Manager, settings: Settings) -> anyhow::Result<()> {
    let metrics = Arc::new(Metrics::new(manager.registry())?);
    let (images, namespaces) = (Queue::shared_fairly(|key: &Key| key.namespace.clone()), Queue::<Arc<str>>::default());

    // Without Trustees there is nothing to publish to, though deletions must end without their CRD. Any other kind that
    // cannot be watched is reported in the status.
    let (all, managed, mut watches) = (Config::default(), Config::default().labels(TRUSTEE_LABEL), Vec::new());
    let image_watch = watch::metadata::<ApprovedImage>(&manager, &all).separable();
    let mut image_updates = track_health(image_watch, &mut watches);
    let mut platform_changes =
        changes(track_health(watch::metadata::<BootPlatform>(&manager, &all).separable(), &mut watches));
    let mut other_changes = futures::stream::select_all([
        changes(track_health(watch::metadata::<AttestationKey>(&manager, &all).separable(), &mut watches)),
        changes(track_health(watch::metadata::<Trustee>(&manager, &all).may_be_missing(), &mut watches)),
    ]);
    if settings.managed_image().is_ok() {
        other_changes.extend([
            changes(watch::metadata::<Deployment>(&manager, &managed).separable().updates),
            changes(watch::metadata::<Service>(&manager, &managed).separable().updates),
            changes(watch::metadata::<ConfigMap>(&manager, &managed).separable().updates),
        ]);
    }

    let named = Config::default().fields(&format!("metadata.name={LEASE}"));
    let mut lease_changes = changes(watch::metadata::<Lease>(&manager, &named).separable().updates);
    let (leases, (changed, mut handed_over)) = (Queue::default(), tokio::sync::mpsc::unbounded_channel());
    let intervals = Intervals { check: settings.check_interval };
    let serving = &serving::Context::new(manager.clone(), &settings.release_name, intervals, leases.clone(), changed);

    let (registries, egress) = (settings.registries.clone(), settings.egress.clone());
    let predictor = Predictor::new(manager.clone(), metrics.clone(), registries, egress.clone(), images.clone());
    let approver = Arc::new(approve::Context::new(manager.clone(), predictor, intervals));
    let options =
        Options { egress, intervals, managed_image: settings.managed_image(), external_only: settings.external_only };
    let publisher = Arc::new(publisher::Context::new(manager.clone(), metrics, options, watches));
    let publish = |key: Key| {
        publisher.note_change(&key.namespace);
        namespaces.add_after(key.namespace, DEBOUNCE);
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
        let streams = upstream::KINDS.map(|kind| changes(track_health(watch(kind), &mut health)));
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
            on_own_thread(async move || publisher::reconcile(&publisher, own).await)
                .await
                .inspect_err(|_| check_again(namespace))
        }
    };
    let approve = |key: Key| {
        let approver = approver.clone();
        async move {
            if !serving.serves(&key.namespace) {
                approver.forget(&key);
                return Ok(Next::OnChange);
            }
            on_own_thread(async move || approve::reconcile(&approver, key).await).await
        }
    };
    let work = async {
        tokio::join!(
            images.run(&manager, "approvedimage", PARALLEL_IMAGES, approve),
            namespaces.run(&manager, "trustee", PARALLEL_NAMESPACES, deliver),
            leases.run(&manager, "lease", PARALLEL_LEASES, |namespace| serving::reconcile(serving, namespace)),
        )
    };
    tokio::select! {
        _ = work => Ok(()),
        _ = async { tokio::join!(feed, follow_upstream) } => anyhow::bail!("the watches ended"),
    }
}

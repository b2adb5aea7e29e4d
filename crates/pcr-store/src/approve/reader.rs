//! Reads images in the background. No reconcile waits for a registry, and an image that is no longer wanted stops.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

use handover_runtime::{
    backoff::Backoff,
    cache::Key,
    egress::Egress,
    lock,
    process::{Manager, Queue},
};
use indicatif::ProgressBar;
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, ResourceExt};
use oci_spec::distribution::Reference;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::{
    logins::Logins,
    plan::{self, Computed, Failure, Plan, Progress},
    snapshot,
};
use crate::{
    api::{ApprovedImage, RejectedLogin},
    boot::{Refusal, event::Digest},
    controller::Settings,
    image::{
        self, Limits,
        cache::LayerCache,
        layout::{self, Layout},
        lockout::Rejections,
        registry::{RegistryArgs, Repository},
        source::{Loader, Source},
    },
    metrics::Metrics,
    status::Reason,
    work::{Own, Place, Places, on_own_thread},
};

/// How many images are read at once beyond the first of each namespace, and in how many namespaces.
const SHARED_PLACES: usize = 3;
const NAMESPACES_AT_ONCE: usize = 32;
/// An image beyond the usual limits may take 256 MiB. A namespace has one read at a time, in so many namespaces.
const LARGE_AT_ONCE: usize = 2;
/// A wait for a place is reported once it lasts this long.
const NOTABLE_WAIT: Duration = Duration::from_secs(5);
/// A mended pull secret, or an image that was pushed late, is noticed within this time.
const LONGEST_RETRY: Duration = Duration::from_secs(60);
/// Each try reads every pull secret, so with many of them it waits longer.
const RETRY_PER_SECRET: Duration = Duration::from_secs(15);
/// A registry may fail differently each time. After so many reports, only one in each period is passed on.
const PROMPT_REPORTS: u32 = 8;
const REPORT_PERIOD: Duration = Duration::from_secs(300);

pub struct Reader {
    manager: Manager,
    metrics: Arc<Metrics>,
    registries: RegistryArgs,
    egress: Egress,
    /// Hears of each reading's progress.
    queue: Queue<Key>,
    loader: Loader,
    rejections: Arc<Rejections>,
    places: Places,
    large_places: Places,
    own_places: Mutex<BTreeMap<Arc<str>, Weak<OwnPlaces>>>,
}

/// Those of one namespace.
#[derive(Default)]
struct OwnPlaces {
    usual: Own,
    large: Own,
}

/// The work on one image, with its retries. Dropping it stops it.
pub struct Reading {
    /// The image's generation and inputs that it is for.
    pub subject: (Option<i64>, Digest),
    progress: Arc<Mutex<Progress>>,
    _task: AbortOnDropHandle<()>,
}

impl Reading {
    pub fn progress(&self) -> Progress {
        lock(&self.progress).clone()
    }
}

/// What one try hands to the next.
#[derive(Clone)]
struct Request {
    /// Without its status.
    image: ApprovedImage,
    inputs: Digest,
    /// The UID of its Namespace, once that is known.
    namespace_uid: Option<String>,
    rejected: Vec<RejectedLogin>,
    /// Whether it has turned out to be beyond the usual limits.
    is_large: bool,
}

impl Reader {
    pub fn new(manager: Manager, metrics: Arc<Metrics>, settings: &Settings, queue: Queue<Key>) -> Self {
        let (mut loader, bytes) = (Loader::new(LayerCache::default()), metrics.layer_bytes.clone());
        loader.on_bytes = Arc::new(move |count| bytes.inc_by(count));
        let (places, own_places) = (Places::new(SHARED_PLACES, NAMESPACES_AT_ONCE), Mutex::default());
        let (large_places, rejections) = (Places::new(0, LARGE_AT_ONCE), Arc::default());
        let (registries, egress) = (settings.registries.clone(), settings.egress.clone());
        Self { manager, metrics, registries, egress, queue, loader, rejections, places, large_places, own_places }
    }

    pub fn start(self: &Arc<Self>, image: &ApprovedImage, inputs: Digest) -> Reading {
        let mut image = image.clone();
        let rejected = image.status.take().unwrap_or_default().rejected_logins;
        let (subject, progress) = ((image.metadata.generation, inputs), Arc::new(Mutex::new(Progress::Started)));
        let request = Request { image, inputs, namespace_uid: None, rejected, is_large: false };
        let run = self.clone().run(request, progress.clone());
        Reading { subject, progress, _task: AbortOnDropHandle::new(tokio::spawn(run.in_current_span())) }
    }

    async fn run(self: Arc<Self>, mut request: Request, progress: Arc<Mutex<Progress>>) {
        let key = Key::of(&request.image.metadata);
        let own = self.own_places(&key.namespace);
        let report = |now: Progress| {
            *lock(&progress) = now;
            self.queue.add(key.clone());
        };
        let secrets = request.image.spec.image_pull_secrets.len().try_into().unwrap_or(u32::MAX);
        let longest = LONGEST_RETRY.max(RETRY_PER_SECRET.saturating_mul(secrets));
        let (mut attempts, mut reports, mut reported_at) = (0, 0, Instant::now());
        loop {
            let (was_large, reader) = (request.is_large, self.clone());
            let place = self.place(&own, was_large, Some(&report).filter(|_| attempts == 0)).await;
            let result;
            (result, request) = on_own_thread(async move || {
                let _place = place;
                (reader.attempt(&mut request).await, request)
            })
            .await;
            if request.is_large != was_large {
                continue;
            }
            attempts += 1;
            let failure = match result {
                Ok(computed) => return report(Progress::Done(computed)),
                Err(failure) => failure.at_attempt(attempts),
            };
            let (wait, now) = (failure.wait, Progress::Failed(failure, request.rejected.clone()));
            let is_due = wait.is_none() || reports < PROMPT_REPORTS || reported_at.elapsed() >= REPORT_PERIOD;
            if is_due && *lock(&progress) != now {
                (reports, reported_at) = (reports + 1, Instant::now());
                report(now);
            }
            let Some(wait) = wait else { return };
            tokio::time::sleep(wait.max(Backoff::quick(longest).delay(attempts))).await;
        }
    }

    fn own_places(&self, namespace: &Arc<str>) -> Arc<OwnPlaces> {
        let mut all = lock(&self.own_places);
        all.retain(|_, own| own.strong_count() > 0);
        let own = all.get(namespace).and_then(Weak::upgrade).unwrap_or_default();
        all.insert(namespace.clone(), Arc::downgrade(&own));
        own
    }

    async fn place(&self, own: &OwnPlaces, is_large: bool, report: Option<&impl Fn(Progress)>) -> Place {
        let (places, own) = if is_large { (&self.large_places, &own.large) } else { (&self.places, &own.usual) };
        let mut take = std::pin::pin!(places.take(own));
        let Some(report) = report else { return take.await };
        if let Ok(place) = tokio::time::timeout(NOTABLE_WAIT, &mut take).await {
            return place;
        }
        report(Progress::Queued);
        let place = take.await;
        report(Progress::Started);
        place
    }

    async fn attempt(&self, request: &mut Request) -> Result<Computed, Failure> {
        let (timer, was_large) = (self.metrics.prediction_seconds.start_timer(), request.is_large);
        let result = match self.layout(request).await {
            Ok(layout) => self.predict(request, layout).await,
            Err(failure) if request.is_large != was_large => {
                timer.stop_and_discard();
                return Err(failure);
            }
            Err(failure) => Err(failure),
        };
        let label = match result.as_ref().map_err(|failure| (failure.wait, failure.why.reason)) {
            Ok(_) => "committed",
            Err((None, _)) => "refused",
            Err((_, Reason::RegistryUnavailable | Reason::RateLimited | Reason::ReadFailed | Reason::Throttled)) => {
                "failed"
            }
            Err(_) => "unavailable",
        };
        self.metrics.predictions.with_label_values(&[label]).inc();
        result
    }

    async fn layout(&self, request: &mut Request) -> Result<Layout, Failure> {
        let (spec, namespace) = (&request.image.spec, request.image.namespace().unwrap_or_default());
        let reference: Reference =
            spec.image.parse().map_err(|error| Refusal(format!("spec.image is no image reference: {error}")))?;
        if request.namespace_uid.is_none() {
            let found = Api::<Namespace>::all(self.manager.client()).get_metadata(&namespace).await;
            request.namespace_uid = found.ok().and_then(|found| found.uid());
        }
        // By UID, as a namespace's name may pass to another tenant. Without that, the image shares with nobody.
        let tenant = request.namespace_uid.clone().or(request.image.uid()).unwrap_or_default();
        let scope = format!("{tenant}/{}", reference.resolve_registry());

        let logins = Logins::read(self.manager.client(), &namespace, &spec.image_pull_secrets, &reference).await?;
        logins.recall(&request.rejected, &self.rejections).await;
        let repository = Repository::new(reference.clone(), logins.to_vec(), &self.registries, &self.egress)?;
        let source = Source::Registry(Box::new(repository.remembering(self.rejections.clone())));
        let limits = if request.is_large { Limits { layers_at_once: 1, ..Limits::LARGEST } } else { Limits::USUAL };
        let tree = self.loader.load(&source, &scope, limits, &ProgressBar::hidden()).await;
        request.is_large |= matches!(tree, Err(image::Error::Large));
        request.rejected = logins.rejected(&self.rejections).await;
        Ok(layout::discover(&tree?, spec.chain.unwrap_or_default())?)
    }

    /// The platforms are read only now, so that an image that waits holds none of them in memory.
    async fn predict(&self, request: &Request, layout: Layout) -> Result<Computed, Failure> {
        let platforms = snapshot::platforms(&self.manager.client(), &request.image).await;
        let platforms = platforms.map_err(|error| snapshot::unreadable(&error))?;
        match plan::plan(&request.image, &platforms) {
            Plan::Predict(job) if job.inputs == request.inputs => {
                Ok(job.compute(layout, &request.image.spec.overrides.clone().unwrap_or_default())?)
            }
            _ => Err(Reason::Computing.because("a platform has changed meanwhile").into()),
        }
    }
}

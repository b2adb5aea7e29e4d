//! Reads images in the background. No reconcile waits for a registry, and an image that is no longer approved is no
//! longer read.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use handover_common::conditions::Because;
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
    plan::{self, Plan},
    progress::{Computed, Failure, Progress},
    snapshot::Snapshot,
};
use crate::{
    api::{ApprovedImage, Reason, RejectedLogin},
    boot::{Refusal, event::Digest, layout::Layout},
    concurrency::{Limiter, Permit, Reservation, WeakMap, on_own_thread},
    metrics::Metrics,
    registry::{
        self, Limits,
        cache::LayerCache,
        client::{RegistryArgs, Repository},
        discover,
        lockout::Rejections,
        source::{Loader, Source},
    },
};

/// How many images are read at once beyond the first of each namespace, and in how many namespaces.
const SHARED_PERMITS: usize = 3;
const NAMESPACES_AT_ONCE: usize = 32;
/// An image beyond the usual limits may take 256 MiB. A namespace has one read at a time, in so many namespaces.
const LARGE_AT_ONCE: usize = 2;
/// A wait for a permit is reported once it lasts this long.
const NOTABLE_WAIT: Duration = Duration::from_secs(5);
/// A corrected pull secret, or an image that was pushed late, is noticed within this time.
const LONGEST_RETRY: Duration = Duration::from_secs(60);
/// Each try reads every pull secret, so with many of them it waits longer.
const RETRY_PER_SECRET: Duration = Duration::from_secs(15);
/// A registry may fail differently each time. After so many reports, only one in each period is passed on.
const PROMPT_REPORTS: u32 = 8;
const REPORT_PERIOD: Duration = Duration::from_secs(300);

pub struct Predictor {
    manager: Manager,
    metrics: Arc<Metrics>,
    registries: RegistryArgs,
    egress: Egress,
    /// Gets an image whenever its task makes progress.
    queue: Queue<Key>,
    loader: Loader,
    rejections: Arc<Rejections>,
    limiter: Limiter,
    large_limiter: Limiter,
    reservations: WeakMap<Reservations>,
}

/// Those of one namespace.
#[derive(Default)]
struct Reservations {
    usual: Reservation,
    large: Reservation,
}

/// The work on one image, with its retries. Dropping it stops it.
pub struct Task {
    /// The image's generation and inputs that it is for.
    pub subject: (Option<i64>, Digest),
    progress: Arc<Mutex<Progress>>,
    _task: AbortOnDropHandle<()>,
}

impl Task {
    pub fn progress(&self) -> Progress {
        lock(&self.progress).clone()
    }
}

/// What one try hands to the next.
#[derive(Clone)]
struct Request {
    /// Without its status.
    image: ApprovedImage,
    /// Its `spec.image`, or why that is no reference.
    reference: Result<Reference, String>,
    inputs: Digest,
    /// The UID of its Namespace, once that is known.
    namespace_uid: Option<String>,
    rejected: Vec<RejectedLogin>,
    /// Whether it has turned out to be beyond the usual limits.
    is_large: bool,
}

impl Predictor {
    /// It adds an image to `queue` whenever its task makes progress.
    pub fn new(
        manager: Manager,
        metrics: Arc<Metrics>,
        registries: RegistryArgs,
        egress: Egress,
        queue: Queue<Key>,
    ) -> Self {
        let (mut loader, bytes) = (Loader::new(LayerCache::default()), metrics.layer_bytes.clone());
        loader.on_bytes = Arc::new(move |count| bytes.inc_by(count));
        let (limiter, reservations) = (Limiter::new(SHARED_PERMITS, NAMESPACES_AT_ONCE), WeakMap::default());
        let (large_limiter, rejections) = (Limiter::new(0, LARGE_AT_ONCE), Arc::default());
        Self { manager, metrics, registries, egress, queue, loader, rejections, limiter, large_limiter, reservations }
    }

    pub fn start(self: &Arc<Self>, image: &ApprovedImage, inputs: Digest) -> Task {
        let mut image = image.clone();
        let rejected = image.status.take().unwrap_or_default().rejected_logins;
        let (subject, progress) = ((image.metadata.generation, inputs), Arc::new(Mutex::new(Progress::Started)));
        // Here on the main thread, since the parser's regex keeps 5 MiB for each thread that has used it.
        let reference =
            image.spec.image.parse().map_err(|error| format!("spec.image is not an image reference: {error}"));
        let request = Request { image, reference, inputs, namespace_uid: None, rejected, is_large: false };
        let run = self.clone().run(request, progress.clone());
        Task { subject, progress, _task: AbortOnDropHandle::new(tokio::spawn(run.in_current_span())) }
    }

    async fn run(self: Arc<Self>, mut request: Request, progress: Arc<Mutex<Progress>>) {
        let key = Key::of(&request.image.metadata);
        let own = self.reservations.get(&key.namespace);
        let report = |now: Progress| {
            *lock(&progress) = now;
            self.queue.add(key.clone());
        };
        let secrets = request.image.spec.image_pull_secrets.len().try_into().unwrap_or(u32::MAX);
        let longest = LONGEST_RETRY.max(RETRY_PER_SECRET.saturating_mul(secrets));
        let (mut attempts, mut reports, mut reported_at) = (0, 0, Instant::now());
        loop {
            let (was_large, predictor) = (request.is_large, self.clone());
            let permit = self.permit(&own, was_large, Some(&report).filter(|_| attempts == 0)).await;
            let result;
            (result, request) = on_own_thread(async move || {
                let _permit = permit;
                (predictor.attempt(&mut request).await, request)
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

    async fn permit(&self, own: &Reservations, is_large: bool, report: Option<&impl Fn(Progress)>) -> Permit {
        let (limiter, own) = if is_large { (&self.large_limiter, &own.large) } else { (&self.limiter, &own.usual) };
        let mut take = std::pin::pin!(limiter.take(own));
        let Some(report) = report else { return take.await };
        if let Ok(permit) = tokio::time::timeout(NOTABLE_WAIT, &mut take).await {
            return permit;
        }
        report(Progress::Queued);
        let permit = take.await;
        report(Progress::Started);
        permit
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
        let reference = request.reference.clone().map_err(Refusal)?;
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
        request.is_large |= matches!(tree, Err(registry::Error::Large));
        request.rejected = logins.rejected(&self.rejections).await;
        Ok(discover::discover(&tree?, spec.chain.unwrap_or_default())?)
    }

    /// The platforms are read only now, so that an image that waits holds none of them in memory.
    async fn predict(&self, request: &Request, layout: Layout) -> Result<Computed, Failure> {
        match plan::plan(&Snapshot::gather(self.manager.client(), &request.image).await) {
            Plan::Predict(job) if job.inputs == request.inputs => {
                Ok(job.compute(layout, &request.image.spec.overrides.clone().unwrap_or_default())?)
            }
            Plan::Unknown(failure) => Err(failure),
            _ => Err(Reason::Computing.because("a platform has changed meanwhile").into()),
        }
    }
}

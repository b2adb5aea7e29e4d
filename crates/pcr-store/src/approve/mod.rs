//! Keeps each ApprovedImage's values in its own status. Images share nothing but the cache of layers.

pub mod plan;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use handover_common::{
    cache::Key,
    conditions,
    finalizer::Edit,
    lock,
    process::{EventType, Next, Shell, backoff},
};
use indicatif::ProgressBar;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Resource};
use oci_spec::distribution::Reference;

use self::plan::{Computed, Job, Plan, Progress, Snapshot};
use crate::{
    api::{ApprovedImage, BootPlatform, COMMITTED, DEFAULT_PLATFORM, FINALIZER},
    boot::{Refusal, event::Digest},
    controller::Error,
    image::{
        self,
        cache::LayerCache,
        credentials::{self, Login},
        layout,
        registry::{RegistryArgs, Repository},
        source::{Loader, Source},
    },
    metrics::Metrics,
    prediction::Prediction,
    status::{self, Reason},
};

/// A mended pull secret, or an image that was pushed late, is noticed within this time.
const LONGEST_RETRY: Duration = Duration::from_secs(60);

/// The reconciler of ApprovedImages.
pub(crate) struct Approver {
    shell: Shell,
    metrics: Arc<Metrics>,
    registries: RegistryArgs,
    loader: Loader,
    /// Our own status writes wake us up, and must not cut a back-off short.
    failures: Mutex<BTreeMap<Key, Failure>>,
}

#[derive(Clone)]
struct Failure {
    /// The image's UID and generation, and the inputs.
    subject: (Option<String>, Option<i64>, Digest),
    error: image::Error,
    attempts: u32,
    retry_at: Option<Instant>,
}

impl Approver {
    pub fn new(shell: Shell, metrics: Arc<Metrics>, registries: RegistryArgs) -> Self {
        let (mut loader, bytes) = (Loader::new(LayerCache::default()), metrics.layer_bytes.clone());
        loader.on_bytes = Arc::new(move |count| bytes.inc_by(count));
        Self { shell, metrics, registries, loader, failures: Mutex::default() }
    }

    pub async fn reconcile(&self, key: Key) -> Result<Next, Error> {
        let api = Api::<ApprovedImage>::namespaced(self.shell.client(), &key.namespace);
        let Some(mut image) = api.get_opt(&key.name).await?.filter(|image| image.metadata.deletion_timestamp.is_none())
        else {
            lock(&self.failures).remove(&key);
            return Ok(Next::OnChange);
        };
        // Values get published as soon as they are stored, so the finalizer comes first.
        if let Some(held) = Edit::default().with(FINALIZER).apply(&api, &image.metadata, crate::NAME).await? {
            image = held;
        }
        let snapshot = self.gather(&key, image).await?;
        let job = match plan::plan(&snapshot) {
            Plan::Predict(job) => job,
            Plan::Keep => return self.settle(&key, &api, &snapshot.image, Progress::Kept).await,
            Plan::Wait(why) => return self.settle(&key, &api, &snapshot.image, Progress::Waiting(why)).await,
        };

        let image = snapshot.image;
        let subject = (image.metadata.uid.clone(), image.metadata.generation, job.inputs);
        let earlier = lock(&self.failures).get(&key).filter(|failure| failure.subject == subject).cloned();
        match &earlier {
            Some(failure) if failure.retry_at.is_none_or(|at| at > Instant::now()) => {
                return self.fail(&api, &image, failure.clone()).await;
            }
            Some(_) => {}
            None => self.report(&api, &image, Progress::Started).await?,
        }
        let result = tokio::select! {
            result = self.compute(&key, &image, &job) => result,
            () = self.shell.stopping() => return Ok(Next::OnChange),
        };

        // That took a while. The result counts only if it is still what is asked for.
        let Some(image) = api.get_opt(&key.name).await? else { return Ok(Next::OnChange) };
        let snapshot = self.gather(&key, image).await?;
        let image = &snapshot.image;
        let still_wanted = (&image.metadata.uid, image.metadata.generation) == (&subject.0, subject.1)
            && image.metadata.deletion_timestamp.is_none()
            && plan::plan(&snapshot) == Plan::Predict(job);
        match result {
            _ if !still_wanted => Ok(Next::After(Duration::ZERO)),
            Ok(computed) => self.settle(&key, &api, image, Progress::Done(computed)).await,
            Err(error) => {
                let attempts = earlier.map_or(1, |failure| failure.attempts.saturating_add(1));
                let retried = !matches!(error, image::Error::Refused(_));
                let retry_at = retried.then(|| Instant::now() + backoff(attempts, LONGEST_RETRY));
                let failure = Failure { subject, error, attempts, retry_at };
                lock(&self.failures).insert(key, failure.clone());
                self.fail(&api, image, failure).await
            }
        }
    }

    async fn gather(&self, key: &Key, image: ApprovedImage) -> Result<Snapshot, Error> {
        let api = Api::<BootPlatform>::namespaced(self.shell.client(), &key.namespace);
        let mut platforms = Vec::new();
        for reference in &image.spec.platform_refs {
            platforms.push((reference.name.clone(), api.get_opt(&reference.name).await?));
        }
        if platforms.is_empty() {
            platforms
                .extend(api.get_opt(DEFAULT_PLATFORM).await?.map(|found| (DEFAULT_PLATFORM.to_owned(), Some(found))));
        }
        Ok(Snapshot { image, platforms })
    }

    async fn compute(&self, key: &Key, image: &ApprovedImage, job: &Job) -> Result<Computed, image::Error> {
        let _timer = self.metrics.prediction_seconds.start_timer();
        let result = self.predict(key, image, job).await;
        let label = match &result {
            Ok(_) => "committed",
            Err(image::Error::Passing(_)) => "failed",
            Err(image::Error::Unavailable(_)) => "unavailable",
            Err(image::Error::Refused(_)) => "refused",
        };
        self.metrics.predictions.with_label_values(&[label]).inc();
        result
    }

    async fn predict(&self, key: &Key, image: &ApprovedImage, job: &Job) -> Result<Computed, image::Error> {
        let reference: Reference =
            image.spec.image.parse().map_err(|error| Refusal(format!("spec.image is no image reference: {error}")))?;
        let logins = self.logins(key, image, &reference).await?;
        let source = Source::Registry(Box::new(Repository::new(reference, logins, &self.registries)?));
        let tree = self.loader.load(&source, &ProgressBar::hidden()).await?;
        let layout = layout::discover(&tree, image.spec.chain.unwrap_or_default())?;
        let overrides = image.spec.overrides.clone().unwrap_or_default();
        let mut predictions = Vec::new();
        for (platform, machine) in &job.machines {
            let on_platform = |why: Refusal| match platform {
                Some(name) => Refusal(format!("on BootPlatform {name}: {why}")),
                None => why,
            };
            predictions
                .extend(Prediction::all(&layout, platform.as_deref(), machine, &overrides).map_err(on_platform)?);
        }
        Ok(Computed { inputs: job.inputs, chain: layout.chain, files: layout.files, predictions })
    }

    async fn logins(
        &self,
        key: &Key,
        image: &ApprovedImage,
        reference: &Reference,
    ) -> Result<Vec<Login>, image::Error> {
        let secrets = Api::<Secret>::namespaced(self.shell.client(), &key.namespace);
        let mut logins = Vec::new();
        for name in image.spec.image_pull_secrets.iter().map(|secret| &secret.name) {
            let unusable = |why: String| image::Error::Unavailable(format!("pull secret {name}: {why}"));
            let secret = secrets.get(name).await.map_err(|error| unusable(handover_common::output::causes(&error)))?;
            let data = secret.data.unwrap_or_default();
            let config = data.get(".dockerconfigjson").or(data.get(".dockercfg"));
            let config = config.ok_or_else(|| unusable("it has no key .dockerconfigjson".to_owned()))?;
            let found = credentials::logins(&config.0, reference.registry(), reference.repository());
            logins.extend(found.map_err(|error| unusable(error.to_string()))?);
        }
        Ok(logins)
    }

    async fn settle(
        &self,
        key: &Key,
        api: &Api<ApprovedImage>,
        image: &ApprovedImage,
        progress: Progress,
    ) -> Result<Next, Error> {
        lock(&self.failures).remove(key);
        self.report(api, image, progress).await?;
        Ok(Next::OnChange)
    }

    async fn fail(&self, api: &Api<ApprovedImage>, image: &ApprovedImage, failure: Failure) -> Result<Next, Error> {
        self.report(api, image, Progress::Failed(failure.error, failure.attempts)).await?;
        Ok(failure.retry_at.map_or(Next::OnChange, |at| Next::After(at.saturating_duration_since(Instant::now()))))
    }

    async fn report(&self, api: &Api<ApprovedImage>, image: &ApprovedImage, progress: Progress) -> Result<(), Error> {
        let status = plan::status(image, progress, Timestamp::now());
        let before = image.status.as_ref().and_then(|status| conditions::find(&status.conditions, COMMITTED));
        let news = (conditions::find(&status.conditions, COMMITTED).cloned())
            .filter(|now| now.reason != Reason::Computing.word() && before.is_none_or(|old| old.reason != now.reason));
        if status::write(api, image, status).await?
            && let Some(news) = news
        {
            let type_ = if news.status == "True" { EventType::Normal } else { EventType::Warning };
            self.shell.event(image.object_ref(&()), type_, &news.reason, &news.message).await;
        }
        Ok(())
    }
}

//! Keeps each ApprovedImage's values in its own status.

mod logins;
pub mod plan;
mod reader;
mod snapshot;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Instant,
};

use handover_common::conditions;
use handover_runtime::{
    cache::Key,
    clock, lock,
    process::{EventType, Manager, Next, Queue},
};
use kube::{Api, Resource};

use self::{
    plan::{Plan, Progress},
    reader::{Reader, Reading},
};
use crate::{
    api::{ApprovedImage, COMMITTED},
    controller::{Error, Settings},
    metrics::Metrics,
    pace::{Backoff, Pace},
    status::Reason,
    writer::{Refusals, Writer},
};

/// The reconciler of ApprovedImages.
pub(crate) struct Approver {
    manager: Manager,
    pace: Pace,
    reader: Arc<Reader>,
    /// Only of the images that have work outstanding.
    memories: Mutex<BTreeMap<Key, Memory>>,
}

#[derive(Default)]
struct Memory {
    uid: Option<String>,
    reading: Option<Reading>,
    refusals: Refusals,
    retry: Backoff,
}

impl Approver {
    /// It adds an image to `queue` when there is news of its reading.
    pub fn new(manager: Manager, metrics: Arc<Metrics>, settings: &Settings, queue: Queue<Key>) -> Self {
        let reader = Arc::new(Reader::new(manager.clone(), metrics, settings, queue));
        Self { manager, pace: Pace::of(settings.check_interval), reader, memories: Mutex::default() }
    }

    /// Stops the reading of an image that another release serves.
    pub fn forget(&self, key: &Key) {
        lock(&self.memories).remove(key);
    }

    pub async fn reconcile(&self, key: Key) -> Result<Next, Error> {
        let api = Api::<ApprovedImage>::namespaced(self.manager.client(), &key.namespace);
        let found = api.get_opt(&key.name).await?.filter(|image| image.metadata.deletion_timestamp.is_none());
        let memory = lock(&self.memories).remove(&key);
        let Some(mut image) = found else { return Ok(Next::OnChange) };
        let uid = image.metadata.uid.clone();
        let mut memory = memory.filter(|it| it.uid == uid).unwrap_or(Memory { uid, ..Memory::default() });

        let began = Instant::now();
        let mut writer = Writer::new(&self.manager, &mut memory.refusals, memory.retry.is_due(began));
        // Values get published as soon as they are stored, so the finalizer comes first.
        let progress = match writer.hold(&mut image).await {
            Ok(()) => self.advance(&image, &mut memory.reading, &mut writer).await,
            Err(why) => Progress::Waiting(why),
        };
        self.report(&image, progress, &mut writer).await;

        let ending = writer.finish();
        memory.retry.note(ending.is_unfinished, began, self.pace);
        let next = memory.retry.due().map_or(Next::OnChange, |at| Next::After(at.saturating_duration_since(began)));
        if memory.reading.is_some() || ending.is_unfinished {
            lock(&self.memories).insert(key, memory);
        }
        ending.error.map_or(Ok(next), Err)
    }

    /// Starts or stops the image's reading, and tells how far it is.
    async fn advance(&self, image: &ApprovedImage, reading: &mut Option<Reading>, writer: &mut Writer<'_>) -> Progress {
        let platforms = match snapshot::platforms(&self.manager.client(), image).await {
            Ok(platforms) => platforms,
            Err(error) => {
                let why = snapshot::unreadable(&error).why;
                writer.note(error);
                return Progress::Waiting(why);
            }
        };
        let earlier = reading.take();
        match plan::plan(image, &platforms) {
            Plan::Keep => Progress::Kept,
            Plan::Wait(why) => Progress::Waiting(why),
            Plan::Predict(job) => match earlier.filter(|it| it.subject == (image.metadata.generation, job.inputs)) {
                Some(earlier) => reading.insert(earlier).progress(),
                None => {
                    *reading = Some(self.reader.start(image, job.inputs));
                    Progress::Started
                }
            },
        }
    }

    async fn report(&self, image: &ApprovedImage, progress: Progress, writer: &mut Writer<'_>) {
        let status = plan::status(image, progress, clock::now());
        let before = image.status.as_ref().and_then(|status| conditions::find(&status.conditions, COMMITTED));
        let Some(now) = conditions::find(&status.conditions, COMMITTED).cloned() else { return };
        let is_news = now.reason != Reason::Computing.word() && before.is_none_or(|old| old.reason != now.reason);
        if writer.store(image, status, &now).await && is_news {
            let type_ = if now.status == "True" { EventType::Normal } else { EventType::Warning };
            self.manager.event(image.object_ref(&()), type_, &now.reason, &now.message).await;
        }
    }
}

//! Kubernetes Events.
//!
//! kube's recorder merges Events of one reason for six minutes whatever they say, which would lose a second
//! rotation. We create each one, and callers publish only when something changed.

use std::{sync::Arc, time::Duration};

use k8s_openapi::{
    api::{core::v1::ObjectReference, events::v1::Event},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
pub use kube::runtime::events::EventType;
use kube::{
    Client, Resource,
    api::{ObjectMeta, PostParams},
    core::Request,
};
use tokio::{
    runtime::Handle,
    sync::{Mutex, Semaphore},
    time::{sleep, timeout},
};
use tokio_util::task::TaskTracker;
use tracing::{info, warn};

use super::{Manager, lost_lease};
use crate::{
    backoff::Backoff,
    calls::{status_code, throttled_for},
    clock,
    output::causes,
};
use handover_common::{one_line, truncate};

const NOTE_LIMIT: usize = 1024;
/// How many Events may wait for another try. Half of the places are kept for Warnings.
const MOST_WAITING: usize = 2000;
/// As long as the apiserver would have kept an Event.
const TRIED_FOR: Duration = Duration::from_secs(3600);
const LONGEST_RETRY: Duration = Duration::from_secs(30);

impl Manager {
    /// Logs an Event and publishes it on `regarding`. If the apiserver is busy or down, it is published later. That
    /// neither fails nor delays a reconcile.
    pub async fn event(&self, regarding: ObjectReference, type_: EventType, reason: &str, note: &str) {
        let name = regarding.name.as_deref().unwrap_or_default();
        let namespace = regarding.namespace.clone().unwrap_or_else(|| "default".to_owned());
        match type_ {
            EventType::Normal => info!(reason, "{note}"),
            EventType::Warning => warn!(reason, "{note}"),
        }
        let now = clock::now();
        let stem = truncate(name, 200).trim_end_matches(['-', '.']);
        let event = Event {
            metadata: ObjectMeta { name: Some(format!("{stem}.{:x}", now.as_nanosecond())), ..ObjectMeta::default() },
            event_time: Some(MicroTime(now)),
            type_: Some(if type_ == EventType::Normal { "Normal" } else { "Warning" }.to_owned()),
            reason: Some(reason.to_owned()),
            action: Some("Reconcile".to_owned()),
            note: Some(truncate(&one_line(note), NOTE_LIMIT).to_owned()),
            reporting_controller: Some(format!("handover.dev/{}", self.0.component.name)),
            reporting_instance: Some(self.0.identity.clone()),
            regarding: Some(regarding),
            ..Event::default()
        };
        if let Err(error) = create(&self.client(), &namespace, &event).await {
            self.0.outbox.keep(namespace, event, error);
        }
    }
}

/// The Events that the apiserver could not take at once.
#[derive(Clone)]
pub(super) struct Outbox {
    client: Client,
    /// Writes without the Lease, which the throttling that held an Event up may have cost us.
    regardless: Client,
    runtime: Handle,
    places: Arc<Semaphore>,
    /// One is sent at a time, so that the end of a pause brings no burst.
    turn: Arc<Mutex<()>>,
    throttled: TaskTracker,
}

impl Outbox {
    pub(super) fn new(client: Client, regardless: Client) -> Self {
        let (runtime, places) = (Handle::current(), Arc::new(Semaphore::new(MOST_WAITING)));
        Self { client, regardless, runtime, places, turn: Arc::default(), throttled: TaskTracker::new() }
    }

    /// Waits until no Event is held up by throttling.
    pub(super) async fn throttled_ones_sent(&self) {
        self.throttled.close();
        self.throttled.wait().await;
    }

    fn keep(&self, namespace: String, event: Event, error: kube::Error) {
        let give_up = |event: &Event, why: &str| warn!(reason = event.reason, error = why, "cannot publish an Event");
        let has_room = event.type_.as_deref() == Some("Warning") || self.places.available_permits() > MOST_WAITING / 2;
        let Some(place) = self.places.clone().try_acquire_owned().ok().filter(|_| has_room && may_pass(&error)) else {
            return give_up(&event, &causes(&error));
        };
        let (outbox, token) = (self.clone(), throttled_for(&error).map(|_| self.throttled.token()));
        self.runtime.spawn(async move {
            let client = if token.is_some() { &outbox.regardless } else { &outbox.client };
            match timeout(TRIED_FOR, Box::pin(outbox.retry(client, &namespace, &event, error))).await {
                Ok(Ok(())) => {}
                Ok(Err(error)) => give_up(&event, &causes(&error)),
                Err(_) => give_up(&event, "the apiserver has not taken it for an hour"),
            }
            drop((place, token));
        });
    }

    async fn retry(&self, client: &Client, namespace: &str, event: &Event, mut error: kube::Error) -> kube::Result<()> {
        for failures in 0.. {
            sleep(throttled_for(&error).unwrap_or_else(|| Backoff::quick(LONGEST_RETRY).delay(failures))).await;
            let _turn = self.turn.lock().await;
            match create(client, namespace, event).await {
                Err(again) if may_pass(&again) => error = again,
                // An earlier try arrived, and its reply was lost.
                Err(kube::Error::Api(status)) if status.is_already_exists() => break,
                result => return result,
            }
        }
        Ok(())
    }
}

/// Whether a later try may succeed.
fn may_pass(error: &kube::Error) -> bool {
    status_code(error).map_or_else(|| !lost_lease(error), |code| code == 429 || code >= 500)
}

/// Unlike `Api::create`, this does not decode the reply, which repeats the Event.
async fn create(client: &Client, namespace: &str, event: &Event) -> kube::Result<()> {
    let body = serde_json::to_vec(event).map_err(kube::Error::SerdeError)?;
    let request = Request::new(Event::url_path(&(), Some(namespace))).create(&PostParams::default(), body);
    client.request_text(request.map_err(kube::Error::BuildRequest)?).await.map(drop)
}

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

use super::{Component, lost_lease};
use crate::{
    backoff::Backoff,
    calls::{status_code, throttled_for},
    clock,
    output::causes,
};
use handover_common::{one_line, truncate};

const NOTE_LIMIT: usize = 1024;
/// How many Events may wait for another try. Half of that is kept for Warnings.
const MOST_WAITING: usize = 2000;
/// As long as the apiserver would have kept an Event.
const TRIED_FOR: Duration = Duration::from_secs(3600);
const LONGEST_RETRY: Duration = Duration::from_secs(30);

/// Publishes Events, and tries again those that the apiserver could not take at once.
#[derive(Clone)]
pub(super) struct Recorder {
    component: Component,
    identity: Arc<str>,
    client: Client,
    /// Writes without the Lease, which the throttling that delayed an Event may have cost us.
    without_lease: Client,
    runtime: Handle,
    capacity: Arc<Semaphore>,
    /// One is sent at a time, so that the end of a pause brings no burst.
    sending: Arc<Mutex<()>>,
    throttled: TaskTracker,
}

impl Recorder {
    pub(super) fn new(component: Component, identity: String, client: Client, without_lease: Client) -> Self {
        let (runtime, capacity) = (Handle::current(), Arc::new(Semaphore::new(MOST_WAITING)));
        let (identity, sending, throttled) = (identity.into(), Arc::default(), TaskTracker::new());
        Self { component, identity, client, without_lease, runtime, capacity, sending, throttled }
    }

    pub(super) async fn publish(&self, regarding: ObjectReference, type_: EventType, reason: &str, note: &str) {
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
            reporting_controller: Some(format!("handover.dev/{}", self.component.name)),
            reporting_instance: Some(self.identity.to_string()),
            regarding: Some(regarding),
            ..Event::default()
        };
        if let Err(error) = create(&self.client, &namespace, &event).await {
            self.retry_later(namespace, event, error);
        }
    }

    /// Waits until no Event is delayed by throttling.
    pub(super) async fn throttled_ones_sent(&self) {
        self.throttled.close();
        self.throttled.wait().await;
    }

    fn retry_later(&self, namespace: String, event: Event, error: kube::Error) {
        let give_up = |event: &Event, why: &str| warn!(reason = event.reason, error = why, "cannot publish an Event");
        let has_room =
            event.type_.as_deref() == Some("Warning") || self.capacity.available_permits() > MOST_WAITING / 2;
        let Some(permit) = self.capacity.clone().try_acquire_owned().ok().filter(|_| has_room && is_transient(&error))
        else {
            return give_up(&event, &causes(&error));
        };
        let (recorder, token) = (self.clone(), throttled_for(&error).map(|_| self.throttled.token()));
        self.runtime.spawn(async move {
            let client = if token.is_some() { &recorder.without_lease } else { &recorder.client };
            match timeout(TRIED_FOR, Box::pin(recorder.retry(client, &namespace, &event, error))).await {
                Ok(Ok(())) => {}
                Ok(Err(error)) => give_up(&event, &causes(&error)),
                Err(_) => give_up(&event, "the apiserver has not taken it for an hour"),
            }
            drop((permit, token));
        });
    }

    async fn retry(&self, client: &Client, namespace: &str, event: &Event, mut error: kube::Error) -> kube::Result<()> {
        for failures in 0.. {
            sleep(throttled_for(&error).unwrap_or_else(|| Backoff::quick(LONGEST_RETRY).delay(failures))).await;
            let _sending = self.sending.lock().await;
            match create(client, namespace, event).await {
                Err(again) if is_transient(&again) => error = again,
                // An earlier try arrived, and its reply was lost.
                Err(kube::Error::Api(status)) if status.is_already_exists() => break,
                result => return result,
            }
        }
        Ok(())
    }
}

/// Whether a later try may succeed.
fn is_transient(error: &kube::Error) -> bool {
    status_code(error).map_or_else(|| !lost_lease(error), |code| code == 429 || code >= 500)
}

/// Unlike `Api::create`, this does not decode the reply, which repeats the Event.
async fn create(client: &Client, namespace: &str, event: &Event) -> kube::Result<()> {
    let body = serde_json::to_vec(event).map_err(kube::Error::SerdeError)?;
    let request = Request::new(Event::url_path(&(), Some(namespace))).create(&PostParams::default(), body);
    client.request_text(request.map_err(kube::Error::BuildRequest)?).await.map(drop)
}

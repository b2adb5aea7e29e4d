//! Kubernetes Events.
//!
//! kube's recorder merges Events of one reason for six minutes whatever they say, which would lose a second
//! rotation. We create each one, and callers publish only when something changed.

use jiff::Timestamp;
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
use tracing::{info, warn};

use super::Shell;
use crate::{
    output::{causes, one_line},
    truncate,
};

const NOTE_LIMIT: usize = 1024;

impl Shell {
    /// Logs an Event and publishes it on `regarding`. A failure is logged too: it never fails a reconcile.
    pub async fn event(&self, regarding: ObjectReference, type_: EventType, reason: &str, note: &str) {
        let name = regarding.name.as_deref().unwrap_or_default();
        let namespace = regarding.namespace.clone().unwrap_or_else(|| "default".to_owned());
        match type_ {
            EventType::Normal => info!(reason, "{note}"),
            EventType::Warning => warn!(reason, "{note}"),
        }
        let now = Timestamp::now();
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
            warn!(reason, error = causes(&error), "cannot publish an Event");
        }
    }
}

/// Unlike `Api::create`, this does not decode the reply, which repeats the Event.
async fn create(client: &Client, namespace: &str, event: &Event) -> kube::Result<()> {
    let body = serde_json::to_vec(event).map_err(kube::Error::SerdeError)?;
    let request = Request::new(Event::url_path(&(), Some(namespace))).create(&PostParams::default(), body);
    client.request_text(request.map_err(kube::Error::BuildRequest)?).await.map(drop)
}

//! Events, for changes that someone should hear of.

use handover_common::conditions::{self, Condition, READY};
use handover_runtime::process::{EventType, Manager};
use k8s_openapi::api::core::v1::ObjectReference;
use tracing::info;

use crate::{api::EXPIRING, cluster::live};

/// Publishes an Event, or only logs it if the namespace is being deleted and takes nothing new.
pub async fn publish(manager: &Manager, regarding: ObjectReference, type_: EventType, reason: &str, note: &str) {
    let namespace = regarding.namespace.as_deref().unwrap_or_default();
    // If that cannot be told, the Event is tried: an apiserver that is busy gets it later.
    if live::is_terminating(&manager.client(), namespace).await.unwrap_or(false) {
        info!(reason, "{note}");
    } else {
        manager.event(regarding, type_, reason, note).await;
    }
}

/// Publishes an Event for a new kind of failure, a recovery, and a credential that nears its end.
pub async fn publish_changes(manager: &Manager, regarding: ObjectReference, before: &[Condition], after: &[Condition]) {
    for new in after {
        let old = conditions::find(before, &new.type_);
        let (type_, reason) = match (new.type_.as_str(), new.status == "True") {
            _ if old.is_some_and(|old| old.reason == new.reason) => continue,
            (READY, false) => (EventType::Warning, new.reason.as_str()),
            (READY, true) if old.is_some_and(|old| old.status != "True") => (EventType::Normal, "Recovered"),
            (EXPIRING, true) => (EventType::Warning, EXPIRING),
            _ => continue,
        };
        publish(manager, regarding.clone(), type_, reason, &new.message).await;
    }
}

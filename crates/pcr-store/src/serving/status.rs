//! The Events on the Lease. Each is sent once for as long as its cause lasts.

use std::sync::Arc;

use handover_runtime::{output::causes, process::EventType};
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Resource, api::ObjectMeta};
use tracing::info;

use super::{Context, LEASE, plan::Step, snapshot::Snapshot};
use crate::api::Reason;

pub async fn served_by_another(context: &Context, snapshot: &Snapshot) {
    if snapshot.was_ours != Some(false) {
        let (rival, release) = (snapshot.holder(), &context.release);
        let note = format!(
            "the release {rival:.300} serves this namespace, so {release} leaves it alone until that one has gone"
        );
        context
            .manager
            .event(snapshot.lease.object_ref(&()), EventType::Warning, &Reason::ServedByAnother.word(), &note)
            .await;
    }
}

pub fn log_takeover(snapshot: &Snapshot, step: Step) {
    if snapshot.was_ours == Some(false) && matches!(step, Step::Keep | Step::Acquire) {
        info!(from = snapshot.holder(), "took the namespace over");
    }
}

pub async fn refused(context: &Context, namespace: &Arc<str>, error: &kube::Error) {
    if context.note_refusal(namespace) {
        let (name, namespace) = (Some(LEASE.to_owned()), Some(namespace.to_string()));
        let lease = Lease { metadata: ObjectMeta { name, namespace, ..ObjectMeta::default() }, spec: None };
        let note = format!("cannot determine which release serves this namespace: {}", causes(error));
        context.manager.event(lease.object_ref(&()), EventType::Warning, &Reason::LeaseRefused.word(), &note).await;
    }
}

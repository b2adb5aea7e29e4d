//! Warns, on one workload of the namespace, when we may not answer.

use handover_runtime::{calls::is_refusal, output::causes, process::EventType};

use super::{Context, snapshot::Snapshot};
use crate::api::EventReason;

pub async fn report(context: &Context<'_>, snapshot: Snapshot, result: &kube::Result<()>) {
    if let (Err(error), Some(workload)) = (result, snapshot.workload)
        && is_refusal(error)
    {
        let note = format!(
            "another release will take over, because this one may not write the Lease to answer it: {}",
            causes(error)
        );
        let reason = format!("{:?}", EventReason::AnswerRefused);
        context.cluster.manager.event(workload, EventType::Warning, &reason, &note).await;
    }
}

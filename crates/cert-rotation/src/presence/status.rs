//! Warns, on one workload of the namespace, when we may not answer.

use handover_runtime::{calls::is_refusal, output::causes, process::EventType};

use super::{Context, snapshot::Snapshot};

pub async fn report(context: &Context<'_>, snapshot: Snapshot, result: &kube::Result<()>) {
    if let (Err(error), Some(workload)) = (result, snapshot.workload)
        && is_refusal(error)
    {
        let note = format!("another release will take over, as we cannot tell it that we run: {}", causes(error));
        context.cluster.manager.event(workload, EventType::Warning, "AnswerRefused", &note).await;
    }
}

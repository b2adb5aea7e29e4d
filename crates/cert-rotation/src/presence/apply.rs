//! Answers a question by removing it. That is safe to repeat, so it has no precondition.

use handover_runtime::{cache::Key, calls::patched_by};
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, api::Patch};
use serde_json::json;

use super::{Context, plan::Plan};
use crate::NAME;

pub async fn apply(context: &Context<'_>, lease: &Key, plan: &Plan) -> kube::Result<()> {
    if plan.answer {
        let api = Api::<Lease>::namespaced(context.cluster.manager.client(), &lease.namespace);
        let answer = json!({"metadata": {"annotations": {&context.question: null}}});
        api.patch(&lease.name, &patched_by(NAME), &Patch::Merge(answer)).await?;
    }
    Ok(())
}

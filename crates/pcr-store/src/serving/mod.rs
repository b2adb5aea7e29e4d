//! The reconciler of the Lease that says which release serves a namespace. Two releases that differ in version or
//! settings would undo each other's writes for ever.
//!
//! It runs when that Lease changes, and when another reconciler first asks about a namespace.

mod apply;
mod context;
mod plan;
mod snapshot;
mod status;

use std::sync::Arc;

use handover_runtime::process::Next;
use kube::{Api, ResourceExt};

use self::{
    plan::{Recovery, Step},
    snapshot::Snapshot,
};

pub use self::{context::Context, snapshot::LEASE};

pub async fn reconcile(context: &Context, namespace: Arc<str>) -> kube::Result<Next> {
    let (api, before) = (Api::namespaced(context.manager.client(), &namespace), context.last_seen(&namespace));
    let settle = async {
        let snapshot = Snapshot::gather(&api, before.as_ref()).await?;
        let step = plan::plan(&snapshot, &context.release);
        if matches!(step, Step::Mark | Step::Wait(_)) {
            context.note(&namespace, false, snapshot.lease.resource_version());
            status::served_by_another(context, &snapshot).await;
        }
        let next = apply::apply(context, &api, &namespace, &snapshot, step).await?;
        status::log_takeover(&snapshot, step);
        Ok(next)
    };
    let error = match settle.await {
        Ok(next) => {
            context.forget_refusal(&namespace);
            return Ok(Next::After(next));
        }
        Err(error) => error,
    };
    match plan::recovery(&error, before.is_some()) {
        Recovery::Retry => return Err(error),
        Recovery::Forget => {
            context.forget(&namespace);
            return Ok(Next::OnChange);
        }
        Recovery::Wait => {}
        Recovery::ServeAndWarn => {
            context.serve_unless_known(&namespace);
            status::refused(context, &namespace, &error).await;
        }
    }
    Ok(Next::After(context.intervals.resync()))
}

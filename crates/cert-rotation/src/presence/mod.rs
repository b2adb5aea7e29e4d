//! Answers another release that asks whether this one still serves a namespace: see [`crate::cluster::releases`].
//!
//! It watches the Lease on which releases ask, in every namespace.

mod apply;
mod context;
mod plan;
mod snapshot;
mod status;

use futures::{StreamExt, future::ready};
use handover_runtime::{cache::Key, lock, process::Next, workload::MetadataOnly};
use k8s_openapi::api::coordination::v1::Lease;
use kube::{ResourceExt, api::ApiResource, runtime::watcher::Config};

pub use self::context::Context;
use self::snapshot::Snapshot;
use crate::cluster::releases::LEASE;

const RECONCILES_AT_ONCE: usize = 16;

/// Starts the watch now. The future feeds the queue and never ends.
pub fn watch(context: &Context<'_>) -> impl Future<Output = ()> {
    let config = Config::default().fields(&format!("metadata.name={LEASE}"));
    let watch = context.cluster.manager.watch::<MetadataOnly>(&ApiResource::erase::<Lease>(&()), &config).optional();
    watch.updates.for_each(|update| {
        let asked_at = |lease: MetadataOnly| lease.annotations().get(&context.question).cloned();
        lock(&context.questions).absorb(update, asked_at).into_iter().for_each(|change| context.queue.add(change.key));
        ready(())
    })
}

/// Reconciles until the process is told to stop.
pub async fn run(context: &Context<'_>) {
    context.queue.run(&context.cluster.manager, "presence", RECONCILES_AT_ONCE, |key| reconcile(context, key)).await;
}

async fn reconcile(context: &Context<'_>, lease: Key) -> kube::Result<Next> {
    let snapshot = Snapshot::take(context, &lease);
    let plan = plan::plan(&snapshot);
    let result = apply::apply(context, &lease, &plan).await;
    status::report(context, snapshot, &result).await;
    result.map(|()| plan.next)
}

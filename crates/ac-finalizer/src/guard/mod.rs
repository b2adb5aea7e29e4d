//! The guard: a finalizer goes on a Secret as soon as a consumer names it, and leaves once the consumer has moved on.
//!
//! It works on a namespace at a time, when the [`Index`] shows a change in its guards, Secrets, consumers, pods or
//! workloads. [`place`] only adds holds, at once and from the caches. [`reconcile`] releases them and reports.

mod apply;
mod context;
mod error;
mod memory;
mod plan;
mod snapshot;
mod status;

use std::{convert::Infallible, mem, sync::Arc};

use handover_runtime::{
    clock, lock,
    process::{Manager, Next},
};

pub use self::{
    apply::plan_live,
    context::Queues,
    plan::{Decision, Origin, PlannedHold, SecretPlan},
};
use self::{
    context::{Context, DEBOUNCE},
    memory::{NamespaceMemory, RECHECK, Requeue},
    snapshot::{Snapshot, poll::poll},
};
use crate::{
    api::GuardReason,
    cluster::{Failure, Index},
    metrics::{Metrics, NamespaceGauges},
};

const NAMESPACES_AT_ONCE: usize = 4;
/// A namespace that waits for a slow webhook counts among these meanwhile.
const RECONCILES_AT_ONCE: usize = 8;
const PLACEMENTS_AT_ONCE: usize = 16;

/// Runs until the process is told to stop.
pub async fn run(manager: &Manager, index: &Index, metrics: &Metrics, queues: &Queues) {
    let (placements, memories, listed) = Default::default();
    let context = &Context { manager, index, metrics, queues, placements, memories, listed };
    let write = |key, is_retry| apply::write_placement(context, key, is_retry);
    // These names are values of the metrics' label `controller`.
    tokio::join!(
        queues.place.run(manager, "guard-place", NAMESPACES_AT_ONCE, async |namespace| place(context, &namespace)),
        queues.write.run(manager, "guard-write", PLACEMENTS_AT_ONCE, |key| write(key, false)),
        queues.rewrite.run(manager, "guard-rewrite", apply::WRITES_AT_ONCE, |key| write(key, true)),
        queues.reconcile.run(manager, "guard-settle", RECONCILES_AT_ONCE, |namespace| reconcile(context, namespace)),
    );
}

fn place(context: &Context<'_>, namespace: &Arc<str>) -> Result<Next, Infallible> {
    let is_wanted = context.index.is_in_use(namespace) && context.index.secrets_failure(namespace).is_none();
    // Nothing is released here, so it is safe to expect a successor.
    let snapshot = is_wanted.then(|| Snapshot { awaits_successor: true, ..context.cached(namespace) });
    let plan = snapshot.map(|snapshot| plan::plan(&snapshot, clock::now())).unwrap_or_default();
    apply::queue_placements(context, namespace, plan);
    Ok(Next::OnChange)
}

async fn reconcile(context: &Context<'_>, namespace: Arc<str>) -> Result<Next, Failure> {
    let Context { index, metrics, .. } = context;
    let mut memory = lock(&context.memories).remove(&namespace).unwrap_or_default();
    let guards_failure = index.guards_failure(&namespace);
    if guards_failure.is_none() {
        lock(&context.listed).remove(&namespace);
    }
    match index.secrets_failure(&namespace) {
        Some(failure) => status::report_unwatched(context, &namespace, &failure, &mut memory).await,
        None if guards_failure.is_none() && !index.is_in_use(&namespace) => {
            metrics.observe_namespace(&namespace, &NamespaceGauges::default());
            return Ok(Next::OnChange);
        }
        None => reconcile_watched(context, &namespace, guards_failure, &mut memory).await,
    }
    let Requeue { after, failure } = mem::take(&mut memory.requeue);
    lock(&context.memories).insert(namespace, memory);
    failure.map_or(Ok(after.map_or(Next::OnChange, |wait| Next::After(wait.max(DEBOUNCE)))), Err)
}

/// `guards_failure` is why the guards' watch is down, if it is.
async fn reconcile_watched(
    context: &Context<'_>,
    namespace: &Arc<str>,
    guards_failure: Option<Failure>,
    memory: &mut NamespaceMemory,
) {
    let cached = context.cached(namespace);
    let is_loading = cached.view.failures().chain(&guards_failure).any(|it| it.reason == GuardReason::Loading);
    memory.unwatched_since = None;
    if is_loading && memory.may_delay_status() {
        return memory.requeue.within(DEBOUNCE);
    }
    let mut snapshot = memory.complete(cached);
    let mut planned = plan::plan(&snapshot, clock::now());
    if poll(context, namespace, &planned, guards_failure.is_some(), memory).await {
        snapshot = memory.complete(context.cached(namespace));
        planned = plan::plan(&snapshot, clock::now());
    }

    memory.releases.follow(&planned);
    let live = apply::release(context, namespace, &planned, memory).await;
    // The live reads may have shown what no watch does.
    if let Some(live) = live.filter(|live| live.view.terminating != memory.terminating || !live.listings.is_empty()) {
        memory.terminating = live.view.terminating;
        memory.listings.extend(live.listings);
        snapshot = memory.complete(snapshot);
        planned = plan::plan(&snapshot, clock::now());
        memory.releases.follow(&planned);
        memory.requeue.within(RECHECK);
    }
    memory.requeue.within(memory.releases.next_due());
    memory.requeue.within(planned.has_timer.then_some(RECHECK));

    if status::account_for_writes(context, namespace, &mut planned, memory) {
        memory.waiting_since.take_if(|_| !is_loading);
        status::report(context, namespace, &snapshot, planned, guards_failure, memory).await;
    }
}

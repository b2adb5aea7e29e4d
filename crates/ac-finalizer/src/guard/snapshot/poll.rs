//! Reads what a plan depends on and no watch shows, at growing intervals.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use handover_runtime::{
    backoff::{Backoff, Retry},
    lock,
};

use crate::{
    cluster::{Failure, live, lookup},
    guard::{context::Context, memory::NamespaceMemory, plan::Plan},
};

const POLL: Backoff = Backoff::new(Duration::from_secs(10), Duration::from_secs(60));

/// Updates the memory if that is due, and returns whether it was. `lists_guards` says that their watch is down.
pub async fn poll(
    context: &Context<'_>,
    namespace: &Arc<str>,
    plan: &Plan,
    lists_guards: bool,
    memory: &mut NamespaceMemory,
) -> bool {
    let client = context.manager.client();
    memory.listings.retain(|lookup, _| plan.lookups.contains(lookup));
    let lists_guards = lists_guards && context.index.is_in_use(namespace);
    let needs_namespace = plan.needs_namespace || memory.terminating;
    if plan.lookups.is_empty() && !needs_namespace && !lists_guards {
        memory.poll = Retry::default();
        return false;
    }
    let is_due = memory.poll.is_due(Instant::now()) || memory.listings.len() < plan.lookups.len();
    if is_due {
        if lists_guards {
            match live::guards(&client, namespace).await {
                Ok(guards) => _ = lock(&context.listed).insert(namespace.clone(), guards),
                Err(error) => memory.requeue.fail(Failure::reading("credentialguards", &error)),
            }
        }
        if needs_namespace {
            match live::is_terminating(&client, namespace).await {
                Ok(terminating) => memory.terminating = terminating,
                Err(error) => memory.requeue.fail(Failure::reading("the namespace", &error)),
            }
        }
        memory.listings = lookup::look_up(&client, namespace, &plan.lookups).await;
        let unanswered = memory.listings.values().filter_map(|listing| listing.as_ref().err());
        let pause = unanswered.chain(&memory.requeue.failure).filter_map(|failure| failure.retry_after).max();
        memory.poll.fail(POLL, Instant::now(), pause);
    }
    memory.requeue.within(memory.poll.left(Instant::now()));
    is_due
}

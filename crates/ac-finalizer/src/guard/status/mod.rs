//! Reports on a namespace: each guard's status, Events and metrics.
//!
//! The report is always of the caches' plan, corrected by what is remembered of live reads and writes. So a reconcile
//! that an unrelated event starts makes no request, and reports the same as the one before.

mod of_guard;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use handover_runtime::{
    backoff::Backoff,
    calls::store_status,
    clock, lock,
    process::{EventType, Manager},
};
use k8s_openapi::api::core::v1::{ObjectReference, Secret};
use kube::{Api, Resource, ResourceExt};

use super::{
    context::{Context, DEBOUNCE},
    error::Error,
    memory::{NamespaceMemory, RECHECK, STATUS_DELAY},
    plan::{Decision, Plan, SecretPlan},
    snapshot::Snapshot,
};
use crate::{
    NAME,
    api::{CredentialGuard, CredentialGuardStatus, GuardReason},
    cluster::Failure,
    events,
    metrics::{self, HoldGauges, NamespaceGauges},
};

/// How many Secrets of a namespace get an Event about a failure that lasts.
const MOST_ANNOUNCED: usize = 10;

const STATUS_FAILED: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(60));

/// Corrects the plan by how its writes went. Returns false if the report should wait for some that are under way.
pub fn account_for_writes(
    context: &Context<'_>,
    namespace: &str,
    plan: &mut Plan,
    memory: &mut NamespaceMemory,
) -> bool {
    let unreleased = memory.releases.correct(plan);
    let lacking = plan.secrets.iter().filter(|(_, planned)| planned.adds).map(|(name, _)| name);
    memory.placing = lacking.map(|name| (name.clone(), *memory.placing.get(name).unwrap_or(&Instant::now()))).collect();
    let overdue = Failure::new(GuardReason::Placing, "some holds are still being written");
    let (placements, mut is_placing) = (lock(&context.placements), false);
    for (name, since) in &memory.placing {
        let failure = placements.get(namespace).and_then(|all| all.get(name)?.attempts.failure.as_ref());
        match failure.or((since.elapsed() >= STATUS_DELAY).then_some(&overdue)) {
            Some(failure) => plan.mark_unplaced(name, failure),
            None => is_placing = true,
        }
    }
    if is_placing || !unreleased.is_empty() {
        memory.requeue.within(DEBOUNCE);
        if memory.may_delay_status() {
            return false;
        }
    }
    unreleased.iter().for_each(|name| plan.mark_unreleased(name, "its release is being written"));
    true
}

/// `unwatched` is why the guards' watch is down, if it is.
pub async fn report(
    context: &Context<'_>,
    namespace: &str,
    snapshot: &Snapshot,
    mut plan: Plan,
    unwatched: Option<Failure>,
    memory: &mut NamespaceMemory,
) {
    memory.requeue.within(memory.expiries.refresh(&context.manager.client(), namespace, &plan).await);
    for failure in memory.expiries.failure.iter().chain(&unwatched) {
        plan.reports.values_mut().for_each(|report| report.failures.push(failure.clone()));
    }
    let first_expiry = memory.expiries.first(&snapshot.guards);
    let gauges = if unwatched.is_some() { unwatched_gauges() } else { gauges(&plan) };
    context.metrics.observe_namespace(namespace, &NamespaceGauges { first_expiry, ..gauges });
    // No change of a watch triggers a namespace that is not in use.
    memory.requeue.within(unwatched.map(|_| STATUS_DELAY));
    warn_of_secrets(context.manager, namespace, snapshot, &plan, &mut memory.announced).await;
    memory.statuses.retain(|name, _| plan.reports.contains_key(name));
    for guard in &snapshot.guards {
        if let Some(status) = of_guard::of(guard, &plan, &memory.expiries, clock::now()) {
            store(context.manager, namespace, guard, status, memory).await;
        }
    }
}

/// Without its Secrets nothing is known of a namespace, so nothing is placed, released or counted there.
pub async fn report_unwatched(context: &Context<'_>, namespace: &str, failure: &Failure, memory: &mut NamespaceMemory) {
    let is_recent = memory.unwatched_since.get_or_insert_with(Instant::now).elapsed() < STATUS_DELAY;
    memory.requeue.within(if is_recent { RECHECK } else { STATUS_DELAY });
    let guards = context.cached(namespace).guards;
    if !is_recent || failure.reason != GuardReason::Loading {
        memory.expiries.is_partial = true;
        let first_expiry = memory.expiries.first(&guards);
        context.metrics.observe_namespace(namespace, &NamespaceGauges { first_expiry, ..unwatched_gauges() });
    }
    for guard in guards.iter().filter(|_| !is_recent) {
        store(context.manager, namespace, guard, of_guard::unwatched(guard, failure, clock::now()), memory).await;
    }
}

fn gauges(plan: &Plan) -> NamespaceGauges {
    let holds = |is_counted: fn(&Decision) -> bool| {
        let entries = plan.secrets.values().flat_map(SecretPlan::entries).filter(|entry| is_counted(&entry.decision));
        let starts = entries.map(|entry| entry.hold.until().map_or(entry.hold.since, |at| at.time.0).as_second());
        HoldGauges { count: metrics::count(starts.clone()), oldest: starts.min() }
    };
    let consumers = plan.reports.values().flat_map(|report| report.consumers.values());
    let unprotected = metrics::count(consumers.flat_map(|consumer| &consumer.unprotected));
    let failures = plan.reports.values().flat_map(|report| &report.failures).chain(plan.unreported.values());
    NamespaceGauges {
        in_use: holds(|decision| *decision == Decision::InUse),
        blocked: holds(|decision| matches!(decision, Decision::Blocked(_))),
        // A consumer that could not be read may name anything.
        unprotected: unprotected.filter(|count| *count > 0 || !plan.is_incomplete),
        failures: metrics::count(failures),
        first_expiry: None,
    }
}

/// Of a namespace whose Secrets or guards cannot be watched.
fn unwatched_gauges() -> NamespaceGauges {
    NamespaceGauges { failures: Some(1), ..NamespaceGauges::default() }
}

/// A failure that no guard's status tells of becomes an Event on its Secret.
async fn warn_of_secrets(
    manager: &Manager,
    namespace: &str,
    snapshot: &Snapshot,
    plan: &Plan,
    announced: &mut BTreeMap<Box<str>, GuardReason>,
) {
    announced.retain(|name, reason| plan.unreported.get(name).is_some_and(|failure| failure.reason == *reason));
    for (name, failure) in &plan.unreported {
        if announced.len() < MOST_ANNOUNCED && announced.insert(name.clone(), failure.reason).is_none() {
            let metadata = snapshot.view.secret(name).map(|secret| secret.precondition()).unwrap_or_default();
            let secret = Secret { metadata, ..Secret::default() }.object_ref(&());
            let regarding = ObjectReference { namespace: Some(namespace.to_owned()), ..secret };
            let reason = format!("{:?}", failure.reason);
            events::publish(manager, regarding, EventType::Warning, &reason, &failure.message).await;
        }
    }
}

/// A status that cannot be stored delays no other, and backs off until its guard changes.
async fn store(
    manager: &Manager,
    namespace: &str,
    guard: &CredentialGuard,
    status: CredentialGuardStatus,
    memory: &mut NamespaceMemory,
) {
    let (name, version) = (guard.name_any(), guard.resource_version());
    let earlier = memory.statuses.remove(&name).filter(|(tried, _)| *tried == version);
    let mut retry = earlier.map(|(_, retry)| retry).unwrap_or_default();
    if retry.is_due(Instant::now()) {
        let before = guard.status.as_ref().map(|status| &*status.conditions).unwrap_or_default();
        let after = status.conditions.clone();
        let api = Api::<CredentialGuard>::namespaced(manager.client(), namespace);
        let mut unstored = None;
        match store_status(&api, guard, status, NAME).await {
            Ok(None) => return,
            // Until the cache shows the new version, another write could only conflict.
            Ok(Some(_)) => events::publish_changes(manager, guard.object_ref(&()), before, &after).await,
            Err(error) => match Error::of(&format!("cannot store the status of CredentialGuard {name}"), &error) {
                Error::Lost => {}
                Error::Failed(failure) | Error::Refused(failure) => unstored = Some(failure),
            },
        }
        retry.fail(STATUS_FAILED, Instant::now(), unstored.as_ref().and_then(|failure| failure.retry_after));
        unstored.into_iter().for_each(|failure| memory.requeue.fail(failure));
    }
    memory.requeue.within(retry.left(Instant::now()));
    memory.statuses.insert(name, (version, retry));
}

//! Finds out, with next to no request to the apiserver, whether a namespace needs more than a test of its Trustee.

use std::time::Instant;

use handover_common::conditions::Because;
use kube::Api;

use super::{
    connection::{Connection, Reachability, Secrets},
    context::{Context, NamespaceState},
};
use crate::{
    api::{Finding, Reason},
    trustee::selftest::{self, Expectation},
    upstream,
};

/// Whether something has changed, or a retry is due.
pub async fn is_due(context: &Context, namespace: &str, state: &mut NamespaceState) -> bool {
    let (intervals, secrets) = (context.options.intervals, Api::namespaced(context.manager.client(), namespace));
    let mut has_changed = context.take_change(namespace);
    has_changed |= state.key_secrets.refresh(&secrets, intervals.check, intervals.secrets()).await;
    let was_unwatched = state.watch_failure.is_some();
    state.watch_failure = watch_failure(context, namespace, state);
    if has_changed || state.is_due(Instant::now()) || state.watch_failure.is_some() != was_unwatched {
        return true;
    }
    match &mut state.connection {
        Some(connection) if !state.are_trustees_unknown => {
            has_unwatched_change(context, connection).await || has_trustee_changed(context, connection).await
        }
        _ => false,
    }
}

/// Why a change in the namespace would go unnoticed, if that has lasted.
fn watch_failure(context: &Context, namespace: &str, state: &mut NamespaceState) -> Option<Finding> {
    let follows_upstream = state.connection.as_ref().is_some_and(Connection::follows_upstream);
    let upstream = context.upstream_watches.get().filter(|_| follows_upstream);
    let watches = || context.watches.iter().chain(upstream.into_iter().flatten());
    let down = watches().find_map(|watch| watch.in_namespace(namespace).error());
    state.unwatched_since = down.as_ref().map(|_| state.unwatched_since.unwrap_or_else(Instant::now));
    let has_lasted = state.unwatched_since?.elapsed() >= context.options.intervals.outage();
    let why = down.filter(|_| has_lasted)?;
    let is_throttled = watches().any(|watch| watch.in_namespace(namespace).is_throttled());
    let reason = if is_throttled { Reason::Throttled } else { Reason::WatchFailed };
    Some(reason.because(format!("a change may go unnoticed for minutes, as a watch is down: {why}")))
}

/// What no watch shows: the end of the wait for a restore, the arrival of upstream's kind, and a change to a Secret.
async fn has_unwatched_change(context: &Context, connection: &mut Connection) -> bool {
    let (now, client, intervals) = (Instant::now(), context.manager.client(), context.options.intervals);
    if connection.restore_ends_at.is_some_and(|at| now >= at) {
        return true;
    }
    if connection.discover_upstream_at.is_some_and(|at| now >= at) {
        connection.discover_upstream_at = Some(now + intervals.discovery());
        if matches!(upstream::served_as(&client, "AttestationKey").await, Ok(Some(_))) {
            return true;
        }
    }
    // A read that has failed is left to the retries, which back off.
    let has_failed = connection.secret_versions.iter().any(|read| read.as_ref().is_err_and(|why| why.is_unknown()));
    if now < connection.read_secrets_at || has_failed {
        return false;
    }
    connection.read_secrets_at = now + intervals.secrets();
    Secrets::read(client, &connection.trustee).await.versions() != connection.secret_versions
}

/// Tests Trustee, and tells whether it answers otherwise than at the last delivery.
async fn has_trustee_changed(context: &Context, connection: &mut Connection) -> bool {
    let Some(kbs) = &connection.kbs else { return false };
    let _lock = context.lock_trustee(kbs).await;
    match (connection.reachability, &mut connection.last) {
        (Reachability::NotAsked, _) => false,
        (Reachability::Silent(_), _) if !connection.probe_retry.is_due(Instant::now()) => false,
        (Reachability::Silent(before), _) => match selftest::run(kbs, &Expectation::blank()).await {
            Err(why) => why.reason != before,
            Ok(_) => {
                connection.reachability = Reachability::Recovering;
                true
            }
        },
        (Reachability::Answered, Some(last)) => {
            let seen = selftest::run(kbs, &last.test.expectation).await;
            last.may_have_restarted |= seen.is_err();
            !seen.is_ok_and(|seen| last.is_confirmed_by(&seen, Instant::now()))
        }
        _ => true,
    }
}

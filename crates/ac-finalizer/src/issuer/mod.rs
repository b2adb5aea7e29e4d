//! The issuer: keeps a working Keystone credential in a Secret, and revokes the ones that it replaces.
//!
//! It watches `ApplicationCredential`s, and the [`Dispatcher`] adds the changes of Secrets and consumers that concern
//! them. A reconcile begins with a live read of the resource, and carries out one planned step after another.
//!
//! The status is the ledger of the credentials. A credential's name and secret are stored before Keystone hears of
//! them, so an attempt that is cut short at any point is finished by the next, and never repeated.

mod apply;
mod cached;
mod concurrency;
mod context;
mod copies;
mod dispatch;
mod error;
mod login;
mod passwords;
mod plan;
mod rate_limit;
mod revoked;
mod snapshot;
mod status;
mod target;
mod usage;

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use futures::StreamExt;
use handover_runtime::{
    cache::Key,
    calls::is_lost_race,
    clock,
    egress::Egress,
    process::{Manager, Next},
};
use jiff::Timestamp;
use kube::runtime::watcher;

pub use self::dispatch::Dispatcher;
use self::{
    cached::{CachedViews, LastSeen},
    context::{Clients, Context},
    dispatch::DEBOUNCE,
    error::{Error, Result},
    plan::Plan,
    rate_limit::RetryCause,
    snapshot::{Snapshot, read},
};
use crate::{
    api::{ApplicationCredential, IssuerReason, Schedule},
    cluster::Index,
    metrics::Metrics,
};

/// A timer runs on the monotonic clock and a deadline is a time of day, so a long wait could end late.
const LONGEST_REQUEUE: Duration = Duration::from_secs(3600);

/// Runs until the process is told to stop.
pub async fn run(
    manager: &Manager,
    index: &Index,
    metrics: &Metrics,
    dispatcher: &Dispatcher,
    test_interval: Duration,
    egress: &Egress,
) {
    let (passwords, limiter) = Default::default();
    let context = Context { manager, index, metrics, dispatcher, test_interval, egress, passwords, limiter };
    // The guard can do without this kind, whose CRD may be missing.
    let updates = manager.watch::<ApplicationCredential>(&(), &watcher::Config::default()).separable().updates;
    tokio::select! {
        () = updates.for_each(async |update| dispatcher.absorb(update)) => {}
        // The limiter bounds the reconciles at once. The queue's own limit would let a dead Keystone use it all up.
        () = dispatcher.queue.run(manager, "issuer", usize::MAX, |key| admit(&context, key)) => {}
    }
}

/// Reconciles the resource, once the rate limiter and the concurrency limiter allow it.
async fn admit(context: &Context<'_>, key: Key) -> Result<Next> {
    let (version, login) = context.dispatcher.seen(&key).unzip();
    if let Some(delay) = delay(context, &key, version) {
        return Ok(Next::After(delay));
    }
    let permits = context.limiter.acquire(context.manager, key.sibling(&login.unwrap_or_default())).await;
    let Some([_for_login, among_all]) = permits else { return Ok(Next::OnChange) };
    // Boxed, so that a resource which only waits for its permits takes little memory.
    Box::pin(async { reconcile(&mut Clients::new(context, &key, among_all)).await }).await
}

async fn reconcile(clients: &mut Clients<'_>) -> Result<Next> {
    let started = clock::now();
    let gathered = read::gather(clients).await.inspect_err(|error| status::report_unread(clients, error));
    let Some(mut snapshot) = gathered? else {
        status::forget(clients);
        return clean_up(clients).await.map(|()| Next::OnChange);
    };
    let before = snapshot.status.conditions.clone();
    let result = loop {
        match plan::plan(&snapshot, clock::now()) {
            Plan::Next(action) => apply::apply(clients, &mut snapshot, *action).await,
            Plan::Finished(result) => break result,
        }
    };
    // A lost race is how preconditions work, and nothing to report.
    let is_stale = |error: &Error| is_lost_race(error) || matches!(error, Error::Overtaken);
    if snapshot.is_gone || result.as_ref().is_err_and(is_stale) {
        return result.map(|()| Next::OnChange);
    }
    let reported = status::report(clients, &mut snapshot, result.as_ref().err(), &before).await;
    match result.and(reported) {
        Err(error) if is_stale(&error) => Err(error),
        Err(error) if error.reason() != IssuerReason::InvalidSpec => {
            schedule_next(clients, snapshot, started, Some(error.reason()));
            Err(error)
        }
        _ => Ok(Next::After(schedule_next(clients, snapshot, started, None))),
    }
}

/// A resource that is gone needs none of its logins, and none of its Secrets.
async fn clean_up(clients: &Clients<'_>) -> Result<()> {
    let key = clients.key;
    let cached = clients.context.index.secrets(&key.namespace);
    apply::release_logins(clients, &plan::unneeded_logins(&cached, &key.name, &BTreeSet::new())).await?;
    for (name, revoked) in read::revoked_by_secret(clients) {
        let secret = clients.secrets.get_opt(&name).await?;
        if let Some(secret) = secret.filter(|secret| plan::has_only_revoked(secret, &key.name, &revoked)) {
            apply::remove_returned(clients, secret).await?;
        }
    }
    Ok(())
}

/// How long the resource can still be left alone, by the caches.
fn delay(Context { index, dispatcher, .. }: &Context<'_>, key: &Key, version: Option<[u8; 32]>) -> Option<Duration> {
    let mut views = CachedViews::new(index, &key.namespace);
    if version.is_some() && views.home().is_loading() {
        return Some(DEBOUNCE);
    }
    let digest = views.digest(&dispatcher.remember(key, |memory| memory.last_seen.clone()));
    dispatcher.remember(key, |memory| memory.rate_limiter.delay(version, &digest, Instant::now()))
}

/// How long nothing needs doing, unless something changes. A deadline that has passed since `started` still counts.
fn schedule_next(
    clients: &mut Clients<'_>,
    snapshot: Snapshot,
    started: Timestamp,
    failure: Option<IssuerReason>,
) -> Duration {
    let (Context { dispatcher, test_interval, .. }, key) = (clients.context, clients.key);
    let (version, is_deleting) = (dispatch::version(&snapshot.resource), snapshot.is_deleting());
    let Snapshot { resource, status, mut locations, evidence, .. } = snapshot;
    let deadline = Schedule::parse(&resource.spec).ok().and_then(|it| status::next_deadline(&status, it, started));
    let until_deadline = deadline.map(|time| time.duration_since(clock::now()).try_into().unwrap_or_default());
    let is_listed = |id: &String| status.published().any(|credential| credential.id == *id);
    let is_unconfirmed = evidence.is_some_and(|evidence| evidence.attempted.iter().any(is_listed));
    let cause = failure.map(RetryCause::Failed).or(is_unconfirmed.then_some(RetryCause::Unconfirmed));
    let next_test = failure.is_none().then_some(*test_interval);

    locations.retain(|id, _| is_listed(id));
    let last_seen = LastSeen { status, is_deleting, locations };
    let digest = clients.views.digest(&last_seen);
    dispatcher.watch(key, last_seen);
    dispatcher.remember(key, |memory| {
        let retry = memory.rate_limiter.finish(version, digest, cause);
        let wait = [until_deadline, retry, next_test].into_iter().flatten().fold(LONGEST_REQUEUE, Duration::min);
        let wait = wait.max(clients.keystone.retry_after());
        memory.rate_limiter.wait_until(Instant::now() + wait);
        wait
    })
}

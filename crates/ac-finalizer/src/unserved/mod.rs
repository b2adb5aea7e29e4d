//! With the issuer off, watches `ApplicationCredential`s and reports those that nobody renews, as after a rollback.

mod apply;
mod plan;
mod snapshot;
mod status;

use std::{sync::Mutex, time::Duration};

use futures::StreamExt;
use handover_runtime::{
    cache::{Cache, Key},
    clock, lock,
    process::{Manager, Next, Queue},
};
use kube::runtime::watcher;

use self::snapshot::Snapshot;
use crate::{api::ApplicationCredential, metrics::Metrics};

/// A timer runs on the monotonic clock and a deadline is a time of day, so a long wait could end late.
const LONGEST_REQUEUE: Duration = Duration::from_secs(3600);

const AT_ONCE: usize = 4;

/// Runs until the process is told to stop.
pub async fn run(manager: &Manager, metrics: &Metrics) {
    let (cache, queue) = (Mutex::new(Cache::default()), Queue::<Key>::default());
    let updates = manager.watch::<ApplicationCredential>(&(), &watcher::Config::default()).optional().updates;
    let absorb = async |update| {
        let changes = lock(&cache).absorb(update, |resource| Some(Snapshot::of(resource)));
        changes.into_iter().for_each(|change| queue.add(change.key));
    };
    tokio::select! {
        () = updates.for_each(absorb) => {}
        () = queue.run(manager, "unserved", AT_ONCE, |key| reconcile(manager, metrics, &cache, key)) => {}
    }
}

async fn reconcile(
    manager: &Manager,
    metrics: &Metrics,
    cache: &Mutex<Cache<Snapshot>>,
    key: Key,
) -> kube::Result<Next> {
    let Some(snapshot) = lock(cache).get(&key).cloned() else {
        metrics.observe_credential(&key, None);
        return Ok(Next::OnChange);
    };
    let now = clock::now();
    let plan = plan::plan(&snapshot, now);
    let written = apply::apply(manager.client(), &key, &snapshot, &plan).await;
    status::report(manager, metrics, &key, &snapshot, &plan, matches!(written, Ok(true))).await;
    let wait = plan.changes_at.and_then(|at| Duration::try_from(at.duration_since(now)).ok());
    written.map(|_| wait.map_or(Next::OnChange, |wait| Next::After(wait.min(LONGEST_REQUEUE))))
}

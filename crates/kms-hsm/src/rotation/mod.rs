//! The reconciler of an `EtcdEncryption`, which takes a cluster from one key to the next. [`mod@plan`] has the rules.
//!
//! It watches the resource, the agents' reports and the apiservers' Leases. No watch shows an apiserver's metrics, so
//! every reconcile also queues the next.

pub mod apply;
mod context;
mod error;
pub mod plan;
mod reason;
mod requeue;
mod snapshot;
pub mod status;

use std::time::Duration;

use handover_runtime::{
    cache::Key as ResourceKey,
    lock,
    process::{Manager, Next, Queue},
};
use kube::ResourceExt;
use tokio::time::{Instant, sleep};

pub(crate) use self::context::Settings;
use self::{
    apply::{Throttled, apply},
    context::{Context, ResourceMemory},
    error::Error,
    plan::{Step, plan, stands_by},
    requeue::Stored,
};
pub use self::{
    reason::Reason,
    snapshot::{Membership, Snapshot},
};
use crate::{
    api::{KeyState, NAME},
    apiserver::clocks,
    cluster::{
        usage::{Usage, UsageCounter},
        watch,
    },
};

/// Changes within this time cause one reconcile. It is also how soon a member that falls silent is noticed.
const DEBOUNCE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE_IF_THROTTLED: Duration = Duration::from_secs(30);

/// Reconciles until the process is told to stop.
pub(crate) async fn run(manager: &Manager, settings: Settings) -> prometheus::Result<()> {
    let (context, queue) = (&Context::new(manager, settings)?, &Queue::default());
    // The resource is queued even if it does not exist, as its absence is reported too.
    queue.add(ResourceKey::new("", NAME));
    let work = async {
        context.reader.probe_until_leading(manager, &context.metrics.reconciles).await;
        queue.run(manager, "rotation", 1, |key| reconcile_and_requeue(context, queue, key)).await;
    };
    tokio::select! {
        () = work => {}
        () = watch::follow(manager, &context.cache) => {}
        () = queue_changes(context, queue) => {}
    }
    Ok(())
}

/// Returns what was stored, if there is a resource and this release serves it.
async fn reconcile(
    context: &Context,
    memory: &mut ResourceMemory,
    usage: &UsageCounter,
    key: &ResourceKey,
) -> Result<Option<Stored>, Error> {
    let client = usage.attach(context.manager.client());
    let found = context.reader.get(client.clone(), &key.name).await?;
    memory.version = found.as_ref().and_then(ResourceExt::resource_version);
    if !context.manager.is_leader() {
        context.metrics.show(None);
        return Ok(None);
    }
    let Some(resource) = found else {
        status::report_no_resource(context, memory);
        return Ok(None);
    };
    if stands_by(snapshot::other_lease(context, memory, &client, &resource).await?) {
        status::report_served_elsewhere(context, memory, &resource).await;
        return Ok(None);
    }

    let cluster = context.cluster_of(&resource, usage);
    let mut snapshot = snapshot::gather(context, &cluster, &resource).await;
    let mut decided = plan(&snapshot, memory.now());
    if let Step::Scrape { canary } = decided.step {
        let scrape = snapshot.scrape.insert(cluster.scrape(canary.then_some(&resource.spec)).await?);
        memory.cluster_ahead = clocks::agree(&mut scrape.servers);
        decided = plan(&snapshot, memory.now());
    }
    if let Err(Throttled(why)) = apply(&cluster, &snapshot, &mut decided).await {
        // A 429 says nothing of the data, so plan again, from the progress so far, as after a throttled read.
        (snapshot.status, snapshot.scrape) = (status::describe(&snapshot, &decided), None);
        (snapshot.membership.gap, snapshot.membership.throttled) = (Some(why), true);
        decided = plan(&snapshot, memory.now());
    }
    let stored = status::report(context, memory, client, &resource, &snapshot, &decided).await?;
    Ok(Some((stored, decided.ready.reason)))
}

async fn reconcile_and_requeue(context: &Context, queue: &Queue<ResourceKey>, key: ResourceKey) -> Result<Next, Error> {
    // No change cuts a `Retry-After` short.
    let quiet_until = lock(&context.memories).get(&key).and_then(|memory| memory.quiet_until);
    if let Some(left) = quiet_until.and_then(|end| end.checked_duration_since(Instant::now())) {
        return Ok(Next::After(left));
    }
    let mut memory = lock(&context.memories).remove(&key).unwrap_or_default();
    memory.seen = Some(lock(&context.cache).digest(&key.name));
    let usage = UsageCounter::default();
    let result = reconcile(context, &mut memory, &usage, &key).await;
    context.metrics.reconciles.count(&result);

    let (stored, Usage { requests, quiet_until }) = (result.as_ref().ok().and_then(Option::as_ref), usage.take());
    let mut pause = memory.requeue.after(stored, requests, context.settings.write_drain, memory.now());
    if let Some(end) = quiet_until {
        pause = end.saturating_duration_since(Instant::now()) + pause.min(LONGEST_PAUSE_IF_THROTTLED);
    }
    // Live data may need a `ReadOnly` key, so its use changes nothing.
    let keys = stored.iter().flat_map(|(status, _)| &status.keys).filter(|key| key.state != KeyState::ReadOnly);
    (memory.watched_keys, memory.quiet_until) = (keys.map(|key| key.url.clone()).collect(), quiet_until);
    lock(&context.memories).insert(key.clone(), memory);
    // The queue's own back-off grows to minutes, in which a key that is needed again would still be called retired.
    result.map(|_| Next::After(pause)).inspect_err(|_| queue.add_after(key, pause))
}

/// Queues each resource for which the watches show a change since its last reconcile began.
async fn queue_changes(context: &Context, queue: &Queue<ResourceKey>) {
    loop {
        sleep(DEBOUNCE).await;
        for (key, memory) in lock(&context.memories).iter_mut() {
            let now = lock(&context.cache).digest(&key.name);
            let ResourceMemory { seen, version, watched_keys, requeue, .. } = memory;
            if seen.take_if(|seen| now.differs_from(seen, version.as_deref(), watched_keys)).is_some() {
                requeue.reset();
                queue.add(key.clone());
            }
        }
    }
}

//! Releases holds, on a plan from live reads alone.
//!
//! Those reads are a dozen requests. So a release that failed backs off, whatever events arrive, and is then preceded
//! by one request that tells whether it would fail again.

use std::{
    collections::BTreeMap,
    future::ready,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use handover_runtime::clock;
use kube::Client;

use super::write::{WRITES_AT_ONCE, Write, write};
use crate::{
    api::GuardReason,
    cluster::{Failure, SecretInfo, live, lookup},
    guard::{
        context::Context,
        error::Error,
        memory::{
            NamespaceMemory,
            releases::{Outcome, Releases},
        },
        plan::{Decision, Plan, SecretPlan, plan},
        snapshot::Snapshot,
    },
};

/// For how long after the live reads new writes are begun. The rest wait for the next reconcile, so that slow admission
/// neither lets the reads grow old nor delays the status.
const WRITE_WINDOW: Duration = Duration::from_secs(5);

type Outcomes = Vec<(Arc<SecretInfo>, Outcome)>;

/// Tries those releases of the `cached` plan that are due. Returns what live reads showed, if any were made.
pub async fn release(
    context: &Context<'_>,
    namespace: &str,
    cached: &Plan,
    memory: &mut NamespaceMemory,
) -> Option<Snapshot> {
    let (open, mut outcomes) = probe(context, namespace, memory.releases.due(cached), &memory.releases).await;
    let mut seen = None;
    if !open.is_empty() {
        let (client, secrets) = (context.manager.client(), context.index.secrets(namespace));
        match plan_live(&client, namespace, secrets, |live| memory.awaits_successor(live)).await {
            Ok((snapshot, live)) => {
                let mut proven = Vec::new();
                for wanted in open {
                    match live.secrets.get(&wanted.secret.name) {
                        Some(planned) if planned.releases => proven.push(planned),
                        planned => outcomes.push((wanted.secret.clone(), denial(wanted, planned, &snapshot))),
                    }
                }
                let written = write_each(context, namespace, proven, Write::Release).await;
                outcomes.extend(written.into_iter().map(|(planned, result)| (planned.secret.clone(), result.into())));
                seen = Some(snapshot);
            }
            Err(error) => {
                let failure = Failure::reading("the namespace or its guards", &error);
                outcomes.extend(open.iter().map(|wanted| (wanted.secret.clone(), Outcome::Unread(failure.clone()))));
            }
        }
    }
    memory.releases.note(outcomes).into_iter().for_each(|failure| memory.requeue.fail(failure));
    seen
}

/// Plans from live reads alone, looking up whatever the first attempt asks about.
pub async fn plan_live(
    client: &Client,
    namespace: &str,
    secrets: Vec<Arc<SecretInfo>>,
    awaits_successor: impl FnOnce(&Snapshot) -> bool,
) -> kube::Result<(Snapshot, Plan)> {
    let mut snapshot = Snapshot::live(client, namespace, secrets).await?;
    snapshot.awaits_successor = awaits_successor(&snapshot);
    let first = plan(&snapshot, clock::now());
    if first.lookups.is_empty() {
        return Ok((snapshot, first));
    }
    snapshot.listings = lookup::look_up(client, namespace, &first.lookups).await;
    let second = plan(&snapshot, clock::now());
    Ok((snapshot, second))
}

/// Returns the releases that are worth live reads, and those that would fail as they did last time.
async fn probe<'p>(
    context: &Context<'_>,
    namespace: &str,
    due: Vec<&'p SecretPlan>,
    releases: &Releases,
) -> (Vec<&'p SecretPlan>, Outcomes) {
    let (mut open, mut failed, mut unwritten, mut listable) = (Vec::new(), Vec::new(), Vec::new(), BTreeMap::new());
    for planned in due {
        match releases.outcome(planned) {
            Some(Outcome::Failed(_) | Outcome::Refused(_)) => unwritten.push(planned),
            Some(outcome @ Outcome::Unread(Failure { unlisted: Some(kind), .. })) => {
                let key = (&kind.group, &kind.plural);
                let can_list = match listable.get(&key) {
                    Some(known) => *known,
                    None => live::can_list(&context.manager.client(), namespace, kind).await,
                };
                listable.insert(key, can_list);
                if can_list { open.push(planned) } else { failed.push((planned.secret.clone(), outcome.clone())) }
            }
            _ => open.push(planned),
        }
    }
    for (planned, result) in write_each(context, namespace, unwritten, Write::DryRun).await {
        match result {
            Ok(()) | Err(Error::Lost) => open.push(planned),
            Err(_) => failed.push((planned.secret.clone(), result.into())),
        }
    }
    (open, failed)
}

/// Tries each Secret that is reached within the window, whatever happens to the others.
async fn write_each<'p>(
    context: &Context<'_>,
    namespace: &str,
    secrets: Vec<&'p SecretPlan>,
    what: Write,
) -> Vec<(&'p SecretPlan, Result<(), Error>)> {
    let began = Instant::now();
    let reached = stream::iter(secrets).take_while(|_| ready(began.elapsed() < WRITE_WINDOW));
    let writes = reached.map(async |planned| (planned, write(context, namespace, planned, what).await));
    writes.buffer_unordered(WRITES_AT_ONCE).collect().await
}

/// Why live reads do not confirm a release that the caches call for.
fn denial(wanted: &SecretPlan, live: Option<&SecretPlan>, snapshot: &Snapshot) -> Outcome {
    let Some(live) = live else { return Outcome::Raced };
    let mut released = wanted.entries.iter().filter(|(_, entry)| entry.decision.is_released());
    let why = |decision: &Decision| if let Decision::Blocked(why) = decision { Some(why.clone()) } else { None };
    let own = released.find_map(|(key, _)| why(&live.entries.get(key)?.decision));
    // The cache has dropped the members of a summary that it takes for released.
    let Some(why) = own.or_else(|| live.entries().find_map(|entry| why(&entry.decision))) else {
        return Outcome::Raced;
    };
    let failure = snapshot.failures().find(|failure| {
        matches!(failure.reason, GuardReason::Forbidden | GuardReason::Throttled | GuardReason::ListFailed)
    });
    failure.cloned().map_or(Outcome::Denied(why), Outcome::Unread)
}

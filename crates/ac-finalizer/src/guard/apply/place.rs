//! Places holds. A namespace is planned as a whole, and each of its Secrets is then written, and retried, by itself.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use handover_runtime::{
    backoff::{Backoff, Retry},
    cache::Key,
    lock,
    process::Next,
};

use super::write::{Write, write};
use crate::{
    cluster::Failure,
    guard::{
        context::{Context, DEBOUNCE},
        error::Error,
        memory::placement::{Attempts, Placement},
        plan::Plan,
    },
};

/// A Secret is exposed meanwhile, so these are shorter than the waits of a release.
const FAILED: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(30));
const REFUSED: Backoff = Backoff::new(Duration::from_secs(6), Duration::from_secs(30));

/// Queues a write for each Secret of the plan that lacks holds.
pub fn queue_placements(context: &Context<'_>, namespace: &Arc<str>, plan: Plan) {
    let mut placements = lock(&context.placements);
    let mut before = placements.remove(namespace).unwrap_or_default();
    for (name, planned) in plan.secrets.into_iter().filter(|(_, planned)| planned.adds) {
        let earlier = before.remove(&name).filter(|earlier| earlier.planned.secret.uid == planned.secret.uid);
        let attempts = earlier.map(|earlier| earlier.attempts).unwrap_or_default();
        let placement = Placement { planned: Arc::new(planned), attempts };
        if placement.is_fresh() {
            context.queues.write.add(Key::new(namespace, &name));
        }
        placements.entry(namespace.clone()).or_default().insert(name, placement);
    }
}

/// `is_retry` tells which of the two queues the key is from.
pub async fn write_placement(context: &Context<'_>, key: Key, is_retry: bool) -> Result<Next, Failure> {
    let ready = with_placement(context, &key, |placement| {
        let Attempts { is_written, retry, .. } = &placement.attempts;
        if is_retry && !retry.is_due(Instant::now()) {
            return Err(Next::After(retry.left(Instant::now())));
        }
        let is_in_its_queue = if placement.is_fresh() { !is_retry } else { is_retry && !is_written };
        is_in_its_queue.then(|| placement.planned.clone()).ok_or(Next::OnChange)
    });
    let planned = match ready.unwrap_or(Err(Next::OnChange)) {
        Ok(planned) => planned,
        Err(next) => return Ok(next),
    };
    let tried = Some(planned.secret.version().into());
    let result = write(context, &key.namespace, &planned, Write::Place).await;
    let (failure, backoff) = match &result {
        Ok(()) | Err(Error::Lost) => (None, FAILED),
        Err(Error::Failed(failure)) => (Some(failure.clone()), FAILED),
        Err(Error::Refused(failure)) => (Some(failure.clone()), REFUSED),
    };
    with_placement(context, &key, |placement| {
        let mut retry = Retry::default();
        if result.is_err() {
            retry = placement.attempts.retry;
            let delay = retry.fail(backoff, Instant::now(), failure.as_ref().and_then(|failure| failure.retry_after));
            context.queues.rewrite.add_after(key.clone(), delay);
            context.queues.reconcile.add_after(key.namespace.clone(), DEBOUNCE);
        }
        placement.attempts = Attempts { tried, is_written: result.is_ok(), failure: failure.clone(), retry };
        // It may have been planned anew meanwhile.
        if placement.is_fresh() {
            context.queues.write.add(key.clone());
        }
    });
    failure.map_or(Ok(Next::OnChange), Err)
}

fn with_placement<T>(context: &Context<'_>, key: &Key, work: impl FnOnce(&mut Placement) -> T) -> Option<T> {
    lock(&context.placements).get_mut(&key.namespace)?.get_mut(&*key.name).map(work)
}

//! Keeps one namespace's work from delaying the process, or another namespace.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, Weak},
};

use handover_runtime::lock;
use tokio::{
    runtime::Handle,
    sync::{OwnedSemaphorePermit, Semaphore},
};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, Span};

/// Runs `work` on a thread of its own, so that whatever it computes, the main thread goes on serving the probes and the
/// Lease. If the result is no longer awaited, the work ends at its next wait.
pub async fn on_own_thread<T: Send + 'static>(work: impl AsyncFnOnce() -> T + Send + 'static) -> T {
    let (runtime, span, stop) = (Handle::current(), Span::current(), CancellationToken::new());
    let _stop_on_drop = stop.clone().drop_guard();
    let run = move || runtime.block_on(stop.run_until_cancelled(Box::pin(work()).instrument(span)));
    match tokio::task::spawn_blocking(run).await {
        Ok(Some(result)) => result,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The process is ending.
        _ => std::future::pending().await,
    }
}

/// One shared value for each key, which lives only while someone uses it.
#[derive(Default)]
pub struct WeakMap<T>(Mutex<BTreeMap<String, Weak<T>>>);

impl<T: Default> WeakMap<T> {
    pub fn get(&self, key: &str) -> Arc<T> {
        let mut all = lock(&self.0);
        all.retain(|_, value| value.strong_count() > 0);
        let value = all.get(key).and_then(Weak::upgrade).unwrap_or_default();
        all.insert(key.to_owned(), Arc::downgrade(&value));
        value
    }
}

/// Limits how much runs at once. Each owner has one permit that no other can take, and competes only for further ones.
pub struct Limiter {
    shared: Arc<Semaphore>,
    owners: Arc<Semaphore>,
}

/// The permit that one owner has to itself.
pub struct Reservation(Arc<Semaphore>);

/// Dropping it frees it.
pub struct Permit {
    _permits: Vec<OwnedSemaphorePermit>,
}

impl Default for Reservation {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(1)))
    }
}

impl Limiter {
    /// This many `shared` permits, in addition to those of up to so many `owners` at once.
    pub fn new(shared: usize, owners: usize) -> Self {
        Self { shared: Arc::new(Semaphore::new(shared)), owners: Arc::new(Semaphore::new(owners)) }
    }

    /// Waits for the owner's own permit or a shared one.
    pub async fn take(&self, own: &Reservation) -> Permit {
        // No semaphore is ever closed.
        let permit = |semaphore: &Arc<Semaphore>| semaphore.clone().acquire_owned();
        let own = async { [permit(&own.0).await, permit(&self.owners).await] };
        tokio::select! {
            biased;
            permits = own => Permit { _permits: permits.into_iter().flatten().collect() },
            shared = permit(&self.shared) => Permit { _permits: shared.into_iter().collect() },
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn an_owner_that_takes_all_it_can_leaves_the_others_their_own() {
        let (limiter, [greedy, second, third]) = (Limiter::new(3, 2), [(); 3].map(|()| Reservation::default()));
        let take = |own| limiter.take(own).now_or_never();
        let mut taken = Vec::from_iter(std::iter::from_fn(|| take(&greedy)));
        assert_eq!(taken.len(), 4);
        let _second = take(&second).unwrap();
        assert!(take(&second).is_none() && take(&third).is_none(), "the total is bounded");
        taken.remove(0);
        assert!(take(&third).is_some());
    }
}

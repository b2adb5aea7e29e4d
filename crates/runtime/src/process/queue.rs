//! The work queue: each key is due at most once, is never worked on twice at a time, and backs off by itself.

use std::{
    error::Error,
    fmt::Display,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use tokio::{sync::Notify, time::Instant};
use tracing::{Instrument, debug, info_span, warn};

use super::{
    Manager, lost_lease,
    schedule::{Next, Outcome, Schedule},
};
use crate::{
    calls::{is_lost_race, is_refusal, throttled_for},
    lock,
    output::causes,
};

/// The keys that need a reconcile. Clones share one queue.
pub struct Queue<K>(Arc<(Mutex<Schedule<K>>, Notify)>);

impl<K> Clone for Queue<K> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<K> Default for Queue<K> {
    fn default() -> Self {
        Self::shared_fairly(|_| Arc::default())
    }
}

impl<K> Queue<K> {
    /// A queue in which the slow or many reconciles of one namespace hold up no other's.
    pub fn shared_fairly(namespace_of: fn(&K) -> Arc<str>) -> Self {
        Self(Arc::new((Mutex::new(Schedule::new(namespace_of)), Notify::new())))
    }
}

impl<K: Ord + Clone + Display> Queue<K> {
    /// Asks for a reconcile now.
    pub fn add(&self, key: K) {
        self.add_after(key, Duration::ZERO);
    }

    /// Asks for a reconcile after `delay`, unless one comes sooner.
    pub fn add_after(&self, key: K, delay: Duration) {
        lock(&self.0.0).add_after(key, Instant::now(), delay);
        self.0.1.notify_one();
    }

    /// Reconciles up to `concurrency` keys at a time, from when this replica is ready and leads until it is told to
    /// stop. Then it finishes those that are running and returns. A namespace with none running may start one more, up to twice
    /// `concurrency`.
    pub async fn run<E, F>(&self, manager: &Manager, controller: &str, concurrency: usize, reconcile: impl Fn(K) -> F)
    where
        E: Error + 'static,
        F: Future<Output = Result<Next, E>>,
    {
        if !manager.wait_until_leading().await {
            return;
        }
        let depth = manager.0.metrics.queue_depth.with_label_values(&[controller]);
        let mut running = FuturesUnordered::new();
        loop {
            let wake = {
                let mut schedule = lock(&self.0.0);
                let now = Instant::now();
                while let Some(key) = schedule.start(now, concurrency) {
                    let span = info_span!("reconcile", controller, object = %key);
                    running.push(self.work(manager, controller, key, &reconcile).instrument(span));
                }
                depth.set(schedule.depth(now).try_into().unwrap_or(i64::MAX));
                schedule.next_timer()
            };
            tokio::select! {
                biased;
                () = manager.stopping() => break,
                Some(()) = running.next() => {}
                () = self.0.1.notified() => {}
                () = tokio::time::sleep_until(wake.unwrap_or_else(Instant::now)), if wake.is_some() => {}
            }
        }
        running.collect::<()>().await;
    }

    async fn work<E, F>(&self, manager: &Manager, controller: &str, key: K, reconcile: &impl Fn(K) -> F)
    where
        E: Error + 'static,
        F: Future<Output = Result<Next, E>>,
    {
        let metrics = &manager.0.metrics;
        let timer = metrics.reconcile_seconds.with_label_values(&[controller]).start_timer();
        let result = reconcile(key.clone()).await;
        timer.observe_duration();
        let label = match &result {
            Ok(_) => "success",
            // Losing a race is how preconditions work; it is no fault.
            Err(error) if is_lost_race(error) => {
                debug!("the object changed meanwhile; trying again");
                "conflict"
            }
            Err(error) if lost_lease(error) => {
                debug!("this replica no longer leads; the next leader takes it up");
                "conflict"
            }
            Err(error) => {
                warn!(error = causes(error), "the reconcile failed; trying again");
                "error"
            }
        };
        metrics.reconciles.with_label_values(&[controller, label]).inc();
        let outcome = match result {
            Ok(next) => Outcome::Done(next),
            Err(error) if is_refusal(&error) => Outcome::Refused,
            Err(error) => throttled_for(&error).map_or(Outcome::Failed, Outcome::Throttled),
        };
        lock(&self.0.0).finish(key, outcome, Instant::now());
    }
}

//! The work queue: each key is due at most once, is never worked on twice at a time, and backs off by itself.

use std::{
    collections::{BTreeMap, BTreeSet},
    error::Error,
    fmt::Display,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use tokio::{sync::Notify, time::Instant};
use tracing::{Instrument, debug, info_span, warn};

use super::{Shell, lost_lease};
use crate::{
    calls::is_refusal,
    lock,
    output::{causes, chain},
};

const FIRST_RETRY: Duration = Duration::from_millis(200);
const LONGEST_RETRY: Duration = Duration::from_secs(300);
/// A wait or a refusal seldom ends within a second, so it skips this many steps of the back-off and starts at 3.2 s.
const SKIPPED_STEPS: u32 = 4;
/// Timers run on the monotonic clock but often stand for a time of day, so none is trusted for longer.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

/// The wait after `failures` earlier failures: it doubles from 200 ms up to `longest`, less up to a half at random.
pub fn backoff(failures: u32, longest: Duration) -> Duration {
    FIRST_RETRY.saturating_mul(2u32.saturating_pow(failures)).min(longest).mul_f64(1.0 - fastrand::f64() / 2.0)
}

/// When to look at an object again, if nothing changes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Next {
    /// Only on a change.
    OnChange,
    /// After this long, or an hour if that is sooner.
    After(Duration),
    /// After about 3 s, and twice as long each time that this is the answer, up to this long.
    Waiting(Duration),
}

/// How a reconcile ended.
#[derive(Debug, Clone, Copy)]
enum Outcome {
    Done(Next),
    Failed,
    Refused,
}

/// The keys that need a reconcile. Clones share one queue.
pub struct Queue<K>(Arc<(Mutex<Schedule<K>>, Notify)>);

impl<K> Clone for Queue<K> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<K> Default for Queue<K> {
    fn default() -> Self {
        Self(Arc::new((Mutex::new(Schedule::new()), Notify::new())))
    }
}

impl<K: Ord + Clone + Display> Queue<K> {
    /// Asks for a reconcile now.
    pub fn add(&self, key: K) {
        self.add_after(key, Duration::ZERO);
    }

    /// Asks for a reconcile after `delay`, unless one comes sooner.
    pub fn add_after(&self, key: K, delay: Duration) {
        lock(&self.0.0).add(key, Instant::now() + delay.min(LONGEST_WAIT));
        self.0.1.notify_one();
    }

    /// Reconciles up to `concurrency` keys at a time, from when this replica is ready and leads until it is told to
    /// stop. Then it finishes those in hand and returns.
    pub async fn run<E, F>(&self, shell: &Shell, controller: &str, concurrency: usize, reconcile: impl Fn(K) -> F)
    where
        E: Error + 'static,
        F: Future<Output = Result<Next, E>>,
    {
        if !shell.take_charge().await {
            return;
        }
        let depth = shell.0.metrics.queue_depth.with_label_values(&[controller]);
        let mut running = FuturesUnordered::new();
        loop {
            let wake = {
                let mut schedule = lock(&self.0.0);
                let now = Instant::now();
                while let Some(key) = (running.len() < concurrency).then(|| schedule.start(now)).flatten() {
                    let span = info_span!("reconcile", controller, object = %key);
                    running.push(self.work(shell, controller, key, &reconcile).instrument(span));
                }
                depth.set(schedule.depth(now).try_into().unwrap_or(i64::MAX));
                schedule.next_timer()
            };
            tokio::select! {
                biased;
                () = shell.stopping() => break,
                Some(()) = running.next() => {}
                () = self.0.1.notified() => {}
                () = tokio::time::sleep_until(wake.unwrap_or_else(Instant::now)), if wake.is_some() => {}
            }
        }
        running.collect::<()>().await;
    }

    async fn work<E, F>(&self, shell: &Shell, controller: &str, key: K, reconcile: &impl Fn(K) -> F)
    where
        E: Error + 'static,
        F: Future<Output = Result<Next, E>>,
    {
        let metrics = &shell.0.metrics;
        let timer = metrics.reconcile_seconds.with_label_values(&[controller]).start_timer();
        let result = reconcile(key.clone()).await;
        timer.observe_duration();
        let label = match &result {
            Ok(_) => "success",
            // Losing a race is how preconditions work; it is no fault.
            Err(error) if is_conflict(error) => {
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
            Err(_) => Outcome::Failed,
        };
        lock(&self.0.0).finish(key, outcome, Instant::now());
    }
}

fn is_conflict(error: &(dyn Error + 'static)) -> bool {
    chain(error).any(|cause| matches!(cause.downcast_ref(), Some(kube::Error::Api(status)) if status.is_conflict()))
}

/// The queue's bookkeeping, with time as an argument.
struct Schedule<K> {
    /// When each waiting key is due.
    due: BTreeMap<K, Instant>,
    /// The waiting keys that were not yet due when last looked at, and those that were, both in order.
    timers: BTreeSet<(Instant, K)>,
    ready: BTreeSet<(Instant, K)>,
    /// The keys in hand, and when they were asked for again meanwhile.
    running: BTreeMap<K, Option<Instant>>,
    failures: BTreeMap<K, u32>,
}

impl<K> Schedule<K> {
    fn new() -> Self {
        let (timers, ready) = (BTreeSet::new(), BTreeSet::new());
        Self { due: BTreeMap::new(), timers, ready, running: BTreeMap::new(), failures: BTreeMap::new() }
    }
}

impl<K: Ord + Clone> Schedule<K> {
    fn add(&mut self, key: K, at: Instant) {
        if let Some(again) = self.running.get_mut(&key) {
            *again = Some(again.map_or(at, |earlier| earlier.min(at)));
            return;
        }
        if self.due.get(&key).is_some_and(|earlier| *earlier <= at) {
            return;
        }
        if let Some(later) = self.due.insert(key.clone(), at) {
            let entry = (later, key.clone());
            self.timers.remove(&entry);
            self.ready.remove(&entry);
        }
        self.timers.insert((at, key));
    }

    fn depth(&mut self, now: Instant) -> usize {
        while self.timers.first().is_some_and(|(at, _)| *at <= now) {
            self.ready.extend(self.timers.pop_first());
        }
        self.ready.len()
    }

    fn start(&mut self, now: Instant) -> Option<K> {
        self.depth(now);
        let (_, key) = self.ready.pop_first()?;
        self.due.remove(&key);
        self.running.insert(key.clone(), None);
        Some(key)
    }

    fn finish(&mut self, key: K, outcome: Outcome, now: Instant) {
        let failures = self.failures.remove(&key).unwrap_or(0);
        if let Some(again) = self.running.remove(&key).flatten() {
            self.add(key.clone(), again);
        }
        let (step, longest) = match outcome {
            Outcome::Done(Next::OnChange) => return,
            Outcome::Done(Next::After(delay)) => return self.add(key, now + delay.min(LONGEST_WAIT)),
            Outcome::Done(Next::Waiting(longest)) => (failures.max(SKIPPED_STEPS), longest.min(LONGEST_WAIT)),
            Outcome::Refused => (failures.max(SKIPPED_STEPS), LONGEST_RETRY),
            Outcome::Failed => (failures, LONGEST_RETRY),
        };
        self.failures.insert(key.clone(), step.saturating_add(1));
        self.add(key, now + backoff(step, longest));
    }

    fn next_timer(&self) -> Option<Instant> {
        self.timers.first().map(|(at, _)| *at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    #[test]
    fn a_key_is_due_once_at_its_earliest_time() {
        let (mut schedule, now) = (Schedule::new(), Instant::now());
        for delay in [2, 1, 3] {
            schedule.add("a", now + MINUTE * delay);
        }
        assert_eq!((schedule.start(now), schedule.next_timer()), (None, Some(now + MINUTE)));
        assert_eq!(schedule.start(now + MINUTE * 9), Some("a"));
        schedule.finish("a", Outcome::Done(Next::OnChange), now);
        assert_eq!(schedule.start(now + MINUTE * 9), None);
    }

    #[test]
    fn a_change_during_a_reconcile_gets_another_after_it() {
        let (mut schedule, now) = (Schedule::new(), Instant::now());
        schedule.add("a", now);
        schedule.start(now);
        schedule.add("a", now);
        assert_eq!(schedule.start(now), None);
        schedule.finish("a", Outcome::Done(Next::After(MINUTE)), now);
        assert_eq!(schedule.start(now), Some("a"));
    }

    #[test]
    fn each_key_backs_off_alone_and_a_success_resets_it() {
        let (mut schedule, now) = (Schedule::new(), Instant::now());
        let mut wait_after = |key, next| {
            schedule.add(key, now);
            assert_eq!(schedule.start(now), Some(key));
            schedule.finish(key, next, now);
            schedule.due.get(key).map(|at| *at - now)
        };
        let waits: Vec<_> = (0..40).map(|_| wait_after("a", Outcome::Failed).unwrap()).collect();
        assert!(waits[0] <= FIRST_RETRY && waits[4] >= FIRST_RETRY * 8);
        assert!((LONGEST_RETRY / 2..=LONGEST_RETRY).contains(&waits[39]));
        assert!(wait_after("b", Outcome::Failed).unwrap() <= FIRST_RETRY);
        assert_eq!(wait_after("a", Outcome::Done(Next::OnChange)), None);
        assert!(wait_after("a", Outcome::Failed).unwrap() <= FIRST_RETRY);
    }

    #[test]
    fn a_wait_or_a_refusal_is_tried_few_times_even_in_its_first_minute() {
        for outcome in [Outcome::Refused, Outcome::Done(Next::Waiting(MINUTE * 5))] {
            let (mut schedule, start) = (Schedule::new(), Instant::now());
            schedule.add("a", start);
            let mut tries = 0;
            while let Some(now) = schedule.next_timer().filter(|at| *at < start + MINUTE) {
                schedule.start(now).unwrap();
                schedule.finish("a", outcome, now);
                tries += 1;
            }
            assert!((5..=6).contains(&tries), "{tries} tries after {outcome:?}");
        }
    }
}

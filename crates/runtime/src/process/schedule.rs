//! The work queue's bookkeeping, with time as an argument.
//!
//! kube's `scheduler` is not used. It sends even a key that is due through a timer, which we measured at 2 ms, on a
//! change that takes 9 ms in all. It also has one queue for all namespaces, and does not tell how many keys wait.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;

use crate::backoff::{Backoff, SKIPPED_STEPS};

const LONGEST_RETRY: Duration = Duration::from_secs(300);
/// Added to the pause that the apiserver asks for, so that the keys do not all come back at its end.
const LONGEST_RETRY_IF_THROTTLED: Duration = Duration::from_secs(15);
/// Timers run on the monotonic clock but often stand for a time of day, so none is trusted for longer.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

/// When to reconcile an object again, if nothing changes first.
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
pub(super) enum Outcome {
    Done(Next),
    Failed,
    Refused,
    /// The apiserver asks for this pause.
    Throttled(Duration),
}

pub(super) struct Schedule<K> {
    namespace_of: fn(&K) -> Arc<str>,
    /// When each waiting key is due.
    due: BTreeMap<K, Instant>,
    /// The waiting keys that were not yet due when last checked, in order.
    timers: BTreeSet<(Instant, K)>,
    /// Those that were, by namespace.
    ready: BTreeMap<Arc<str>, BTreeSet<(Instant, K)>>,
    /// The namespaces in `ready`, in the order of their turns.
    turns: VecDeque<Arc<str>>,
    /// The keys being reconciled, and when they were asked for again meanwhile.
    running: BTreeMap<K, Option<Instant>>,
    /// The steps of back-off so far, for waits and for failures. A long wait must not put off the retry of a failure.
    steps: BTreeMap<K, (u32, u32)>,
}

impl<K> Schedule<K> {
    pub(super) fn new(namespace_of: fn(&K) -> Arc<str>) -> Self {
        let (due, timers, ready, turns, running, steps) = Default::default();
        Self { namespace_of, due, timers, ready, turns, running, steps }
    }
}

impl<K: Ord + Clone> Schedule<K> {
    pub(super) fn add_after(&mut self, key: K, now: Instant, delay: Duration) {
        self.add(key, now + delay.min(LONGEST_WAIT));
    }

    fn add(&mut self, key: K, at: Instant) {
        if let Some(again) = self.running.get_mut(&key) {
            *again = Some(again.map_or(at, |earlier| earlier.min(at)));
            return;
        }
        let known = self.due.get(&key).copied();
        // A key that is not among the timers is due already.
        if known.is_some_and(|known| known <= at || !self.timers.remove(&(known, key.clone()))) {
            return;
        }
        self.due.insert(key.clone(), at);
        self.timers.insert((at, key));
    }

    /// How many keys are due and not running.
    pub(super) fn depth(&mut self, now: Instant) -> usize {
        for (at, key) in std::iter::from_fn(|| {
            self.timers.first().is_some_and(|(at, _)| *at <= now).then(|| self.timers.pop_first()).flatten()
        }) {
            let keys = self.ready.entry((self.namespace_of)(&key)).or_insert_with_key(|namespace| {
                self.turns.push_back(namespace.clone());
                BTreeSet::new()
            });
            keys.insert((at, key));
        }
        self.due.len() - self.timers.len()
    }

    /// The next key to work on. Namespaces take turns, and one with nothing running need not wait for the others.
    pub(super) fn start(&mut self, now: Instant, concurrency: usize) -> Option<K> {
        if self.depth(now) == 0 || self.running.len() >= concurrency.saturating_mul(2) {
            return None;
        }
        let busy: BTreeSet<Arc<str>> = self.running.keys().map(self.namespace_of).collect();
        let idle = self.turns.iter().position(|namespace| !busy.contains(namespace));
        let namespace = self.turns.remove(idle.or((self.running.len() < concurrency).then_some(0))?)?;
        let mut keys = self.ready.remove(&namespace)?;
        let (_, key) = keys.pop_first()?;
        if !keys.is_empty() {
            self.ready.insert(namespace.clone(), keys);
            self.turns.push_back(namespace);
        }
        self.due.remove(&key);
        self.running.insert(key.clone(), None);
        Some(key)
    }

    pub(super) fn finish(&mut self, key: K, outcome: Outcome, now: Instant) {
        let (waits, failures) = self.steps.remove(&key).unwrap_or_default();
        if let Some(again) = self.running.remove(&key).flatten() {
            self.add(key.clone(), again);
        }
        let (step, longest) = match outcome {
            Outcome::Done(Next::OnChange) => return,
            Outcome::Done(Next::After(delay)) => return self.add_after(key, now, delay),
            Outcome::Done(Next::Waiting(longest)) => (waits.max(SKIPPED_STEPS), longest.min(LONGEST_WAIT)),
            Outcome::Refused => (failures.max(SKIPPED_STEPS), LONGEST_RETRY),
            Outcome::Failed => (failures, LONGEST_RETRY),
            Outcome::Throttled(_) => (failures, LONGEST_RETRY_IF_THROTTLED),
        };
        let next = step.saturating_add(1);
        self.steps.insert(key.clone(), if matches!(outcome, Outcome::Done(_)) { (next, 0) } else { (waits, next) });
        let pause = if let Outcome::Throttled(pause) = outcome { pause } else { Duration::ZERO };
        self.add(key, now + pause + Backoff::quick(longest).delay(step));
    }

    pub(super) fn next_timer(&self) -> Option<Instant> {
        self.timers.first().map(|(at, _)| *at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backoff::FIRST_RETRY;

    const MINUTE: Duration = Duration::from_secs(60);

    /// A key's first letter is its namespace.
    fn schedule() -> Schedule<&'static str> {
        Schedule::new(|key| key[..1].into())
    }

    #[test]
    fn a_namespace_whose_reconciles_hang_holds_up_no_other() {
        let (mut schedule, now) = (schedule(), Instant::now());
        ["a1", "a2", "a3", "a4"].into_iter().for_each(|key| schedule.add(key, now));
        let start_all = |schedule: &mut Schedule<_>| std::iter::from_fn(|| schedule.start(now, 2)).collect::<Vec<_>>();
        assert_eq!(start_all(&mut schedule), ["a1", "a2"]);
        ["b1", "b2", "c1", "d1"].into_iter().for_each(|key| schedule.add(key, now));
        assert_eq!((start_all(&mut schedule), schedule.depth(now)), (vec!["b1", "c1"], 4));
        for (finished, started) in [("b1", vec!["d1"]), ("c1", vec!["b2"]), ("d1", vec![]), ("b2", vec![])] {
            schedule.finish(finished, Outcome::Done(Next::OnChange), now);
            assert_eq!(start_all(&mut schedule), started, "after {finished}");
        }
        schedule.finish("a1", Outcome::Done(Next::OnChange), now);
        assert_eq!(start_all(&mut schedule), ["a3"]);
    }

    #[test]
    fn a_key_is_due_once_at_its_earliest_time() {
        let (mut schedule, now) = (schedule(), Instant::now());
        for delay in [2, 1, 3] {
            schedule.add("a", now + MINUTE * delay);
        }
        assert_eq!((schedule.start(now, 1), schedule.next_timer()), (None, Some(now + MINUTE)));
        assert_eq!(schedule.start(now + MINUTE * 9, 1), Some("a"));
        schedule.finish("a", Outcome::Done(Next::OnChange), now);
        assert_eq!(schedule.start(now + MINUTE * 9, 1), None);
    }

    #[test]
    fn a_change_during_a_reconcile_gets_another_after_it() {
        let (mut schedule, now) = (schedule(), Instant::now());
        schedule.add("a", now);
        schedule.start(now, 1);
        schedule.add("a", now);
        assert_eq!(schedule.start(now, 1), None);
        schedule.finish("a", Outcome::Done(Next::After(MINUTE)), now);
        assert_eq!(schedule.start(now, 1), Some("a"));
    }

    #[test]
    fn each_key_backs_off_alone_and_a_success_resets_it() {
        let (mut schedule, now) = (schedule(), Instant::now());
        let mut wait_after = |key, next| {
            schedule.add(key, now);
            assert_eq!(schedule.start(now, 1), Some(key));
            schedule.finish(key, next, now);
            schedule.due.get(key).map(|at| *at - now)
        };
        let waits: Vec<_> = (0..40).map(|_| wait_after("a", Outcome::Failed).unwrap()).collect();
        assert!(waits[0] <= FIRST_RETRY && waits[4] >= FIRST_RETRY * 8);
        assert!((LONGEST_RETRY / 2..=LONGEST_RETRY).contains(&waits[39]));
        assert!(wait_after("b", Outcome::Failed).unwrap() <= FIRST_RETRY);
        (0..10).for_each(|_| _ = wait_after("b", Outcome::Done(Next::Waiting(LONGEST_RETRY))));
        assert!(wait_after("b", Outcome::Failed).unwrap() <= FIRST_RETRY);
        assert_eq!(wait_after("a", Outcome::Done(Next::OnChange)), None);
        assert!(wait_after("a", Outcome::Failed).unwrap() <= FIRST_RETRY);
    }

    #[test]
    fn a_throttled_key_comes_back_soon_after_the_pause_and_not_before() {
        let (mut schedule, mut now) = (schedule(), Instant::now());
        schedule.add("a", now);
        for _ in 0..20 {
            schedule.start(now, 1).unwrap();
            schedule.finish("a", Outcome::Throttled(MINUTE), now);
            let wait = schedule.next_timer().unwrap() - now;
            assert!((MINUTE..=MINUTE + LONGEST_RETRY_IF_THROTTLED).contains(&wait), "{wait:?}");
            now += wait;
        }
    }

    #[test]
    fn a_wait_or_a_refusal_is_tried_few_times_even_in_its_first_minute() {
        for outcome in [Outcome::Refused, Outcome::Done(Next::Waiting(MINUTE * 5))] {
            let (mut schedule, start) = (schedule(), Instant::now());
            schedule.add("a", start);
            let mut tries = 0;
            while let Some(now) = schedule.next_timer().filter(|at| *at < start + MINUTE) {
                schedule.start(now, 1).unwrap();
                schedule.finish("a", outcome, now);
                tries += 1;
            }
            assert!((5..=6).contains(&tries), "{tries} tries after {outcome:?}");
        }
    }
}

//! How long to wait before the next try, and when that try is due.

use std::time::{Duration, Instant};

pub(crate) const FIRST_RETRY: Duration = Duration::from_millis(200);
/// A wait or a refusal seldom ends within a second, so it skips this many doublings and starts at 3.2 s.
pub(crate) const SKIPPED_STEPS: u32 = 4;

/// Delays that double from a first to a longest. Each is cut by up to a half at random, so that retries spread out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
}

impl Backoff {
    /// From `first` up to `longest`.
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest }
    }

    /// From 200 ms, for a failure that may pass at once.
    pub const fn quick(longest: Duration) -> Self {
        Self::new(FIRST_RETRY, longest)
    }

    /// From 3.2 s, for a wait or a refusal.
    pub const fn slow(longest: Duration) -> Self {
        Self::new(FIRST_RETRY.saturating_mul(1 << SKIPPED_STEPS), longest)
    }

    /// The delay after `failures` earlier failures.
    pub fn delay(self, failures: u32) -> Duration {
        self.first.saturating_mul(2u32.saturating_pow(failures)).min(self.longest).mul_f64(1.0 - fastrand::f64() / 2.0)
    }
}

/// When one call may be made again. The queue backs off too, but runs a key at once on any event; this outlasts events.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Retry {
    failures: u32,
    due: Option<Instant>,
}

impl Retry {
    /// Counts a failure at `now`, and returns the delay: the back-off's, after any `pause` that the server asked for.
    pub fn fail(&mut self, backoff: Backoff, now: Instant, pause: Option<Duration>) -> Duration {
        let delay = pause.unwrap_or_default() + backoff.delay(self.failures);
        *self = Self { failures: self.failures.saturating_add(1), due: Some(now + delay) };
        delay
    }

    /// How many failures were counted.
    pub fn failures(self) -> u32 {
        self.failures
    }

    /// When the next try is due. `None` before the first failure.
    pub fn due(self) -> Option<Instant> {
        self.due
    }

    /// How long until then.
    pub fn left(self, now: Instant) -> Duration {
        self.due.map_or(Duration::ZERO, |due| due.saturating_duration_since(now))
    }

    /// Whether the call may be made, as it may before the first failure.
    pub fn is_due(self, now: Instant) -> bool {
        self.left(now).is_zero()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BACKOFF: Backoff = Backoff::new(Duration::from_secs(100), Duration::from_secs(1000));

    #[test]
    fn the_delay_doubles_up_to_the_longest() {
        let (mut retry, now) = (Retry::default(), Instant::now());
        assert!(retry.is_due(now));
        for most in [100, 200, 400, 800].into_iter().chain([1000; 50]) {
            let delay = retry.fail(BACKOFF, now, None);
            assert!((most / 2..=most).contains(&delay.as_secs()), "{retry:?}");
            assert!(!retry.is_due(now + delay / 2) && retry.is_due(now + delay));
        }
    }

    #[test]
    fn the_pause_that_a_server_asks_for_comes_first() {
        let (mut retry, now, pause) = (Retry::default(), Instant::now(), Duration::from_secs(9000));
        retry.fail(BACKOFF, now, Some(pause));
        assert!(retry.left(now) > pause);
    }
}

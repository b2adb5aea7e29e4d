//! When a request that waits or was refused may be made again.
//!
//! The queue backs off too, but runs a key at once on any event, and a namespace has many.

use std::time::{Duration, Instant};

use crate::cluster::Failure;

/// The first wait, and the longest. Each is three times the last.
#[derive(Debug, Clone, Copy)]
pub struct Pace {
    first: Duration,
    longest: Duration,
}

impl Pace {
    pub const fn seconds(first: u64, longest: u64) -> Self {
        Self { first: Duration::from_secs(first), longest: Duration::from_secs(longest) }
    }
}

/// Due at once, until it is put off.
#[derive(Debug, Clone, Copy, Default)]
pub struct Retry {
    tries: u32,
    due: Option<Instant>,
}

impl Retry {
    pub fn put_off(&mut self, pace: Pace) {
        let wait = pace.first.saturating_mul(3u32.saturating_pow(self.tries)).min(pace.longest);
        *self = Self { tries: self.tries.saturating_add(1), due: Some(Instant::now() + wait) };
    }

    /// Likewise, but for no less than the apiserver has asked, if it has.
    pub fn put_off_after(&mut self, pace: Pace, failure: Option<&Failure>) {
        self.put_off(pace);
        self.due = self.due.max(failure.and_then(|failure| failure.retry_after).map(|wait| Instant::now() + wait));
    }

    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    pub fn left(&self) -> Duration {
        self.due.map_or(Duration::ZERO, |due| due.saturating_duration_since(Instant::now()))
    }

    pub fn is_due(&self) -> bool {
        self.left().is_zero()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_apiservers_wait_is_the_least() {
        let status = serde_json::json!({"code": 429, "details": {"retryAfterSeconds": 900}});
        let failure = Failure::reading("pods", &kube::Error::Api(serde_json::from_value(status).unwrap()));
        let mut retry = Retry::default();
        retry.put_off_after(Pace::seconds(1, 30), Some(&failure));
        assert!(retry.left().as_secs() > 800 && failure.reason == crate::cluster::Reason::Throttled);
    }

    #[test]
    fn the_wait_triples_up_to_the_longest() {
        let mut retry = Retry::default();
        assert!(retry.is_due());
        for wait in [100, 300, 900].into_iter().chain([1000; 50]) {
            retry.put_off(Pace::seconds(100, 1000));
            assert!((wait - 50..=wait).contains(&retry.left().as_secs()), "{retry:?}");
        }
    }
}

//! How often the apiserver is asked while nothing changes.

use std::time::{Duration, Instant};

use handover_runtime::backoff::{Backoff, Retry};

/// The default of `--check-interval`, for which the figures below are given. A shorter interval shortens them all.
const UNIT: Duration = Duration::from_secs(10);

/// A reconcile of a namespace takes up to 24 requests. With these periods, one that waits makes under 10 a minute.
#[derive(Debug, Clone, Copy)]
pub struct Intervals {
    /// `--check-interval`: how often Trustee is tested.
    pub check: Duration,
}

impl Intervals {
    /// With the default interval. A longer one lengthens nothing but the checks.
    pub const DEFAULT: Self = Self { check: UNIT };

    fn unit(self) -> Duration {
        self.check.min(UNIT)
    }

    /// How often Trustee is tested while an operator may replace our policies: a fifth of the interval, down to 2 s.
    pub fn contested_check(self) -> Duration {
        self.check.min((self.check / 5).max(UNIT / 5))
    }

    /// 30 s: how often a Trustee's Secrets are read, which we have no right to watch.
    pub fn secrets(self) -> Duration {
        self.unit() * 3
    }

    /// A minute: how often we ask whether upstream's kind has been installed.
    pub fn discovery(self) -> Duration {
        self.unit() * 6
    }

    /// 30 s: how long a watch may be down before that is reported, and a release silent before another takes over.
    pub fn outage(self) -> Duration {
        self.unit() * 3
    }

    /// Five minutes: after this long, everything is done again.
    pub fn resync(self) -> Duration {
        self.unit() * 30
    }

    /// Notes how a reconcile that `began` then has ended. One that an event brought early does not move the retry.
    ///
    /// The first retry is due at once, and the next three within 40, 80 and 160 s. From then on there is one for each
    /// resync, without jitter, which would only add requests.
    pub fn schedule(self, retry: &mut Retry, is_unfinished: bool, began: Instant) {
        if !is_unfinished {
            *retry = Retry::default();
        } else if retry.is_due(began) {
            let (first, pause) = match retry.failures() {
                0 => (Duration::ZERO, None),
                1..=3 => (self.unit() * 2, None),
                _ => (Duration::ZERO, Some(self.resync())),
            };
            retry.fail(Backoff::new(first, self.resync()), began, pause);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_retry_is_immediate_and_the_later_ones_thin_out_to_one_for_each_resync() {
        let (mut retry, intervals, mut now) = (Retry::default(), Intervals { check: UNIT * 6 }, Instant::now());
        for seconds in [0..=0, 20..=40, 40..=80, 80..=160, 300..=300, 300..=300] {
            intervals.schedule(&mut retry, true, now);
            assert!(seconds.contains(&retry.left(now).as_secs()), "{retry:?}");
            now += retry.left(now);
        }
    }
}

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

    /// Counts a failure. The first retry is due at once, the second within 40 s, and then that doubles up to `longest`.
    pub fn fail(self, retry: &mut Retry, longest: Duration, now: Instant) {
        let first = if retry.failures() == 0 { Duration::ZERO } else { self.unit() * 2 };
        retry.fail(Backoff::new(first, longest), now, None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_retry_is_immediate_and_the_later_ones_thin_out() {
        let (mut retry, intervals, now) = (Retry::default(), Intervals { check: UNIT * 6 }, Instant::now());
        for most in [0, 40, 80, 160, 300, 300] {
            intervals.fail(&mut retry, intervals.resync(), now);
            assert!((most / 2..=most).contains(&retry.left(now).as_secs()), "{retry:?}");
        }
    }
}

//! The time by the apiserver's clock, which makes the stamps on objects. A node's own clock may be minutes off.
//!
//! Each reply's `Date` header says in which second it was written. Together the replies narrow the apiserver's time to
//! a range, which moves on with the monotonic clock.

use std::{
    sync::Mutex,
    time::{Duration, Instant},
};

use jiff::Timestamp;

use crate::lock;

/// A process has one apiserver, and reads the time everywhere.
static KNOWN: Mutex<Option<Range>> = Mutex::new(None);

/// The apiserver's time, to within about a second. It is [`local`] while that fits the replies, and before the first.
pub fn now() -> Timestamp {
    known().map_or_else(local, |range| local().clamp(range.earliest, range.latest))
}

/// An upper bound on the apiserver's time, and so on every stamp so far. At most about a second ahead of [`now`].
pub fn latest() -> Timestamp {
    known().map_or_else(local, |range| range.latest)
}

/// A lower bound on the apiserver's time, and so on every stamp from now on, which it rounds down to seconds.
pub fn earliest() -> Timestamp {
    known().map_or_else(local, |range| range.earliest)
}

/// This machine's own clock, to compare with this machine's own stamps, such as a file's.
#[expect(clippy::disallowed_methods, reason = "this is the one place that reads it")]
pub fn local() -> Timestamp {
    Timestamp::now()
}

/// Takes in the `Date` of a reply that has just arrived, to a request that was `sent` then.
pub(crate) fn observe(date: Timestamp, sent: Instant) {
    let mut known = lock(&KNOWN);
    *known = Some(Range::of_reply(date, sent, Instant::now()).narrowed_by(*known));
}

fn known() -> Option<Range> {
    lock(&KNOWN).map(|range| range.moved_to(Instant::now()))
}

/// What the apiserver's clock can have shown `at` an instant.
#[derive(Debug, Clone, Copy)]
struct Range {
    at: Instant,
    earliest: Timestamp,
    latest: Timestamp,
}

impl Range {
    fn of_reply(date: Timestamp, sent: Instant, received: Instant) -> Self {
        Self { at: received, earliest: date, latest: after(date, Duration::from_secs(1) + (received - sent)) }
    }

    fn moved_to(self, at: Instant) -> Self {
        Self { at, earliest: after(self.earliest, at - self.at), latest: after(self.latest, at - self.at) }
    }

    /// If the two do not overlap, a clock was set or has drifted, and the newer is right.
    fn narrowed_by(self, older: Option<Self>) -> Self {
        let older = older.map_or(self, |older| older.moved_to(self.at));
        let (earliest, latest) = (self.earliest.max(older.earliest), self.latest.min(older.latest));
        if earliest <= latest { Self { earliest, latest, ..self } } else { self }
    }
}

fn after(time: Timestamp, duration: Duration) -> Timestamp {
    time.saturating_add(duration).unwrap_or(time)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::whole_second;

    #[test]
    fn replies_close_in_on_the_apiservers_time_and_follow_when_it_is_set() {
        let (mut random, start) = (fastrand::Rng::with_seed(1), Instant::now());
        let (mut known, mut at) = (None, start);
        for zero in ["2030-01-01T00:00:00.4Z", "2029-12-31T23:50:00.9Z", "2030-06-01T00:00:00Z"] {
            let true_time = |at: Instant| after(zero.parse().unwrap(), at - start);
            let mut millis = |most| Duration::from_millis(random.u64(..most));
            for _ in 0..200 {
                let sent = at + millis(3000);
                let written = sent + millis(20);
                at = written + millis(20);
                let range = Range::of_reply(whole_second(true_time(written)), sent, at).narrowed_by(known);
                assert!((range.earliest..=range.latest).contains(&true_time(at)), "{range:?}");
                known = Some(range);
            }
            let later = known.unwrap().moved_to(at + Duration::from_secs(60));
            assert!((later.earliest..=later.latest).contains(&true_time(later.at)));
            assert!(later.latest.duration_since(later.earliest).as_millis() < 100, "{later:?}");
        }
    }
}

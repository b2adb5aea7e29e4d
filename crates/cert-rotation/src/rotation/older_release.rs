//! A release of an older version, which neither signs its records nor answers. Only its writes show that it runs.

use std::time::{Duration, Instant};

use handover_runtime::backoff::{Backoff, Retry};

use crate::material::Digest;

/// How long we leave a workload to it after it has written over our record: two minutes at the least.
const BACKOFF: Backoff = Backoff::new(Duration::from_secs(240), Duration::from_secs(3600));

/// The serial of its last record, and a digest of the versions of what it follows.
pub type Observation = (u64, Digest);

#[derive(Clone)]
pub struct OlderRelease {
    retry: Retry,
    last_write: Observation,
    /// Since when there is a change that it has not recorded.
    idle_since: Option<Instant>,
}

impl OlderRelease {
    /// It has written over our record, perhaps not for the first time.
    pub fn overwrote(earlier: Option<&Self>, seen: Observation, now: Instant) -> Self {
        let mut retry = earlier.map(|earlier| earlier.retry).unwrap_or_default();
        retry.fail(BACKOFF, now, None);
        Self { retry, last_write: seen, idle_since: None }
    }

    /// Returns when to try again for the workload: after the back-off, or once a change is left unrecorded too long.
    pub fn observe(&mut self, seen: Observation, takeover_after: Duration, now: Instant) -> Instant {
        if seen.0 != self.last_write.0 {
            (self.last_write, self.idle_since) = (seen, None);
        } else if seen != self.last_write {
            self.idle_since.get_or_insert(now);
        }
        let due = self.retry.due().unwrap_or(now);
        self.idle_since.map_or(due, |since| due.min(since + takeover_after))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_older_release_is_left_alone_ever_longer_unless_it_leaves_a_change_undone() {
        let (start, [a, b, c]) = (Instant::now(), ["a", "b", "c"].map(|input| Digest::of([input])));
        let retry_at = |older: &mut OlderRelease, seen, second| {
            (older.observe(seen, Duration::from_secs(30), start + Duration::from_secs(second)) - start).as_secs()
        };
        let older = &mut OlderRelease::overwrote(None, (1, a), start);
        let due = retry_at(older, (1, a), 0);
        assert!((120..=240).contains(&due), "{due}");
        let later = [((1, b), 10), ((2, b), 11), ((2, c), 20), ((2, c), 51)];
        assert_eq!(later.map(|(seen, second)| retry_at(older, seen, second)), [40, due, 50, 50]);
        let again = &mut OlderRelease::overwrote(Some(older), (4, c), start);
        assert!((240..=480).contains(&retry_at(again, (4, c), 0)));
    }
}

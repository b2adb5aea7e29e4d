//! When the next pass over a resource may run. No I/O.
//!
//! Events in a busy namespace never cease, and each pass costs requests. So an event leads to a pass only if the
//! caches show that it matters, and passes that get nowhere grow rare.

use std::{collections::BTreeSet, time::Duration};

use handover_runtime::backoff::Backoff;
use tokio::time::Instant;

use super::error::Cause;

/// So many events are answered at once. After that, one in each interval, until the resource or its ledger changes.
const BURST: u32 = 10;
const INTERVAL: Duration = Duration::from_secs(90);
const LONGEST_RETRY: Duration = Duration::from_secs(300);
/// Longer, since each look reads the whole namespace.
const LONGEST_RECHECK: Duration = Duration::from_secs(600);

/// What the caches say of a resource's consumers.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Outlook {
    /// The credentials that nothing is sure to have, and whether there is a doubt about each.
    pub unused: BTreeSet<(String, bool)>,
    /// Whether a pod is from before the current credential.
    pub is_behind: bool,
    /// A digest of all else that a pass would report or do about them.
    pub detail: [u8; 32],
}

/// Why a pass did not finish its work.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Setback {
    Failed(Cause),
    /// The caches allowed a revocation, and a live read or Keystone's clock did not.
    Unconfirmed,
}

#[derive(Debug, Default)]
pub struct Pace {
    /// A digest of the resource and its ledger as the last pass left them.
    version: [u8; 32],
    outlook: Outlook,
    due: Option<Instant>,
    /// A Secret that concerns it has changed since the last pass began.
    pub is_stirred: bool,
    /// When the whole burst is available again.
    rested: Option<Instant>,
    /// How many passes in a row have met a setback.
    setbacks: u32,
    last_refusal: Option<Setback>,
}

impl Pace {
    /// How long the next pass must still wait. If not at all, it is taken to begin.
    pub fn delay(&mut self, version: Option<[u8; 32]>, outlook: &Outlook, now: Instant) -> Option<Duration> {
        let is_urgent = version != Some(self.version)
            || (&outlook.unused, outlook.is_behind) != (&self.outlook.unused, self.outlook.is_behind);
        if let Some(due) = self.due.filter(|due| *due > now && !is_urgent) {
            if !self.is_stirred && *outlook == self.outlook {
                return Some(due - now);
            }
            let rested = self.rested.map_or(now, |rested| rested.max(now));
            let early = (rested - now).saturating_sub(INTERVAL * (BURST - 1));
            if !early.is_zero() {
                return Some(early.min(due - now));
            }
            self.rested = Some(rested + INTERVAL);
        }
        (self.is_stirred, self.due) = (false, None);
        None
    }

    /// Notes how a pass left things. Returns how long a retry should wait, if one is needed.
    pub fn finish(&mut self, version: [u8; 32], outlook: Outlook, setback: Option<Setback>) -> Option<Duration> {
        if version != self.version {
            (self.rested, self.setbacks) = (None, 0);
        }
        (self.version, self.outlook) = (version, outlook);
        // A new kind of trouble starts with a short wait. Passing failures are all of one kind.
        let kind = setback.filter(|setback| !matches!(setback, Setback::Failed(cause) if cause.is_transient()));
        let earlier = if kind.is_some() && kind != self.last_refusal { 0 } else { self.setbacks };
        self.last_refusal = kind.or(self.last_refusal).filter(|_| setback.is_some());
        self.setbacks = setback.map_or(0, |_| earlier.saturating_add(1));
        let steps = earlier.saturating_mul(2);
        setback.map(|setback| match setback {
            Setback::Failed(cause) if cause.is_transient() => Backoff::quick(LONGEST_RETRY).delay(earlier),
            Setback::Failed(_) => Backoff::slow(LONGEST_RETRY).delay(steps),
            Setback::Unconfirmed => Backoff::slow(LONGEST_RECHECK).delay(steps),
        })
    }

    pub fn rest_until(&mut self, due: Instant) {
        self.due = Some(due);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The passes in each of twenty minutes, with an event each second.
    fn passes(setback: Option<Setback>, stirs: bool) -> Vec<usize> {
        let (mut pace, start) = (Pace::default(), Instant::now());
        let mut runs = |second: &u64| {
            let now = start + Duration::from_secs(*second);
            pace.is_stirred |= stirs;
            let runs = pace.delay(Some([1; 32]), &Outlook::default(), now).is_none();
            if runs {
                let retry = pace.finish([1; 32], Outlook::default(), setback);
                pace.rest_until(now + retry.unwrap_or(LONGEST_RECHECK));
            }
            runs
        };
        (0..20).map(|minute| (minute * 60..minute * 60 + 60).filter(&mut runs).count()).collect()
    }

    #[test]
    fn a_blocked_resource_soon_has_at_most_one_pass_a_minute_whatever_the_events() {
        let failures = [Cause::KeystoneUnreachable, Cause::LimitReached].map(|cause| Some(Setback::Failed(cause)));
        for setback in [None, Some(Setback::Unconfirmed)].into_iter().chain(failures) {
            for stirs in [false, true] {
                let passes = passes(setback, stirs);
                assert!(passes[3..].iter().all(|count| *count <= 1), "{setback:?}: {passes:?}");
                assert!(passes[3..].iter().sum::<usize>() >= 1, "{setback:?} is never tried again");
            }
        }
    }

    #[test]
    fn an_edit_or_a_freed_credential_never_waits() {
        let freed = Outlook { unused: [("old".to_owned(), false)].into(), ..Outlook::default() };
        for (version, outlook) in [([2; 32], Outlook::default()), ([1; 32], freed)] {
            let (mut pace, now) = (Pace::default(), Instant::now());
            pace.finish([1; 32], Outlook::default(), None);
            (pace.due, pace.rested) = (Some(now + INTERVAL), Some(now + INTERVAL * 99));
            assert!(pace.delay(Some([1; 32]), &Outlook::default(), now).is_some());
            assert_eq!(pace.delay(Some(version), &outlook, now), None);
        }
    }
}

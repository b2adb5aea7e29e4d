//! When the next reconcile of a resource may run. No I/O.
//!
//! Events in a busy namespace never cease, and each reconcile costs requests. So an event leads to one only if the
//! caches show that it matters, and reconciles that get nowhere grow rare.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use handover_runtime::backoff::Backoff;

use crate::api::IssuerReason;

/// So many events are answered at once. After that, one in each interval, until the resource or its ledger changes.
const BURST: u32 = 10;
const INTERVAL: Duration = Duration::from_secs(90);
const LONGEST_RETRY: Duration = Duration::from_secs(300);
/// Longer, since each check reads the whole namespace.
const LONGEST_RECHECK: Duration = Duration::from_secs(600);

/// What the caches say of a resource's consumers.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct UsageDigest {
    /// The credentials that nothing is sure to have, and whether there is a doubt about each.
    pub unused: BTreeSet<(String, bool)>,
    /// Whether a pod is from before the current credential.
    pub is_behind: bool,
    /// A digest of all else that a reconcile would report or do about them.
    pub detail: [u8; 32],
}

/// Why a reconcile did not finish its work.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RetryCause {
    Failed(IssuerReason),
    /// The caches allowed a revocation, and a live read or Keystone's clock did not.
    Unconfirmed,
}

#[derive(Debug, Default)]
pub struct RateLimiter {
    /// A digest of the resource and its ledger as the last reconcile left them.
    version: [u8; 32],
    digest: UsageDigest,
    due: Option<Instant>,
    /// A Secret that concerns it has changed since the last reconcile began.
    pub has_secret_event: bool,
    /// When the whole burst is available again.
    refilled_at: Option<Instant>,
    /// How many reconciles in a row did not finish their work.
    failures: u32,
    last_refusal: Option<RetryCause>,
}

impl RateLimiter {
    /// How long the next reconcile must still wait. If not at all, it is taken to begin.
    pub fn delay(&mut self, version: Option<[u8; 32]>, digest: &UsageDigest, now: Instant) -> Option<Duration> {
        let is_urgent = version != Some(self.version)
            || (&digest.unused, digest.is_behind) != (&self.digest.unused, self.digest.is_behind);
        if let Some(due) = self.due.filter(|due| *due > now && !is_urgent) {
            if !self.has_secret_event && *digest == self.digest {
                return Some(due - now);
            }
            let refilled_at = self.refilled_at.map_or(now, |refilled_at| refilled_at.max(now));
            let early = (refilled_at - now).saturating_sub(INTERVAL * (BURST - 1));
            if !early.is_zero() {
                return Some(early.min(due - now));
            }
            self.refilled_at = Some(refilled_at + INTERVAL);
        }
        (self.has_secret_event, self.due) = (false, None);
        None
    }

    /// Notes how a reconcile left things. Returns how long a retry should wait, if one is needed.
    pub fn finish(&mut self, version: [u8; 32], digest: UsageDigest, cause: Option<RetryCause>) -> Option<Duration> {
        if version != self.version {
            (self.refilled_at, self.failures) = (None, 0);
        }
        (self.version, self.digest) = (version, digest);
        // A new kind of failure starts with a short wait. Transient failures are all of one kind.
        let kind = cause.filter(|cause| !matches!(cause, RetryCause::Failed(reason) if reason.is_transient()));
        let earlier = if kind.is_some() && kind != self.last_refusal { 0 } else { self.failures };
        self.last_refusal = kind.or(self.last_refusal).filter(|_| cause.is_some());
        self.failures = cause.map_or(0, |_| earlier.saturating_add(1));
        // A refusal seldom ends by itself, so its wait grows fourfold.
        let steps = earlier.saturating_mul(2);
        cause.map(|cause| match cause {
            RetryCause::Failed(reason) if reason.is_transient() => Backoff::quick(LONGEST_RETRY).delay(earlier),
            RetryCause::Failed(_) => Backoff::slow(LONGEST_RETRY).delay(steps),
            RetryCause::Unconfirmed => Backoff::slow(LONGEST_RECHECK).delay(steps),
        })
    }

    pub fn wait_until(&mut self, due: Instant) {
        self.due = Some(due);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The reconciles in each of twenty minutes, with an event each second.
    fn reconciles(cause: Option<RetryCause>, has_events: bool) -> Vec<usize> {
        let (mut rate_limiter, start) = (RateLimiter::default(), Instant::now());
        let mut runs = |second: &u64| {
            let now = start + Duration::from_secs(*second);
            rate_limiter.has_secret_event |= has_events;
            let runs = rate_limiter.delay(Some([1; 32]), &UsageDigest::default(), now).is_none();
            if runs {
                let retry = rate_limiter.finish([1; 32], UsageDigest::default(), cause);
                rate_limiter.wait_until(now + retry.unwrap_or(LONGEST_RECHECK));
            }
            runs
        };
        (0..20).map(|minute| (minute * 60..minute * 60 + 60).filter(&mut runs).count()).collect()
    }

    #[test]
    fn a_blocked_resource_soon_has_at_most_one_reconcile_a_minute_whatever_the_events() {
        let failures = [IssuerReason::KeystoneUnreachable, IssuerReason::LimitReached]
            .map(|reason| Some(RetryCause::Failed(reason)));
        for cause in [None, Some(RetryCause::Unconfirmed)].into_iter().chain(failures) {
            for has_events in [false, true] {
                let reconciles = reconciles(cause, has_events);
                assert!(reconciles[3..].iter().all(|count| *count <= 1), "{cause:?}: {reconciles:?}");
                assert!(reconciles[3..].iter().sum::<usize>() >= 1, "{cause:?} is never tried again");
            }
        }
    }

    #[test]
    fn an_edit_or_a_freed_credential_never_waits() {
        let freed = UsageDigest { unused: [("old".to_owned(), false)].into(), ..UsageDigest::default() };
        for (version, digest) in [([2; 32], UsageDigest::default()), ([1; 32], freed)] {
            let (mut rate_limiter, now) = (RateLimiter::default(), Instant::now());
            rate_limiter.finish([1; 32], UsageDigest::default(), None);
            (rate_limiter.due, rate_limiter.refilled_at) = (Some(now + INTERVAL), Some(now + INTERVAL * 99));
            assert!(rate_limiter.delay(Some([1; 32]), &UsageDigest::default(), now).is_some());
            assert_eq!(rate_limiter.delay(Some(version), &digest, now), None);
        }
    }
}

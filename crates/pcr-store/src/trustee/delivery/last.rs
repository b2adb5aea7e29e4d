//! What is remembered of a delivery, so that nothing is read or written while nothing changes.

use std::time::{Duration, Instant};

use handover_runtime::backoff::Backoff;

use super::{Delivered, Test, outcome::Attempt};
use crate::{
    boot::event::Digest,
    trustee::{
        client::Kbs,
        selftest::{self, Observation},
        wanted::Wanted,
    },
};

/// A retry may have to read values, so a lasting failure is not retried often. Any change is acted on at once.
const LONGEST_RETRY: Duration = Duration::from_secs(600);

/// What a delivery depends on besides the values.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Terms {
    pub generation: Option<i64>,
    pub is_claiming: bool,
    pub is_alone: bool,
    /// While a takeover is pending, all in the cluster that it may wait for.
    pub takeover: Option<Digest>,
}

/// The last delivery that Trustee answered.
pub struct Last {
    pub(super) delivered: Delivered,
    pub(super) test: Test,
    pub(super) terms: Terms,
    /// How often in a row it was left unfinished, and when to try again.
    retry: Option<(u32, Instant)>,
    /// Whether Trustee has failed to answer since, and so may have restarted.
    pub(super) lost_sight: bool,
}

impl Last {
    pub(super) fn new(
        Attempt { delivered, test, is_unfinished }: Attempt,
        terms: Terms,
        before: Option<&Self>,
    ) -> Self {
        let attempts = before.and_then(|before| before.retry).map_or(0, |(attempts, _)| attempts.saturating_add(1));
        let retry = is_unfinished.then(|| (attempts, Instant::now() + Backoff::quick(LONGEST_RETRY).delay(attempts)));
        Self { delivered, test, terms, retry, lost_sight: false }
    }

    /// The same outcome, of a delivery that had nothing to do.
    pub(super) fn repeated(&self, wanted: Wanted) -> Self {
        let delivered = Delivered { wanted, writes: 0, repair: None, ..self.delivered.clone() };
        Self { delivered, test: self.test.clone(), ..*self }
    }

    /// Tests Trustee, and tells whether it needs no new delivery.
    pub async fn still_stands(&mut self, kbs: &Kbs) -> bool {
        let seen = selftest::run(kbs, &self.test.expectation).await;
        self.lost_sight |= seen.is_err();
        seen.is_ok_and(|seen| self.is_confirmed_by(&seen))
    }

    pub(super) fn lose_sight(&mut self) {
        self.lost_sight = true;
    }

    pub(super) fn is_confirmed_by(&self, seen: &Observation) -> bool {
        !self.lost_sight && self.test.seen == *seen && self.retry.is_none_or(|(_, at)| Instant::now() < at)
    }
}

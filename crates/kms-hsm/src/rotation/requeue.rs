//! How long the controller waits for something that no watch shows, such as a webhook's return or a moved counter.
//!
//! These pauses are no `Backoff`: the longest is a budget of requests, which jitter would overrun.

use std::time::Duration;

use jiff::Timestamp;

use super::reason::Reason;
use crate::api::{EncryptionStatus, KeyState, Phase, Progress};

/// The pauses, in seconds, while reconciles keep having the same outcome. After these, the longest one applies.
const PAUSES: [u64; 5] = [2, 4, 8, 24, 72];
/// With the renewals of its watches, this keeps a waiting controller under 10 requests a minute.
const PAUSE_PER_REQUEST: Duration = Duration::from_secs(8);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// An apiserver polls its plugin within a minute, so that wait is not backed off from for this many reconciles.
const RECONCILES_FOR_A_POLL: usize = 30;

/// The status that a reconcile has stored, and the reason of its `Ready`.
pub(super) type Stored = (EncryptionStatus, Reason);

type Outcome = (Reason, Phase, Vec<KeyState>, Option<Progress>);

#[derive(Default)]
pub(super) struct Requeue {
    /// How the last reconcile ended. `None` is an error, or no resource.
    outcome: Option<Outcome>,
    repeats: usize,
}

impl Requeue {
    /// Something has changed, so more may follow.
    pub(super) fn reset(&mut self) {
        self.repeats = 0;
    }

    /// The pause after a reconcile that made `requests`.
    pub(super) fn after(
        &mut self,
        stored: Option<&Stored>,
        requests: u32,
        drain: Duration,
        now: Timestamp,
    ) -> Duration {
        let outcome = stored.map(outcome);
        if self.outcome != outcome {
            (self.outcome, self.repeats) = (outcome, 0);
        }
        let awaits_poll = stored.is_some_and(|(_, reason)| *reason == Reason::WaitingForApiServers);
        let step = self.repeats.saturating_sub(if awaits_poll { RECONCILES_FOR_A_POLL } else { 0 });
        self.repeats = self.repeats.saturating_add(1);
        let longest = PAUSE_PER_REQUEST.saturating_mul(requests.max(1)).min(LONGEST_PAUSE);
        let pause = PAUSES.get(step).map_or(longest, |seconds| Duration::from_secs(*seconds).min(longest));
        let Some((status, _)) = stored else { return pause };

        let in_pass = |pass: &Progress| pass.error.is_none() && !pass.pending.is_empty();
        // Going straight on is for a pass that moves: anything else could become a busy loop.
        if self.repeats == 1 && status.progress.as_ref().is_some_and(in_pass) {
            return Duration::ZERO;
        }
        let drained = status.proof.as_ref().and_then(|proof| proof.since.checked_add(drain).ok());
        let due = status.keys.iter().filter_map(|key| key.retires_at).chain(drained);
        due.filter_map(|due| Duration::try_from(due.duration_since(now)).ok()).fold(pause, Duration::min)
    }
}

fn outcome((status, reason): &Stored) -> Outcome {
    let mut progress = status.progress.clone();
    // The wording of an error may differ each time.
    if let Some(progress) = &mut progress {
        let refusals = progress.refusals.iter_mut().map(|refusal| &mut refusal.message);
        refusals.chain(&mut progress.error).for_each(String::clear);
    }
    (*reason, status.phase, status.keys.iter().map(|key| key.state).collect(), progress)
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn pauses(reason: Reason, status: serde_json::Value, requests: u32, reconciles: usize) -> Vec<u64> {
        let (mut requeue, stored) = (Requeue::default(), (from_value(status).unwrap(), reason));
        let drain = Duration::from_secs(5);
        (0..reconciles)
            .map(|_| requeue.after(Some(&stored), requests, drain, Timestamp::UNIX_EPOCH).as_secs())
            .collect()
    }

    #[test]
    fn a_wait_backs_off_to_what_its_reconciles_cost() {
        assert_eq!(pauses(Reason::Verified, json!({}), 4, 6), [2, 4, 8, 24, 32, 32]);
        assert_eq!(pauses(Reason::CanaryFailed, json!({}), 25, 6), [2, 4, 8, 24, 72, 200]);
        assert_eq!(pauses(Reason::WaitingForApiServers, json!({}), 10, 36)[29..], [2, 2, 4, 8, 24, 72, 80]);
    }

    #[test]
    fn only_a_pass_that_moves_goes_straight_on_and_a_drain_is_not_overslept() {
        let pass = json!({"conclusive": true, "pending": ["secrets"], "settled": 1, "refused": 0});
        assert_eq!(pauses(Reason::Suspended, json!({"progress": pass}), 3, 3), [0, 4, 8]);
        let proof =
            json!({"since": Timestamp::UNIX_EPOCH, "providerName": "p", "resources": [], "nodes": [], "passes": 1});
        assert_eq!(pauses(Reason::Draining, json!({"proof": proof}), 4, 3), [2, 4, 5]);
    }
}

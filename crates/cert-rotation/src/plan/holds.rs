//! The reasons not to roll yet, as an ordered list of small checks. The first that applies is reported.

use std::time::Duration;

use handover_runtime::whole_second;
use jiff::Timestamp;

use super::{Case, Finding, Reason, after, history};
use crate::{annotation::PREFIX, gate::Admission, material::Verdict, record::Pending};

/// This long before the certificate in use expires, windows and failures elsewhere no longer hold a roll.
const EXPIRY_MARGIN: Duration = Duration::from_secs(3600);
/// This long before it expires, the cap does not either. Such a roll takes no place, so it cannot crowd others out.
const URGENT: Duration = Duration::from_secs(15 * 60);
const RELOAD_PROBE_INTERVAL: Duration = Duration::from_secs(2);

impl Case<'_> {
    /// A source that no pod may be started with. It holds every roll, since a roll for any source meets all of them.
    pub(super) fn unusable_source(&self) -> Option<Finding> {
        let sources = || self.census.sources.iter();
        let verdicts = || sources().map(|tracked| (tracked, tracked.verdict(self.now)));
        let rejected = verdicts().find_map(|(tracked, verdict)| {
            let Verdict::Rejected(cause, detail) = verdict else { return None };
            Some(Finding::new(Reason::Rejected, format!("not rolling onto {} ({cause:?}): {detail}", tracked.id())))
        });
        let missing = || {
            let id = sources().find(|tracked| tracked.is_missed())?.id();
            Some(Finding::new(Reason::SourceMissing, format!("not rolling while {id} does not exist")))
        };
        let early = || {
            verdicts().find_map(|(tracked, verdict)| {
                let Verdict::NotYetValid(begins) = verdict else { return None };
                let message = format!("the certificate in {} is not valid before {begins}", tracked.id());
                Some(Finding::new(Reason::NotYetValid, message).until(begins))
            })
        };
        rejected.or_else(missing).or_else(early)
    }

    /// When a roll that is owed may be made, as far as settling and delays go.
    pub(super) fn pending(&self, changed: bool) -> Pending {
        let (pace, earlier) = (self.snapshot.pace, self.record.pending);
        let since = earlier.map_or(self.now, |pending| pending.since);
        let settled = after(self.now, pace.settle).min(after(since, pace.settle_max.max(pace.settle)));
        let until = match (self.snapshot.policy.delay, earlier) {
            _ if self.is_requested() => since,
            (Some(delay), _) => after(since, delay),
            // A later time is that of a delay which has since been removed.
            (None, Some(pending)) if !changed => pending.until.min(settled),
            (None, _) => settled,
        };
        Pending { since, until }
    }

    /// Why a roll that is owed is not made now.
    pub(super) fn hold(&self, pending: Pending) -> Option<Finding> {
        (self.self_reload(pending))
            .or_else(|| self.pause())
            .or_else(|| self.window())
            .or_else(|| self.settling(pending))
            .or_else(|| self.late_status(pending))
            .or_else(|| self.gate())
    }

    fn self_reload(&self, pending: Pending) -> Option<Finding> {
        let deadline = after(pending.since, self.snapshot.policy.wire.as_ref()?.reload_timeout?);
        let can_be_seen = (self.census.changed()).all(|tracked| {
            tracked.old_pods().all(|pod| history::shows_on_the_wire(tracked.source, tracked.history, pod))
        });
        (self.now < deadline && can_be_seen && !self.is_requested()).then(|| {
            let message = format!("the pods have until {} to serve the new certificate", whole_second(deadline));
            Finding::new(Reason::SelfReload, message).until(deadline.min(after(self.now, RELOAD_PROBE_INTERVAL)))
        })
    }

    fn pause(&self) -> Option<Finding> {
        let message = || format!("a roll is due, and waits for {PREFIX}paused to be removed");
        self.snapshot.policy.paused.then(|| Finding::new(Reason::Paused, message()))
    }

    pub(super) fn last_moment(&self) -> Option<Timestamp> {
        self.before_expiry(EXPIRY_MARGIN)
    }

    pub(super) fn is_urgent(&self) -> bool {
        self.before_expiry(URGENT).is_some_and(|urgent_from| urgent_from <= self.now)
    }

    fn before_expiry(&self, margin: Duration) -> Option<Timestamp> {
        let expires = self.census.changed().filter_map(|tracked| tracked.earliest_expiry()).min()?;
        Some(expires.checked_sub(margin).unwrap_or(Timestamp::MIN))
    }

    fn window(&self) -> Option<Finding> {
        let opens = self.snapshot.policy.windows.as_ref()?.next_open(self.now);
        let last_moment = self.last_moment();
        let Some(opens) = opens else {
            let finding = Finding::new(Reason::Window, "a roll is due, and waits for a window that we can read");
            return last_moment.is_none_or(|last| self.now < last).then(|| finding.until(last_moment));
        };
        let message = format!("a roll is due, and waits for the window that opens at {opens}");
        (self.now < opens && last_moment.is_none_or(|last| opens < last))
            .then(|| Finding::new(Reason::Window, message).until(opens))
    }

    fn settling(&self, pending: Pending) -> Option<Finding> {
        let reason = if self.snapshot.policy.delay.is_some() { Reason::Delay } else { Reason::Settling };
        let message = || format!("a roll is due at {}", whole_second(pending.until));
        (self.now < pending.until).then(|| Finding::new(reason, message()).until(pending.until))
    }

    /// Another tool may have just begun a rollout that makes ours needless.
    fn late_status(&self, pending: Pending) -> Option<Finding> {
        let until = self.counts_in_doubt_until()?.min(after(pending.until, self.snapshot.pace.rollout_timeout));
        let message = "a roll is due, once the workload's own controller has reported";
        (self.now < until).then(|| Finding::new(Reason::AwaitingStatus, message).until(until))
    }

    fn gate(&self) -> Option<Finding> {
        match &self.snapshot.admission {
            _ if self.is_urgent() => None,
            Admission::Granted => None,
            Admission::Queued => {
                let message = "a roll is due, and waits for a place among the rollouts";
                Some(Finding::new(Reason::Queued, message).until(self.before_expiry(URGENT)))
            }
            Admission::HeldBack(failed) => {
                let message =
                    format!("held back, because the first rollouts onto {failed}; to go ahead, set {PREFIX}roll");
                Some(Finding::new(Reason::HeldBack, message).until(self.last_moment()))
            }
        }
    }
}

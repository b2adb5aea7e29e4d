//! Which release serves a workload: the one that its record names, for as long as that one answers.
//!
//! The record is written with a precondition, so two releases never both win it. A takeover from a release that is
//! only slow does no harm: that release reads the record, and stands by in turn.

use std::time::{Duration, Instant};

use handover_runtime::{calls::throttled_for, lock, process::Next};

use super::{
    Controller, announce,
    memory::{Memory, Step},
    presence::Standby,
};
use crate::{
    gate::Seat,
    material::Digest,
    optin::OptIn,
    plan::Reason,
    record::Record,
    workload::{Workload, WorkloadId},
};

const FIRST_RETRY: Duration = Duration::from_secs(120);
const LONGEST_RETRY: Duration = Duration::from_secs(3600);

/// A release that neither names itself nor answers, and writes over our record. Only its writes show that it runs.
#[derive(Clone)]
pub struct OlderRelease {
    /// How long we leave the workload to it, and since when.
    rest: Duration,
    since: Instant,
    /// The serial of its last record, and what there was to decide on then.
    seen: (u64, Digest),
    /// Since when there is a change that it has not recorded.
    idle_since: Option<Instant>,
}

impl OlderRelease {
    fn after(earlier: Option<&Self>, seen: (u64, Digest), now: Instant) -> Self {
        let rest = earlier.map_or(FIRST_RETRY, |earlier| (earlier.rest * 2).min(LONGEST_RETRY));
        Self { rest, since: now, seen, idle_since: None }
    }

    /// How long until we try again to take the workload: after the rest, or once a change has been left undone.
    fn wait(&mut self, seen: (u64, Digest), patience: Duration, now: Instant) -> Option<Duration> {
        if seen.0 != self.seen.0 {
            (self.seen, self.idle_since) = (seen, None);
        } else if seen != self.seen {
            self.idle_since.get_or_insert(now);
        }
        let rested = self.since + self.rest;
        self.idle_since.map_or(rested, |since| rested.min(since + patience)).checked_duration_since(now)
    }
}

impl Controller {
    pub(super) fn is_anothers(&self, record: Option<&Record>) -> bool {
        record.and_then(Record::claimant).is_some_and(|release| release != self.presence.release)
    }

    /// `None` if we are to serve the workload.
    pub(super) async fn defer(
        &self,
        id: &WorkloadId,
        workload: &Workload,
        opt_in: &OptIn,
        memory: &mut Memory,
    ) -> Option<Standby> {
        let (record, _) = memory.latest_record(workload);
        let record = record.filter(|record| record.claimant() != Some(&self.presence.release))?;
        // What we remember would otherwise pass for the latest record, should the other's be erased.
        let was_ours = memory.record.take().is_some();
        if let Some(release) = record.served_by.as_deref() {
            if was_ours {
                self.presence.note_write(&id.key.namespace, release).await;
            }
        } else {
            let follows = lock(&self.index).follows(id, opt_in, Some(&record));
            let versions = follows.iter().map(|(_, version)| version).chain([&opt_in.policy.request]);
            let inputs = Digest::of(versions.map(|version| version.as_deref().unwrap_or_default()));
            let (seen, now) = ((record.serial, inputs), Instant::now());
            if was_ours {
                memory.older_release = Some(OlderRelease::after(memory.older_release.as_deref(), seen, now).into());
            }
            if let Some(older) = &mut memory.older_release {
                return older.wait(seen, self.args.takeover_after, now).map(|wait| Standby { wait, failure: None });
            }
        }
        self.presence.wait_for(&id.key.namespace, record.claimant()?).await
    }

    pub(super) async fn stand_by(
        &self,
        id: &WorkloadId,
        workload: &Workload,
        Standby { wait, failure }: Standby,
        memory: &mut Memory,
    ) -> Next {
        [Step::Read, Step::Record, Step::Roll].into_iter().for_each(|step| memory.forget_failure(step));
        let expiries = self.recorded_expiries(id, workload.record.as_deref());
        let is_throttled = failure.as_deref().is_some_and(|error| throttled_for(error).is_some());
        let reason = if is_throttled { Reason::Throttled } else { Reason::OtherRelease };
        self.metrics.forget(id);
        self.metrics.overrule(id, reason, expiries);
        self.at_gate(|gate| gate.report(id, Seat::default()));
        if let Some(event) = announce::standby(reason, failure.as_deref(), memory) {
            self.manager.event(workload.reference(id), event.type_, event.reason, &event.note).await;
        }
        Next::After(wait)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_older_release_is_left_alone_ever_longer_unless_it_leaves_a_change_undone() {
        let (start, patience, [a, b, c]) =
            (Instant::now(), Duration::from_secs(30), ["a", "b", "c"].map(|input| Digest::of([input])));
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut older = OlderRelease::after(None, (1, a), start);
        let mut wait = |seen, second| older.wait(seen, patience, at(second)).map(|wait| wait.as_secs());
        assert_eq!([wait((1, a), 0), wait((1, b), 10), wait((2, b), 11)], [Some(120), Some(30), Some(109)]);
        assert_eq!([wait((2, c), 20), wait((2, c), 51)], [Some(30), None]);
        let mut again = OlderRelease::after(Some(&older), (4, c), start);
        assert_eq!([239, 241].map(|second| again.wait((4, c), patience, at(second)).is_some()), [true, false]);
    }
}

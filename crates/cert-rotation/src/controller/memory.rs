//! What we remember of a workload between reconciles. Losing it costs a repeated Event or probe, never a roll.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use handover_runtime::backoff::Backoff;

use super::claim::OlderRelease;
use crate::{
    material::Digest,
    optin::Wire,
    plan::{Reason, Served},
    record::Record,
    workload::Workload,
};

/// How often we put an erased record back within [`ERASURE_SPAN`], before we stop feeding a loop.
const MOST_RESTORES: u8 = 3;
const ERASURE_SPAN: Duration = Duration::from_secs(600);

/// A roll is tried more often than a record, as a certificate may be running out.
const LONGEST_WAIT_FOR_A_ROLL: Duration = Duration::from_secs(60);
const LONGEST_WAIT_FOR_A_RECORD: Duration = Duration::from_secs(300);
/// Throttled workloads come back over this time, and not all as the pause ends.
const LONGEST_SPREAD: Duration = Duration::from_secs(15);
/// A server error that outlasts these is as good as a refusal: an admission webhook is down, say.
const QUICK_RETRIES: u32 = 2;

/// A step of a reconcile that may fail. Each backs off by itself, and only its own success ends that.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    Read,
    Record,
    Roll,
}

/// A step's last failure. Watch events and the gate's calls bypass the queue's back-off, and must not repeat the step.
#[derive(Clone)]
struct Failure {
    count: u32,
    until: Instant,
    reason: Reason,
}

/// Why the workload lacks our latest record.
#[derive(Clone)]
pub enum Unrecorded {
    /// The patch failed, so a roll may too.
    Failed(Reason, Box<str>),
    /// Patches go through, but not with the record.
    Dropped(Box<str>),
}

#[derive(Default, Clone)]
pub struct Memory {
    pub uid: Box<str>,
    /// The resourceVersion that our last write replaced. While the cache shows it, the cache is behind.
    pub superseded: Option<Box<str>>,
    /// A roll is due, and waits for its sources to be read again.
    pub must_reread: bool,
    /// The latest record that we have seen or made.
    pub record: Option<Arc<Record>>,
    /// When we began to restore erased records, and how many since.
    restores: Option<(Instant, u8)>,
    pub unrecorded: Option<Unrecorded>,
    /// A release that does not name itself has written over our record.
    pub older_release: Option<Box<OlderRelease>>,
    failures: BTreeMap<Step, Failure>,
    /// The occasions of the last Events about its state and about its annotations.
    pub announced: Option<Digest>,
    pub complained: Option<Digest>,
    pub served: Served,
    /// Where they were asked.
    pub probed_on: Option<Box<Wire>>,
    /// When each pod was last probed.
    pub probed_at: BTreeMap<u32, Instant>,
}

impl Memory {
    pub fn of(workload: &Workload) -> Self {
        Self { uid: workload.uid.clone(), ..Self::default() }
    }

    /// The record to go by, and whether someone has brought an earlier one back.
    pub fn latest_record(&self, workload: &Workload) -> (Option<Arc<Record>>, bool) {
        // A tie goes to another release's record, or the two would write over each other for ever.
        let is_behind = |stored: &Record, kept: &Record| {
            stored.serial < kept.serial || (stored.serial == kept.serial && stored.served_by == kept.served_by)
        };
        match (&workload.record, &self.record) {
            (Some(stored), Some(kept)) if is_behind(stored, kept) => {
                (Some(kept.clone()), self.unrecorded.is_none() && stored.serial < kept.serial)
            }
            (stored, kept) => (stored.clone().or_else(|| kept.clone()), false),
        }
    }

    /// Whether something erases the record as fast as we write it.
    pub fn is_fought(&self) -> bool {
        self.restores.is_some_and(|(since, count)| count >= MOST_RESTORES && since.elapsed() < ERASURE_SPAN)
    }

    /// How long until an erased record is put back again, if we have stopped doing that.
    pub fn next_restore(&self) -> Option<Duration> {
        self.restores.filter(|_| self.is_fought()).map(|(since, _)| ERASURE_SPAN.saturating_sub(since.elapsed()))
    }

    /// Returns how long to wait before the next try.
    pub fn note_failure(&mut self, step: Step, reason: Reason, is_lasting: bool) -> Duration {
        let count = self.failures.get(&step).map_or(0, |last| last.count.saturating_add(1));
        let longest = if step == Step::Record { LONGEST_WAIT_FOR_A_RECORD } else { LONGEST_WAIT_FOR_A_ROLL };
        let wait = match step {
            _ if !is_lasting && count < QUICK_RETRIES => Backoff::quick(longest).delay(count),
            // A refused roll costs two patches, with the record and without.
            Step::Roll => Backoff::slow(longest).delay(count.saturating_add(2)),
            Step::Read | Step::Record => Backoff::slow(longest).delay(count),
        };
        self.failures.insert(step, Failure { count, until: Instant::now() + wait, reason });
        wait
    }

    /// Returns how long to wait before the next try, which is no less than the apiserver asks for.
    pub fn note_throttling(&mut self, step: Step, pause: Duration) -> Duration {
        let count = self.failures.get(&step).map_or(0, |last| last.count.saturating_add(1));
        let wait = pause + Backoff::quick(LONGEST_SPREAD).delay(count);
        self.failures.insert(step, Failure { count, until: Instant::now() + wait, reason: Reason::Throttled });
        wait
    }

    /// The step has succeeded, or is no longer needed.
    pub fn forget_failure(&mut self, step: Step) {
        self.failures.remove(&step);
        if step == Step::Record {
            self.unrecorded = None;
        }
    }

    /// Why the last try of this step failed, if it did.
    pub fn failure(&self, step: Step) -> Option<Reason> {
        self.failures.get(&step).map(|last| last.reason)
    }

    /// How long this step must still wait after a failure, and what to report meanwhile.
    pub fn backs_off(&self, step: Step) -> Option<(Duration, Reason)> {
        let last = self.failures.get(&step)?;
        Some((last.until.checked_duration_since(Instant::now())?, last.reason))
    }

    pub fn count_restore(&mut self) {
        let (since, count) =
            self.restores.filter(|(since, _)| since.elapsed() < ERASURE_SPAN).unwrap_or((Instant::now(), 0));
        self.restores = Some((since, count.saturating_add(1)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_roll_that_keeps_failing_costs_under_ten_patches_in_its_first_minute() {
        for (is_lasting, patches_a_try) in [(true, 2), (false, 1)] {
            let (mut memory, mut elapsed, mut patches) = (Memory::default(), Duration::ZERO, 0);
            while elapsed < Duration::from_secs(60) {
                elapsed += memory.note_failure(Step::Roll, Reason::WriteFailed, is_lasting);
                memory.forget_failure(Step::Record);
                patches += patches_a_try;
            }
            assert!(patches <= 8, "{patches}");
        }
    }
}

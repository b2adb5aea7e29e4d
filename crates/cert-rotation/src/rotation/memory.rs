//! What we remember of a workload between reconciles. Losing it costs a repeated Event or probe, never a roll.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use handover_runtime::backoff::{Backoff, Retry};

use super::older_release::OlderRelease;
use crate::{
    api::{Reason, Workload, annotations::TlsProbe, record::Record},
    material::Digest,
};

/// How often we put an erased record back within [`ERASURE_SPAN`], before we take it for a loop and stop.
const MOST_RESTORES: u8 = 3;
const ERASURE_SPAN: Duration = Duration::from_secs(600);

const READ_BACKOFF: Backoff = Backoff::slow(Duration::from_secs(60));
const RECORD_BACKOFF: Backoff = Backoff::slow(Duration::from_secs(300));
/// It starts late, as a refused roll costs two patches. It stays short, as a certificate may be running out.
const ROLL_BACKOFF: Backoff = Backoff::new(Duration::from_millis(12_800), Duration::from_secs(60));
/// For a failure that may pass at once. It also spreads throttled workloads out after the apiserver's pause.
const QUICK_BACKOFF: Backoff = Backoff::quick(Duration::from_secs(15));
/// A server error that outlasts these is as good as a refusal: an admission webhook is down, say.
const QUICK_RETRIES: u32 = 2;

/// What each pod served on its TLS port, by its UID's prefix: the digest of a certificate, or why there was none.
pub type Served = BTreeMap<u32, Result<Digest, String>>;

/// A step of a reconcile that may fail. Each backs off by itself, and only its own success ends that.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    Read,
    Record,
    Roll,
}

/// Why the workload lacks our latest record.
pub enum Unrecorded {
    /// The patch failed, so a roll may too.
    Failed(Reason, Box<str>),
    /// Patches go through, but not with the record.
    Dropped(Box<str>),
}

#[derive(Default)]
pub struct Memory {
    pub uid: Box<str>,
    /// The resourceVersion that our last write replaced. While the cache shows it, the cache is behind.
    pub superseded: Option<Box<str>>,
    /// The latest record that we have seen or made.
    pub record: Option<Arc<Record>>,
    /// When we began to restore erased records, and how many since.
    restores: Option<(Instant, u8)>,
    pub unrecorded: Option<Unrecorded>,
    /// A release that does not sign its records has written over ours.
    pub older_release: Option<Box<OlderRelease>>,
    /// Watch events and the limiter's wake-ups bypass the queue's back-off, and must not repeat a failed step.
    failures: BTreeMap<Step, (Retry, Reason)>,
    /// The keys of the last Events about its state and about its annotations.
    pub last_state_event: Option<Digest>,
    pub last_warnings: Option<Digest>,
    pub served: Served,
    /// The port and name under which `served` was found.
    pub probed_on: Option<Box<TlsProbe>>,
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

    /// Whether the workload lacks a record that we have made.
    pub fn is_erased_from(&self, workload: &Workload) -> bool {
        let stored = workload.record.as_ref();
        self.record.as_ref().is_some_and(|kept| stored.is_none_or(|stored| stored.serial < kept.serial))
    }

    pub fn count_restore(&mut self, now: Instant) {
        let (since, count) = self.restores.filter(|(since, _)| now < *since + ERASURE_SPAN).unwrap_or((now, 0));
        self.restores = Some((since, count.saturating_add(1)));
    }

    /// If something erases the record as fast as we write it: how long until we restore it again.
    pub fn restores_paused_for(&self, now: Instant) -> Option<Duration> {
        let (since, _) = self.restores.filter(|(_, count)| *count >= MOST_RESTORES)?;
        (since + ERASURE_SPAN).checked_duration_since(now)
    }

    /// Returns how long to wait before the next try, which is no less than the `pause` that the apiserver asks for.
    pub fn note_failure(
        &mut self,
        step: Step,
        reason: Reason,
        is_lasting: bool,
        pause: Option<Duration>,
        now: Instant,
    ) -> Duration {
        let (retry, last_reason) = self.failures.entry(step).or_insert((Retry::default(), reason));
        *last_reason = reason;
        let backoff = match step {
            _ if pause.is_some() || (!is_lasting && retry.failures() < QUICK_RETRIES) => QUICK_BACKOFF,
            Step::Read => READ_BACKOFF,
            Step::Record => RECORD_BACKOFF,
            Step::Roll => ROLL_BACKOFF,
        };
        retry.fail(backoff, now, pause)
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
        self.failures.get(&step).map(|(_, reason)| *reason)
    }

    /// How long this step must still wait after a failure, and what to report meanwhile.
    pub fn backs_off(&self, step: Step, now: Instant) -> Option<(Duration, Reason)> {
        let (retry, reason) = self.failures.get(&step)?;
        (!retry.is_due(now)).then(|| (retry.left(now), *reason))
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
                elapsed += memory.note_failure(Step::Roll, Reason::WriteFailed, is_lasting, None, Instant::now());
                memory.forget_failure(Step::Record);
                patches += patches_a_try;
            }
            assert!(patches <= 8, "{patches}");
        }
    }
}

//! What we remember of a workload between reconciles. Losing it costs a repeated Event or probe, never a roll.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use handover_common::process::slow_backoff;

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

/// A refused roll is tried more often than a refused record, as a certificate may be running out.
const LONGEST_WAIT_FOR_A_ROLL: Duration = Duration::from_secs(60);
const LONGEST_WAIT_FOR_A_RECORD: Duration = Duration::from_secs(300);

/// A step of a reconcile that the apiserver may refuse.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Step {
    Read,
    Record,
    /// The roll for this count of changes.
    Roll(u64),
}

/// The last refusal. Events about a workload's pods bypass the queue's back-off, and must not repeat the call.
#[derive(Clone)]
pub struct Refusal {
    step: Step,
    count: u32,
    until: Instant,
    reason: Reason,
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
    /// Why our last write left the workload without its record, if it did.
    pub unrecorded: Option<Box<str>>,
    pub refusal: Option<Box<Refusal>>,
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
        match (&workload.record, &self.record) {
            (Some(stored), Some(kept)) if stored.serial <= kept.serial => {
                let was_stored = self.unrecorded.is_none() && self.refusal.is_none();
                (Some(kept.clone()), was_stored && stored.serial < kept.serial)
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

    /// One write shows that the record cannot be stored, and a second would show no more.
    pub fn note_write(&mut self, unrecorded: Option<String>) {
        if unrecorded.is_some() {
            self.restores = Some((Instant::now(), MOST_RESTORES));
        } else if self.unrecorded.is_some() {
            self.restores = None;
        }
        self.unrecorded = unrecorded.map(Into::into);
    }

    /// Returns how long to wait before the next try.
    pub fn note_refusal(&mut self, step: Step, reason: Reason) -> Duration {
        let count = self.refusal.as_ref().filter(|last| last.step == step).map_or(0, |last| last.count + 1);
        let longest = if step == Step::Record { LONGEST_WAIT_FOR_A_RECORD } else { LONGEST_WAIT_FOR_A_ROLL };
        let wait = slow_backoff(count, longest);
        self.refusal = Some(Box::new(Refusal { step, count, until: Instant::now() + wait, reason }));
        wait
    }

    /// How long this step must still wait after a refusal, and what to report meanwhile.
    pub fn backs_off(&self, step: Step) -> Option<(Duration, Reason)> {
        let last = self.refusal.as_ref().filter(|last| last.step == step)?;
        Some((last.until.checked_duration_since(Instant::now())?, last.reason))
    }

    pub fn count_restore(&mut self) {
        let (since, count) =
            self.restores.filter(|(since, _)| since.elapsed() < ERASURE_SPAN).unwrap_or((Instant::now(), 0));
        self.restores = Some((since, count.saturating_add(1)));
    }
}

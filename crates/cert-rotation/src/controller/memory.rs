//! What we remember of a workload between reconciles. Losing it costs a repeated Event or probe, never a roll.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{material::Digest, optin::Wire, plan::Served, record::Record, workload::Workload};

/// How often we put an erased record back within [`ERASURE_SPAN`], before we stop feeding a loop.
const MOST_RESTORES: u8 = 3;
const ERASURE_SPAN: Duration = Duration::from_secs(600);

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

    /// The record to go by, and whether the workload carries an earlier one.
    pub fn latest_record(&self, workload: &Workload) -> (Option<Arc<Record>>, bool) {
        match (&workload.record, &self.record) {
            (Some(stored), Some(kept)) if stored.serial <= kept.serial => {
                (Some(kept.clone()), stored.serial < kept.serial)
            }
            (stored, kept) => (stored.clone().or_else(|| kept.clone()), false),
        }
    }

    /// Whether something erases the record as fast as we write it.
    pub fn is_fought(&self) -> bool {
        self.restores.is_some_and(|(since, count)| count >= MOST_RESTORES && since.elapsed() < ERASURE_SPAN)
    }

    pub fn count_restore(&mut self) {
        let (since, count) =
            self.restores.filter(|(since, _)| since.elapsed() < ERASURE_SPAN).unwrap_or((Instant::now(), 0));
        self.restores = Some((since, count.saturating_add(1)));
    }
}

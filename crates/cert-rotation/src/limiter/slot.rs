//! What a workload and the limiter tell each other. A slot is the right to have one rollout in progress.

use jiff::Timestamp;

use crate::{material::Digest, source::SourceId};

/// The order within a namespace: whose certificate expires first, then who has waited longest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub expires: Timestamp,
    pub since: Timestamp,
}

/// A request for a slot.
#[derive(Debug, Clone)]
pub struct SlotRequest {
    pub rank: Rank,
    /// The contents to roll onto. Failed rollouts of others onto one of them hold this one back.
    pub onto: Vec<(SourceId, Digest)>,
}

/// The answer to a [`SlotRequest`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Admission {
    Granted,
    Queued,
    /// With the source and the workloads that failed, in words.
    HeldBack(String),
}

/// All that the limiter knows of a workload. Every reconcile reports it anew.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct SlotStatus {
    pub slot: Slot,
    pub outcome: Option<Outcome>,
}

/// Whether a workload has a slot or wants one.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Slot {
    #[default]
    None,
    Waiting(Rank),
    HeldBack,
    Taken,
}

/// How a workload's rollout onto the present contents ended.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Outcome {
    pub failed: bool,
    pub onto: Vec<(SourceId, Digest)>,
}

//! What we say about a workload. One reason feeds the Event, the metric label and `cert-rotation status`.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    material::{Cause, Digest},
    source::SourceId,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Current,
    Unknown,
    Waiting,
    Rolling,
    Stale,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Current => "current",
            Self::Unknown => "unknown",
            Self::Waiting => "waiting",
            Self::Rolling => "rolling",
            Self::Stale => "stale",
        }
    }
}

/// Why a workload is in its state. The names are public, and some are stored in records.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reason {
    StartedAfterChange,
    Served,

    StartedBeforeLastWrite,
    Unreachable,
    NothingFollowed,
    KeyUnreadable,

    Rejected,
    SourceMissing,
    NotYetValid,
    SelfReload,
    Paused,
    Window,
    Delay,
    Settling,
    AwaitingStatus,
    Queued,
    HeldBack,

    Rollout,
    OtherRollout,

    OnDelete,
    Partition,
    RolloutPaused,
    Stalled,
    StampReverted,
    PredatesCertificate,
    WrongCertificate,
}

impl Reason {
    pub fn state(self) -> State {
        use Reason::*;
        match self {
            StartedAfterChange | Served => State::Current,
            StartedBeforeLastWrite | Unreachable | NothingFollowed | KeyUnreadable => State::Unknown,
            Rejected | SourceMissing | NotYetValid | SelfReload | Paused | Window | Delay | Settling
            | AwaitingStatus | Queued | HeldBack => State::Waiting,
            Rollout | OtherRollout => State::Rolling,
            OnDelete | Partition | RolloutPaused | Stalled | StampReverted | PredatesCertificate | WrongCertificate => {
                State::Stale
            }
        }
    }

    /// Whether nobody but the controller can find this out, so that it must be recorded.
    pub(super) fn is_finding(self) -> bool {
        matches!(self, Self::HeldBack | Self::StampReverted | Self::Served | Self::Unreachable | Self::WrongCertificate)
    }
}

/// A workload's standing.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Report {
    pub reason: Reason,
    pub message: String,
    /// Differs whenever the report deserves a new Event. `None` for a wait too short to be worth one.
    pub occasion: Option<Digest>,
    pub pods: usize,
    /// The pods that are not proven to have the present content.
    pub old_pods: usize,
    pub sources: Vec<SourceReport>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SourceReport {
    pub source: SourceId,
    /// When the certificate in the source expires.
    pub stored_expiry: Option<Timestamp>,
    /// When the first of those that the pods started with expires. `None` if that is not known of any pod.
    pub in_use_expiry: Option<Timestamp>,
    pub rejected: Option<Cause>,
}

//! The states of a workload. One reason feeds the Event, the metric label and `cert-rotation status`.

use handover_common::conditions::{self, Because};
use serde::{Deserialize, Serialize};

pub type Finding = conditions::Finding<Reason>;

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
    AddressRefused,
    NothingFollowed,
    PodsNotFound,
    SourceUnreadable,
    Throttled,
    OtherRelease,
    NotWatched,
    NotAdopted,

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
    WriteRefused,
    WriteFailed,
    NotRecorded,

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

impl Because for Reason {}

impl Reason {
    pub fn state(self) -> State {
        use Reason::*;
        match self {
            StartedAfterChange | Served => State::Current,
            StartedBeforeLastWrite
            | Unreachable
            | NothingFollowed
            | PodsNotFound
            | SourceUnreadable
            | AddressRefused
            | Throttled
            | OtherRelease
            | NotWatched
            | NotAdopted => State::Unknown,
            Rejected | SourceMissing | NotYetValid | SelfReload | Paused | Window | Delay | Settling
            | AwaitingStatus | Queued | HeldBack | WriteRefused | WriteFailed | NotRecorded => State::Waiting,
            Rollout | OtherRollout => State::Rolling,
            OnDelete | Partition | RolloutPaused | Stalled | StampReverted | PredatesCertificate | WrongCertificate => {
                State::Stale
            }
        }
    }

    /// What to report when a step then fails for `failure`. A failure to read ends no alert.
    pub fn overruled_by(self, failure: Self) -> Self {
        use Reason::*;
        let alerts = self.state() == State::Stale
            || matches!(self, Rejected | SourceMissing | HeldBack | WriteRefused | WriteFailed);
        if alerts && failure.state() == State::Unknown { self } else { failure }
    }

    pub fn is_rollout_blocker(self) -> bool {
        matches!(self, Self::OnDelete | Self::Partition | Self::RolloutPaused)
    }

    /// Whether it is recorded: nobody but the controller can find it out, or we must know later when it ended.
    pub fn is_recorded(self) -> bool {
        self.is_rollout_blocker()
            || matches!(
                self,
                Self::HeldBack | Self::StampReverted | Self::Served | Self::Unreachable | Self::WrongCertificate
            )
    }
}

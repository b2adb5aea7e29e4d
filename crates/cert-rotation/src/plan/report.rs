//! What we say about a workload. One reason feeds the Event, the metric label and `cert-rotation status`.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Case, Finding, after};
use crate::{
    material::{Cause, Digest},
    record::Pending,
    source::SourceId,
};

/// What is ordinary for a moment is worth an Event only when it lasts this long.
const BRIEF: Duration = Duration::from_secs(30);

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

    /// What to report when a step then fails for `failure`. Not being able to look ends no alert.
    pub fn overruled_by(self, failure: Self) -> Self {
        use Reason::*;
        let alerts = self.state() == State::Stale
            || matches!(self, Rejected | SourceMissing | HeldBack | WriteRefused | WriteFailed);
        if alerts && failure.state() == State::Unknown { self } else { failure }
    }

    pub(super) fn is_obstacle(self) -> bool {
        matches!(self, Self::OnDelete | Self::Partition | Self::RolloutPaused)
    }

    /// Whether it is recorded: nobody but the controller can find it out, or we must know later when it ended.
    pub(super) fn is_finding(self) -> bool {
        self.is_obstacle()
            || matches!(
                self,
                Self::HeldBack | Self::StampReverted | Self::Served | Self::Unreachable | Self::WrongCertificate
            )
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

impl Case<'_> {
    /// The report, and until when it is not worth an Event.
    pub(super) fn report(&self, finding: Finding, pending: Option<Pending>) -> (Report, Option<Timestamp>) {
        let Finding { reason, message, .. } = finding;
        let since = match reason {
            Reason::Settling | Reason::Queued | Reason::AwaitingStatus => pending.map(|pending| pending.since),
            Reason::PodsNotFound => Some(self.snapshot.active_at),
            _ => None,
        };
        let quiet_until = since.map(|since| after(since, BRIEF)).filter(|until| self.now < *until);
        // Counts and times in a message are no news. Another fault in a source is.
        let detail = if [Reason::Rejected, Reason::SourceMissing].contains(&reason) { message.as_str() } else { "" };
        let occasion = Digest::of([format!("{reason:?} {} {detail}", self.record.changes)]);
        let pods = self.snapshot.pods.len();
        let report = Report {
            occasion: quiet_until.is_none().then_some(occasion),
            reason,
            message,
            pods,
            old_pods: self
                .census
                .pods
                .iter()
                .filter(|(pod, standing)| self.is_in_doubt(pod, *standing))
                .count()
                .min(pods),
            sources: self.census.sources.iter().filter_map(|tracked| tracked.report(self.now)).collect(),
        };
        (report, quiet_until)
    }
}

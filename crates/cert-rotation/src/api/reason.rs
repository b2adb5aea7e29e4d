//! The states of a workload. One reason feeds the Event, the metric label and `cert-rotation status`.
//!
//! The comments on the reasons are copied into the manual.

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
    /// `current`. Every pod started with the current content of its sources.
    StartedAfterChange,
    /// `current`. Every pod also serves the current certificate on its `tls-port`.
    Served,

    /// `unknown`. Some pods are older than a write to a source that the controller did not see. `tls-port` settles the
    /// doubt, unless the write may have changed another value, such as `ca.crt`.
    StartedBeforeLastWrite,
    /// `unknown`. A pod shows no certificate on its `tls-port`.
    Unreachable,
    /// `unknown`. A pod with a `tls-port` has a link-local or cloud metadata address, which is never called.
    AddressRefused,
    /// `unknown`. The workload has opted in, but uses no certificate material. This fires no alert.
    NothingFollowed,
    /// `unknown`. The workload reports pods, but none is found, as when it has adopted a ReplicaSet with another name.
    /// A change still rolls it.
    PodsNotFound,
    /// `unknown`. A source, or the digest key, cannot be read.
    SourceUnreadable,
    /// `unknown`. The apiserver answers 429. The controller tries again after its `Retry-After`.
    Throttled,
    /// `unknown`. Another release serves the workload. Only Events and the metric show this: `status` names that
    /// release under `SERVED BY`.
    OtherRelease,
    /// `unknown`. The controller cannot watch the workload's namespace, kind or ConfigMaps. Only the metric shows this.
    NotWatched,
    /// `unknown`. No controller has written a record, or admission removes it. Only `status` shows this.
    NotAdopted,

    /// `waiting`. A source holds unusable certificate material.
    Rejected,
    /// `waiting`. A source that the pods need does not exist.
    SourceMissing,
    /// `waiting`. The new certificate's `notBefore` is in the future.
    NotYetValid,
    /// `waiting`. The pods have time left to reload the certificate by themselves.
    SelfReload,
    /// `waiting`. A roll is due, and the workload has the annotation `paused`.
    Paused,
    /// `waiting`. A roll is due, and the workload's `window` is closed or invalid.
    Window,
    /// `waiting`. A roll is due when the workload's `delay` ends.
    Delay,
    /// `waiting`. A roll is due once the sources have stopped changing for `--settle`.
    Settling,
    /// `waiting`. Another rollout may have just started. The workload's own controller gets up to 30 s to report it.
    AwaitingStatus,
    /// `waiting`. A roll is due, and `--max-rollouts` other rollouts are in progress.
    Queued,
    /// `waiting`. Other rollouts onto the same content have stalled. The roll starts when they recover, when the source
    /// changes again, on request, or an hour before the certificate in use expires.
    HeldBack,
    /// `waiting`. The apiserver refuses the patch of the workload, because of a missing permission, an admission policy
    /// or the size of the annotations.
    WriteRefused,
    /// `waiting`. The patch of the workload got a server error or no answer, as when an admission webhook is down.
    WriteFailed,
    /// `waiting`. A roll is due, and the controller is down or cannot write. Only `status` shows this.
    NotRecorded,

    /// `rolling`. A rollout that cert-rotation started is replacing the old pods.
    Rollout,
    /// `rolling`. A rollout that something else started is replacing the old pods.
    OtherRollout,

    /// `stale`. The update strategy `OnDelete` keeps the old pods.
    OnDelete,
    /// `stale`. The StatefulSet's partition keeps the old pods.
    Partition,
    /// `stale`. The Deployment or Argo Rollout is paused, and keeps the old pods.
    RolloutPaused,
    /// `stale`. The rollout passed its progress deadline, or no pod came or went for `--rollout-timeout`.
    Stalled,
    /// `stale`. The hash was removed from the pod template while old pods remained.
    StampReverted,
    /// `stale`. Some pods started before the certificate became valid, so they cannot have it.
    PredatesCertificate,
    /// `stale`. A pod serves a certificate that is in no followed Secret.
    WrongCertificate,
}

/// The reason of an Event on a workload. The names are public.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EventReason {
    /// A roll has started. The message names the sources, their expiry and the start of the hash.
    CertRotated,
    /// A source is unusable, so the workload does not roll.
    CertRejected,
    /// A roll has started onto certificate material that could not be fully checked.
    CertUnverified,
    /// A roll has started onto an immutable source that was recreated. A kubelet may give new pods its cached copy.
    ImmutableReplaced,
    /// The state became `waiting`; the message begins with the reason. Settling and queueing are reported only after 30
    /// s.
    RollWaiting,
    /// The state became `rolling`, through a rollout that something else started.
    PodsRolling,
    /// The state became `current`.
    PodsCurrent,
    /// The state became `unknown`; the message begins with the reason.
    PodsUnknown,
    /// The state became `stale`; the message begins with the reason.
    PodsStale,
    /// This release now serves the workload in place of another.
    TakenOver,
    /// This release may not write the Lease that shows that it runs, so another will take over. Only one workload of
    /// the namespace gets this Event.
    AnswerRefused,
    /// An annotation is malformed or misspelt. The others still apply, and what was followed stays followed.
    InvalidAnnotation,
    /// The workload has over 100 sources, and only the first 100 are followed.
    TooManySources,
    /// The pods mount certificates from a CSI driver, which the controller cannot see.
    NotCovered,
    /// Something removes or refuses the record. Rolls continue, but a change while the controller is down is only
    /// reported, not rolled.
    RecordReverted,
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

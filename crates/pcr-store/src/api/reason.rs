//! The reasons of conditions and Events.

use std::error::Error;

use handover_common::conditions::{self, Because, Condition, Conditions, Status};
use handover_runtime::calls::throttled_for;
use serde::{
    Deserialize,
    de::{IntoDeserializer, value},
};

/// Why a condition is as it is. The same word serves Events and metrics.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[allow(missing_docs)]
pub enum Reason {
    // An image's values.
    Computing,
    ImageCommitted,
    ComputationFailed,
    RegistryUnavailable,
    LoginRejected,
    PlatformNotFound,
    InvalidPlatform,
    // Whether Trustee holds something.
    Publishing,
    Published,
    PlatformRequired,
    NoTrustee,
    TrusteeUnreachable,
    TrusteeHung,
    Unauthorized,
    InvalidSecret,
    Rejected,
    WriteDropped,
    NotOurs,
    ClaimRequired,
    Restoring,
    AwaitingSuccessor,
    DamagedStatus,
    TooLarge,
    NearLimit,
    Fits,
    // Whether Trustee enforces it.
    TestPassed,
    TestInconclusive,
    AdmitsStrangers,
    PolicyDiffers,
    ValuesDiffer,
    NoResourcePolicy,
    VerdictRefused,
    // The first takeover.
    AccessWouldChange,
    ImagesNotReady,
    NoAdminApi,
    // Removal.
    CrdMissing,
    CrdReinstalled,
    Deleting,
    // Keys.
    InvalidKey,
    Superseded,
    StillTrusted,
    SecretNotOwned,
    // The Trustee itself.
    NonUnique,
    Installed,
    RolledOut,
    RollingOut,
    Stopped,
    UnusableImage,
    PlainHttpRefused,
    DeploymentFailed,
    // Alongside upstream's operator.
    SameAsUpstream,
    DiffersFromUpstream,
    // A registry, or a proxy in front of Trustee.
    RateLimited,
    AddressRefused,
    // The apiserver.
    Throttled,
    ListFailed,
    ReadFailed,
    WatchFailed,
    WriteFailed,
    FinalizerRefused,
    StatusRefused,
    LeaseLost,
}

impl Because for Reason {}

impl Reason {
    /// The reason of a stored condition, if it is one of ours.
    pub fn of(condition: &Condition) -> Option<Self> {
        Self::deserialize(IntoDeserializer::<value::Error>::into_deserializer(condition.reason.as_str())).ok()
    }

    /// The reason as a word.
    pub fn word(self) -> String {
        format!("{self:?}")
    }

    /// Whether it says that we cannot read something, and nothing about how things are.
    pub fn is_unknown(self) -> bool {
        matches!(self, Self::ListFailed | Self::ReadFailed | Self::WatchFailed | Self::Throttled)
    }

    /// This reason for a failed call to the apiserver, unless that answered 429.
    #[must_use]
    pub fn unless_throttled(self, error: &(dyn Error + 'static)) -> Self {
        if throttled_for(error).is_some() { Self::Throttled } else { self }
    }
}

/// A reason, and a message for people.
pub type Finding = conditions::Finding<Reason>;

/// Why a condition is true, or why it is not.
pub type Outcome = Result<Finding, Finding>;

/// Sets a condition from an outcome.
pub fn set_condition(conditions: &mut Conditions, type_: &str, outcome: &Outcome) {
    let (Ok(finding) | Err(finding)) = outcome;
    let status = if finding.reason.is_unknown() { Status::Unknown } else { outcome.is_ok().into() };
    conditions.set(type_, status, &finding.reason.word(), &finding.message);
}

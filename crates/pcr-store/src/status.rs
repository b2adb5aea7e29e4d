//! Reasons, and how a status is written.

use std::{error::Error, fmt::Debug};

use handover_common::conditions::{Condition, Conditions, Status};
use handover_runtime::calls::{store_status, throttled_for};
use kube::{Api, Resource, core::object::HasStatus};
use serde::{Serialize, de::DeserializeOwned};

use crate::api::{ApprovedImage, AttestationKey, Trustee};

/// Why a condition is as it is. The same word serves Events and metrics.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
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
    // Beside upstream's operator.
    SameAsUpstream,
    DiffersFromUpstream,
    // A registry, or what stands before Trustee.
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

impl Reason {
    /// The reason as a word.
    pub fn word(self) -> String {
        format!("{self:?}")
    }

    /// Whether it says that we cannot look, and nothing about how things are.
    pub fn is_unknown(self) -> bool {
        matches!(self, Self::ListFailed | Self::ReadFailed | Self::WatchFailed | Self::Throttled)
    }

    /// This reason for a failed call to the apiserver, unless that answered 429.
    #[must_use]
    pub fn unless_throttled(self, error: &(dyn Error + 'static)) -> Self {
        if throttled_for(error).is_some() { Self::Throttled } else { self }
    }

    /// This reason with its message.
    pub fn because(self, message: impl Into<String>) -> Verdict {
        Verdict { reason: self, message: message.into() }
    }
}

/// A reason and a message for people.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Verdict {
    /// The reason.
    pub reason: Reason,
    /// The message.
    pub message: String,
}

/// A condition that holds, or why it does not.
pub type Outcome = Result<Verdict, Verdict>;

/// Sets a condition from an outcome.
pub fn set(conditions: &mut Conditions, type_: &str, outcome: &Outcome) {
    let (Ok(verdict) | Err(verdict)) = outcome;
    let status = if verdict.reason.is_unknown() { Status::Unknown } else { outcome.is_ok().into() };
    conditions.set(type_, status, &verdict.reason.word(), &verdict.message);
}

/// A kind of ours that has conditions.
pub trait Reported: Resource + HasStatus<Status: Clone + Default + PartialEq> + Serialize {
    /// Those of a status.
    fn conditions(status: &Self::Status) -> &[Condition];
    /// The same to edit, and the status's `observedGeneration`.
    fn parts(status: &mut Self::Status) -> (&mut Vec<Condition>, &mut Option<i64>);
}

macro_rules! reported {
    ($($kind:ty),+) => {$(
        impl Reported for $kind {
            fn conditions(status: &Self::Status) -> &[Condition] {
                &status.conditions
            }

            fn parts(status: &mut Self::Status) -> (&mut Vec<Condition>, &mut Option<i64>) {
                (&mut status.conditions, &mut status.observed_generation)
            }
        }
    )+};
}
reported!(ApprovedImage, AttestationKey, Trustee);

/// Stores `status` if it differs, provided that the object is still as it was `seen`. Returns whether it wrote.
pub async fn write<K>(api: &Api<K>, seen: &K, status: K::Status) -> kube::Result<bool>
where
    K: Resource + HasStatus<Status: PartialEq> + Clone + Debug + Serialize + DeserializeOwned,
{
    match store_status(api, seen, status, crate::NAME).await {
        Err(kube::Error::Api(refusal)) if refusal.is_not_found() => Ok(false),
        result => result.map(|stored| stored.is_some()),
    }
}

//! Reasons, and how a status is written.

use std::fmt::Debug;

use handover_common::{calls::store_status, conditions::Conditions};
use kube::{Api, Resource, core::object::HasStatus};
use serde::{Serialize, de::DeserializeOwned};

/// Why a condition is as it is. The same word serves Events and metrics.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Reason {
    // An image's values.
    Computing,
    ImageCommitted,
    ComputationFailed,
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
    ListFailed,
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
    // Keys.
    InvalidKey,
    Superseded,
    // The Trustee itself.
    NonUnique,
    Installed,
    RolledOut,
    RollingOut,
    Stopped,
    UnusableImage,
    PlainHttpRefused,
    DeploymentFailed,
}

impl Reason {
    /// The reason as a word.
    pub fn word(self) -> String {
        format!("{self:?}")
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
    conditions.set(type_, outcome.is_ok(), &verdict.reason.word(), &verdict.message);
}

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

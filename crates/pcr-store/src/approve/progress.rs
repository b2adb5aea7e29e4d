//! How far the prediction for an image has come.

use std::time::Duration;

use handover_common::conditions::Because;
use handover_runtime::{calls::throttled_for, output::causes};

use crate::{
    api::{Finding, Reason, RejectedLogin},
    boot::{Refusal, chain::Chain, event::Digest, layout::File, prediction::Prediction},
    registry,
};

/// After this many attempts, a transient failure is reported as a lasting one. The attempts go on.
const QUIET_ATTEMPTS: u32 = 5;

/// What became of a plan.
#[derive(Clone, PartialEq)]
pub enum Progress {
    /// The stored values stay.
    Kept,
    /// Nothing can be computed now.
    Waiting(Finding),
    /// The image waits while others are read.
    Queued,
    /// It is being read.
    Started,
    /// That failed, and these logins were rejected.
    Failed(Failure, Vec<RejectedLogin>),
    /// There are new values.
    Done(Computed),
}

/// A prediction that was made.
#[derive(Clone, PartialEq)]
pub struct Computed {
    /// The digest of all that it depends on.
    pub inputs: Digest,
    /// The chain.
    pub chain: Chain,
    /// Its files.
    pub files: Vec<File>,
    /// The values.
    pub predictions: Vec<Prediction>,
}

/// Why there is none.
#[derive(Clone, PartialEq)]
pub struct Failure {
    /// The cause.
    pub why: Finding,
    /// The least wait before another attempt, or `None` if the image will never do.
    pub wait: Option<Duration>,
}

impl Failure {
    /// A failed read from the apiserver, which may ask for a pause.
    pub fn unread(what: &str, error: &kube::Error) -> Self {
        let why = Reason::ReadFailed.unless_throttled(error).because(format!("cannot read {what}: {}", causes(error)));
        Self { why, wait: Some(throttled_for(error).unwrap_or_default()) }
    }

    /// The same, as it is reported at this attempt.
    #[must_use]
    pub fn at_attempt(mut self, attempts: u32) -> Self {
        if self.why.reason == Reason::RegistryUnavailable && attempts < QUIET_ATTEMPTS {
            self.why.reason = Reason::Computing;
        }
        self
    }
}

impl From<Finding> for Failure {
    fn from(why: Finding) -> Self {
        Self { why, wait: Some(Duration::ZERO) }
    }
}

impl From<Refusal> for Failure {
    fn from(Refusal(why): Refusal) -> Self {
        Self { why: Reason::ComputationFailed.because(why), wait: None }
    }
}

impl From<registry::Error> for Failure {
    fn from(error: registry::Error) -> Self {
        match error {
            registry::Error::Transient(why) => Reason::RegistryUnavailable.because(why).into(),
            registry::Error::RateLimited(why, wait) => Self { why: Reason::RateLimited.because(why), wait: Some(wait) },
            registry::Error::LoginRejected(why) => {
                let wait = "A rejected login gets another try when its Secret changes, or else within an hour";
                Reason::LoginRejected.because(format!("{why}. {wait}")).into()
            }
            registry::Error::Unavailable(why) => Reason::ComputationFailed.because(why).into(),
            registry::Error::AddressRefused(_) => Reason::AddressRefused.because(error.to_string()).into(),
            registry::Error::Large => Reason::Computing.because(error.to_string()).into(),
            registry::Error::Refused(why) => why.into(),
        }
    }
}

//! What can go wrong, sorted by the reason that `Ready` then gives.

use handover_common::finalizer;
use handover_runtime::{
    calls::{is_refusal, throttled_for},
    output::causes,
    process::{NotLeading, lost_lease},
};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Its message is free of secrets.
    #[error("{1}")]
    Refused(Cause, String),
    #[error("a call to the apiserver failed")]
    Kube(#[from] kube::Error),
    #[error("Keystone was not called")]
    NotLeading(#[from] NotLeading),
    #[error("the work has been dealt with meanwhile")]
    Overtaken,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    InvalidSpec,
    AuthSecretUnusable,
    InvalidCloudsYaml,
    TargetConflict,
    TooManyCredentials,
    AddressRefused,
    KeystoneUnreachable,
    KeystoneUnavailable,
    KeystoneError,
    LoginRefused,
    MultiFactorRequired,
    NoProject,
    Forbidden,
    LimitReached,
    RequestRejected,
    NewCredentialRefused,
    ApiserverError,
    ApiserverRefused,
    Throttled,
    FinalizerRefused,
    LeaseLost,
    InternalError,
}

impl Cause {
    pub fn because(self, message: impl Into<String>) -> Error {
        Error::Refused(self, message.into())
    }

    /// Whether it lies with the cluster or this process, and so says nothing of a login or of Keystone.
    pub fn is_local(self) -> bool {
        use Cause::{ApiserverError, ApiserverRefused, FinalizerRefused, InternalError, LeaseLost, Throttled};
        matches!(self, ApiserverError | ApiserverRefused | FinalizerRefused | LeaseLost | InternalError | Throttled)
    }

    /// Whether it may well pass with nobody's help.
    pub fn is_transient(self) -> bool {
        use Cause::{ApiserverError, KeystoneError, KeystoneUnavailable, KeystoneUnreachable, LeaseLost, Throttled};
        matches!(
            self,
            KeystoneUnreachable | KeystoneUnavailable | KeystoneError | ApiserverError | LeaseLost | Throttled
        )
    }

    /// Whether the login is of no use for the purpose until someone changes something. A call that was never made
    /// does not show that.
    pub fn condemns_login(self) -> bool {
        !self.is_transient() && !self.is_local() && self != Self::AddressRefused
    }
}

impl Error {
    pub fn cause(&self) -> Cause {
        match self {
            Self::Refused(cause, _) => *cause,
            _ if lost_lease(self) => Cause::LeaseLost,
            _ if throttled_for(self).is_some() => Cause::Throttled,
            _ if is_refusal(self) => Cause::ApiserverRefused,
            _ => Cause::ApiserverError,
        }
    }

    /// Someone else wrote first. That is how preconditions work, and nothing to report.
    pub fn is_lost_race(&self) -> bool {
        match self {
            Self::Kube(kube::Error::Api(status)) => status.is_conflict() || status.is_already_exists(),
            other => matches!(other, Self::Overtaken),
        }
    }

    /// A finalizer of `object` was not added or removed.
    pub fn of_finalizer(object: &str, error: finalizer::Error) -> Self {
        let why = |error: &dyn std::fmt::Display| format!("cannot change the finalizers of {object}: {error}");
        match error {
            finalizer::Error::Kube(error) if is_refusal(&error) => {
                Cause::FinalizerRefused.because(why(&causes(&error)))
            }
            undone @ finalizer::Error::Undone(_) => Cause::FinalizerRefused.because(why(&undone)),
            finalizer::Error::Kube(error) => Self::Kube(error),
            other => Cause::ApiserverError.because(why(&other)),
        }
    }
}

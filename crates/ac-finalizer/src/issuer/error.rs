//! What can go wrong, sorted by the reason that `Ready` then gives.

use handover_common::{finalizer, output::causes};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Its message is free of secrets.
    #[error("{1}")]
    Refused(Cause, String),
    #[error("the apiserver failed")]
    Kube(#[from] kube::Error),
    #[error("the work has been dealt with meanwhile, or is now another process's")]
    Overtaken,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    InvalidSpec,
    AuthSecretUnusable,
    InvalidCloudsYaml,
    TargetConflict,
    TooManyCredentials,
    KeystoneUnreachable,
    KeystoneError,
    LoginRefused,
    NoProject,
    Forbidden,
    LimitReached,
    RequestRejected,
    NewCredentialRefused,
    ApiserverError,
}

impl Cause {
    pub fn because(self, message: impl Into<String>) -> Error {
        Error::Refused(self, message.into())
    }

    /// Whether it may well pass with nobody's help.
    pub fn is_transient(self) -> bool {
        matches!(self, Self::KeystoneUnreachable | Self::KeystoneError | Self::ApiserverError)
    }
}

impl Error {
    pub fn cause(&self) -> Cause {
        match self {
            Self::Refused(cause, _) => *cause,
            Self::Kube(_) | Self::Overtaken => Cause::ApiserverError,
        }
    }

    /// Someone else wrote first. That is how preconditions work, and nothing to report.
    pub fn is_lost_race(&self) -> bool {
        match self {
            Self::Kube(kube::Error::Api(status)) => status.is_conflict() || status.is_already_exists(),
            other => matches!(other, Self::Overtaken),
        }
    }
}

impl From<finalizer::Error> for Error {
    fn from(error: finalizer::Error) -> Self {
        match error {
            finalizer::Error::Kube(error) => Self::Kube(error),
            other => Cause::ApiserverError.because(causes(&other)),
        }
    }
}

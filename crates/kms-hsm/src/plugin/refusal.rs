//! Why a call failed. An apiserver passes a plugin's errors on to its own clients and into its health checks, so
//! callers get the reason alone, and the log gets the details.

use tonic::{Code, Status};

use crate::vault::{Cause, VaultError};

pub(super) struct Refusal {
    pub code: Code,
    /// One word of a closed set.
    pub reason: String,
    pub detail: String,
}

impl Refusal {
    pub(super) fn no_keyring(detail: String) -> Self {
        Self { code: Code::Unavailable, reason: "NoKeyring".to_owned(), detail }
    }

    pub(super) fn unknown_key(detail: String) -> Self {
        Self { code: Code::FailedPrecondition, reason: "KeyNotInKeyring".to_owned(), detail }
    }

    pub(super) fn of(cause: Cause, detail: impl Into<String>) -> Self {
        let code = match cause {
            Cause::BadRequest => Code::InvalidArgument,
            cause if cause.is_definite() => Code::FailedPrecondition,
            _ => Code::Unavailable,
        };
        Self { code, reason: cause.to_string(), detail: detail.into() }
    }
}

impl From<VaultError> for Refusal {
    fn from(error: VaultError) -> Self {
        Self::of(error.cause, error.to_string())
    }
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        Self::new(refusal.code, refusal.reason)
    }
}

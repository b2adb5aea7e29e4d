//! Why a call failed. An apiserver passes a plugin's errors on to its own clients and into its health checks, so
//! callers get the reason alone, and the log gets the details.

use tonic::{Code, Status};

use crate::{cause::Cause, store::StoreError};

pub(super) struct CallError {
    pub code: Code,
    /// One word of a closed set.
    pub reason: String,
    pub detail: String,
}

impl CallError {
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

impl From<StoreError> for CallError {
    fn from(error: StoreError) -> Self {
        Self::of(error.cause, error.to_string())
    }
}

impl From<CallError> for Status {
    fn from(error: CallError) -> Self {
        Self::new(error.code, error.reason)
    }
}

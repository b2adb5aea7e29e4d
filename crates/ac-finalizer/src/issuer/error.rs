//! Why a reconcile failed, and the reason that `Ready` then gives.

use std::{fmt, sync::Arc};

use handover_common::{
    conditions::{Because, Finding},
    finalizer,
};
use handover_runtime::{
    calls::{is_refusal, throttled_for},
    output::causes,
    process::{NotLeading, lost_lease},
};

use crate::{api::IssuerReason, keystone};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// It can be cloned, since a snapshot keeps it for the plan.
#[derive(Debug, Clone)]
pub enum Error {
    /// Its message is free of secrets.
    Failed(Finding<IssuerReason>),
    Kube(Arc<kube::Error>),
    NotLeading(NotLeading),
    /// Another process, such as the next leader, has published the pending credential or given it up.
    Overtaken,
}

impl Error {
    pub fn reason(&self) -> IssuerReason {
        match self {
            Self::Failed(finding) => finding.reason,
            _ if lost_lease(self) => IssuerReason::LeaseLost,
            _ if throttled_for(self).is_some() => IssuerReason::Throttled,
            _ if is_refusal(self) => IssuerReason::ApiserverRefused,
            _ => IssuerReason::ApiserverError,
        }
    }

    /// A finalizer of `object` was not added or removed.
    pub fn of_finalizer(object: &str, error: finalizer::Error) -> Self {
        let why = |error: &dyn fmt::Display| format!("cannot change the finalizers of {object}: {error}");
        match error {
            finalizer::Error::Kube(error) if is_refusal(&error) => {
                IssuerReason::FinalizerRefused.because(why(&causes(&error))).into()
            }
            undone @ finalizer::Error::Undone(_) => IssuerReason::FinalizerRefused.because(why(&undone)).into(),
            finalizer::Error::Kube(error) => error.into(),
            other => IssuerReason::ApiserverError.because(why(&other)).into(),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Failed(finding) => &finding.message,
            Self::Kube(_) => "a call to the apiserver failed",
            Self::NotLeading(_) => "Keystone was not called",
            Self::Overtaken => "another replica has already handled the pending credential",
        })
    }
}

/// Not derived, since the source would then be the `Arc`, in which the runtime finds no status code.
impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Kube(error) => Some(&**error),
            Self::NotLeading(error) => Some(error),
            Self::Failed(_) | Self::Overtaken => None,
        }
    }
}

impl From<Finding<IssuerReason>> for Error {
    fn from(finding: Finding<IssuerReason>) -> Self {
        Self::Failed(finding)
    }
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        Self::Kube(Arc::new(error))
    }
}

impl From<keystone::Error> for Error {
    fn from(error: keystone::Error) -> Self {
        match error {
            keystone::Error::Failed(finding) => Self::Failed(finding),
            keystone::Error::NotLeading(error) => Self::NotLeading(error),
        }
    }
}

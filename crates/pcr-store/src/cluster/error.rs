//! The error of a reconcile.

use handover_common::finalizer;

/// Why a reconcile has to be repeated.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A call to the apiserver failed.
    #[error("a call to the apiserver failed")]
    Kube(#[from] kube::Error),
    /// A finalizer could not be changed.
    #[error("cannot change a finalizer")]
    Finalizer(#[source] finalizer::Error),
    /// A status was accepted, and something else was stored.
    #[error(
        "the apiserver did not keep what was written: an admission webhook or policy changes it, or the CRD is old"
    )]
    NotKept,
}

impl From<finalizer::Error> for Error {
    fn from(error: finalizer::Error) -> Self {
        match error {
            finalizer::Error::Kube(error) => Self::Kube(error),
            other => Self::Finalizer(other),
        }
    }
}

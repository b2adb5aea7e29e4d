//! Why a reconcile failed. What is wrong on the node is no error, but part of the report.

use handover_runtime::process::NotLeading;

use crate::cluster::resource::ReadError;

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error("cannot write the node's files")]
    NotLeading(#[from] NotLeading),
    #[error("cannot store the report")]
    Report(#[source] kube::Error),
}

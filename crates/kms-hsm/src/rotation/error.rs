//! Why a reconcile failed. What blocks a rotation is no error, but a finding of the plan.

use handover_runtime::process::NotLeading;

use crate::cluster::resource::ReadError;

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error("cannot tell whether the release of {lease} still runs")]
    OtherRelease { lease: String, source: kube::Error },
    #[error("cannot write a canary")]
    Canary(#[from] NotLeading),
    #[error("cannot store the status")]
    Status(#[source] kube::Error),
}

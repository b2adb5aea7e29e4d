//! Why a call to Keystone failed.

use handover_common::conditions::Finding;
use handover_runtime::process::NotLeading;

use crate::api::IssuerReason;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Its message is free of secrets.
    #[error(transparent)]
    Failed(#[from] Finding<IssuerReason>),
    #[error("Keystone was not called")]
    NotLeading(#[from] NotLeading),
}

//! The custom resources, the names that go with them, and what we store on Secrets.

// Clippy takes the `type_` of one printer column for a duplicate of the next one's.
#![allow(clippy::duplicated_attributes)]

mod credential;
mod guard;
mod hold;
mod names;
mod profile;
mod reason;
pub(crate) mod record;
pub(crate) mod schedule;
pub(crate) mod stamp;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;

pub use self::{credential::*, guard::*, names::*, profile::*};
pub(crate) use self::{
    hold::{Basis, Claim, Hold, HoldId, Holder, Members, Summary},
    reason::{GuardReason, IssuerReason},
    record::Record,
    schedule::Schedule,
    stamp::Stamp,
};

/// The definitions of all three kinds.
pub fn crds() -> [CustomResourceDefinition; 3] {
    [ApplicationCredential::crd(), ConsumerProfile::crd(), CredentialGuard::crd()]
}

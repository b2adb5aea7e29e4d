//! The kinds of `attestation.handover.dev/v1alpha1`. Where the upstream operator has a name, we use it.

// The structs that the derive makes cannot be given comments.
#![allow(missing_docs)]

mod image;
mod imports;
mod key;
mod names;
mod platform;
mod reason;
mod reported;
mod schema;
mod trustee;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;

pub use self::{
    image::{ApprovedImage, ApprovedImageSpec, ApprovedImageStatus, RejectedLogin},
    imports::{IMPORT_RECORD, ImportHistory, Past},
    key::{AttestationKey, AttestationKeySpec, AttestationKeyStatus, ResourcePattern},
    names::{
        ACCEPT_DIFFERENCE, CLAIM, COMMITTED, DEFAULT_PLATFORM, DEPLOYED, ENFORCING, FINALIZER, IMPORTED, KEY_LABEL,
        MACHINE, MATCHES_UPSTREAM, POLICY_INSTALLED, TRUSTEE_LABEL, WITHDRAWN, WITHIN_LIMIT,
    },
    platform::{BootPlatform, BootPlatformSpec, FirmwareVariables},
    reason::{Finding, Outcome, Reason, set_condition},
    reported::Reported,
    schema::Ref,
    trustee::{
        AdminSchema, DEFAULT_REQUEST_LIMIT, External, MANAGED_PORT, Managed, Ownership, RESTORE_WINDOW, Transport,
        Trustee, TrusteeSpec, TrusteeStatus,
    },
};

/// All our CRDs.
pub fn crds() -> [CustomResourceDefinition; 4] {
    [ApprovedImage::crd(), AttestationKey::crd(), BootPlatform::crd(), Trustee::crd()]
}

//! Keeps a namespace's Trustee in step with its images and keys.
//!
//! [`wanted`] says what Trustee should hold, [`delivery`] writes that and reads it back, and [`report`] decides what
//! the read-back proves about each object. [`managed`] deploys a Trustee of our own.

pub mod client;
pub mod delivery;
pub mod managed;
pub(crate) mod publisher;
pub mod report;
pub mod wanted;

/// The attestation policy, without which reference values bind nothing.
pub const ATTESTATION_POLICY: &str = include_str!("attestation.rego");
/// The resource policy, without which a failed attestation still gets resources.
pub const RESOURCE_POLICY: &str = include_str!("resource.rego");

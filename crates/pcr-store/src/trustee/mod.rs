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

/// [`ATTESTATION_POLICY`], without its rule for Azure's vTPM if every node must have a trusted key.
pub fn attestation_policy(require_trusted_key: bool) -> String {
    let paragraphs = ATTESTATION_POLICY.split_inclusive("\n\n");
    paragraphs.filter(|paragraph| !(require_trusted_key && paragraph.contains("az-snp-vtpm"))).collect()
}

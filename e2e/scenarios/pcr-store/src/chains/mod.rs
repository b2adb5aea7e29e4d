//! A chain for every field of the four kinds.

mod approvals;
mod trustees;

use anyhow::Result;
use handover_lab::{TestEnv, chain};
use pcr_store::{
    api::{FINALIZER, KEY_LABEL, MACHINE, TRUSTEE_LABEL, WITHDRAWN},
    managed::rollout::{FAILED, LAST_GOOD},
};

use self::{approvals::Approvals, trustees::Trustees};

/// A finalizer, and what only pcr-store writes.
const OURS: [&str; 9] = [
    FINALIZER,
    KEY_LABEL,
    MACHINE,
    WITHDRAWN,
    TRUSTEE_LABEL,
    LAST_GOOD,
    FAILED,
    "attestation.handover.dev/configuration",
    "attestation.handover.dev/wanted-by",
];

pub async fn every_field_of_an_image_key_or_platform_ends_as_on_a_fresh_start(env: &TestEnv) -> Result<()> {
    let (driver, chains) = Approvals::start(env).await?;
    chain::ensure_complete("pcr-store", &[chains.clone(), trustees::chains("", "", "")].concat(), &[], &OURS)?;
    chain::run(&driver, &chains).await?;
    driver.ensure_nothing_lingers().await
}

pub async fn every_field_of_a_trustee_ends_as_on_a_fresh_start(env: &TestEnv) -> Result<()> {
    let (driver, chains) = Trustees::start(env).await?;
    chain::run(&driver, &chains).await?;
    driver.ensure_nothing_lingers().await
}

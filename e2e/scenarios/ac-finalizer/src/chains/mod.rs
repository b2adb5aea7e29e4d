//! A chain for every field of the three kinds.

mod guard;
mod issuer;

use anyhow::Result;
use handover_lab::{Scenario, TestEnv, chain, scenarios};

use crate::{
    NAME,
    fixture::{HOLDS, nothing_in_use_is_exposed},
};

/// Finalizers, and what only the controller writes.
const OURS: [&str; 3] = [HOLDS, "credentials.handover.dev/issued", "credentials.handover.dev/revoke"];

pub fn scenarios() -> Vec<Scenario> {
    let shared = scenarios![nothing_in_use_is_exposed => every_field_of_a_credential_ends_as_on_a_fresh_start];
    // A broken profile keeps every issuer in the cluster from revoking.
    let alone = scenarios![nothing_in_use_is_exposed => every_field_of_a_guard_or_profile_ends_as_on_a_fresh_start];
    shared.into_iter().chain(alone.into_iter().map(Scenario::alone)).collect()
}

async fn every_field_of_a_credential_ends_as_on_a_fresh_start(env: &TestEnv) -> Result<()> {
    chain::run(&issuer::Issuing::start(env).await?, &issuer::chains()).await
}

async fn every_field_of_a_guard_or_profile_ends_as_on_a_fresh_start(env: &TestEnv) -> Result<()> {
    chain::ensure_complete(NAME, &[guard::chains(), issuer::chains()].concat(), &[], &OURS)?;
    chain::run(&guard::Guarding::start(env).await?, &guard::chains()).await
}

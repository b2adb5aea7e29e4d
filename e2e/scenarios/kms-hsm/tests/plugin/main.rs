//! The real plugin, `check` and `audit`, with no apiserver anywhere.

#![cfg(test)]

mod audit;
mod disagreement;
mod drop_in;
mod faults;
mod formats;
mod keyring;
mod lifecycle;
mod limits;
mod noise;
mod request_rate;
mod revert;
mod signin;

use anyhow::Result;
use handover_lab::workspace::Profile;
use kms_hsm::key::Key;
use kms_hsm_scenarios::{
    plugin::{Plugin, key_flags},
    vault::TestVault,
};

const KEY_VAULT: &str = "prod.vault.azure.net";
const MANAGED_HSM: &str = "prod.managedhsm.azure.net";

/// A plugin that has `key` in its flags.
async fn start(vault: &TestVault, key: &Key, flags: &[&str]) -> Result<Plugin> {
    let flags = key_flags(key).into_iter().chain(flags.iter().map(|flag| (*flag).to_owned()));
    Plugin::start(vault, key.azure().version(), &flags.collect::<Vec<_>>(), Profile::Debug).await
}

/// The double, a key in it, and a plugin that has found that key healthy.
async fn healthy(flags: &[&str]) -> Result<(TestVault, Key, Plugin)> {
    let vault = TestVault::double(KEY_VAULT).await?;
    let key = vault.new_version().await?;
    let plugin = start(&vault, &key, flags).await?;
    assert_eq!(plugin.status().await?.healthz, "ok");
    Ok((vault, key, plugin))
}

/// How many calls of this operation the vault has answered with this status.
fn calls(vault: &TestVault, operation: &str, status: u16) -> usize {
    let count = |calls: &[vault_double::Call]| {
        calls.iter().filter(|call| call.operation == operation && call.status == status).count()
    };
    vault.inspect(|vault| count(&vault.calls)).unwrap()
}

#[track_caller]
fn assert_fails<T, E: std::fmt::Display>(result: Result<T, E>, mention: &str) {
    let error = format!("{:#}", result.err().unwrap_or_else(|| panic!("no failure that mentions {mention}")));
    assert!(error.contains(mention), "{error}");
}

/// The caller gets `reason` and nothing else, and the log mentions `detail`.
#[track_caller]
fn assert_refused<T>(plugin: &Plugin, result: Result<T, tonic::Status>, reason: &str, detail: &str) {
    assert_eq!(result.err().as_ref().map(tonic::Status::message), Some(reason));
    assert!(plugin.process.log().contains(detail), "{}", plugin.process.log());
}

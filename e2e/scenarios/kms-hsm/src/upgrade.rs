//! From the last release to today's controller, agent and plugin.

use anyhow::{Result, ensure};
use handover_lab::{TestEnv, upgrade, workspace::Profile};
use handover_runtime::lock;
use kms_hsm::api::KeyState;
use serde_json::json;

use crate::{
    fixture::Fixture,
    handover::{Handover, resources, state_of},
    traffic,
};

/// The fixture must have been founded with the last release.
pub(crate) async fn an_upgrade_in_mid_rotation_rewrites_nothing_and_reads_everything(env: &TestEnv) -> Result<()> {
    env.say("The last release rotates the key, and cannot move one Secret off the old one.");
    traffic::seed(env, 0..20).await?;
    let (fixture, released) = (Fixture::of(env)?, Handover::adopt(env).await?);
    let (node, first, second) = (&fixture.nodes[0], &fixture.first_key, &fixture.vault.new_version().await?);
    let webhooks = traffic::guard(env, "seed-000003").await?;
    released.edit(json!({"backupRetention": "720h"})).await?;
    released.want(second).await?;
    released.ready_says("ObjectsRefused", "seed-000003").await?;
    let stored = upgrade::stop(env, [resources(env)]).await?;
    let (keyring, ciphertext) = (fs_err::read(&node.keyring)?, fixture.raw("secrets").await?);
    for key in [first, second] {
        ensure!(ciphertext.values().any(|value| value.contains(&key.id())), "nothing is under {key}");
    }
    let untouched = async || {
        ensure!(fs_err::read(&node.keyring)? == keyring, "the keyring file was rewritten");
        let now = fixture.raw("secrets").await?;
        let rewritten = ciphertext.iter().find(|&(path, value)| now.get(path) != Some(value));
        ensure!(rewritten.is_none(), "{:?} was rewritten", rewritten.map(|(path, _)| path));
        traffic::verify(env).await
    };

    env.say("The chart is upgraded first. Today's controller and agent change nothing.");
    *lock(&fixture.profile) = Profile::Debug;
    let today = Handover::install(env, &["secrets"]).await?;
    today.agents[0].counts("handover_kms_agent_syncs_total", &[("result", "ok")], 2).await?;
    today.controller.counts("handover_kms_reconciles_total", &[("result", "ok")], 3).await?;
    // The apiserver's counters rise with each attempt on the Secret that is left.
    stored.ensure_kept(&["/oldReads"]).await?;
    untouched().await?;

    env.say("Today's plugin starts from the keyring file alone, and decrypts for an apiserver with empty caches.");
    today.stop();
    fixture.restart_plugin(node).await?;
    fixture.restart_apiserver(node).await?;
    untouched().await?;

    env.say("The inherited rotation ends, and another follows.");
    webhooks.delete("guard").await?;
    today.resume().await?;
    today.verified(second).await?;
    let third = fixture.vault.new_version().await?;
    today.want(&third).await?;
    let status = today.verified(&third).await?;
    for key in [first, second] {
        ensure!(state_of(&status, key) == Some(KeyState::Unused), "{key} is not kept for the backups: {status:?}");
    }
    traffic::verify(env).await.map(drop)
}

/// The last release retired keys on the word of `spec.resources` alone.
pub(crate) async fn an_upgrade_blocks_a_retired_key_until_it_is_proven_again(env: &TestEnv) -> Result<()> {
    env.say("The last release retires a key, which is then disabled.");
    traffic::seed(env, 0..5).await?;
    let (fixture, released) = (Fixture::of(env)?, Handover::adopt(env).await?);
    let (node, old, new) = (&fixture.nodes[0], &fixture.first_key, &fixture.vault.new_version().await?);
    released.want(new).await?;
    let retired = released.key_is(old, KeyState::Retired, "").await?;
    fixture.vault.update(old, json!({"enabled": false})).await?;
    let stored = upgrade::stop(env, [resources(env)]).await?;

    env.say("Today's agent finds no file where it looks, and the plugin is still the old one.");
    let aside = node.encryption.with_extension("aside");
    fs_err::rename(&node.encryption, &aside)?;
    *lock(&fixture.profile) = Profile::Debug;
    let today = Handover::install(env, &["secrets"]).await?;
    today.key_is(old, KeyState::Unused, "--encryption-config").await?;
    today.key_is(old, KeyState::Unused, "does not count uses").await?;
    today.has_event("KeyHeld").await?;
    stored.ensure_kept(&["/keys/0/state"]).await?;

    env.say("With both in place it is retired again, with no new pass and no new retention.");
    fs_err::rename(&aside, &node.encryption)?;
    fixture.restart_plugin(node).await?;
    let again = today.key_is(old, KeyState::Retired, "").await?;
    ensure!((again.keys, again.proof) == (retired.keys, retired.proof), "something began again");
    traffic::verify(env).await.map(drop)
}

/// The last release's chart takes the CRDs' schemas back, and the plugin, which is no part of it, stays.
pub(crate) async fn a_rollback_and_a_second_upgrade_lose_no_key(env: &TestEnv) -> Result<()> {
    traffic::seed(env, 0..5).await?;
    let (fixture, today) = (Fixture::of(env)?, Handover::adopt(env).await?);
    let (first, second, third) =
        (&fixture.first_key, &fixture.vault.new_version().await?, &fixture.vault.new_version().await?);
    today.want(second).await?;
    today.key_is(first, KeyState::Retired, "").await?;

    env.say("The last release takes over what today's has stored, and rotates the key.");
    today.stop();
    *lock(&fixture.profile) = Profile::LastRelease;
    let released = Handover::install(env, &["secrets"]).await?;
    released.want(third).await?;
    let status = released.verified(third).await?;
    ensure!(status.observed_uid.is_none() && status.keys.len() == 3, "{status:?}");

    released.stop();
    *lock(&fixture.profile) = Profile::Debug;
    let today = Handover::install(env, &["secrets"]).await?;
    today.until("today's status", |status| status.observed_uid.is_some()).await?;
    for key in [first, second] {
        today.key_is(key, KeyState::Retired, "").await?;
    }
    traffic::verify(env).await.map(drop)
}

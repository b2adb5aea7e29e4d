//! What users and clusters put in a rotation's way.

use anyhow::{Context, Result, ensure};
use handover_lab::TestEnv;
use kms_hsm::{
    api::{KeyState, Phase},
    files::load_keyring,
    key::{Key, azure::VaultType},
};
use serde_json::{Value, json};

use crate::{
    handover::{Handover, reference, state_of},
    traffic::{self, Traffic},
};

pub(super) async fn obstacles_are_named_and_nothing_is_claimed_past_them(env: &TestEnv) -> Result<()> {
    traffic::seed(env, 0..30).await?;
    let handover = &Handover::adopt(env).await?;
    let (vault, first) = (&handover.fixture.vault, &handover.fixture.first_key);
    let traffic = Traffic::start(env)?;
    the_apiserver_refuses_bad_specs(handover).await?;

    let curve = vault.create(&json!({"kty": "EC-HSM"})).await?;
    handover.want(&curve).await?;
    let status = handover.ready_says("KeyUnusable", "UnsupportedKeyType").await?;
    ensure!(status.keyring.is_some_and(|keyring| !keyring.contains(&curve)), "an EC key entered the keyring");

    env.say("A webhook that is down guards one Secret.");
    let webhooks = traffic::guard(env, "seed-000003").await?;
    let second = vault.new_version().await?;
    handover.want(&second).await?;
    let status = handover.ready_says("ObjectsRefused", &format!("secrets {}/seed-000003", env.namespace())).await?;
    ensure!(status.phase == Phase::Migrating && state_of(&status, first) == Some(KeyState::ReadOnly), "{status:?}");
    let left = handover.fixture.raw("secrets").await?.into_values().filter(|value| value.contains(&first.id())).count();
    ensure!(left == 1, "{left} Secrets are under the old key, and only one is guarded");

    env.say("The old key is disabled too early, and a third key arrives.");
    vault.update(first, json!({"enabled": false})).await?;
    handover.ready_says("KeyUnreadable", &format!("{first}: KeyDisabled")).await?;
    vault.update(first, json!({"enabled": true})).await?;
    let third = vault.new_version().await?;
    handover.want(&third).await?;
    handover.until("the queue", |status| status.queued_key.as_ref() == Some(&third)).await?;

    recreate_with_another_type(env, handover, &second).await?;
    webhooks.delete("guard").await?;
    handover.resources.delete("cluster").await?;
    let mut resource = handover.manifest().await?;
    resource["spec"]["azure"]["activeKey"] = reference(&third);
    handover.resources.create(&resource).await?;
    let status = handover.verified(&third).await?;
    ensure!([first, &second].iter().all(|key| state_of(&status, key) == Some(KeyState::Retired)), "{status:?}");

    handover.want(&second).await?;
    let status = handover.ready_says("KeyReused", second.azure().version()).await?;
    ensure!(state_of(&status, &third) == Some(KeyState::Active), "the cluster went back");
    ensure!(handover.events_name_nothing().await?.contains(&"ObjectsRefused".to_owned()), "the refusal had no Event");
    ensure!(handover.controller.process().log().contains("seed-000003"), "the log lacks the details");
    traffic.stop().await?;
    traffic::verify(env).await.map(drop)
}

fn other_type(key: &Key) -> &'static str {
    if key.azure().vault.type_ == VaultType::KeyVault { "ManagedHSM" } else { "KeyVault" }
}

async fn the_apiserver_refuses_bad_specs(handover: &Handover) -> Result<()> {
    let key = &handover.fixture.first_key;
    let elsewhere = json!({"keyVaultName": "elsewhere", "keyName": "k", "keyVersion": "1"});
    for (spec, refusal) in [
        (json!({"azure": {"keyVaultType": other_type(key)}}), "keyVaultType is immutable"),
        (json!({"azure": null}), "spec.azure: Required"),
        (Value::Null, "spec: Required"),
        (json!({"azure": {"backupKey": elsewhere}}), "same vault"),
        (json!({"resources": ["*.*"]}), "spec.resources[0]"),
        (json!({"backupRetention": "a month"}), "spec.backupRetention"),
    ] {
        let error = handover.edit(spec.clone()).await.err().with_context(|| format!("{spec} was accepted"))?;
        ensure!(format!("{error:#}").contains(refusal), "{spec}: {error:#}");
    }
    // Leaving the field out means KeyVault, which is a change exactly if it was ManagedHSM.
    let omitted = handover.edit(json!({"azure": {"keyVaultType": null}})).await;
    ensure!(omitted.is_ok() == (key.azure().vault.type_ == VaultType::KeyVault), "{omitted:?}");
    let mut second = handover.manifest().await?;
    second["metadata"]["name"] = "second".into();
    ensure!(handover.resources.create(&second).await.is_err(), "a second resource was accepted");
    Ok(())
}

async fn recreate_with_another_type(env: &TestEnv, handover: &Handover, write: &Key) -> Result<()> {
    env.say("The resource is deleted, and made again with another type of vault and no word of the old keys.");
    let (first, path) = (&handover.fixture.first_key, &handover.fixture.nodes[0].keyring);
    let before = load_keyring(path)?;
    handover.resources.delete("cluster").await?;
    handover.reported("node-a", |plugin| plugin["trials"].as_array().is_some_and(|trials| trials.len() == 1)).await?;
    ensure!(load_keyring(path)? == before, "the agent touched the file with no resource");
    let mut resource = handover.manifest().await?;
    resource["spec"]["azure"]["keyVaultType"] = other_type(first).into();
    handover.resources.create(&resource).await?;
    let keyring =
        handover.ready_says("KeyVaultTypeChanged", write.azure().version()).await?.keyring.context("no keyring")?;
    ensure!(keyring.write == *write && keyring.contains(first), "a key was dropped: {keyring:?}");
    Ok(())
}

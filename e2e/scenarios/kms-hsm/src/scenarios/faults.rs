//! A rotation that is cheap enough to be played under every fault.
//!
//! An apiserver takes longer to start than all else in a run, so the runs follow one another on one cluster of one node.
//! Each begins where a passed run ends: with all data proven to be under the write key.

use anyhow::{Context, Result, ensure};
use handover_lab::{FaultScenario, Scenario, TestEnv};
use kms_hsm::{
    api::{EtcdEncryption, KeyState},
    encoding::Encoding,
    files::load_keyring,
    key::Key,
};
use serde_json::{Value, json};

use super::{Fixture, KEY_VAULT, Profile, TestVault, encodings::stored};
use crate::{
    handover::{Handover, nothing_is_lost, resources, state_of},
    traffic,
};

/// The main scenario, for the fault runs.
pub fn subjects() -> Vec<FaultScenario> {
    let scenario =
        Scenario::new("one_more_rotation_retires_the_key", one_more_rotation_retires_the_key, nothing_is_lost)
            .on(async || Fixture::encrypted(TestVault::double(KEY_VAULT).await?, 1, Profile::Debug).await);
    let subject = FaultScenario::new(scenario, 20, |env| vec![resources(env)], end_state);
    let conversion = Scenario::new("one_more_change_of_encoding", one_more_change_of_encoding, nothing_is_lost)
        .on(async || Fixture::encrypted(TestVault::double(KEY_VAULT).await?, 1, Profile::Debug).await);
    let conversion = FaultScenario::new(conversion, 20, |env| vec![resources(env)], converted_state);
    [subject, conversion].map(|it| it.restarting(async |env| Fixture::of(env)?.start_apiservers().await)).into()
}

async fn one_more_change_of_encoding(env: &TestEnv) -> Result<()> {
    let (handover, key) = env.without_faults(take_over(env)).await?;
    handover.controller.restart(env).await?;
    let [azure, _] = stored(&handover.fixture).await?;
    let other = if azure > 0 { Encoding::Openshift } else { Encoding::Azure };
    handover.edit(json!({"azure": {"ciphertextEncoding": other}})).await?;
    handover.ready_says("Verified", &format!("{key}, in the {other} encoding")).await?;
    let [azure, openshift] = stored(&handover.fixture).await?;
    ensure!(0 == if other == Encoding::Azure { openshift } else { azure }, "not all is in {other}");
    traffic::verify(env).await.map(drop)
}

/// The runs go to one encoding and the other by reconciles, so this leaves out the messages, which name it.
async fn converted_state(env: &TestEnv) -> Result<Value> {
    let mut state = end_state(env).await?;
    state["conditions"].as_array_mut().into_iter().flatten().for_each(|condition| condition["message"] = Value::Null);
    Ok(state)
}

async fn one_more_rotation_retires_the_key(env: &TestEnv) -> Result<()> {
    let (handover, old) = env.without_faults(take_over(env)).await?;
    // The proxy plans no fault for a watch that was opened during the set-up.
    handover.controller.restart(env).await?;
    let new = handover.fixture.vault.new_version().await?;
    handover.want(&new).await?;
    handover.verified(&new).await?;
    handover.until("the old key to retire", |status| state_of(status, &old) == Some(KeyState::Retired)).await?;
    traffic::verify(env).await.map(drop)
}

/// Replaces the last run's Secrets and processes by this one's, and returns the write key.
async fn take_over(env: &TestEnv) -> Result<(Handover, Key)> {
    for secret in env.cluster().objects("v1/secrets").list().await? {
        let text = |field: &str| secret["metadata"][field].as_str().unwrap_or_default();
        env.cluster().objects_in(text("namespace"), "v1/secrets").delete(text("name")).await?;
    }
    traffic::seed(env, 0..3).await?;
    let handover = Handover::install(env, &["secrets"]).await?;
    if handover.resources.find("cluster").await?.is_none() {
        handover.resources.create(&handover.manifest().await?).await?;
    }
    let key = load_keyring(&handover.fixture.nodes[0].keyring)?.context("the node has no keyring")?.write;
    handover.verified(&key).await?;
    Ok((handover, key))
}

async fn end_state(env: &TestEnv) -> Result<Value> {
    let fixture = Fixture::of(env)?;
    let resource: EtcdEncryption = serde_json::from_value(resources(env).get("cluster").await?)?;
    let status = resource.status.context("there is no status")?;
    let file = load_keyring(&fixture.nodes[0].keyring)?.context("the node has no keyring")?;
    let needed = status.keys.iter().filter(|key| key.state != KeyState::Retired);
    Ok(json!({
        "phase": status.phase,
        "conditions": status.conditions,
        "needed keys": needed.map(|key| json!([key.url, key.state])).collect::<Vec<_>>(),
        "unfinished": [json!(status.rotation), json!(status.queued_key)],
        "the node writes with": file.write,
        "the node has the wanted keyring": status.keyring.as_ref() == Some(&file),
        "values under that key": fixture.all_under("secrets", &file.write).await?,
    }))
}

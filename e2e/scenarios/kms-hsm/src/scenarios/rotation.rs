//! Rotations under two apiservers, with readers and writers running.

use anyhow::{Context, Result, ensure};
use handover_lab::{TestEnv, until};
use kms_hsm::{
    api::{EncryptionStatus, KeyState, Phase},
    files::load_keyring,
    key::{Key, azure::VaultType},
};
use serde_json::{Value, json};

use crate::{
    handover::{Handover, state_of},
    traffic::{self, Ledger, Traffic},
};

pub(super) async fn the_key_changes_under_running_apiservers(env: &TestEnv) -> Result<()> {
    traffic::seed(env, 0..50).await?;
    let handover = Handover::adopt(env).await?;
    let (fixture, old) = (&handover.fixture, &handover.fixture.first_key);
    let what = if fixture.vault.azure().is_ok() { "a simulated vault with real cryptography" } else { "a real vault" };
    env.say(format!("Two apiservers share one etcd. {} is {what}.", fixture.vault.host));

    let new = match old.azure().vault.type_ {
        VaultType::ManagedHsm => {
            fixture.vault.create(&json!({"kty": "oct-HSM", "key_ops": ["wrapKey", "unwrapKey"]})).await?
        }
        VaultType::KeyVault => fixture.vault.new_version().await?,
    };
    env.say(format!("While clients read and write Secrets, activeKey is set to version {}.", new.azure().version()));
    let traffic = Traffic::start(env)?;
    handover.want(&new).await?;
    handover.until("the promotion", |status| state_of(status, &new) == Some(KeyState::Active)).await?;
    env.say(
        "Both plugins can decrypt with the new key, so they now encrypt with it. The controller rewrites the data.",
    );
    let status = handover.verified(&new).await?;
    env.say(format!("No apiserver restarted, and none of {} reads and writes failed.", traffic.stop().await? * 3));
    ensure!(state_of(&status, old) == Some(KeyState::Retired), "the old key is not retired");

    let endpoints = format!("--endpoints={}", fixture.etcd_url());
    let audit: Value = serde_json::from_str(&fixture.vault.cli(&["audit", &endpoints, "-o", "json"]).await?)?;
    let (count, rows) = (fixture.all_under("secrets", &new).await?, &audit["values"]);
    ensure!(rows[0]["count"] == count && rows[0]["key"] == new.to_string() && rows[1].is_null(), "{audit}");
    env.say("`kms-hsm audit` reads etcd's raw values:");
    fixture.vault.cli(&["audit", &endpoints]).await?.lines().for_each(|line| env.say(format!("  {line}")));

    env.export("NEW_VERSION", fixture.vault.new_version().await?.azure().version());
    env.export("ETCDCTL_ENDPOINTS", fixture.etcd_url());
    env.suggest("kubectl get etcdencryption,keyringreports");
    env.suggest("kms-hsm keyring -o table");
    disable_and_restart_cold(env, &handover, old).await
}

async fn disable_and_restart_cold(env: &TestEnv, handover: &Handover, old: &Key) -> Result<()> {
    env.say("The old key is Retired. The demo disables it, and restarts everything so that no cache hides a loss.");
    handover.fixture.vault.update(old, json!({"enabled": false})).await?;
    handover.restart_cold().await?;
    env.say(format!("All {} Secrets can still be read through every apiserver.", traffic::verify(env).await?));
    Ok(())
}

pub(super) async fn a_rotation_survives_kills_lag_a_lost_keyring_and_a_restore(env: &TestEnv) -> Result<()> {
    traffic::seed(env, 0..80).await?;
    env.objects("v1/secrets").create(&json!({"metadata": {"name": "misdated"}, "stringData": {"a": "b"}})).await?;
    env.objects("v1/secrets").date_out_of_range("misdated").await?;
    let handover = &Handover::adopt(env).await?;
    let (fixture, old) = (&handover.fixture, &handover.fixture.first_key);
    fixture.back_up().await?;
    let backed_up = handover_runtime::lock(&env.state::<Ledger>().contents).clone();
    let new = &fixture.vault.new_version().await?;
    let traffic = Traffic::start(env)?;

    promote_with_one_node_behind(env, handover, new).await?;
    env.say("node-a loses its plugin and its keyring file.");
    handover.agents[0].process().kill();
    fs_err::remove_file(&fixture.nodes[0].keyring)?;
    fixture.restart_plugin(&fixture.nodes[0]).await?;
    let refusal = fixture.nodes[0].plugin()?.status().await.err().context("a plugin with no keyring named a key")?;
    ensure!(refusal.message() == "NoKeyring", "{refusal}");
    handover.agents[0].restart(env).await?;
    until("the keyring's return", async || fixture.nodes[0].plugin()?.probe("/readyz").await).await?;

    kill_in_mid_rewrite(env, handover).await?;
    let finished = handover.verified(new).await?;
    traffic.stop().await?;
    traffic::verify(env).await?;

    env.say("etcd is restored to before the rotation. Its resource and its data go back; the nodes do not.");
    handover.stop();
    fixture.restore().await?;
    *handover_runtime::lock(&env.state::<Ledger>().contents) = backed_up;
    fixture.all_under("secrets", old).await?;
    fixture.start_apiservers().await?;
    let traffic = Traffic::start(env)?;
    handover.resume().await?;
    let status = handover.ready_says("KeyReused", &format!("set activeKey to {new}")).await?;
    let epoch = |status: &EncryptionStatus| status.keyring.as_ref().map(|keyring| keyring.epoch);
    ensure!(epoch(&status) > epoch(&finished), "the controller did not go on above the nodes' epoch");
    handover.edit(json!({"rewritesPerSecond": 0})).await?;
    handover.want(new).await?;
    ensure!(state_of(&handover.verified(new).await?, old) == Some(KeyState::Retired), "the old key is not retired");
    traffic.stop().await?;
    disable_and_restart_cold(env, handover, old).await
}

/// node-b's agent runs only while the controller is dead, and only for one step each time.
async fn promote_with_one_node_behind(env: &TestEnv, handover: &Handover, new: &Key) -> Result<()> {
    let (fixture, lagging) = (&handover.fixture, &handover.agents[1]);
    let step = async |part: &str| {
        handover.controller.process().kill();
        lagging.restart(env).await?;
        handover.reported("node-b", |plugin| plugin[part].to_string().contains(new.azure().version())).await?;
        lagging.process().kill();
        handover.controller.restart(env).await
    };
    lagging.process().kill();
    handover.want(new).await?;
    handover.ready_says("WaitingForNodes", "tried on node-b").await?;
    step("trials").await?;
    let status = handover.ready_says("WaitingForNodes", "served on node-b").await?;
    ensure!(state_of(&status, new) == Some(KeyState::Staged), "the key is not staged");
    step("keyring").await?;
    handover.until("the promotion", |status| status.phase == Phase::WritePromote).await?;

    let [ahead, behind] = [fixture.nodes[0].apiserver()?, fixture.nodes[1].apiserver()?];
    let hash = kms_hsm::apiserver::metric_hash(&new.id());
    until("node-b to read what node-a wrote with the new key", async || {
        ahead.get("/readyz").await?;
        ensure!(fixture.raw("secrets").await?.values().any(|value| value.contains(&new.id())), "nothing is under it");
        ensure!(behind.get("/metrics").await?.contains(&hash), "node-b has not read it");
        Ok(())
    })
    .await?;
    let waits = |status: &EncryptionStatus| status.conditions[0].message.contains("node-b");
    let status = handover.until("node-b to be named", waits).await?;
    let write = load_keyring(&fixture.nodes[1].keyring)?.map(|keyring| keyring.write);
    ensure!(
        status.progress.is_none() && write.as_ref() == Some(&fixture.first_key),
        "node-b did not hold the rewrite up"
    );
    Ok(())
}

async fn kill_in_mid_rewrite(env: &TestEnv, handover: &Handover) -> Result<()> {
    let fixture = &handover.fixture;
    // At this rate a pass takes over a minute, so the kills cannot miss it.
    handover.edit(json!({"rewritesPerSecond": 1})).await?;
    handover.agents[1].restart(env).await?;
    let settled = |status: &EncryptionStatus| status.progress.as_ref().map_or(0, |progress| progress.settled);
    handover.until("the rewrite to be under way", |status| settled(status) >= 6).await?;
    env.say("The controller, an agent and a plugin are killed in mid-rewrite, and a Secret is deleted.");
    handover.controller.process().kill();
    handover.agents[0].process().kill();
    handover.agents[1].process().kill();
    fixture.restart_plugin(&fixture.nodes[1]).await?;
    handover_runtime::lock(&env.state::<Ledger>().contents).remove("seed-000079");
    env.objects("v1/secrets").delete("seed-000079").await?;

    let before = handover.until("the stored progress", |_| true).await?;
    handover.resume().await?;
    let after = handover.until("the rewrite to go on", |status| settled(status) != settled(&before)).await?;
    ensure!(settled(&after) > settled(&before) && after.proof == before.proof, "the pass began again");
    handover.edit(json!({"rewritesPerSecond": 0})).await
}

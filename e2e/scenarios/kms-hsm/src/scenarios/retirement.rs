//! Data that needs the old key, and that a pass over `spec.resources` never meets.

use anyhow::{Context, Result, ensure};
use handover_common::hash::sha256_hex;
use handover_lab::{TestEnv, until};
use kms_hsm::{
    api::{EncryptionStatus, KeyState},
    key::Key,
};
use serde_json::{Value, json};

use crate::{
    fixture::Fixture,
    handover::{Handover, state_of},
    plugin::DATA_KEY,
    traffic,
    widgets::{self, WIDGETS},
};

const HASH_METRIC: &str = "apiserver_encryption_config_controller_last_config_info";
/// An AES key, in base64.
const LOCAL_KEY: &str = "YSBsb2NhbCBrZXkgdGhhdCBzdGF5cyBvbiBub2RlIGE=";

pub(super) async fn a_resource_that_was_never_read_keeps_its_key(env: &TestEnv) -> Result<()> {
    traffic::seed(env, 0..5).await?;
    let (fixture, widgets) = (Fixture::of(env)?, widgets::encrypt_one(env).await?);
    let (node, old) = (&fixture.nodes[0], &fixture.first_key);

    env.say("The apiserver restarts, with a local key and the former kind in its file, and nobody reads the widget.");
    env.register_secret(LOCAL_KEY);
    let local = format!("      - aescbc: {{keys: [{{name: local, secret: {LOCAL_KEY}}}]}}\n");
    let file = fs_err::read_to_string(&node.encryption)? + &local;
    let file = file.replace("apiserver.config.k8s.io/v1", "v1").replace("EncryptionConfiguration", "EncryptionConfig");
    fs_err::write(&node.encryption, &file)?;
    let handover = &Handover::install(env, &["secrets", WIDGETS]).await?;
    fixture.restart_apiserver(node).await?;
    handover.resources.create(&handover.manifest().await?).await?;
    let new = &fixture.vault.new_version().await?;
    handover.verified(old).await?;
    handover.want(new).await?;
    handover.verified(new).await?;
    handover.key_is(old, KeyState::Unused, WIDGETS).await?;
    fixture.all_under("example.com/widgets", old).await?;
    let metrics = node.apiserver()?.get("/metrics").await?;
    let names_widgets = |line: &str| line.starts_with("apiserver_storage_transformation") && line.contains(WIDGETS);
    ensure!(!metrics.lines().any(names_widgets), "the widget was read after all");

    env.say("The key is disabled all the same, and the widget is asked for.");
    fixture.vault.update(old, json!({"enabled": false})).await?;
    ensure!(widgets.get("w").await.is_err(), "the widget was read without its key");
    handover.ready_says("KeyUnreadable", &format!("{old}: KeyDisabled")).await?;
    handover.key_is(old, KeyState::ReadOnly, "").await?;
    handover.has_event("KeyNeededAgain").await?;
    let status = handover.until("the failures", |status| status.undeclared_resources.contains(WIDGETS)).await?;
    ensure!(status.api_servers[0].failed_reads.contains_key(WIDGETS), "{:?}", status.api_servers);

    env.say("With the key enabled and the resource declared, the widget moves and the key retires.");
    fixture.vault.update(old, json!({"enabled": true})).await?;
    until("the widget", async || widgets.get("w").await).await?;
    handover.edit(json!({"resources": ["secrets", WIDGETS]})).await?;
    handover.key_is(old, KeyState::Retired, "").await?;
    fixture.all_under("example.com/widgets", new).await?;

    only_a_loaded_file_is_proof(handover, &file).await?;
    fixture.vault.update(old, json!({"enabled": false})).await?;
    handover.restart_cold().await?;
    widgets.get("w").await?;
    traffic::verify(env).await.map(drop)
}

/// An apiserver before 1.34, which `K8S_VERSION` can name, gives no hash and must start after the file's last change.
async fn only_a_loaded_file_is_proof(handover: &Handover, file: &str) -> Result<()> {
    let (fixture, node, old) = (&handover.fixture, &handover.fixture.nodes[0], &handover.fixture.first_key);
    let version: Value = serde_json::from_str(&node.apiserver()?.get("/version").await?)?;
    let gives_hash = version["minor"].as_str() >= Some("34");
    let (metrics, hash) = (node.apiserver()?.get("/metrics").await?, format!("hash=\"sha256:{}\"", sha256_hex(file)));
    let has_hash = metrics.lines().any(|line| line.starts_with(HASH_METRIC) && line.contains(&hash));
    ensure!(has_hash == gives_hash, "whether a series has {hash} is {has_hash} in {version}");

    let unloaded = if gives_hash { "runs with another EncryptionConfiguration" } else { "has not started since" };
    for (content, need) in [(format!("{file}# edited\n"), unloaded), (file.replace("}]}\n", "]}\n"), "parsed at line")]
    {
        fs_err::write(&node.encryption, content)?;
        handover.key_is(old, KeyState::Unused, need).await?;
        handover.ready_says("Verified", "").await?;
    }
    fs_err::write(&node.encryption, file)?;
    if !gives_hash {
        handover.key_is(old, KeyState::Unused, unloaded).await?;
        fixture.restart_apiserver(node).await?;
    }
    handover.key_is(old, KeyState::Retired, "").await.map(drop)
}

pub(super) async fn another_client_of_the_plugin_keeps_its_key(env: &TestEnv) -> Result<()> {
    traffic::seed(env, 0..5).await?;
    let handover = &Handover::adopt(env).await?;
    let (fixture, node, old) = (&handover.fixture, &handover.fixture.nodes[0], &handover.fixture.first_key);
    env.say("A double of an aggregated apiserver has the plugin wrap its data key. Then the key is rotated.");
    let theirs = node.plugin()?.encrypt().await?;
    let new = &fixture.vault.new_version().await?;
    handover.want(new).await?;
    let retired = handover.key_is(old, KeyState::Retired, "").await?;
    let row = table_row(env, old).await?;
    ensure!(row.contains("Retired") && row.contains(" ago") && retired.keys_checked_at.is_some(), "{row}");

    env.say("Restored from a backup with its status, the resource proves everything again.");
    let restored = restore(handover, true).await?;
    let is_new = |status: &EncryptionStatus| status.observed_uid.as_deref() == restored.as_str();
    handover.until("the new resource", is_new).await?;
    let again = handover.key_is(old, KeyState::Retired, "").await?;
    ensure!(again.keys[0].unused_since > retired.keys[0].unused_since, "the inherited retention went on");

    env.say("While the controller is down, the other client unwraps its key. The plugin and the agent restart.");
    handover.controller.process().kill();
    ensure!(node.plugin()?.decrypt(&theirs).await? == DATA_KEY);
    until("the table to know", async || {
        let row = table_row(env, old).await?;
        ensure!(row.contains("ReadOnly"), "{row}");
        Ok(())
    })
    .await?;
    handover.stop();
    fixture.restart_plugin(node).await?;
    env.cluster().objects("kms.handover.dev/v1alpha1/keyringreports").delete(&node.name).await?;
    handover.resume().await?;
    let is_kept = async || {
        handover.key_is(old, KeyState::ReadOnly, "a client other than kube-apiserver").await?;
        let status = handover.verified(new).await?;
        ensure!(state_of(&status, old) == Some(KeyState::ReadOnly), "a clean pass freed the key");
        let verified_at = |status: &EncryptionStatus| status.proof.as_ref()?.verified_at;
        ensure!(verified_at(&status) > verified_at(&again), "Ready outlasted the use");
        Ok(())
    };
    is_kept().await?;
    handover.has_event("KeyNeededAgain").await?;

    env.say("The node remembers that for a resource that is restored without its status.");
    let reports = env.cluster().objects("kms.handover.dev/v1alpha1/keyringreports");
    until("the node's copy", async || {
        reports.get(&node.name).await?["spec"].get("outsideUses").map(drop).context("none")
    })
    .await?;
    restore(handover, false).await?;
    is_kept().await?;
    let table =
        handover_lab::manual::steps(env, "kms-hsm/troubleshooting.md#the-old-key-is-not-retired")?.run().await?;
    ensure!(table.contains("was asked to decrypt with it"), "{table}");
    handover_lab::manual::steps(env, "kms-hsm/troubleshooting.md#another-client-uses-the-key")?.run().await?;
    handover.key_is(old, KeyState::Retired, "").await.map(drop)
}

async fn table_row(env: &TestEnv, key: &Key) -> Result<String> {
    let table = env.cli("kms-hsm", &["keyring", "-o", "table"], "").await?;
    Ok(table.lines().find(|row| row.starts_with(&key.to_string())).context("the key has no row")?.to_owned())
}

/// Deletes the resource and creates it again, and returns its new UID.
async fn restore(handover: &Handover, with_status: bool) -> Result<Value> {
    handover.controller.process().kill();
    let mut backup = handover.resources.get("cluster").await?;
    handover.resources.delete("cluster").await?;
    backup["metadata"] = json!({"name": "cluster"});
    let mut created = handover.resources.create(&backup).await?;
    if with_status {
        handover.resources.patch("cluster/status", &json!({"status": backup["status"]})).await?;
    }
    handover.controller.restart(&handover.env).await?;
    Ok(created["metadata"]["uid"].take())
}

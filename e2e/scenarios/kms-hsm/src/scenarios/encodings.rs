//! The two encodings, and flags that disagree with the keyring.

use anyhow::{Result, ensure};
use handover_lab::{TestEnv, workspace::Profile};
use kms_hsm::{
    api::{EncryptionStatus, KeyState},
    encoding::Encoding,
    files::store_keyring,
    key::Key,
    keyring::Keyring,
};
use serde_json::json;

use crate::{
    fixture::{Fixture, Node, PROVIDER},
    handover::{Handover, state_of},
    legacy, manual,
    plugin::{Plugin, key_flags},
    traffic::{self, Traffic},
};

/// How many Secrets etcd has in Azure's encoding and in OpenShift's. Only Azure's has a long run of base64url.
pub(super) async fn stored(fixture: &Fixture) -> Result<[usize; 2]> {
    let is_text = |value: &&String| {
        value.split(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c)).any(|run| run.len() >= 342)
    };
    let values = fixture.raw("secrets").await?;
    let azure = values.values().filter(is_text).count();
    Ok([azure, values.len() - azure])
}

/// Has a double of an existing plugin read every Secret for an apiserver with empty caches.
async fn the_peer_reads(env: &TestEnv, key: &Key, encoding: Encoding) -> Result<usize> {
    let fixture = Fixture::of(env)?;
    let node = &fixture.nodes[0];
    node.plugin().iter().for_each(|plugin| plugin.process.kill());
    let peer = legacy::start_as(encoding, &fixture.vault, key, &node.socket)?;
    fixture.restart_apiserver(node).await?;
    let read = traffic::verify(env).await?;
    peer.stop().await.map(|()| read)
}

/// Has that double write the Secrets numbered `numbers`. The apiserver goes on running.
async fn the_peer_writes(env: &TestEnv, key: &Key, encoding: Encoding, numbers: std::ops::Range<usize>) -> Result<()> {
    let fixture = Fixture::of(env)?;
    let node = &fixture.nodes[0];
    let peer = legacy::start_as(encoding, &fixture.vault, key, &node.socket)?;
    node.configure(&["secrets"], &[node.provider("v2", PROVIDER)])?;
    fixture.restart_apiserver(node).await?;
    traffic::seed(env, numbers).await?;
    peer.stop().await
}

fn flags(key: &Key, encoding: Encoding) -> Vec<String> {
    [key_flags(key), vec![format!("--ciphertext-encoding={encoding}")]].concat()
}

fn forget_the_encoding(node: &Node) -> Result<()> {
    node.plugin()?.process.kill();
    Ok(fs_err::remove_file(node.socket.with_added_extension("encoding"))?)
}

pub(super) async fn the_forks_encoding_is_kept_with_no_flag_and_no_keyring(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env)?;
    let (node, key) = (&fixture.nodes[0], &fixture.first_key);
    the_peer_writes(env, key, Encoding::Openshift, 0..30).await?;

    env.say("Ours takes the fork's place and its arguments. The apiserver has a seed wrapped before it reads.");
    let start = async || Plugin::start(&fixture.vault, &node.name, &key_flags(key), Profile::Debug).await;
    let plugin = start().await?;
    fixture.restart_apiserver(node).await?;
    traffic::seed(env, 30..35).await?;
    let log = plugin.process.log();
    plugin.process.kill();
    let plugin = start().await?;
    traffic::seed(env, 35..40).await?;
    plugin.process.kill();
    let counts = stored(&fixture).await?;
    ensure!(counts == [0, 40], "{counts:?} are in Azure's encoding and in OpenShift's");
    ensure!(log.contains("the stored data is in OpenShift's encoding"), "{log}");
    ensure!(the_peer_reads(env, key, Encoding::Openshift).await? == 40);
    Ok(())
}

/// No double serves KMS v1, so our plugin writes the fork's values, and then forgets that it did.
pub(super) async fn the_forks_encoding_is_kept_under_kms_v1_with_a_keyring(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env)?;
    let (node, key) = (&fixture.nodes[0], &fixture.first_key);
    store_keyring(&Keyring::new(1, key.clone()), &node.keyring)?;
    fixture.restart_plugin_with(node, flags(key, Encoding::Openshift)).await?;
    node.configure(&["secrets"], &[node.provider("v1", "azurekmsv1")])?;
    fixture.restart_apiserver(node).await?;
    traffic::seed(env, 0..30).await?;
    forget_the_encoding(node)?;

    fixture.restart_plugin_with(node, key_flags(key)).await?;
    fixture.restart_apiserver(node).await?;
    traffic::seed(env, 30..35).await?;
    env.say("The plugin restarts under an apiserver that has cached every data key, and asks for none again.");
    fixture.restart_plugin_with(node, key_flags(key)).await?;
    traffic::seed(env, 35..40).await?;
    let counts = stored(&fixture).await?;
    ensure!(counts == [0, 40], "{counts:?} are in Azure's encoding and in OpenShift's");
    traffic::verify(env).await.map(drop)
}

pub(super) async fn a_change_of_encoding_is_rewritten_like_a_change_of_key(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env)?;
    let (node, first) = (&fixture.nodes[0], &fixture.first_key);
    env.say("The cluster is mixed, as an earlier release left it in the fork's place.");
    the_peer_writes(env, first, Encoding::Openshift, 0..10).await?;
    fixture.restart_plugin_with(node, flags(first, Encoding::Azure)).await?;
    fixture.restart_apiserver(node).await?;
    traffic::seed(env, 10..15).await?;
    ensure!(stored(&fixture).await? == [5, 10], "the cluster is not mixed");
    let log = node.plugin()?.process.log();
    ensure!(log.contains("data is stored in another encoding"), "the flag contradicts the data in silence: {log}");

    env.say("The flag is changed. All data follows it, under the same key and the same key id.");
    fixture.restart_plugin_with(node, flags(first, Encoding::Openshift)).await?;
    let handover = Handover::install(env, &["secrets"]).await?;
    manual::steps(env, "kms-hsm/migrating.md#replace-azures-or-openshifts-plugin/3", first)?.run().await?;
    handover.edit(json!({"backupRetention": "0s"})).await?;
    handover.verified(first).await?;
    let check = manual::steps_with_vault(env, "kms-hsm/migrating.md#go-back-to-the-old-plugin", first)?;
    check.replace(" --keyring=", " --ciphertext-encoding=openshift --keyring=").run_until_shown().await?;
    let status = handover.ready_says("Verified", "in the openshift encoding").await?;
    ensure!(status.nodes[0].encoding == Some(Encoding::Openshift) && stored(&fixture).await?[0] == 0, "{status:?}");
    handover.stop();
    the_peer_reads(env, first, Encoding::Openshift).await?;

    env.say("The spec asks for Azure's. Half way, everything of ours is killed and a new key arrives.");
    fixture.restart_plugin(node).await?;
    fixture.restart_apiserver(node).await?;
    handover.resume().await?;
    let change = manual::steps(env, "kms-hsm/migrating.md#change-the-encoding", first)?.run();
    let (_, second) = tokio::try_join!(change, interrupt_with_a_new_key(env, &handover))?;
    ensure!(stored(&fixture).await?[1] == 0, "values in OpenShift's encoding are left");
    handover.stop();
    the_peer_reads(env, &second, Encoding::Azure).await.map(drop)
}

/// Waits until a change of encoding is half done, and returns the new key once the data is under it.
async fn interrupt_with_a_new_key(env: &TestEnv, handover: &Handover) -> Result<Key> {
    let fixture = &handover.fixture;
    let (node, first) = (&fixture.nodes[0], &fixture.first_key);
    let is_half_way = |status: &EncryptionStatus| {
        status.keyring.as_ref().is_some_and(|it| it.interim) && status.proof.as_ref().is_some_and(|it| it.passes > 1)
    };
    handover.until("the change to begin", |status| status.keyring.as_ref().is_some_and(|it| it.interim)).await?;
    handover.until("the first pass", |status| is_half_way(status) || status.conditions[0].reason == "Draining").await?;
    handover.stop();
    fixture.restart_plugin(node).await?;
    let second = fixture.vault.new_version().await?;
    handover.want(&second).await?;
    let traffic = Traffic::start(env)?;
    handover.resume().await?;
    handover.verified(&second).await?;
    handover.key_is(first, KeyState::Retired, "").await?;
    traffic.stop().await?;
    Ok(second)
}

pub(super) async fn a_stale_keyring_file_hides_neither_the_data_nor_the_flags_key(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env)?;
    let (node, earlier, live) = (&fixture.nodes[0], &fixture.first_key, &fixture.vault.new_version().await?);
    the_peer_writes(env, live, Encoding::Azure, 0..10).await?;
    env.say("An earlier attempt has left a keyring file with another key.");
    // Not at the usual path, whose keys the safety rule takes for all that a node reads.
    let stale = fixture.vault.sandbox.write("stale.json", Keyring::new(7, earlier.clone()).to_json()?)?;
    let strict = [key_flags(live), vec!["--require-keyring".to_owned()]].concat();
    let arguments = [strict.clone(), vec![format!("--keyring={}", stale.display())]].concat();
    let plugin = Plugin::start(&fixture.vault, &node.name, &arguments, Profile::Debug).await?;
    fixture.restart_apiserver(node).await?;
    traffic::verify(env).await?;
    plugin.process.kill();

    store_keyring(&Keyring { read: vec![live.clone()], ..Keyring::new(7, earlier.clone()) }, &node.keyring)?;
    fixture.restart_plugin_with(node, strict).await?;
    let handover = Handover::install(env, &["secrets"]).await?;
    handover.resources.create(&handover.manifest().await?).await?;
    let status = handover.ready_says("FlagsDisagree", &live.to_string()).await?;
    ensure!(state_of(&status, live) == Some(KeyState::ReadOnly) && status.nodes[0].problem.is_some(), "{status:?}");
    handover.want(live).await?;
    let status = handover.verified(live).await?;
    ensure!(status.nodes[0].problem.is_none(), "{status:?}");
    traffic::verify(env).await.map(drop)
}

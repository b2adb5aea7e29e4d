//! Swaps with the real program in `AZURE_KMS`, in both directions. Each is followed by a restart of the apiserver,
//! whose cache would hide a value that the new plugin cannot read.

use anyhow::{Context, Result, ensure};
use handover_lab::TestEnv;
use serde_json::json;

use crate::{
    fixture::{Fixture, PROVIDER},
    peer::{self, Socket},
    traffic,
};

pub(super) async fn the_peers_arguments_are_enough_to_swap_and_go_back_under_kms_v2(env: &TestEnv) -> Result<()> {
    swap_and_go_back(env, "v2").await
}

pub(super) async fn the_peers_arguments_are_enough_to_swap_and_go_back_under_kms_v1(env: &TestEnv) -> Result<()> {
    swap_and_go_back(env, "v1").await
}

async fn swap_and_go_back(env: &TestEnv, version: &str) -> Result<()> {
    let fixture = Fixture::of(env)?;
    let (node, mut socket) = (&fixture.nodes[0], Socket::new(&fixture).await?);
    let arguments = peer::arguments(&fixture, &fixture.first_key);
    socket.give_to_peer(&arguments).await?;
    env.say(format!("The peer writes the encoding {:?}.", socket.encoding().await?));
    node.configure(&["secrets"], &[node.provider(version, PROVIDER), json!({"identity": {}})])?;
    fixture.restart_apiserver(node).await?;
    traffic::seed(env, 0..20).await?;

    env.say("Ours takes its place, first under the running apiserver and then under a new one.");
    socket.give_to_ours(&arguments).await?;
    traffic::verify(env).await?;
    // Under KMS v1 each write goes to the plugin, which cannot know the encoding before it has been asked to decrypt.
    let live = if version == "v2" { 30 } else { 20 };
    traffic::seed(env, 20..live).await?;
    fixture.restart_apiserver(node).await?;
    traffic::verify(env).await.context("our plugin does not read what the peer wrote")?;
    traffic::seed(env, live..40).await?;
    let prefix = format!("k8s:enc:kms:{version}:{PROVIDER}:");
    ensure!(fixture.raw("secrets").await?.values().all(|value| value.starts_with(&prefix)), "a Secret is not {prefix}");

    socket.give_to_peer(&arguments).await?;
    all_forty_are_read(env).await
}

/// Restarts the apiserver, and reads every Secret through the plugin that now has the socket.
pub(super) async fn all_forty_are_read(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env)?;
    fixture.restart_apiserver(&fixture.nodes[0]).await.context("the peer does not read all that is stored")?;
    ensure!(traffic::verify(env).await? == 40, "there should be 40 Secrets");
    Ok(())
}

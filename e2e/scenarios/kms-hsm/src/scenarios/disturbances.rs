//! A busy apiserver, wrong clocks, a second release and missing CRDs.

use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use handover_common::conditions;
use handover_lab::{Controller, Launch, TestEnv, throttle::Throttling, until};
use jiff::{SignedDuration, Timestamp};
use kms_hsm::api::{EncryptionStatus, KEY_EXPIRING, KeyState};
use serde_json::json;

use crate::{fixture::Fixture, handover::Handover, traffic};

const SYNCS: &str = "handover_kms_agent_syncs_total";
const EXPIRY: &str = "handover_kms_key_expiry_timestamp_seconds";

/// Lets the write key expire in ten days, and waits for the warning.
async fn warn_of_expiry(handover: &Handover) -> Result<()> {
    let end = Timestamp::now().as_second() + 10 * 86_400;
    handover.fixture.vault.update(&handover.fixture.first_key, json!({"exp": end})).await?;
    handover.until("the warning", |status| conditions::is_true(&status.conditions, KEY_EXPIRING)).await.map(drop)
}

async fn still_warns(handover: &Handover, status: &EncryptionStatus) -> Result<()> {
    ensure!(conditions::is_true(&status.conditions, KEY_EXPIRING) && status.nodes.len() == 1, "{}", json!(status));
    let unknown = [("type", "Ready"), ("status", "Unknown")];
    shows(&handover.controller, "handover_kms_condition", &unknown).await?;
    ensure!(handover.controller.metric(EXPIRY, &[]).await?.is_some(), "the expiry's metric is gone");
    Ok(())
}

async fn shows(role: &Controller, metric: &str, labels: &[(&str, &str)]) -> Result<()> {
    until(metric, async || role.metric(metric, labels).await?.map(drop).context("there is no such series")).await
}

pub(super) async fn throttling_is_named_and_clears_no_warning(env: &TestEnv) -> Result<()> {
    traffic::seed(env, 0..40).await?;
    let handover = &Handover::adopt(env).await?;
    warn_of_expiry(handover).await?;

    env.say("The list of the nodes' reports gets 429.");
    let throttling = Throttling::start(env, &["list"], &["keyringreports"]).await?;
    handover.edit(json!({"rewritesPerSecond": 1})).await?;
    still_warns(handover, &handover.ready_says("Throttled", "KeyringReports").await?).await?;
    handover.has_event("Throttled").await?;
    let has_details = |line: &str| line.contains("WARN") && line.contains("cannot list the KeyringReports");
    ensure!(handover.controller.process().log().lines().any(has_details), "the log has no warning with the details");
    throttling.end().await?;

    env.say("So does the canary, and then every patch in the middle of a pass.");
    let throttling = Throttling::start(env, &["patch"], &["secrets"]).await?;
    let new = &handover.fixture.vault.new_version().await?;
    handover.want(new).await?;
    handover.ready_says("Throttled", "canary").await?;
    throttling.end().await?;
    handover.ready_says("Rewriting", "").await?;
    let throttling = Throttling::start(env, &["patch"], &["secrets"]).await?;
    let progress = handover.ready_says("Throttled", "cannot rewrite secrets").await?.progress.context("no pass")?;
    ensure!(progress.refused == 0 && progress.error.is_none(), "the data is blamed: {progress:?}");
    throttling.end().await?;
    handover.edit(json!({"rewritesPerSecond": 100})).await?;
    handover.verified(new).await?;

    let reasons = handover.events_name_nothing().await?;
    let blamed = ["CanaryFailed", "ObjectsRefused", "ListFailed", "EvidenceUnavailable", "ApiServerUnreachable"];
    ensure!(!reasons.iter().any(|reason| blamed.contains(&reason.as_str())), "{reasons:?}");
    traffic::verify(env).await.map(drop)
}

pub(super) async fn a_throttled_agent_blocks_the_rotation_and_stays_ready(env: &TestEnv) -> Result<()> {
    traffic::seed(env, 0..5).await?;
    let handover = &Handover::adopt(env).await?;
    let (node, agent) = (&handover.fixture.nodes[0], &handover.agents[0]);
    let (keyring, new) = (fs_err::read(&node.keyring)?, &handover.fixture.vault.new_version().await?);
    let waits = async |keyring: &[u8]| {
        agent.counts(SYNCS, &[("result", "error")], 2).await?;
        ensure!(fs_err::read(&node.keyring)? == keyring, "the keyring file was changed");
        agent.get("/readyz").await.map(drop)
    };

    env.say("The agent cannot report that it has tried the new key.");
    let throttling = Throttling::start(env, &["patch"], &["keyringreports"]).await?;
    handover.want(new).await?;
    waits(&keyring).await?;
    throttling.end().await?;
    handover.verified(new).await?;

    env.say("Then it cannot read the resource, which it does not take for one that is gone.");
    handover.key_is(&handover.fixture.first_key, KeyState::Retired, "").await?;
    let keyring = fs_err::read(&node.keyring)?;
    let throttling = Throttling::start(env, &["get"], &["etcdencryptions"]).await?;
    handover.edit(json!({"rewritesPerSecond": 99})).await?;
    waits(&keyring).await?;
    throttling.end().await?;
    handover.verified(new).await?;
    agent.counts(SYNCS, &[("result", "ok")], 1).await?;
    for call in ["store the report", "read the EtcdEncryption"] {
        let says_so = |line: &str| line.contains(call) && line.contains("throttling");
        ensure!(agent.process().log().lines().any(says_so), "its log does not say why it cannot {call}");
    }
    traffic::verify(env).await.map(drop)
}

/// Starts the plugin and the agent with a clock that is `seconds` ahead, and the controller with one as far behind.
async fn with_wrong_clocks(env: &TestEnv, seconds: i64) -> Result<Handover> {
    let (fixture, is_controller) = (Fixture::of(env)?, AtomicBool::new(true));
    fixture.vault.set_clock(seconds).await?;
    fixture.restart_plugin(&fixture.nodes[0]).await?;
    let offset = || if is_controller.swap(false, Ordering::Relaxed) { -seconds } else { seconds };
    Handover::install_as(env, &["secrets"], |launch| launch.wrong_clock(offset())).await
}

pub(super) async fn wrong_clocks_neither_block_a_key_nor_free_one(env: &TestEnv) -> Result<()> {
    env.say("The node's clock is ten minutes ahead, and an apiserver with empty caches reads with the first key.");
    traffic::seed(env, 0..5).await?;
    let handover = with_wrong_clocks(env, 600).await?;
    let fixture = handover.fixture.clone();
    let (node, old, new) = (&fixture.nodes[0], &fixture.first_key, &fixture.vault.new_version().await?);
    fixture.restart_apiserver(node).await?;
    traffic::verify(env).await?;
    let (theirs, began) = (node.plugin()?.encrypt().await?, Timestamp::now());
    let mut resource = handover.manifest().await?;
    resource["spec"]["backupRetention"] = "9m".into();
    handover.resources.create(&resource).await?;
    handover.verified(old).await?;
    handover.want(new).await?;
    let key = handover.verified(new).await?.keys.into_iter().find(|key| key.url == *old).context("no such key")?;
    ensure!(key.state == KeyState::Unused && key.held_by.is_none() && !key.last_uses.is_empty(), "{key:?}");
    let now = Timestamp::now() + SignedDuration::from_secs(2);
    ensure!(key.unused_since.is_some_and(|since| began < since && since < now), "{key:?} at {now}");

    env.say("Now the node's clock is behind, and the controller's is past the end of the retention.");
    handover.stop();
    let handover = with_wrong_clocks(env, -600).await?;
    handover.edit(json!({"rewritesPerSecond": 99})).await?;
    let status = handover.verified(new).await?;
    ensure!(status.keys.contains(&key), "{:?}", status.keys);
    handover.edit(json!({"backupRetention": "0s"})).await?;
    handover.key_is(old, KeyState::Retired, "").await?;

    env.say("Another client's use blocks the key, although its stamp is from before the data was verified.");
    until("the use to be another's", async || {
        node.plugin()?.decrypt(&theirs).await?;
        let keys = handover.resources.get("cluster").await?["status"]["keys"].take();
        keys[0].get("outsideUse").map(drop).with_context(|| keys.to_string())
    })
    .await?;
    // The plugin's stamp is earlier than this, and the use was later.
    handover.edit(json!({"outsideDataRewrittenAt": began})).await?;
    handover.verified(new).await?;
    handover.key_is(old, KeyState::ReadOnly, "a client other than kube-apiserver").await?;
    handover.edit(json!({"outsideDataRewrittenAt": Timestamp::now() + SignedDuration::from_secs(5)})).await?;
    handover.key_is(old, KeyState::Retired, "").await.map(drop)
}

pub(super) async fn a_second_release_stands_by_and_takes_over(env: &TestEnv) -> Result<()> {
    traffic::seed(env, 0..5).await?;
    let elected = |launch: Launch| launch.default_value("leaderElection");
    let first = Handover::install_as(env, &["secrets"], elected).await?;
    let vault = &first.fixture.vault;
    first.resources.create(&first.manifest().await?).await?;
    first.verified(&first.fixture.first_key).await?;

    env.say("A second release, in another namespace, leaves a whole rotation to the first.");
    let moved = env.neighbour("moved").await?;
    let second = Handover::install_as(&moved, &["secrets"], elected).await?;
    shows(&second.controller, "handover_kms_idle", &[("reason", "ServedElsewhere")]).await?;
    second.has_event("ServedElsewhere").await?;
    let key = &vault.new_version().await?;
    first.want(key).await?;
    first.verified(key).await?;
    let mut writes = moved.requests()?;
    writes.retain(|request| request.is_write() && !["leases", "events"].contains(&request.resource.as_str()));
    ensure!(writes.is_empty(), "the second release wrote: {writes:?}");
    ensure!(second.agents[0].process().log().contains("another agent serves this node"), "its agent does not say so");

    env.say("The first is killed, and leaves its Lease behind. The second rotates the key.");
    first.stop();
    let key = &vault.new_version().await?;
    second.want(key).await?;
    let served_by = second.verified(key).await?.served_by.unwrap_or_default();
    ensure!(served_by.starts_with(&format!("{}/", moved.namespace())), "it is served by {served_by}");
    traffic::verify(env).await.map(drop)
}

pub(super) async fn no_node_drops_a_key_while_a_crd_is_missing(env: &TestEnv) -> Result<()> {
    const REPORTS: &str = "keyringreports.kms.handover.dev";
    const RESOURCES: &str = "etcdencryptions.kms.handover.dev";
    traffic::seed(env, 0..5).await?;
    let handover = &Handover::adopt(env).await?;
    let (node, agent) = (&handover.fixture.nodes[0], &handover.agents[0]);
    warn_of_expiry(handover).await?;
    let keyring = fs_err::read(&node.keyring)?;
    let definitions = env.cluster().objects("apiextensions.k8s.io/v1/customresourcedefinitions");
    let delete = async |name| {
        definitions.delete(name).await?;
        until("the CRD to go", async || definitions.find(name).await?.is_none().then_some(()).context("it is there"))
            .await
    };
    let untouched = async |result| {
        agent.counts(SYNCS, &[("result", result)], 2).await?;
        ensure!(fs_err::read(&node.keyring)? == keyring, "the keyring file was changed");
        traffic::verify(env).await
    };
    let crds = env.cli("kms-hsm", &["crds"], "").await?;
    let restore = async || env.kubectl(&["apply", "--server-side", "--force-conflicts", "-f-"], &crds).await;

    env.say("The reports' CRD is deleted, and then the resource's as well.");
    delete(REPORTS).await?;
    handover.edit(json!({"rewritesPerSecond": 99})).await?;
    let status = handover.ready_says("EvidenceUnavailable", "their CRD is missing").await?;
    ensure!(conditions::is_true(&status.conditions, KEY_EXPIRING), "the warning went with the reports");
    ensure!(handover.controller.metric(EXPIRY, &[]).await?.is_some(), "so did its metric");
    delete(RESOURCES).await?;
    shows(&handover.controller, "handover_kms_idle", &[("reason", "NoResource")]).await?;
    untouched("error").await?;

    env.say("With the resource's CRD alone missing, both roles start, and the node reports.");
    restore().await?;
    delete(RESOURCES).await?;
    handover.resume().await?;
    shows(&handover.controller, "handover_kms_idle", &[("reason", "NoResource")]).await?;
    handover.reported(&node.name, |plugin| plugin["keyring"].is_object()).await?;
    untouched("ok").await?;

    restore().await?;
    let resource = handover.manifest().await?;
    until("the kind to be served", async || handover.resources.create(&resource).await).await?;
    handover.verified(&handover.fixture.first_key).await.map(drop)
}

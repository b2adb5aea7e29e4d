//! The demo's act: consumers log in to a real Keystone without pause, while their credential is rotated.

use std::{ops::Range, time::Duration};

use anyhow::{Result, ensure};
use handover_lab::{Controller, Scenario, TestEnv, kubelet::Behaviour, manual, until};
use handover_runtime::lock;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::{
    cloud::{Cloud, Consumers, RESOURCE, TARGET, nothing_in_use_is_revoked},
    fixture::{Fixture, expect, expect_gone, items, text, workload},
};

const ROTATIONS: usize = 20;
const STUCK: Range<usize> = 8..12;
const KILL_EVERY: usize = 3;
const SLOW_START: Duration = Duration::from_secs(1);
/// The controller restarts both. Pods of the second are slow to become ready, and at times never do.
const CONSUMERS: [&str; 2] = ["cloud-controller", "cinder-csi"];

/// The act, as the demo plays it.
pub fn demo() -> Scenario {
    Scenario::new("demo", async |env: &TestEnv| play(env).await.map(drop), nothing_in_use_is_revoked)
}

/// The act and then the README's steps, as a test.
pub fn scenario() -> Scenario {
    Scenario::new("no_login_fails_through_twenty_rotations", play_and_try, nothing_in_use_is_revoked)
}

/// The act in brief, and without its logins: short enough to be played under every fault.
pub fn abridged() -> Scenario {
    Scenario::new("two_rotations_wait_for_a_stuck_consumer", play_in_brief, nothing_in_use_is_revoked)
}

async fn play_in_brief(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let (_, cloud) = Cloud::start(&fixture).await?;
    let first = deploy(&cloud).await?;
    hamper(&fixture, Behaviour::Stuck);
    let second = rotate(&cloud, &first, None).await?;
    let third = rotate(&cloud, &second, None).await?;
    cloud.kept(&first, &format!("of Deployment/{}", CONSUMERS[1])).await?;
    hamper(&fixture, Behaviour::Ready);
    cloud.status("every old credential revoked", |status| status["previous"].is_null()).await?;
    cloud.keystone_has(&[&third]).await?;
    cloud.published(TARGET, &third).await.map(drop)
}

async fn play_and_try(env: &TestEnv) -> Result<()> {
    let (cloud, old) = play(env).await?;
    let steps = |place| anyhow::Ok(manual::steps(env, place)?.with("demo", env.namespace()));
    steps("ac-finalizer/README.md#try-it/2")?.run().await?;
    steps("ac-finalizer/README.md#try-it/3")?.run_until_shown().await?;
    let new = cloud.after(&old).await?;
    cloud.keystone_has(&[&old, &new]).await?;
    steps("ac-finalizer/README.md#try-it/4")?.run().await?;
    cloud.keystone_has(&[&new]).await?;
    steps("ac-finalizer/README.md#try-it/5")?.run_until_shown().await?;
    ensure!(tally(&cloud).1 == 0, "a login failed");
    Ok(())
}

/// Returns the ID of the last credential too.
async fn play(env: &TestEnv) -> Result<(Cloud, String)> {
    env.say("Starting a real Keystone, and ac-finalizer as its issuer.");
    let fixture = Fixture::of(env);
    let (controller, cloud) = Cloud::start(&fixture).await?;

    env.say("First, for comparison, a script revokes the old credential as soon as the new one is published.");
    let watched = lock(&cloud.consumers()).watched.take();
    let first = begin(&cloud).await?;
    hamper(&fixture, Behaviour::Stuck);
    rotate(&cloud, &first, None).await?;
    cloud.keystone.revoke(&cloud.user, &first).await?;
    until("the control to show failed logins", async || {
        ensure!(tally(&cloud).1 >= 3);
        Ok(())
    })
    .await?;
    env.say(format!(
        "  {1} of {0} logins failed, because one consumer's rollout was stuck.",
        tally(&cloud).0,
        tally(&cloud).1
    ));
    end(&cloud).await?;

    env.say(format!(
        "Now ac-finalizer rotates the credential {ROTATIONS} times, and revokes each old one once it is unused."
    ));
    let mut fresh = Consumers::default();
    fresh.watched = watched;
    *lock(&cloud.consumers()) = fresh;
    let mut current = begin(&cloud).await?;
    let mut before_stuck = String::new();
    for rotation in 1..=ROTATIONS {
        let (is_stuck, kills) = (STUCK.contains(&rotation), rotation % KILL_EVERY == 0);
        hamper(&fixture, if is_stuck { Behaviour::Stuck } else { Behaviour::Slow(SLOW_START) });
        if rotation == STUCK.start {
            before_stuck.clone_from(&current);
        }
        current = rotate(&cloud, &current, kills.then_some(&controller)).await?;
        let waiting = items(&cloud.status("any", |_| true).await?["previous"]).count();
        let notes = [(is_stuck, ", cinder-csi is stuck"), (kills, ", the controller was killed")];
        let notes: String = notes.iter().filter_map(|(applies, note)| applies.then_some(*note)).collect();
        env.say(format!(
            "  Rotation {rotation:2}: {:4} logins so far, {waiting} old credentials kept{notes}",
            tally(&cloud).0
        ));
        if rotation == STUCK.end - 1 {
            ensure!(waiting >= STUCK.len(), "the stuck rollout held nothing back");
            cloud.kept(&before_stuck, &format!("of Deployment/{}", CONSUMERS[1])).await?;
        }
    }
    cloud.status("every old credential revoked", |status| status["previous"].is_null()).await?;
    cloud.keystone_has(&[&current]).await?;
    cloud.published(TARGET, &current).await?;
    let (logins, failures) = tally(&cloud);
    ensure!(failures == 0 && logins >= ROTATIONS, "{failures} of {logins} logins failed");
    env.say(format!("None of {logins} logins failed, and Keystone has exactly the one credential that is in use."));

    let namespace = env.namespace();
    env.suggest(format!("kubectl get --namespace {namespace} applicationcredentials.credentials.handover.dev"));
    env.suggest(format!("ac-finalizer holds --namespace {namespace}"));
    env.suggest(format!("kubectl events --namespace {namespace} --watch"));
    Ok((cloud, current))
}

fn tally(cloud: &Cloud) -> (usize, usize) {
    let consumers = cloud.consumers();
    let consumers = lock(&consumers);
    (consumers.logins, consumers.failures)
}

fn hamper(fixture: &Fixture, behaviour: Behaviour) {
    let policy = move |pod: &Pod| {
        if pod.name_any().starts_with(CONSUMERS[1]) { behaviour } else { Behaviour::Ready }
    };
    fixture.env.cluster().kubelet.behave(&fixture.namespace, policy);
}

async fn begin(cloud: &Cloud) -> Result<String> {
    hamper(&cloud.fixture, Behaviour::Ready);
    cloud.pods_log_in(true);
    deploy(cloud).await
}

/// Issues the first credential, and starts the consumers on it.
async fn deploy(cloud: &Cloud) -> Result<String> {
    let first = cloud.issue(json!({"restartConsumers": true})).await?;
    for name in CONSUMERS {
        cloud.fixture.deployments().apply(&workload("Deployment", name, Some(TARGET))).await?;
        cloud.fixture.rolled(name).await?;
    }
    Ok(first)
}

/// Asks for a new credential, and waits until the slow consumer has been restarted for it. A kill falls in between.
async fn rotate(cloud: &Cloud, old: &str, victim: Option<&Controller>) -> Result<String> {
    cloud.request(old).await?;
    if let Some(controller) = victim {
        cloud
            .status("work under way", |status| status["pending"].is_object() || status["current"]["id"] != old)
            .await?;
        controller.restart(&cloud.fixture.env).await?;
    }
    let new = cloud.after(old).await?;
    let is_restarted = |deployment: &Value| {
        let annotations = deployment["spec"]["template"]["metadata"]["annotations"].as_object();
        annotations.into_iter().flatten().any(|(_, id)| text(id) == new)
    };
    expect(&cloud.fixture.deployments(), CONSUMERS[1], "restarted", is_restarted).await?;
    Ok(new)
}

async fn end(cloud: &Cloud) -> Result<()> {
    for name in CONSUMERS {
        cloud.fixture.deployments().delete(name).await?;
    }
    cloud.resources.delete(RESOURCE).await?;
    expect_gone(&cloud.resources, RESOURCE).await?;
    cloud.keystone_has(&[]).await
}

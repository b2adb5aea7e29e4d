//! More holders than a Secret's annotations have room for.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use handover_lab::{Scenario, TestEnv, kubelet::Behaviour, scenarios};
use serde_json::{Value, json};

use crate::{
    NAME,
    cloud::{Cloud, LOGIN},
    fixture::{
        Fixture, GUARD, HOLDS, expect, expect_gone, expect_metric, items, nothing_in_use_is_exposed, text, workload,
    },
    service::{HEATS, Heat},
};

pub fn scenarios() -> Vec<Scenario> {
    scenarios![nothing_in_use_is_exposed =>
        a_thousand_consumers_hold_one_secret_until_the_last_has_left,
        a_secret_whose_annotations_are_full_is_held_all_the_same,
        many_workloads_hold_a_secret_until_the_last_has_rolled,
        resources_share_a_hold_on_their_login_until_the_last_has_gone,
    ]
}

pub async fn each(numbers: Range<usize>, step: impl AsyncFn(usize) -> Result<Value>) -> Result<()> {
    stream::iter(numbers).map(|number| step(number)).buffer_unordered(8).map_ok(drop).try_collect().await
}

/// Makes Heats that have no pods, or moves them.
pub async fn name_all(fixture: &Fixture, numbers: Range<usize>, secret: &str) -> Result<()> {
    let (heats, spec) = (fixture.objects(HEATS), json!({"auth": {"applicationCredentialSecret": secret}}));
    each(numbers, async |number| {
        let (version, metadata) = ("heat.openstack.org/v1beta1", json!({"name": format!("heat-{number}")}));
        heats.apply(&json!({"apiVersion": version, "kind": "Heat", "metadata": metadata, "spec": spec})).await
    })
    .await
}

/// Reports them Ready after one move.
pub async fn report_all(fixture: &Fixture, numbers: Range<usize>) -> Result<()> {
    let status = json!({"status": {"observedGeneration": 2, "conditions": [{"type": "Ready", "status": "True"}]}});
    each(numbers, async |number| fixture.objects(HEATS).patch(&format!("heat-{number}/status"), &status).await).await
}

pub async fn expect_holds(fixture: &Fixture, holds: usize) -> Result<()> {
    let has_them = |guard: &Value| guard["status"]["holds"] == holds;
    expect(&fixture.guards(), GUARD, &format!("{holds} holds"), has_them).await.map(drop)
}

/// Leaves so many bytes of the 256 KiB that all of its annotations may have.
async fn fill(fixture: &Fixture, secret: &str, room: usize) -> Result<()> {
    let own = "x".repeat((256 << 10) - "own".len() - room);
    fixture.secrets().patch(secret, &json!({"metadata": {"annotations": {"own": own}}})).await.map(drop)
}

async fn a_thousand_consumers_hold_one_secret_until_the_last_has_left(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let controller = fixture.launch().start().await?;
    Heat::install(env).await?;
    fixture.issue(&["a", "b", "c"]).await?;
    // It never becomes Ready, and never had the Secret.
    Heat::create(&fixture, "stranger", "c").await?;
    name_all(&fixture, 0..1000, "a").await?;
    fixture.guard(json!({"profiles": ["heat"]})).await?;
    let size = text(&fixture.protected("a").await?["metadata"]["annotations"][HOLDS]).len();
    ensure!(size < 16 << 10, "the record has {size} bytes");
    fixture.secrets().delete("a").await?;
    fixture.guard_is("Guarding").await?;
    expect_holds(&fixture, 1001).await?;
    expect_metric(env, "handover_ac_holds", &[("state", "in_use")], |holds| holds == 1001.0).await?;
    let rows: Value = serde_json::from_str(&env.cli(NAME, &["holds", "-n", &fixture.namespace, "-o=json"], "").await?)?;
    ensure!(items(&rows).filter(|row| row["state"] == "InUse").count() == 1001, "`holds` does not list them all");

    env.say("While the controller is down, all move on, and all but one become Ready.");
    controller.process().kill();
    name_all(&fixture, 0..1000, "b").await?;
    report_all(&fixture, 0..999).await?;
    controller.restart(env).await?;
    fixture.protected("b").await?;
    fixture.held("a", &["Heat/heat-999"]).await?;
    fixture.blocked("heat-999", "a: it has no condition Ready").await?;
    fixture.released_by(&["a"], report_all(&fixture, 999..1000)).await?;
    expect_gone(&fixture.secrets(), "a").await?;
    expect_holds(&fixture, 1001).await
}

async fn a_secret_whose_annotations_are_full_is_held_all_the_same(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    fixture.launch().start().await?;
    Heat::install(env).await?;
    fixture.issue(&["a", "b"]).await?;
    fill(&fixture, "a", 0).await?;
    let before = fixture.secrets().get("a").await?["metadata"].take();
    let heat = Heat::create(&fixture, "heat", "a").await?;
    heat.deploy().await?;
    name_all(&fixture, 0..10, "a").await?;
    fixture.guard(json!({"profiles": ["heat"]})).await?;
    fixture.protected("a").await?;
    expect_holds(&fixture, 11).await?;

    env.say("The record is in labels and is a summary, and still tells an old pod from a new one.");
    heat.names("b").await?;
    name_all(&fixture, 0..10, "b").await?;
    fixture.protected("b").await?;
    report_all(&fixture, 0..10).await?;
    heat.report(true).await?;
    fixture.blocked("heat", "is from before the change").await?;
    fixture.released_by(&["a"], heat.roll()).await?;
    let after = fixture.secrets().get("a").await?["metadata"].take();
    ensure!(after["labels"] == before["labels"], "labels are left: {}", after["labels"]);
    ensure!(after["annotations"] == before["annotations"], "its own annotations changed");
    Ok(())
}

async fn many_workloads_hold_a_secret_until_the_last_has_rolled(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let controller = fixture.launch().start().await?;
    fixture.issue(&["a", "b"]).await?;
    fill(&fixture, "a", 100).await?;
    let deploy = async |number: usize, secret| {
        let mut deployment = workload("Deployment", &format!("app-{number}"), Some(secret));
        (deployment["spec"]["replicas"], deployment["spec"]["strategy"]) =
            (json!(u8::from(number == 0)), json!({"type": "Recreate"}));
        fixture.deployments().apply(&deployment).await
    };
    each(0..20, async |number| deploy(number, "a").await).await?;
    fixture.rolled("app-0").await?;
    fixture.guard(json!({"pods": {"secretSelector": {}}})).await?;
    fixture.protected("a").await?;
    expect_holds(&fixture, 20).await?;

    env.say("Nothing refers to the old Secret any more, but one rollout is stuck and may be undone.");
    controller.process().kill();
    fixture.pods_behave(Behaviour::Stuck);
    each(0..20, async |number| deploy(number, "b").await).await?;
    controller.restart(env).await?;
    fixture.blocked("app-0", "a: its rollout is not finished").await?;
    expect_holds(&fixture, 21).await?;

    controller.process().kill();
    fixture.released_by(&["a"], fixture.release(&["a"])).await?;
    let labels = fixture.secrets().get("a").await?["metadata"]["labels"].take();
    ensure!(labels == json!({"application-credentials": "true"}), "labels are left: {labels}");
    Ok(())
}

async fn resources_share_a_hold_on_their_login_until_the_last_has_gone(env: &TestEnv) -> Result<()> {
    const SHARED: &str = "ApplicationCredential/*";
    let fixture = Fixture::of(env);
    let (_, cloud) = Cloud::start(&fixture).await?;
    fill(&fixture, LOGIN, 0).await?;
    // Long names fill the record with few credentials.
    let names = ["a", "b", "c", "d"].map(|letter| letter.repeat(200));
    for (number, name) in names.iter().enumerate() {
        cloud.create_named(name, json!({"target": {"name": format!("target-{number}")}})).await?;
        expect(&cloud.resources, name, "a credential", |found| found["status"]["current"].is_object()).await?;
    }
    fixture.protected(LOGIN).await?;
    fixture.listed(SHARED).await?;

    env.say("The last resource has only the shared hold, and still needs the login to revoke its credential.");
    fixture.secrets().delete(LOGIN).await?;
    let (last, others) = names.split_last().context("there are none")?;
    for name in others {
        cloud.resources.delete(name).await?;
        expect_gone(&cloud.resources, name).await?;
    }
    fixture.released_by(&[LOGIN], cloud.resources.delete(last)).await?;
    expect_gone(&fixture.secrets(), LOGIN).await?;
    cloud.keystone_has(&[]).await
}

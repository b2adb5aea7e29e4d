//! More holders than a Secret's annotations have room for.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use handover_lab::{Scenario, Stage, kubelet::Behaviour, scenarios};
use serde_json::{Value, json};

use crate::{
    NAME,
    cloud::{Cloud, LOGIN},
    service::{HEATS, Heat},
    site::{GUARD, HOLDS, Site, expect, expect_gone, expect_metric, items, nothing_in_use_is_exposed, text, workload},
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
pub async fn name_all(site: &Site, numbers: Range<usize>, secret: &str) -> Result<()> {
    let (heats, spec) = (site.objects(HEATS), json!({"auth": {"applicationCredentialSecret": secret}}));
    each(numbers, async |number| {
        let (version, metadata) = ("heat.openstack.org/v1beta1", json!({"name": format!("heat-{number}")}));
        heats.apply(&json!({"apiVersion": version, "kind": "Heat", "metadata": metadata, "spec": spec})).await
    })
    .await
}

/// Reports them Ready after one move.
pub async fn report_all(site: &Site, numbers: Range<usize>) -> Result<()> {
    let status = json!({"status": {"observedGeneration": 2, "conditions": [{"type": "Ready", "status": "True"}]}});
    each(numbers, async |number| site.objects(HEATS).patch(&format!("heat-{number}/status"), &status).await).await
}

pub async fn expect_holds(site: &Site, holds: usize) -> Result<()> {
    let has_them = |guard: &Value| guard["status"]["holds"] == holds;
    expect(&site.guards(), GUARD, &format!("{holds} holds"), has_them).await.map(drop)
}

/// Leaves so many bytes of the 256 KiB that all of its annotations may have.
async fn fill(site: &Site, secret: &str, room: usize) -> Result<()> {
    let own = "x".repeat((256 << 10) - "own".len() - room);
    site.secrets().patch(secret, &json!({"metadata": {"annotations": {"own": own}}})).await.map(drop)
}

async fn a_thousand_consumers_hold_one_secret_until_the_last_has_left(stage: &Stage) -> Result<()> {
    let site = Site::of(stage);
    let controller = site.launch().start().await?;
    Heat::install(stage).await?;
    site.issue(&["a", "b", "c"]).await?;
    // It never becomes Ready, and never had the Secret.
    Heat::create(&site, "stranger", "c").await?;
    name_all(&site, 0..1000, "a").await?;
    site.guard(json!({"profiles": ["heat"]})).await?;
    let size = text(&site.protected("a").await?["metadata"]["annotations"][HOLDS]).len();
    ensure!(size < 16 << 10, "the record has {size} bytes");
    site.secrets().delete("a").await?;
    site.guard_is("Guarding").await?;
    expect_holds(&site, 1001).await?;
    expect_metric(stage, "handover_ac_holds", &[("state", "in_use")], |holds| holds == 1001.0).await?;
    let rows: Value = serde_json::from_str(&stage.cli(NAME, &["holds", "-n", &site.namespace, "-o=json"], "").await?)?;
    ensure!(items(&rows).filter(|row| row["state"] == "InUse").count() == 1001, "`holds` does not list them all");

    stage.say("While the controller is down, all move on, and all but one become Ready.");
    controller.process().kill();
    name_all(&site, 0..1000, "b").await?;
    report_all(&site, 0..999).await?;
    controller.restart(stage).await?;
    site.protected("b").await?;
    site.held("a", &["Heat/heat-999"]).await?;
    site.blocked("heat-999", "a: it has no condition Ready").await?;
    site.released_by(&["a"], report_all(&site, 999..1000)).await?;
    expect_gone(&site.secrets(), "a").await?;
    expect_holds(&site, 1001).await
}

async fn a_secret_whose_annotations_are_full_is_held_all_the_same(stage: &Stage) -> Result<()> {
    let site = Site::of(stage);
    site.launch().start().await?;
    Heat::install(stage).await?;
    site.issue(&["a", "b"]).await?;
    fill(&site, "a", 0).await?;
    let before = site.secrets().get("a").await?["metadata"].take();
    let heat = Heat::create(&site, "heat", "a").await?;
    heat.deploy().await?;
    name_all(&site, 0..10, "a").await?;
    site.guard(json!({"profiles": ["heat"]})).await?;
    site.protected("a").await?;
    expect_holds(&site, 11).await?;

    stage.say("The record is in labels and is a summary, and still tells an old pod from a new one.");
    heat.names("b").await?;
    name_all(&site, 0..10, "b").await?;
    site.protected("b").await?;
    report_all(&site, 0..10).await?;
    heat.report(true).await?;
    site.blocked("heat", "is from before the change").await?;
    site.released_by(&["a"], heat.roll()).await?;
    let after = site.secrets().get("a").await?["metadata"].take();
    ensure!(after["labels"] == before["labels"], "labels are left: {}", after["labels"]);
    ensure!(after["annotations"] == before["annotations"], "its own annotations changed");
    Ok(())
}

async fn many_workloads_hold_a_secret_until_the_last_has_rolled(stage: &Stage) -> Result<()> {
    let site = Site::of(stage);
    let controller = site.launch().start().await?;
    site.issue(&["a", "b"]).await?;
    fill(&site, "a", 100).await?;
    let deploy = async |number: usize, secret| {
        let mut deployment = workload("Deployment", &format!("app-{number}"), Some(secret));
        (deployment["spec"]["replicas"], deployment["spec"]["strategy"]) =
            (json!(u8::from(number == 0)), json!({"type": "Recreate"}));
        site.deployments().apply(&deployment).await
    };
    each(0..20, async |number| deploy(number, "a").await).await?;
    site.rolled("app-0").await?;
    site.guard(json!({"pods": {"secretSelector": {}}})).await?;
    site.protected("a").await?;
    expect_holds(&site, 20).await?;

    stage.say("Nothing refers to the old Secret any more, but one rollout is stuck and may be undone.");
    controller.process().kill();
    site.pods_behave(Behaviour::Stuck);
    each(0..20, async |number| deploy(number, "b").await).await?;
    controller.restart(stage).await?;
    site.blocked("app-0", "a: its rollout is not finished").await?;
    expect_holds(&site, 21).await?;

    controller.process().kill();
    site.released_by(&["a"], site.release(&["a"])).await?;
    let labels = site.secrets().get("a").await?["metadata"]["labels"].take();
    ensure!(labels == json!({"application-credentials": "true"}), "labels are left: {labels}");
    Ok(())
}

async fn resources_share_a_hold_on_their_login_until_the_last_has_gone(stage: &Stage) -> Result<()> {
    const SHARED: &str = "ApplicationCredential/*";
    let site = Site::of(stage);
    let (_, cloud) = Cloud::start(&site).await?;
    fill(&site, LOGIN, 0).await?;
    // Long names fill the record with few credentials.
    let names = ["a", "b", "c", "d"].map(|letter| letter.repeat(200));
    for (number, name) in names.iter().enumerate() {
        cloud.create_named(name, json!({"target": {"name": format!("target-{number}")}})).await?;
        expect(&cloud.resources, name, "a credential", |found| found["status"]["current"].is_object()).await?;
    }
    site.protected(LOGIN).await?;
    site.listed(SHARED).await?;

    stage.say("The last resource has only the shared hold, and still needs the login to revoke its credential.");
    site.secrets().delete(LOGIN).await?;
    let (last, others) = names.split_last().context("there are none")?;
    for name in others {
        cloud.resources.delete(name).await?;
        expect_gone(&cloud.resources, name).await?;
    }
    site.released_by(&[LOGIN], cloud.resources.delete(last)).await?;
    expect_gone(&site.secrets(), LOGIN).await?;
    cloud.keystone_has(&[]).await
}

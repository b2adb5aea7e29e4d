//! A release is moved, or rolled back.

use anyhow::{Context, Result, ensure};
use handover_lab::{TestEnv, chart, throttle::Throttling, until};
use pcr_store::trustee::values::KEYS;
use serde_json::json;
use trustee_double::Kind;

use crate::{
    fixture::{Fixture, object, reaches, ready, remove, says, some_checks_pass},
    managed::{self, FIRST, NAME},
    removal::{add_key, event_says},
};

const LEASE: &str = "pcr-store.attestation.handover.dev";

pub async fn a_second_release_waits_until_the_first_has_gone(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::LocalFs).await?;
    managed::run_pods(&fixture);
    // The first then has 9 s to answer the second, which a busy machine may need.
    let launch = fixture.launch().value("checkInterval", json!("3s"));
    let old = launch.clone().value("trusteeImage", json!(FIRST)).start().await?;
    let spec = json!({"managed": {"url": format!("https://{}", fixture.verifier.address)}});
    fixture.trustees.create(&object("Trustee", "main", spec)).await?;
    fixture.publish("os", 1, 1).await?;
    ready(&fixture.trustees, "main").await?;
    some_checks_pass(&old).await?;

    env.say("A second release has another image of Trustee, and the same namespace.");
    let launch = launch.value("fullnameOverride", json!("second"));
    let new = launch.value("trusteeImage", json!("registry.example/kbs:next")).start().await?;
    let lease = async || env.objects("coordination.k8s.io/v1/leases").get(LEASE).await;
    let first = lease().await?["spec"]["holderIdentity"].take();
    let writes = |resources: &[&str]| {
        let is_chosen = |resource: &str| resources.contains(&resource);
        anyhow::Ok(env.requests()?.iter().filter(|it| it.is_write() && is_chosen(&it.resource)).count())
    };
    let (contested, asked) = (["trustees", "approvedimages", "deployments", "secrets"], writes(&["leases"])?);
    let before = writes(&contested)?;
    until("it to ask again", async || (writes(&["leases"])? >= asked + 3).then_some(()).context("it has not")).await?;
    ensure!(writes(&contested)? == before, "the two write against each other");
    add_key(&fixture, "node").await?;
    ensure!(lease().await?["spec"]["holderIdentity"] == first);
    ensure!(new.metric("handover_pcr_store_trustee_ready", &[]).await?.is_none());
    event_says(env, LEASE, "ServedByAnother", first.as_str().unwrap_or_default()).await?;

    env.say("The first goes, and a key is deleted meanwhile.");
    old.process().kill();
    remove(&fixture.keys, "node").await?;
    says(&fixture.trustees, "main", "Deployed", "its pod runs registry.example/kbs:next").await?;
    ensure!(fixture.verifier.list(KEYS).await?.is_empty() && fixture.verifier.list("tpm_pcr4").await?.len() == 1);

    env.say("The first is installed again, and waits in its turn.");
    old.restart(env).await?;
    event_says(env, LEASE, "ServedByAnother", &format!("the release {}/second serves", env.namespace())).await
}

/// For the fault runs: the other release is only a name on the Lease.
pub async fn a_release_takes_a_namespace_over_and_then_keeps_it(env: &TestEnv) -> Result<()> {
    let (fixture, leases) = (Fixture::new(env, Kind::Memory).await?, env.objects("coordination.k8s.io/v1/leases"));
    let stored = json!({"holderIdentity": "elsewhere/first", "leaseDurationSeconds": 3});
    leases.create(&json!({"metadata": {"name": LEASE}, "spec": stored})).await?;
    fixture.launch().start().await?;
    fixture.connect(json!({"takeOver": true})).await?;
    ready(&fixture.trustees, "main").await?;

    let mark = json!({"metadata": {"annotations": {"attestation.handover.dev/wanted-by": "elsewhere/first"}}});
    leases.patch(LEASE, &mark).await?;
    until("the mark to be removed", async || {
        let lease = leases.get(LEASE).await?;
        ensure!(lease["metadata"]["annotations"].is_null() && lease["spec"]["holderIdentity"] != "elsewhere/first");
        Ok(())
    })
    .await
}

pub async fn a_failed_call_to_the_lease_does_not_make_a_second_release_serve(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::Memory).await?;
    chart::install_rights(env, &fixture.launch().render().await?).await?;
    let stored = json!({"holderIdentity": "elsewhere/first", "leaseDurationSeconds": i32::MAX});
    env.objects("coordination.k8s.io/v1/leases").create(&json!({"metadata": {"name": LEASE}, "spec": stored})).await?;
    fixture.connect(json!({"takeOver": true})).await?;

    env.say("Another release holds the Lease, and this one's first mark on it is throttled.");
    let throttling = Throttling::start(env, &["update"], &["leases"]).await?;
    let controller = fixture.launch().start().await?;
    controller.counts("handover_reconciles_total", &[("controller", "lease"), ("result", "error")], 2).await?;
    let passes = env.requests()?.iter().filter(|it| it.is_write() && it.resource == "trustees").count();
    ensure!(passes == 0, "it has served the namespace");

    env.say("The holder never answers, and the duration that the Lease asks for is not believed.");
    throttling.end().await?;
    ready(&fixture.trustees, "main").await.map(drop)
}

pub async fn a_revision_that_deploys_no_trustee_still_withdraws_from_one(env: &TestEnv) -> Result<()> {
    let (fixture, controller) = managed::start(env, json!({})).await?;
    fixture.publish("os", 1, 1).await?;
    add_key(&fixture, "node").await?;
    let deployment = async || env.objects("apps/v1/deployments").get(NAME).await;
    let before = deployment().await?;

    for (key, value, reason) in
        [("managedTrustees", json!({"enabled": false}), "NotOurs"), ("trusteeImage", json!(""), "UnusableImage")]
    {
        env.say(format!("The release is rolled back to a revision with {key}: {value}."));
        controller.process().kill();
        let rolled_back = fixture.launch().value(key, value).start().await?;
        reaches(&fixture.trustees, "main", "Ready", reason).await?;
        ensure!(rolled_back.metric("handover_pcr_store_trustee_ready", &[]).await? != Some(1.0), "no alert would come");
        add_key(&fixture, "passing").await?;
        remove(&fixture.keys, "passing").await?;
        ensure!(fixture.verifier.list(KEYS).await?.len() == 1 && fixture.verifier.list("tpm_pcr4").await?.len() == 1);
        ensure!(deployment().await?["spec"] == before["spec"]);
        rolled_back.process().kill();
    }
    Ok(())
}

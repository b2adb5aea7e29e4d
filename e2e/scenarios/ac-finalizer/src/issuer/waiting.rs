//! What a blocked resource costs, and what its status says.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt};
use handover_lab::{Scenario, TestEnv, admission::Webhook, scenarios, until};
use serde_json::{Value, json};

use super::failures::behind_a_gateway;
use crate::{
    cloud::{Cloud, RESOURCE, TARGET, nothing_in_use_is_revoked},
    fixture::{Fixture, ensure_mentions, expect_condition, expect_gone, expect_metric, pod_spec, workload},
    rights::{set_rules, withhold},
};

pub fn scenarios() -> Vec<Scenario> {
    let alone = scenarios![nothing_in_use_is_revoked => the_status_stays_small_with_a_thousand_users];
    let shared = scenarios![nothing_in_use_is_revoked =>
        blocked_credentials_cost_few_requests_in_a_busy_namespace,
        a_step_that_the_apiserver_refuses_is_reported_as_that,
        a_secret_or_a_restart_that_admission_undoes_is_reported,
    ];
    alone.into_iter().map(Scenario::alone).chain(shared).collect()
}

async fn blocked_credentials_cost_few_requests_in_a_busy_namespace(env: &TestEnv) -> Result<()> {
    const BLOCKED: usize = 4;
    let (_, cloud, gateway) = behind_a_gateway(env).await?;
    let fixture = &cloud.fixture;
    let is = async |name: &str, reason: &str| expect_condition(&cloud.resources, name, "Ready", reason).await;
    let first = cloud.issue(json!({})).await?;
    fixture.run_pod("stale", TARGET).await?;
    cloud.renew(&first).await?;
    cloud.create_named("deleted", json!({})).await?;
    is("deleted", "Issued").await?;
    fixture.run_pod("user", "deleted").await?;
    cloud.resources.delete("deleted").await?;
    is("deleted", "InUse").await?;
    fixture.secrets().create(&json!({"metadata": {"name": "conflict"}})).await?;
    cloud.create_named("conflict", json!({})).await?;
    cloud.create_named("rejected", json!({"roles": ["admin"]})).await?;
    for reason in ["TargetConflict", "RequestRejected"] {
        expect_metric(env, "handover_ac_issuer_errors_total", &[("reason", reason)], |tries| tries >= 3.0).await?;
    }

    let count = || anyhow::Ok(env.requests()?.iter().filter(|it| !it.is_upkeep()).count() + gateway.calls().len());
    let (before, began) = (count()?, Instant::now());
    until("a minute of other pods that come and go", async || {
        let pod =
            fixture.pods().create(&json!({"metadata": {"generateName": "busy-"}, "spec": pod_spec(None)})).await?;
        fixture.pods().delete(pod["metadata"]["name"].as_str().unwrap_or_default()).await?;
        ensure!(began.elapsed() > Duration::from_secs(60));
        Ok(())
    })
    .await?;
    let made = count()? - before;
    env.say(format!("{BLOCKED} blocked resources made {made} requests in a minute."));
    ensure!(made < 10 * BLOCKED, "that is too many");
    fixture.pods().delete("user").await?;
    expect_gone(&cloud.resources, "deleted").await
}

async fn a_step_that_the_apiserver_refuses_is_reported_as_that(env: &TestEnv) -> Result<()> {
    env.expect_forbidden();
    let fixture = Fixture::of(env);
    let (_, cloud) = Cloud::start(&fixture).await?;
    let rules = withhold(&fixture, "applicationcredentials", "patch").await?;
    cloud.create(json!({})).await?;
    ensure_mentions(&cloud.condition("Ready", "FinalizerRefused").await?, "this resource")?;
    cloud.keystone_has(&[]).await?;
    set_rules(&fixture, &rules).await?;
    let first = cloud.after("").await?;
    fixture.run_pod("stale", TARGET).await?;
    cloud.renew(&first).await?;

    env.say("The first step of a reconcile fails. The status says so, and still names the stale pod.");
    withhold(&fixture, "secrets", "get").await?;
    cloud.change(json!({"renewBefore": "1d"})).await?;
    ensure_mentions(&cloud.condition("Ready", "ApiserverRefused").await?, "secrets")?;
    ensure_mentions(&cloud.condition("ConsumersCurrent", "RolloutPending").await?, "Pod/stale")
}

async fn a_secret_or_a_restart_that_admission_undoes_is_reported(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let (_, cloud) = Cloud::start(&fixture).await?;
    let first = cloud.issue(json!({"restartConsumers": true})).await?;

    env.say("A Secret that would lose its label is not written, so credentials do not follow each other.");
    let webhook = Webhook::install(env, "secrets", |secret| secret["metadata"]["labels"] = json!({})).await?;
    cloud.request(&first).await?;
    ensure_mentions(&cloud.condition("Ready", "ApiserverRefused").await?, "admission changes the issuer's keys")?;
    cloud.published(TARGET, &first).await?;
    drop(webhook);
    let second = cloud.after(&first).await?;
    cloud.keystone_has(&[&second]).await?;

    fixture.deployments().apply(&workload("Deployment", "csi", Some(TARGET))).await?;
    fixture.rolled("csi").await?;
    let strip = |deployment: &mut Value| deployment["spec"]["template"]["metadata"]["annotations"] = json!({});
    let webhook = Webhook::install(env, "deployments", strip).await?;
    let third = cloud.renew(&second).await?;
    ensure_mentions(&cloud.condition("Ready", "ApiserverRefused").await?, "cannot restart Deployment/csi")?;
    ensure!(env.events(RESOURCE, "Restarted").await?.is_empty(), "a restart was announced that did not happen");
    drop(webhook);
    cloud.keystone_has(&[&third]).await
}

async fn the_status_stays_small_with_a_thousand_users(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let (_, cloud) = Cloud::start(&fixture).await?;
    let first = cloud.issue(json!({})).await?;
    // They are never started, which spares the machine and makes no difference to the issuer.
    env.cluster().kubelet.run(&fixture.namespace, async |_, _| std::future::pending().await);
    let create = async |number: usize| {
        // The renewal falls among them, so that many are of the same second.
        if number == 500 {
            cloud.request(&first).await?;
        }
        let pod = json!({"metadata": {"name": format!("user-{number:0>40}")}, "spec": pod_spec(Some(TARGET))});
        fixture.pods().create(&pod).await.map(drop)
    };
    futures::stream::iter(0..1000).map(create).buffer_unordered(8).try_collect::<()>().await?;
    cloud.kept(&first, "and more").await?;
    cloud.resources.delete(RESOURCE).await?;
    cloud.condition("Ready", "InUse").await?;
    let size = cloud.status("any", |_| true).await?.to_string().len();
    ensure!(size < 8000, "the status has {size} bytes");
    Ok(())
}

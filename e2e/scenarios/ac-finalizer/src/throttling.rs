//! An apiserver or a Keystone that answers 429.

use anyhow::{Context, Result, ensure};
use handover_lab::{Scenario, TestEnv, scenarios, throttle::Throttling, until};
use serde_json::json;

use crate::{
    cloud::{Cloud, RESOURCE, nothing_in_use_is_revoked},
    fixture::{Fixture, GUARD, ensure_mentions, expect_condition, expect_event, expect_metric},
    gateway::{Fault, Gateway},
    guard::profiles::issue_expiring,
    rights::withhold,
    service::{Heat, owners_crd},
};

const HELD_EXPIRY: &str = "handover_ac_held_expiry_timestamp_seconds";

pub fn scenarios() -> Vec<Scenario> {
    scenarios![nothing_in_use_is_revoked =>
        a_throttled_list_ends_no_warning_also_after_a_restart,
        a_throttled_hold_is_called_so_and_its_warning_arrives,
        a_throttled_issuer_says_so_and_keeps_its_gauges,
        a_busy_keystone_is_left_alone_for_as_long_as_it_asks,
    ]
}

async fn a_throttled_list_ends_no_warning_also_after_a_restart(env: &TestEnv) -> Result<()> {
    let (fixture, other) = (Fixture::of(env), Fixture::disposable(env).await?);
    env.cluster().install_crd(&owners_crd()).await?;
    let controller = fixture.launch().value("namespaces", json!([fixture.namespace, other.namespace])).start().await?;
    Heat::install(env).await?;
    Heat::guarded(&fixture).await?;
    issue_expiring(&fixture, "a").await?;
    let warning = async || expect_condition(&fixture.guards(), GUARD, "CredentialExpiring", "ExpiresSoon").await;
    let (before, end) = (warning().await?, controller.metric(HELD_EXPIRY, &[]).await?.context("no expiry")?);
    let still_warns = async || {
        ensure!(warning().await? == before);
        expect_metric(env, HELD_EXPIRY, &[], |at| at == end).await
    };

    let throttling = Throttling::start(env, &["list"], &["keystoneapplicationcredentials"]).await?;
    controller.restart(env).await?;
    ensure_mentions(&fixture.guard_is("Throttled").await?, "keystoneapplicationcredentials")?;
    still_warns().await?;
    expect_metric(env, "handover_ac_guard_failures", &[], |failures| failures == 1.0).await?;
    throttling.end().await?;
    fixture.guard_is("Guarding").await?;
    still_warns().await?;

    for kind in ["heats", "pods", "consumerprofiles", "credentialguards"] {
        env.say(format!("Nor does it end when the list of {kind} is throttled."));
        let throttling = Throttling::start(env, &["list"], &[kind]).await?;
        controller.crash(env)?;
        let here = [("namespace", &*fixture.namespace)];
        expect_metric(env, "handover_ac_guard_failures", &here, |failures| failures >= 1.0).await?;
        still_warns().await?;
        throttling.end().await?;
    }
    fixture.guard_is("Guarding").await?;

    env.say("Nor does it end while the Secrets cannot be listed.");
    env.expect_forbidden();
    withhold(&fixture, "secrets", "list").await?;
    controller.restart(env).await?;
    fixture.guard_is("Forbidden").await?;
    still_warns().await?;
    ensure!(env.events(GUARD, "CredentialExpiring").await?.len() == 1, "the warning went and came back");
    Ok(())
}

async fn a_throttled_hold_is_called_so_and_its_warning_arrives(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let (_, heat) = Heat::on_a(&fixture).await?;
    let throttling = Throttling::start(env, &["get", "patch", "create"], &["secrets", "namespaces", "events"]).await?;
    heat.names("b").await?;
    ensure_mentions(&fixture.guard_is("Throttled").await?, "cannot hold Secret b")?;
    throttling.end().await?;
    fixture.held("b", &["Heat/heat"]).await?;
    expect_event(env, GUARD, "Throttled").await.map(drop)
}

async fn a_throttled_issuer_says_so_and_keeps_its_gauges(env: &TestEnv) -> Result<()> {
    let (controller, cloud) = Cloud::start(&Fixture::of(env)).await?;
    let old = cloud.issue(json!({})).await?;
    let throttling = Throttling::start(env, &["get"], &["secrets"]).await?;
    cloud.request(&old).await?;
    cloud.condition("Ready", "Throttled").await?;
    throttling.end().await?;
    let new = cloud.after(&old).await?;
    cloud.keystone_has(&[&new]).await?;

    let throttling = Throttling::start(env, &["get"], &["applicationcredentials"]).await?;
    controller.restart(env).await?;
    expect_metric(env, "handover_ac_credential_expiry_timestamp_seconds", &[("state", "current")], |at| at > 0.0)
        .await?;
    let ready =
        async |is| expect_metric(env, "handover_ac_credential_condition", &[("type", "Ready")], |it| it == is).await;
    ready(0.0).await?;
    throttling.end().await?;
    ready(1.0).await?;
    expect_event(env, RESOURCE, "Throttled").await.map(drop)
}

async fn a_busy_keystone_is_left_alone_for_as_long_as_it_asks(env: &TestEnv) -> Result<()> {
    const WAIT: u64 = 6;
    let (_, cloud) = Cloud::start(&Fixture::of(env)).await?;
    let gateway = Gateway::start(cloud.address).await?;
    gateway.inject(Fault::Busy(WAIT));
    cloud.set_login(json!({"clouds.yaml": cloud.clouds_yaml(&format!("http://{}", gateway.address))})).await?;
    let began = std::time::Instant::now();
    cloud.create(json!({})).await?;
    cloud.condition("Ready", "KeystoneUnavailable").await?;
    until("a third call", async || (gateway.calls().len() >= 3).then_some(()).context("there are fewer")).await?;
    ensure!(began.elapsed().as_secs() >= 2 * WAIT, "it was called three times in {:?}", began.elapsed());
    gateway.inject(Fault::None);
    cloud.after("").await.map(drop)
}

//! An apiserver that answers 429.

use std::time::Instant;

use anyhow::{Result, ensure};
use handover_lab::{Scenario, TestEnv, scenarios, throttle::Throttling, until};
use serde_json::json;

use crate::fixture::{App, Fixture, Pair, next_second, rule};

pub fn all() -> Vec<Scenario> {
    scenarios![rule =>
        a_throttled_read_is_called_that_and_clears_nothing,
        a_throttled_watch_or_roll_is_called_that,
        throttled_warnings_arrive_late_and_once,
        a_leader_that_throttling_stops_publishes_its_warnings_first,
    ]
}

/// Breaks the Secret `tls`, and waits until each workload's Warning is in the log and the apiserver has throttled one.
async fn warn_in_vain(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    fixture.write_unusable("tls", &Pair::mismatched()?).await?;
    until("the Warnings to be tried", async || {
        let logged = fixture.controller()?.process().log().matches("CertRejected").count();
        ensure!(logged >= fixture.names().len(), "{logged} are logged");
        ensure!(env.requests()?.iter().any(|request| request.code == 429), "none was throttled");
        Ok(())
    })
    .await
}

async fn throttled_warnings_arrive_late_and_once(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    fixture.renew("tls").await?;
    fixture.open(fixture.launch(), (0..20).map(|number| App::new(&format!("web-{number}"), "tls"))).await?;
    let throttling = Throttling::start(env, &["create"], &["events"]).await?;
    warn_in_vain(env).await?;
    throttling.end().await?;
    for name in fixture.names() {
        fixture.event(&name, "CertRejected", "secret/tls").await?;
        ensure!(env.events(&name, "CertRejected").await?.len() == 1, "{name} is warned twice");
    }
    Ok(())
}

async fn a_leader_that_throttling_stops_publishes_its_warnings_first(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    fixture.renew("tls").await?;
    let launch = fixture.launch().value("leaderElection", json!({"enabled": true}));
    let controller = fixture.open(launch, [App::new("web", "tls")]).await?;
    let throttling = Throttling::start(env, &["create", "update"], &["events", "leases"]).await?;
    warn_in_vain(env).await?;
    until("the term to end", async || {
        ensure!(controller.metric("handover_leader", &[]).await? == Some(0.0), "it leads");
        Ok(())
    })
    .await?;
    throttling.end().await?;
    fixture.event("web", "CertRejected", "secret/tls").await?;
    until("it to stop", async || {
        ensure!(controller.process().exit_status().is_some(), "it runs");
        Ok(())
    })
    .await?;
    controller.restart(env).await
}

async fn a_throttled_read_is_called_that_and_clears_nothing(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let kept = App::of_kind("StatefulSet", "kept", "kept").spec("updateStrategy", json!({"type": "OnDelete"}));
    let controller =
        fixture.open(fixture.launch(), [App::new("web", "web"), kept, App::new("broken", "broken")]).await?;
    fixture.renew("kept").await?;
    fixture.write_unusable("broken", &Pair::mismatched()?).await?;
    fixture.state("kept", "OnDelete").await?;
    fixture.state("broken", "Rejected").await?;
    let expiry = async || fixture.metric("in_use_expiry_timestamp_seconds", "web", &[]).await;
    let before = expiry().await?;

    let throttling = Throttling::start(env, &["get"], &["secrets"]).await?;
    let began = Instant::now();
    fixture.renew("web").await?;
    for name in fixture.names() {
        fixture.secrets().patch(&name, &json!({"metadata": {"labels": {"a": "b"}}})).await?;
        fixture.event(&name, "PodsUnknown", "Throttled: ").await?;
    }
    for (name, reason) in [("web", "Throttled"), ("kept", "OnDelete"), ("broken", "Rejected")] {
        fixture.state(name, reason).await?;
    }
    ensure!(before.is_some() && expiry().await? == before, "the expiry is gone");
    ensure!(fixture.metric("rejected", "broken", &[]).await? == Some(1.0));
    // `Retry-After` is a second at the least.
    let throttled = env.requests()?.iter().filter(|request| request.code == 429).count() as u64;
    ensure!(throttled <= 3 * (began.elapsed().as_secs() + 1), "{throttled} requests were throttled");

    env.say("After a restart, the expiry comes from the record.");
    controller.restart(env).await?;
    fixture.state("web", "Throttled").await?;
    ensure!(expiry().await? == before, "the expiry is gone");
    throttling.end().await?;
    fixture.completes_roll("web", 1).await
}

async fn a_throttled_watch_or_roll_is_called_that(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    env.objects("v1/configmaps").create(&json!({"metadata": {"name": "settings"}, "data": {"a": "b"}})).await?;
    next_second().await?;
    let apps = [App::new("web", "web"), App::new("configured", "configured").with("configmaps", "settings")];
    let controller = fixture.open(fixture.launch(), apps).await?;
    let throttling = Throttling::start(env, &["list"], &["configmaps"]).await?;
    controller.restart(env).await?;
    fixture.state("configured", "Throttled").await?;
    fixture.state("web", "current").await?;
    throttling.end().await?;
    fixture.state("configured", "current").await?;

    let throttling = Throttling::start(env, &["patch"], &["deployments"]).await?;
    fixture.renew("web").await?;
    fixture.state("web", "Throttled").await?;
    throttling.end().await?;
    fixture.completes_roll("web", 1).await
}

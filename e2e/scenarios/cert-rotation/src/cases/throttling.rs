//! An apiserver that answers 429.

use anyhow::{Result, ensure};
use handover_lab::{Scenario, Stage, scenarios, throttle::Throttling, until};
use serde_json::json;

use crate::scene::{App, Pair, Scene, rule};

pub fn all() -> Vec<Scenario> {
    scenarios![rule =>
        throttled_warnings_arrive_late_and_once,
        a_leader_that_throttling_stops_publishes_its_warnings_first,
    ]
}

/// Breaks the Secret `tls`, and waits until each workload's Warning is in the log and the apiserver has throttled one.
async fn warn_in_vain(stage: &Stage) -> Result<()> {
    let scene = Scene::on(stage);
    scene.spoil("tls", &Pair::mismatched()?).await?;
    until("the Warnings to be tried", async || {
        let logged = scene.controller()?.process().log().matches("CertRejected").count();
        ensure!(logged >= scene.names().len(), "{logged} are logged");
        ensure!(stage.requests()?.iter().any(|request| request.code == 429), "none was throttled");
        Ok(())
    })
    .await
}

async fn throttled_warnings_arrive_late_and_once(stage: &Stage) -> Result<()> {
    let scene = Scene::on(stage);
    scene.renew("tls").await?;
    scene.open(scene.launch(), (0..20).map(|number| App::new(&format!("web-{number}"), "tls"))).await?;
    let throttling = Throttling::start(stage, &["create"], &["events"]).await?;
    warn_in_vain(stage).await?;
    throttling.end().await?;
    for name in scene.names() {
        scene.event(&name, "CertRejected", "secret/tls").await?;
        ensure!(stage.events(&name, "CertRejected").await?.len() == 1, "{name} is warned twice");
    }
    Ok(())
}

async fn a_leader_that_throttling_stops_publishes_its_warnings_first(stage: &Stage) -> Result<()> {
    let scene = Scene::on(stage);
    scene.renew("tls").await?;
    let launch = scene.launch().value("leaderElection", json!({"enabled": true}));
    let controller = scene.open(launch, [App::new("web", "tls")]).await?;
    let throttling = Throttling::start(stage, &["create", "update"], &["events", "leases"]).await?;
    warn_in_vain(stage).await?;
    until("the term to end", async || {
        ensure!(controller.metric("handover_leader", &[]).await? == Some(0.0), "it leads");
        Ok(())
    })
    .await?;
    throttling.end().await?;
    scene.event("web", "CertRejected", "secret/tls").await?;
    until("it to stop", async || {
        ensure!(controller.process().exit_status().is_some(), "it runs");
        Ok(())
    })
    .await?;
    controller.restart(stage).await
}

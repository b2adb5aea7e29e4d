//! Proof on the wire, against real TLS servers in the pods' places.

use anyhow::{Result, ensure};
use handover_lab::{Scenario, Stage, scenarios};
use handover_runtime::lock;
use serde_json::json;

use crate::scene::{
    App, Scene, next_second, rule,
    server::{self, PORT, RELOADS, SERVES, Visited},
};

pub fn all() -> Vec<Scenario> {
    scenarios![rule =>
        the_wire_confirms_a_rollout_and_only_the_workloads_own_pods_are_asked,
        an_application_that_reloads_by_itself_is_spared_and_one_that_does_not_is_rolled,
        the_wire_settles_what_start_times_cannot,
    ]
}

fn served(name: &str) -> App {
    App::new(name, name).container("ports", json!([{"name": "https", "containerPort": PORT}])).with("tls-port", "https")
}

async fn the_wire_confirms_a_rollout_and_only_the_workloads_own_pods_are_asked(stage: &Stage) -> Result<()> {
    let scene = Scene::on(stage);
    server::run_in_pods(stage);
    let apps = [served("web").spec("replicas", json!(2)), App::new("web-portless", "web-portless")];
    // A proxy that is set for the outside must not come between us and a pod. Nothing listens there.
    let launch = scene.launch().env("HTTP_PROXY", "http://127.0.0.1:1").env("ALL_PROXY", "http://127.0.0.1:1");
    scene.open(launch, apps).await?;
    scene.renew("web").await?;
    scene.renew("web-portless").await?;
    scene.lands("web", 1).await?;
    scene.lands("web-portless", 1).await?;
    scene.state("web", "Served").await?;
    scene.status("web", "Served").await?;
    let visited = lock(&stage.state::<Visited>().0).clone();
    ensure!(visited.iter().eq(["web"]), "it connected to {visited:?}");
    Ok(())
}

async fn an_application_that_reloads_by_itself_is_spared_and_one_that_does_not_is_rolled(stage: &Stage) -> Result<()> {
    let scene = Scene::on(stage);
    server::run_in_pods(stage);
    let reloading = served("reloading").template_annotated(RELOADS, "").with("reload-timeout", "1h");
    let apps = [reloading.spec("replicas", json!(2)), served("deaf").with("reload-timeout", "1h")];
    let controller = scene.open(scene.launch(), apps).await?;
    let pair = scene.renew("reloading").await?;
    scene.renew("deaf").await?;
    scene.event("reloading", "PodsCurrent", "Served").await?;
    let in_use = scene.metric("in_use_expiry_timestamp_seconds", "reloading", &[]).await?;
    ensure!(in_use == Some(pair.expires.as_second() as f64));
    scene.state("deaf", "SelfReload").await?;
    scene.has_rolled("deaf", 0).await?;

    controller.restart(stage).await?;
    scene.state("reloading", "Served").await?;
    scene.annotate("deaf", "reload-timeout", Some("3s")).await?;
    scene.lands("deaf", 1).await?;
    scene.has_rolled("reloading", 0).await
}

async fn the_wire_settles_what_start_times_cannot(stage: &Stage) -> Result<()> {
    let scene = Scene::on(stage);
    server::run_in_pods(stage);
    for name in ["adopted", "misled", "closed"] {
        scene.renew(name).await?;
    }
    let (adopted, misled) =
        (served("adopted").template_annotated(RELOADS, ""), served("misled").template_annotated(SERVES, "closed"));
    scene.deploy([adopted, misled, served("closed").with("tls-port", "8444")]).await?;
    next_second().await?;
    scene.renew("adopted").await?;
    scene.launch().start().await?;
    for (name, reason) in [("adopted", "Served"), ("misled", "WrongCertificate"), ("closed", "Unreachable")] {
        scene.state(name, reason).await?;
        scene.status(name, reason).await?;
    }
    scene.event("misled", "PodsStale", "serve another certificate").await?;
    scene.stays_at(&["adopted", "misled", "closed"], 0).await
}

//! Probes of real TLS servers in the pods' places.

use anyhow::{Result, ensure};
use handover_lab::{Scenario, TestEnv, scenarios};
use handover_runtime::lock;
use serde_json::json;

use crate::fixture::{
    App, Fixture, next_second, rule,
    server::{self, PORT, RELOADS, SERVES, Visited},
};

pub fn all() -> Vec<Scenario> {
    scenarios![rule =>
        a_probe_confirms_a_rollout_and_only_the_workloads_own_pods_are_asked,
        an_application_that_reloads_by_itself_is_spared_and_one_that_does_not_is_rolled,
        a_probe_settles_what_start_times_cannot,
    ]
}

fn served(name: &str) -> App {
    App::new(name, name).container("ports", json!([{"name": "https", "containerPort": PORT}])).with("tls-port", "https")
}

async fn a_probe_confirms_a_rollout_and_only_the_workloads_own_pods_are_asked(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    server::run_in_pods(env);
    let apps = [served("web").spec("replicas", json!(2)), App::new("web-portless", "web-portless")];
    // A proxy that is set for the outside must not come between us and a pod. Nothing listens there.
    let launch = fixture.launch().env("HTTP_PROXY", "http://127.0.0.1:1").env("ALL_PROXY", "http://127.0.0.1:1");
    fixture.open(launch, apps).await?;
    fixture.renew("web").await?;
    fixture.renew("web-portless").await?;
    fixture.completes_roll("web", 1).await?;
    fixture.completes_roll("web-portless", 1).await?;
    fixture.state("web", "Served").await?;
    fixture.status("web", "Served").await?;
    let visited = lock(&env.state::<Visited>().0).clone();
    ensure!(visited.iter().eq(["web"]), "it connected to {visited:?}");
    Ok(())
}

async fn an_application_that_reloads_by_itself_is_spared_and_one_that_does_not_is_rolled(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    server::run_in_pods(env);
    let reloading = served("reloading").template_annotated(RELOADS, "").with("reload-timeout", "1h");
    let apps = [reloading.spec("replicas", json!(2)), served("deaf").with("reload-timeout", "1h")];
    let controller = fixture.open(fixture.launch(), apps).await?;
    let pair = fixture.renew("reloading").await?;
    fixture.renew("deaf").await?;
    fixture.event("reloading", "PodsCurrent", "Served").await?;
    let in_use = fixture.metric("in_use_expiry_timestamp_seconds", "reloading", &[]).await?;
    ensure!(in_use == Some(pair.expires.as_second() as f64));
    fixture.state("deaf", "SelfReload").await?;
    fixture.has_rolled("deaf", 0).await?;

    controller.restart(env).await?;
    fixture.state("reloading", "Served").await?;
    fixture.annotate("deaf", "reload-timeout", Some("3s")).await?;
    fixture.completes_roll("deaf", 1).await?;
    fixture.has_rolled("reloading", 0).await
}

async fn a_probe_settles_what_start_times_cannot(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    server::run_in_pods(env);
    for name in ["adopted", "misled", "closed"] {
        fixture.renew(name).await?;
    }
    let (adopted, misled) =
        (served("adopted").template_annotated(RELOADS, ""), served("misled").template_annotated(SERVES, "closed"));
    fixture.deploy([adopted, misled, served("closed").with("tls-port", "8444")]).await?;
    next_second().await?;
    fixture.renew("adopted").await?;
    fixture.launch().start().await?;
    for (name, reason) in [("adopted", "Served"), ("misled", "WrongCertificate"), ("closed", "Unreachable")] {
        fixture.state(name, reason).await?;
        fixture.status(name, reason).await?;
    }
    fixture.event("misled", "PodsStale", "serve another certificate").await?;
    fixture.stays_at(&["adopted", "misled", "closed"], 0).await
}

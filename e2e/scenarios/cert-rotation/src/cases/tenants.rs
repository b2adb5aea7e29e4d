//! One namespace or kind is in trouble, and the others are not.

use anyhow::{Context, Result, ensure};
use handover_lab::{Scenario, TestEnv, scenarios, until};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::fixture::{App, Fixture, NAME, Pair, in_days, next_second, rule};

pub fn all() -> Vec<Scenario> {
    // A watch outlives its right by up to two minutes. A restart of the apiserver ends it at once.
    let alone = scenarios![rule => a_namespace_or_kind_that_cannot_be_watched_stops_no_other];
    let shared = scenarios![rule => stuck_rollouts_in_one_namespace_let_no_certificate_expire_in_another];
    alone.into_iter().map(Scenario::alone).chain(shared).collect()
}

async fn a_namespace_or_kind_that_cannot_be_watched_stops_no_other(env: &TestEnv) -> Result<()> {
    env.expect_forbidden();
    let (fixture, other) = (Fixture::on(env), Fixture::on(&env.neighbour("other").await?));
    let (here, there) = (env.namespace(), other.env.namespace());
    other.renew("theirs").await?;
    other.deploy([App::new("theirs", "theirs")]).await?;
    let launch = fixture.launch().value("namespaces", json!([here, there])).default_value("leaderElection");
    let launch = launch.env("HANDOVER_LEASE_DURATION", "5m").value("reloader", json!({"enabled": true}));
    let settings = json!({"metadata": {"name": "settings"}, "data": {"a": "b"}});
    env.objects("v1/configmaps").create(&settings).await?;
    next_second().await?;
    let apps = [
        App::new("web", "web").annotated("secret.reloader.stakater.com/reload", "web-.*"),
        App::of_kind("DaemonSet", "agent", "agent"),
        App::new("configured", "configured").with("configmaps", "settings"),
    ];
    let controller = fixture.open(launch, apps).await?;
    fixture.state("theirs", "current").await?;

    env.say("One namespace loses its RoleBinding, and the other its rights to DaemonSets and ConfigMaps.");
    let name = format!("{here}-{NAME}:{here}");
    other.env.objects("rbac.authorization.k8s.io/v1/rolebindings").delete(&name).await?;
    let roles = env.objects("rbac.authorization.k8s.io/v1/roles");
    let rules = roles.get(&name).await?["rules"].take();
    let fewer = rules.to_string().replace("daemonsets", "none").replace("configmaps", "none");
    roles.patch(&name, &json!({"rules": serde_json::from_str::<Value>(&fewer)?})).await?;
    env.cluster().without_apiserver(async { Ok(()) }).await?;
    for unseen in ["theirs", "agent", "configured"] {
        fixture.state(unseen, "NotWatched").await?;
    }
    fixture.renew("configured").await?;
    fixture.renew("web").await?;
    fixture.completes_roll("web", 1).await?;
    fixture.has_rolled("configured", 0).await?;
    for (resource, namespace, up) in [("pods", here, 1.0), ("daemonsets", here, 0.0), ("pods", there, 0.0)] {
        let labels = [("resource", resource), ("watched_namespace", namespace)];
        ensure!(controller.metric("handover_watch_up", &labels).await? == Some(up), "{labels:?} is not {up}");
    }

    env.say("The namespace is deleted. The controller starts without it, and takes up the kinds that come back.");
    env.cluster().objects("v1/namespaces").delete(there).await?;
    controller.process().terminate().await?;
    controller.restart(env).await?;
    fixture.renew("web").await?;
    fixture.completes_roll("web", 2).await?;
    let readiness = controller.get("/readyz").await?;
    ensure!(readiness.contains(&format!("pods in {there}")), "{readiness}");
    roles.patch(&name, &json!({"rules": rules})).await?;
    fixture.completes_roll("configured", 1).await?;
    fixture.state("agent", "current").await
}

async fn stuck_rollouts_in_one_namespace_let_no_certificate_expire_in_another(env: &TestEnv) -> Result<()> {
    let (fixture, other) = (Fixture::on(env), Fixture::on(&env.neighbour("other").await?));
    let stuck: Vec<String> = (0..11).map(|number| format!("stuck-{number}")).collect();
    let stuck: Vec<&str> = stuck.iter().map(String::as_str).collect();
    fixture.write("shared", &Pair::until(in_days(2))?).await?;
    fixture.deploy(stuck.iter().map(|name| App::new(name, "shared"))).await?;
    other.write("relaxed", &Pair::until(in_days(30))?).await?;
    other.write("urgent", &Pair::until(Timestamp::now() + SignedDuration::from_mins(14))?).await?;
    other.deploy(["relaxed", "urgent"].map(|name| App::new(name, name))).await?;
    let controller = fixture.launch().value("namespaces", json!([env.namespace(), other.env.namespace()]));
    let controller = controller.start().await?;
    for name in stuck.iter().chain(&["relaxed", "urgent"]) {
        fixture.state(name, "current").await?;
    }

    fixture.keep_unready(&stuck);
    fixture.renew("shared").await?;
    let queued = until("ten to take every place, and one to queue", async || {
        let rolls = controller.metric("handover_cert_rotation_rolls_total", &[]).await?;
        ensure!(rolls == Some(10.0), "{rolls:?} have rolled");
        for name in &stuck {
            if fixture.metric("workload_state", name, &[("reason", "Queued")]).await?.is_some() {
                return Ok(*name);
            }
        }
        None.context("none is queued")
    })
    .await?;
    other.renew("relaxed").await?;
    fixture.state("relaxed", "Queued").await?;
    other.stamped("urgent", &other.renew("urgent").await?).await?;
    other.rolled_out("urgent").await?;
    other.has_rolled("relaxed", 0).await?;

    env.say("The first free place goes to the namespace that has none, though its certificate expires later.");
    other.keep_unready(&["relaxed"]);
    let freed = stuck.iter().find(|name| **name != queued).context("there is only one")?;
    env.objects("apps/v1/deployments").delete(freed).await?;
    fixture.state("relaxed", "Rollout").await?;
    fixture.state(queued, "Queued").await?;
    fixture.has_rolled(queued, 0).await
}

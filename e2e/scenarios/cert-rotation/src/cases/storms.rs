//! Settling, the cap, pauses, windows and holding back. Each of them survives a restart.

use anyhow::{Context, Result, ensure};
use handover_lab::{Scenario, Stage, scenarios, until};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::scene::{App, Pair, RECORD, Scene, in_days, rule, second_of};

pub fn all() -> Vec<Scenario> {
    scenarios![rule =>
        failed_rollouts_give_up_their_places_and_hold_the_rest_back,
        the_cap_counts_every_kind_and_serves_the_earliest_expiry_first,
        changes_close_together_roll_once,
        changes_that_never_stop_do_not_put_the_roll_off_for_ever,
        a_delay_keeps_its_deadline_and_never_pauses_the_deployment,
        a_paused_workload_rolls_when_it_is_resumed,
        a_window_holds_the_roll_unless_the_certificate_would_expire_first,
    ]
}

async fn record(scene: &Scene, name: &str) -> Result<Value> {
    Ok(serde_json::from_str(scene.get(name).await?["metadata"]["annotations"][RECORD].as_str().context("no record")?)?)
}

async fn changes_close_together_roll_once(stage: &Stage) -> Result<()> {
    let scene = Scene::on(stage);
    scene.renew("client").await?;
    scene.open(scene.launch().value("settle", json!("12s")), [App::new("web", "web").mounting("client")]).await?;
    scene.renew("web").await?;
    scene.state("web", "Settling").await?;
    scene.renew("client").await?;
    scene.lands("web", 1).await?;
    let note = scene.event("web", "CertRotated", "secret/client").await?;
    ensure!(note.contains("secret/web"), "{note}");
    Ok(())
}

async fn changes_that_never_stop_do_not_put_the_roll_off_for_ever(stage: &Stage) -> Result<()> {
    let scene = Scene::on(stage);
    let launch = scene.launch().value("settle", json!("3s")).value("settleMax", json!("5s"));
    scene.open(launch, [App::new("web", "web")]).await?;
    until("a roll amid constant changes", async || {
        scene.renew("web").await?;
        (scene.rolls("web").await? > 0).then_some(()).context("none yet")
    })
    .await
}

async fn the_cap_counts_every_kind_and_serves_the_earliest_expiry_first(stage: &Stage) -> Result<()> {
    let scene = Scene::on(stage);
    let apps = [("StatefulSet", "first", 50), ("Deployment", "a-relaxed", 40), ("DaemonSet", "b-urgent", 5)];
    for (_, name, days) in apps {
        scene.write(name, &Pair::until(in_days(days))?).await?;
    }
    scene.deploy(apps.map(|(kind, name, _)| App::of_kind(kind, name, name))).await?;
    let controller = scene.launch().value("maxRollouts", json!(1)).start().await?;
    scene.jam(&apps.map(|(_, name, _)| name));
    for ((_, name, _), state) in apps.into_iter().zip(["rolling", "Queued", "Queued"]) {
        scene.state(name, "current").await?;
        scene.renew(name).await?;
        scene.state(name, state).await?;
    }

    controller.restart(stage).await?;
    for (name, state, rolls) in [("first", "rolling", 1), ("a-relaxed", "Queued", 0), ("b-urgent", "Queued", 0)] {
        scene.state(name, state).await?;
        scene.has_rolled(name, rolls).await?;
    }
    scene.status("b-urgent", "Queued").await?;
    scene.jam(&["b-urgent"]);
    scene.state("b-urgent", "rolling").await?;
    ensure!(controller.metric("handover_cert_rotation_rollouts_in_progress", &[]).await? == Some(1.0));
    scene.has_rolled("a-relaxed", 0).await?;
    scene.jam(&[]);
    scene.lands("a-relaxed", 1).await
}

async fn failed_rollouts_give_up_their_places_and_hold_the_rest_back(stage: &Stage) -> Result<()> {
    let scene = Scene::on(stage);
    let names = ["a", "b", "c", "d"];
    scene.renew("shared").await?;
    scene.deploy(names.map(|name| App::new(name, "shared"))).await?;
    let launch = scene.launch().value("maxRollouts", json!(1)).value("rolloutTimeout", json!("3s"));
    let controller = scene.open(launch, [App::new("unrelated", "unrelated")]).await?;
    for name in names {
        scene.state(name, "current").await?;
    }

    stage.say("The new certificate is sound in form, and no pod comes up with it.");
    scene.jam(&names);
    scene.renew("shared").await?;
    let held = until("two to fail and two to be held back", async || {
        let (mut held, mut failed) = (Vec::new(), 0);
        for name in names {
            held.extend(scene.metric("workload_state", name, &[("reason", "HeldBack")]).await?.map(|_| name));
            failed += scene.metric("workload_state", name, &[("reason", "Stalled")]).await?.map_or(0, |_| 1);
        }
        ensure!((held.len(), failed) == (2, 2), "{held:?} are held back and {failed} failed");
        Ok(held)
    })
    .await?;
    scene.event(held[0], "RollWaiting", "the first rollouts onto secret/shared failed (Deployment ").await?;
    scene.status(held[0], "HeldBack").await?;

    controller.restart(stage).await?;
    scene.renew("unrelated").await?;
    scene.lands("unrelated", 1).await?;
    for name in &held {
        scene.state(name, "HeldBack").await?;
        scene.has_rolled(name, 0).await?;
    }

    stage.say("One is sent ahead by hand. Then the failed ones recover, which frees the last.");
    scene.annotate(held[0], "roll", Some("now")).await?;
    scene.event(held[0], "CertRotated", "secret/shared").await?;
    scene.jam(&[]);
    for name in names {
        scene.lands(name, 1).await?;
    }
    Ok(())
}

async fn a_delay_keeps_its_deadline_and_never_pauses_the_deployment(stage: &Stage) -> Result<()> {
    let scene = Scene::on(stage);
    let app = App::bare("Deployment", "web").mounting("web").annotated("reloader.stakater.com/auto", "true");
    let app = app.annotated("deployment.reloader.stakater.com/pause-period", "1h");
    let controller = scene.open(scene.launch().value("reloader", json!({"enabled": true})), [app]).await?;
    scene.renew("web").await?;
    scene.state("web", "Delay").await?;
    let pending = record(&scene, "web").await?["pending"].take();

    controller.restart(stage).await?;
    let last = scene.renew("web").await?;
    scene.stays_at(&["web"], 0).await?;
    ensure!(record(&scene, "web").await?["pending"] == pending, "the deadline moved");
    ensure!(scene.get("web").await?["spec"]["paused"].is_null());

    stage.say("Our own annotation overrides the period. It too counts from the first change.");
    scene.annotate("web", "delay", Some("8s")).await?;
    scene.stamped("web", &last).await?;
    scene.lands("web", 1).await?;
    let time = |value: &Value| serde_json::from_value::<Timestamp>(value.clone());
    let created = time(&scene.pods("web").await?[0]["metadata"]["creationTimestamp"])?;
    ensure!(created >= second_of(time(&pending["since"])? + SignedDuration::from_secs(8)), "it rolled early");
    Ok(())
}

async fn a_paused_workload_rolls_when_it_is_resumed(stage: &Stage) -> Result<()> {
    let scene = Scene::on(stage);
    let controller = scene.open(scene.launch(), [App::new("web", "web").with("paused", "true")]).await?;
    scene.renew("web").await?;
    scene.event("web", "RollWaiting", "Paused").await?;
    controller.restart(stage).await?;
    scene.state("web", "Paused").await?;
    scene.status("web", "Paused").await?;
    scene.stays_at(&["web"], 0).await?;
    scene.annotate("web", "paused", None).await?;
    scene.lands("web", 1).await
}

async fn a_window_holds_the_roll_unless_the_certificate_would_expire_first(stage: &Stage) -> Result<()> {
    // Tokyo is nine hours ahead all year, so a window that ignored the zone would be open now.
    let window = |from: i64, to: i64| {
        let time = |hours: i64| (Timestamp::now() + SignedDuration::from_hours(hours + 9)).strftime("%H:%M");
        format!("{}-{} Asia/Tokyo", time(from), time(to))
    };
    let scene = Scene::on(stage);
    scene.write("expiring", &Pair::until(Timestamp::now() + SignedDuration::from_hours(5))?).await?;
    scene.deploy([App::new("expiring", "expiring").with("window", &window(14, 16))]).await?;
    let controller = scene.open(scene.launch(), [App::new("web", "web").with("window", &window(14, 16))]).await?;
    scene.state("expiring", "current").await?;

    scene.renew("web").await?;
    scene.renew("expiring").await?;
    scene.lands("expiring", 1).await?;
    scene.event("web", "RollWaiting", "the window that opens at").await?;
    controller.restart(stage).await?;
    scene.state("web", "Window").await?;
    scene.has_rolled("web", 0).await?;
    scene.annotate("web", "window", Some(&window(-1, 1))).await?;
    scene.lands("web", 1).await
}

//! Settling, the cap, pauses, windows and holding back. Each of them survives a restart.

use anyhow::{Context, Result, ensure};
use handover_lab::{Scenario, TestEnv, scenarios, until};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::fixture::{App, Fixture, Pair, RECORD, in_days, rule, second_of};

pub fn all() -> Vec<Scenario> {
    scenarios![rule =>
        failed_rollouts_give_up_their_slots_and_hold_the_rest_back,
        the_cap_counts_every_kind_and_serves_the_earliest_expiry_first,
        changes_close_together_roll_once,
        changes_that_never_stop_do_not_put_the_roll_off_for_ever,
        a_delay_keeps_its_deadline_and_never_pauses_the_deployment,
        a_paused_workload_rolls_when_it_is_resumed,
        a_window_blocks_the_roll_unless_the_certificate_would_expire_first,
    ]
}

async fn record(fixture: &Fixture, name: &str) -> Result<Value> {
    Ok(serde_json::from_str(
        fixture.get(name).await?["metadata"]["annotations"][RECORD].as_str().context("no record")?,
    )?)
}

async fn changes_close_together_roll_once(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    fixture.renew("client").await?;
    fixture.open(fixture.launch().value("settle", json!("12s")), [App::new("web", "web").mounting("client")]).await?;
    fixture.renew("web").await?;
    fixture.state("web", "Settling").await?;
    fixture.renew("client").await?;
    fixture.completes_roll("web", 1).await?;
    let note = fixture.event("web", "CertRotated", "secret/client").await?;
    ensure!(note.contains("secret/web"), "{note}");
    Ok(())
}

async fn changes_that_never_stop_do_not_put_the_roll_off_for_ever(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let launch = fixture.launch().value("settle", json!("3s")).value("settleMax", json!("5s"));
    fixture.open(launch, [App::new("web", "web")]).await?;
    until("a roll amid constant changes", async || {
        fixture.renew("web").await?;
        (fixture.rolls("web").await? > 0).then_some(()).context("none yet")
    })
    .await
}

async fn the_cap_counts_every_kind_and_serves_the_earliest_expiry_first(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let apps = [("StatefulSet", "first", 50), ("Deployment", "a-relaxed", 40), ("DaemonSet", "b-urgent", 5)];
    for (_, name, days) in apps {
        fixture.write(name, &Pair::until(in_days(days))?).await?;
    }
    fixture.deploy(apps.map(|(kind, name, _)| App::of_kind(kind, name, name))).await?;
    let controller = fixture.launch().value("maxRollouts", json!(1)).start().await?;
    fixture.keep_unready(&apps.map(|(_, name, _)| name));
    for ((_, name, _), state) in apps.into_iter().zip(["rolling", "Queued", "Queued"]) {
        fixture.state(name, "current").await?;
        fixture.renew(name).await?;
        fixture.state(name, state).await?;
    }

    controller.restart(env).await?;
    for (name, state, rolls) in [("first", "rolling", 1), ("a-relaxed", "Queued", 0), ("b-urgent", "Queued", 0)] {
        fixture.state(name, state).await?;
        fixture.has_rolled(name, rolls).await?;
    }
    fixture.status("b-urgent", "Queued").await?;
    fixture.keep_unready(&["b-urgent"]);
    fixture.state("b-urgent", "rolling").await?;
    ensure!(controller.metric("handover_cert_rotation_rollouts_in_progress", &[]).await? == Some(1.0));
    fixture.has_rolled("a-relaxed", 0).await?;
    fixture.keep_unready(&[]);
    fixture.completes_roll("a-relaxed", 1).await
}

async fn failed_rollouts_give_up_their_slots_and_hold_the_rest_back(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let names = ["a", "b", "c", "d"];
    fixture.renew("shared").await?;
    fixture.deploy(names.map(|name| App::new(name, "shared"))).await?;
    let launch = fixture.launch().value("maxRollouts", json!(1)).value("rolloutTimeout", json!("3s"));
    let controller = fixture.open(launch, [App::new("unrelated", "unrelated")]).await?;
    for name in names {
        fixture.state(name, "current").await?;
    }

    env.say("The new certificate is sound in form, and no pod comes up with it.");
    fixture.keep_unready(&names);
    fixture.renew("shared").await?;
    let held = until("two to fail and two to be held back", async || {
        let (mut held, mut failed) = (Vec::new(), 0);
        for name in names {
            held.extend(fixture.metric("workload_state", name, &[("reason", "HeldBack")]).await?.map(|_| name));
            failed += fixture.metric("workload_state", name, &[("reason", "Stalled")]).await?.map_or(0, |_| 1);
        }
        ensure!((held.len(), failed) == (2, 2), "{held:?} are held back and {failed} failed");
        Ok(held)
    })
    .await?;
    fixture.event(held[0], "RollWaiting", "the first rollouts onto secret/shared failed (Deployment ").await?;
    fixture.status(held[0], "HeldBack").await?;

    controller.restart(env).await?;
    fixture.renew("unrelated").await?;
    fixture.completes_roll("unrelated", 1).await?;
    for name in &held {
        fixture.state(name, "HeldBack").await?;
        fixture.has_rolled(name, 0).await?;
    }

    env.say("One is sent ahead by hand. Then the failed ones recover, which frees the last.");
    fixture.annotate(held[0], "roll", Some("now")).await?;
    fixture.event(held[0], "CertRotated", "secret/shared").await?;
    fixture.keep_unready(&[]);
    for name in names {
        fixture.completes_roll(name, 1).await?;
    }
    Ok(())
}

async fn a_delay_keeps_its_deadline_and_never_pauses_the_deployment(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let app = App::bare("Deployment", "web").mounting("web").annotated("reloader.stakater.com/auto", "true");
    let app = app.annotated("deployment.reloader.stakater.com/pause-period", "1h");
    let controller = fixture.open(fixture.launch().value("reloader", json!({"enabled": true})), [app]).await?;
    fixture.renew("web").await?;
    fixture.state("web", "Delay").await?;
    let pending = record(&fixture, "web").await?["pending"].take();

    controller.restart(env).await?;
    let last = fixture.renew("web").await?;
    fixture.stays_at(&["web"], 0).await?;
    ensure!(record(&fixture, "web").await?["pending"] == pending, "the deadline moved");
    ensure!(fixture.get("web").await?["spec"]["paused"].is_null());

    env.say("Our own annotation overrides the period. It too counts from the first change.");
    fixture.annotate("web", "delay", Some("8s")).await?;
    fixture.stamped("web", &last).await?;
    fixture.completes_roll("web", 1).await?;
    let time = |value: &Value| serde_json::from_value::<Timestamp>(value.clone());
    let created = time(&fixture.pods("web").await?[0]["metadata"]["creationTimestamp"])?;
    ensure!(created >= second_of(time(&pending["since"])? + SignedDuration::from_secs(8)), "it rolled early");
    Ok(())
}

async fn a_paused_workload_rolls_when_it_is_resumed(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let controller = fixture.open(fixture.launch(), [App::new("web", "web").with("paused", "true")]).await?;
    fixture.renew("web").await?;
    fixture.event("web", "RollWaiting", "Paused").await?;
    controller.restart(env).await?;
    fixture.state("web", "Paused").await?;
    fixture.status("web", "Paused").await?;
    fixture.stays_at(&["web"], 0).await?;
    fixture.annotate("web", "paused", None).await?;
    fixture.completes_roll("web", 1).await
}

async fn a_window_blocks_the_roll_unless_the_certificate_would_expire_first(env: &TestEnv) -> Result<()> {
    // Tokyo is nine hours ahead all year, so a window that ignored the zone would be open now.
    let window = |from: i64, to: i64| {
        let time = |hours: i64| (Timestamp::now() + SignedDuration::from_hours(hours + 9)).strftime("%H:%M");
        format!("{}-{} Asia/Tokyo", time(from), time(to))
    };
    let fixture = Fixture::on(env);
    fixture.write("expiring", &Pair::until(Timestamp::now() + SignedDuration::from_hours(5))?).await?;
    fixture.deploy([App::new("expiring", "expiring").with("window", &window(14, 16))]).await?;
    let controller = fixture.open(fixture.launch(), [App::new("web", "web").with("window", &window(14, 16))]).await?;
    fixture.state("expiring", "current").await?;

    fixture.renew("web").await?;
    fixture.renew("expiring").await?;
    fixture.completes_roll("expiring", 1).await?;
    fixture.event("web", "RollWaiting", "the window that opens at").await?;
    controller.restart(env).await?;
    fixture.state("web", "Window").await?;
    fixture.has_rolled("web", 0).await?;
    fixture.annotate("web", "window", Some(&window(-1, 1))).await?;
    fixture.completes_roll("web", 1).await
}

//! Admission that removes or refuses what we write.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use handover_lab::{Scenario, TestEnv, admission::Webhook, scenarios, until};
use serde_json::{Value, json};

use crate::fixture::{App, Fixture, HASH, Pair, RECORD, rule};

pub fn all() -> Vec<Scenario> {
    scenarios![rule =>
        a_record_that_admission_removes_costs_no_roll,
        a_stamp_that_admission_removes_is_reported,
        a_record_that_has_no_room_costs_no_roll_and_is_seldom_tried,
        refused_rolls_back_off_though_they_queue,
        outside_text_forges_no_line,
    ]
}

fn remove(object: &mut Value, annotations: &str, key: &str) {
    object.pointer_mut(annotations).and_then(Value::as_object_mut).map(|all| all.remove(key));
}

async fn a_record_that_admission_removes_costs_no_roll(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let controller = fixture.open(fixture.launch().default_value("settle"), [App::new("web", "web")]).await?;
    let webhook = Webhook::install(env, "deployments", |web| remove(web, "/metadata/annotations", RECORD)).await?;
    fixture.patch("web", json!({"metadata": {"labels": {"edited": "yes"}}})).await?;
    fixture.event("web", "RecordReverted", "an admission webhook or policy removes").await?;
    for rolls in 1..=2 {
        fixture.renew("web").await?;
        fixture.completes_roll("web", rolls).await?;
    }
    ensure!(fixture.get("web").await?["metadata"]["annotations"][RECORD].is_null());

    env.say("It goes on after a restart, and stores its record once that is let through.");
    controller.restart(env).await?;
    fixture.state("web", "current").await?;
    drop(webhook);
    fixture.status("web", "StartedAfterChange").await?;
    fixture.renew("web").await?;
    fixture.completes_roll("web", 3).await
}

async fn a_stamp_that_admission_removes_is_reported(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    fixture.open(fixture.launch(), [App::new("web", "web")]).await?;
    let _webhook = Webhook::install(env, "deployments", |web| {
        remove(web, "/metadata/annotations", RECORD);
        remove(web, "/spec/template/metadata/annotations", HASH);
    })
    .await?;
    for _ in 0..2 {
        let pair = fixture.renew("web").await?;
        until("the renewal to be seen", async || {
            let expires = fixture.metric("stored_expiry_timestamp_seconds", "web", &[]).await?;
            (expires == Some(pair.expires.as_second() as f64)).then_some(()).context("it is not")
        })
        .await?;
        fixture.state("web", "StampReverted").await?;
    }
    ensure!(env.events("web", "CertRotated").await?.is_empty(), "it tells of rolls that changed nothing");
    fixture.event("web", "PodsStale", "StampReverted").await.map(drop)
}

async fn a_record_that_has_no_room_costs_no_roll_and_is_seldom_tried(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    fixture.renew("web").await?;
    // The apiserver allows 256 KiB of annotations. A StatefulSet, as a Deployment's are copied to its ReplicaSets.
    fixture.deploy([App::of_kind("StatefulSet", "web", "web").annotated("notes", &"x".repeat(262_000))]).await?;
    let controller = fixture.launch().default_value("settle").start().await?;
    fixture.event("web", "RollWaiting", "Too long").await?;
    fixture.state("web", "WriteRefused").await?;

    env.say("Changes to the workload call for a reconcile each, and not for a write each.");
    let count = async || controller.metric("handover_reconciles_total", &[]).await.map(Option::unwrap_or_default);
    let (goal, mut edits) = (count().await? + 25.0, 0);
    until("25 reconciles", async || {
        edits += 1;
        fixture.patch("web", json!({"metadata": {"labels": {"edit": edits.to_string()}}})).await?;
        (count().await? >= goal).then_some(()).context("there are fewer")
    })
    .await?;
    // The back-off allows for seven in the two minutes that the wait can take.
    let refused = env.requests()?.iter().filter(|request| request.code == 422).count();
    ensure!((1..=7).contains(&refused), "it was refused {refused} times");

    env.say("A refused record hides no broken certificate.");
    fixture.write_unusable("web", &Pair::mismatched()?).await?;
    fixture.event("web", "CertRejected", "KeyMismatch").await?;
    fixture.state("web", "Rejected").await?;

    fixture.renew("web").await?;
    fixture.completes_roll("web", 1).await?;
    fixture.event("web", "RecordReverted", "is refused").await.map(drop)
}

async fn refused_rolls_back_off_though_they_queue(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let apps = ["web", "other"].map(|name| App::new(name, name));
    fixture.open(fixture.launch().value("maxRollouts", json!(1)), apps).await?;
    // No template may lack its labels, so validation refuses each stamp of web, and lets its record through.
    let webhook = Webhook::install(env, "deployments", |app| {
        if app["metadata"]["name"] == "web" && app["spec"]["template"]["metadata"]["annotations"][HASH].is_string() {
            app["spec"]["template"]["metadata"]["labels"] = json!({});
        }
    })
    .await?;
    let began = Instant::now();
    fixture.renew("web").await?;
    fixture.event("web", "RollWaiting", "WriteRefused").await?;

    env.say("Another workload takes the place. web queues to try again, and is still reported as refused.");
    fixture.keep_unready(&["other"]);
    fixture.stamped("other", &fixture.renew("other").await?).await?;
    until("web to queue", async || {
        let record = fixture.get("web").await?["metadata"]["annotations"][RECORD].to_string();
        record.contains("pending").then_some(()).context("it has not")
    })
    .await?;
    fixture.state("web", "WriteRefused").await?;

    env.say("Further changes do not end its back-off.");
    env.objects("apps/v1/deployments").delete("other").await?;
    for _ in 0..10 {
        let expires = fixture.renew("web").await?.expires.as_second() as f64;
        until("the renewal to be seen", async || {
            let seen = fixture.metric("stored_expiry_timestamp_seconds", "web", &[]).await?;
            (seen == Some(expires)).then_some(()).context("it is not")
        })
        .await?;
    }
    let refused = env.requests()?.iter().filter(|request| request.code == 422).count() as u64;
    ensure!(refused < 10 * (began.elapsed().as_secs() / 60 + 1), "it was refused {refused} times");
    ensure!(env.events("web", "RollWaiting").await?.len() == 1, "it tells of the refusal again and again");
    drop(webhook);
    fixture.completes_roll("web", 1).await
}

/// Every scenario ends with a search for control characters in the log and in Events.
async fn outside_text_forges_no_line(env: &TestEnv) -> Result<()> {
    const FORGED: &str = "a\nFORGED \u{1b}[2J";
    let fixture = Fixture::on(env);
    let app = App::new("web", "web").with("secrets", FORGED).with("delay", FORGED).with("window", FORGED);
    let controller = fixture.open(fixture.launch(), [app]).await?;
    fixture.event("web", "InvalidAnnotation", "FORGED").await?;
    let error = env.cli("cert-rotation", &["check", "--filename", FORGED], "").await.err().context("it passes")?;
    for text in [controller.process().log(), env.cli("cert-rotation", &["status"], "").await?, error.to_string()] {
        ensure!(text.contains("FORGED") && !text.contains("\nFORGED") && !text.contains('\u{1b}'), "{text}");
    }
    Ok(())
}

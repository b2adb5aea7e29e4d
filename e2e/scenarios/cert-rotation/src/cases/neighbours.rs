//! Other tools write the same workloads. We add no roll to theirs, and never undo their writes.

use anyhow::{Context, Result, ensure};
use handover_lab::{Scenario, TestEnv, scenarios, until};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::fixture::{App, Fixture, HASH, NAME, Pair, RECORD, next_second, rule, second_of};

pub fn all() -> Vec<Scenario> {
    scenarios![rule =>
        helm_upgrade_keeps_the_stamp_and_its_own_roll_is_enough,
        both_kinds_of_apply_keep_the_stamp,
        replace_rolls_once_by_itself_and_we_add_none,
        rollout_undo_is_left_alone,
        an_operator_that_reverts_the_workload_is_given_up_on,
    ]
}

async fn helm_upgrade_keeps_the_stamp_and_its_own_roll_is_enough(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let app =
        App::new("web", "tls").spec("replicas", json!(2)).template_annotated("checksum", "{{ .Values.checksum }}");
    let chart = env.write("chart/Chart.yaml", "{apiVersion: v2, name: web, version: 1.0.0}")?.with_file_name("");
    env.write("chart/templates/app.yaml", app.0.to_string())?;
    let upgrade = async |pair: &Pair, checksum: &str| {
        env.write("chart/templates/tls.yaml", pair.secret("tls").to_string())?;
        fixture.give_cause("tls");
        env.helm(&["upgrade", "--install", "web", &chart.to_string_lossy(), "--set", &format!("checksum={checksum}")])
            .await
    };
    fixture.expect(&app);
    upgrade(&Pair::new()?, "a").await?;
    fixture.rolled_out("web").await?;
    // Helm writes the Secret first. The settling time is what lets us see its template follow.
    fixture.launch().value("settle", json!("5s")).start().await?;
    fixture.state("web", "current").await?;

    env.say("An upgrade that changes only the Secret is ours to roll, and the next one leaves our stamp.");
    let pair = Pair::new()?;
    upgrade(&pair, "a").await?;
    fixture.completes_roll("web", 1).await?;
    upgrade(&pair, "a").await?;
    fixture.has_rolled("web", 1).await?;

    env.say("An upgrade that changes both rolls by itself, however long that takes.");
    fixture.keep_unready(&["web"]);
    upgrade(&Pair::new()?, "b").await?;
    fixture.event("web", "PodsRolling", "OtherRollout").await?;
    fixture.catch_up().await?;
    fixture.keep_unready(&[]);
    fixture.completes_roll("web", 2).await?;
    fixture.stamped("web", &pair).await
}

async fn both_kinds_of_apply_keep_the_stamp(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    fixture.renew("tls").await?;
    let cases = [("client", "--server-side=false"), ("server", "--server-side=true")];
    let apply = async |app: App, how| env.kubectl(&["apply", how, "--filename=-"], &app.0.to_string()).await;
    fixture.launch().start().await?;
    for (name, how) in cases {
        fixture.expect(&App::new(name, "tls"));
        apply(App::new(name, "tls"), how).await?;
        fixture.completes_roll(name, 0).await?;
    }
    let pair = fixture.renew("tls").await?;
    for (name, how) in cases {
        fixture.completes_roll(name, 1).await?;
        apply(App::new(name, "tls").spec("replicas", json!(2)), how).await?;
        fixture.completes_roll(name, 1).await?;
        apply(App::new(name, "tls").container("image", json!("app.example.test/app:2")), how).await?;
        fixture.completes_roll(name, 2).await?;
        fixture.stamped(name, &pair).await?;
    }
    fixture.stays_at(&["client", "server"], 2).await?;

    env.say("Flux removes what kubectl's managers own, and Argo CD can be told to ignore ours: we own two fields.");
    let workload = fixture.get("server").await?;
    let managers = workload["metadata"]["managedFields"].as_array().context("no managedFields")?;
    let ours = &managers.iter().find(|entry| entry["manager"] == NAME).context("we own nothing")?["fieldsV1"];
    let owned = json!({
        "f:metadata": {"f:annotations": {format!("f:{RECORD}"): {}}},
        "f:spec": {"f:template": {"f:metadata": {"f:annotations": {".": {}, format!("f:{HASH}"): {}}}}},
    });
    ensure!(*ours == owned, "we own {ours}");
    Ok(())
}

async fn replace_rolls_once_by_itself_and_we_add_none(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let app = App::new("web", "web").spec("replicas", json!(2));
    let controller = fixture.open(fixture.launch(), [app.clone()]).await?;
    for (is_down, rolls) in [(false, 1), (true, 3)] {
        fixture.renew("web").await?;
        fixture.completes_roll("web", rolls).await?;
        if is_down {
            controller.process().kill();
            next_second().await?;
        }
        env.kubectl(&["replace", "--filename=-"], &app.0.to_string()).await?;
        if is_down {
            controller.restart(env).await?;
        }
        fixture.completes_roll("web", rolls + 1).await?;
        fixture.stays_at(&["web"], rolls + 1).await?;
        ensure!(fixture.get("web").await?["metadata"]["annotations"][RECORD].is_string(), "the record was not rebuilt");
    }
    Ok(())
}

/// When the latest revision of the workload's only source began, by its record.
async fn last_recorded_change(fixture: &Fixture, name: &str) -> Result<Timestamp> {
    let workload = fixture.get(name).await?;
    let record: Value =
        serde_json::from_str(workload["metadata"]["annotations"][RECORD].as_str().context("no record")?)?;
    let latest = record["sources"][0]["eras"].as_array().and_then(|revisions| revisions.last());
    Ok(latest.and_then(|revision| revision["since"].as_str()).context("no revision")?.parse()?)
}

async fn rollout_undo_is_left_alone(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let controller = fixture.open(fixture.launch(), ["web", "stuck"].map(|name| App::new(name, name))).await?;
    let undo = async |name: &str| env.kubectl(&["rollout", "undo", &format!("deployment/{name}")], "").await;

    env.say("After a finished rollout, undo starts new pods, which have the new certificate whatever the stamp says.");
    fixture.renew("web").await?;
    fixture.completes_roll("web", 1).await?;
    let first_renewal = last_recorded_change(&fixture, "web").await?;
    undo("web").await?;
    fixture.completes_roll("web", 2).await?;
    env.say("That holds when the old record comes back while we are down.");
    // That record could not date a renewal in the second of its last change, and would cost one more roll.
    until("a later second than the recorded change", async || {
        (second_of(Timestamp::now()) > first_renewal).then_some(()).context("not yet")
    })
    .await?;
    fixture.renew("web").await?;
    fixture.completes_roll("web", 3).await?;
    controller.process().kill();
    next_second().await?;
    undo("web").await?;
    controller.restart(env).await?;
    fixture.completes_roll("web", 4).await?;

    env.say("Undoing a stuck rollout keeps the old pods. That is the user's choice; we say what it means.");
    fixture.state("stuck", "current").await?;
    fixture.keep_unready(&["stuck"]);
    fixture.renew("stuck").await?;
    until("the stuck pod", async || (fixture.pods("stuck").await?.len() == 2).then_some(()).context("none yet"))
        .await?;
    undo("stuck").await?;
    fixture.event("stuck", "PodsStale", "StampReverted").await?;
    fixture.status("stuck", "StampReverted").await?;
    fixture.stays_at(&["stuck"], 2).await?;
    fixture.has_rolled("web", 4).await
}

async fn an_operator_that_reverts_the_workload_is_given_up_on(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    fixture.open(fixture.launch(), [App::new("web", "web")]).await?;
    // With Ready pods the rollout could finish before the revert, and there would be nothing left to revert.
    fixture.keep_unready(&["web"]);
    (0..2).for_each(|_| fixture.give_cause("web"));
    fixture.renew("web").await?;
    let revert = async |patch: &Value, reason: &str, words: &str| {
        until("the controller to give up", async || {
            fixture.patch("web", patch.clone()).await?;
            let notes = env.events("web", reason).await?;
            notes.into_iter().find(|note| note.contains(words)).context("it has not")
        })
        .await
    };
    revert(&json!({"spec": {"template": {"metadata": {"annotations": null}}}}), "PodsStale", "StampReverted").await?;
    let tries = env.events("web", "CertRotated").await?.len();
    ensure!((2..=3).contains(&tries), "it tried {tries} times");

    env.say("An operator that erases the record as well must not keep us writing either.");
    revert(&json!({"metadata": {"annotations": {RECORD: null}}}), "RecordReverted", "keeps erasing").await?;
    fixture.annotate("web", "record", None).await?;
    fixture.stays_at(&["web"], tries * 2).await?;
    ensure!(fixture.get("web").await?["metadata"]["annotations"][RECORD].is_null());
    fixture.state("web", "StampReverted").await
}

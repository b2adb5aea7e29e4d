//! Failures release nothing, and users can always get out.

use anyhow::{Context, Result, ensure};
use handover_lab::{Scenario, TestEnv, scenarios, until};
use serde_json::{Value, json};

use crate::{
    NAME,
    fixture::{
        Fixture, GUARD, HOLDS, ensure_mentions, expect, expect_event, expect_gone, expect_metric, items,
        nothing_in_use_is_exposed, text,
    },
    rights::{set_rules, withhold},
    service::Heat,
};

pub fn scenarios() -> Vec<Scenario> {
    scenarios![nothing_in_use_is_exposed =>
        a_namespace_goes_once_its_consumers_have_torn_down,
        a_namespace_goes_even_when_its_consumers_cannot_be_read,
        a_missing_right_is_a_condition_and_releases_nothing,
        deleting_the_guard_frees_all_but_a_terminating_consumer,
        an_uninstall_that_deletes_the_guard_first_still_waits_for_the_consumer,
        the_release_command_frees_holds_without_a_controller,
        a_garbled_record_keeps_its_finalizer,
        a_refused_release_with_no_guard_left_is_an_event_on_the_secret,
        a_copy_of_a_held_secret_gets_no_finalizer,
    ]
}

async fn a_namespace_goes_once_its_consumers_have_torn_down(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::disposable(env).await?;
    let (_, heat) = Heat::on_a(&fixture).await?;
    heat.tears_down_slowly(true).await?;
    heat.names("b").await?;
    fixture.held("b", &["Heat/heat"]).await?;
    fixture.blocked("heat", "generation 2").await?;

    let namespaces = env.cluster().objects("v1/namespaces");
    namespaces.delete(&fixture.namespace).await?;
    expect_gone(&fixture.guards(), GUARD).await?;
    expect_gone(&fixture.secrets(), "c").await?;
    fixture.listed("it is being deleted").await?;
    fixture.released_by(&["a", "b"], heat.tears_down_slowly(false)).await?;
    expect_gone(&namespaces, &fixture.namespace).await?;
    let created = env.requests()?.into_iter().find(|request| request.verb == "create" && request.code != 201);
    ensure!(created.is_none(), "something was created in the terminating namespace: {created:?}");
    Ok(())
}

async fn a_namespace_goes_even_when_its_consumers_cannot_be_read(env: &TestEnv) -> Result<()> {
    env.expect_forbidden();
    let fixture = Fixture::disposable(env).await?;
    let (controller, heat) = Heat::on_a(&fixture).await?;
    heat.tears_down_slowly(true).await?;
    // An issued Secret stays under guard when the namespace has taken the CredentialGuard.
    fixture.secrets().patch("a", &json!({"metadata": {"labels": {"credentials.handover.dev/issued": "true"}}})).await?;
    expect(&fixture.secrets(), "a", "held twice", |a| {
        text(&a["metadata"]["annotations"][HOLDS]).matches("claim").count() == 2
    })
    .await?;
    controller.process().kill();
    fixture.launch().value("profiles", json!({"disabled": ["heat"]})).start().await?;

    let namespaces = env.cluster().objects("v1/namespaces");
    namespaces.delete(&fixture.namespace).await?;
    expect_gone(&fixture.secrets(), "c").await?;
    expect_metric(env, "handover_ac_guard_failures", &[], |failures| failures == 0.0).await?;
    fixture.released_by(&["a"], heat.tears_down_slowly(false)).await?;
    expect_gone(&namespaces, &fixture.namespace).await
}

async fn a_missing_right_is_a_condition_and_releases_nothing(env: &TestEnv) -> Result<()> {
    env.expect_forbidden();
    let fixture = Fixture::of(env);
    let (controller, heat) = Heat::on_a(&fixture).await?;

    env.say("The watch on pods lives on and shows a finished rollout. Only a live list would be proof.");
    let rules = withhold(&fixture, "pods", "list").await?;
    heat.names("b").await?;
    fixture.held("b", &["Heat/heat"]).await?;
    heat.deploy().await?;
    ensure_mentions(&fixture.guard_is("Forbidden").await?, "cannot list")?;
    fixture.blocked("heat", "a: cannot read").await?;
    expect_event(env, GUARD, "Forbidden").await?;
    fixture.released_by(&["a"], set_rules(&fixture, &rules)).await?;

    withhold(&fixture, "secrets", "patch").await?;
    heat.names("c").await?;
    ensure_mentions(&fixture.guard_is("WriteFailed").await?, "cannot patch")?;
    set_rules(&fixture, &rules).await?;
    heat.names("b").await?;
    fixture.guard_is("Guarding").await?;

    env.say("A controller that cannot list a kind does not take it for empty.");
    withhold(&fixture, "heats", "list").await?;
    withhold(&fixture, "heats", "get").await?;
    controller.restart(env).await?;
    ensure_mentions(&fixture.guard_is("Forbidden").await?, "cannot read heats")?;
    fixture.blocked("heat", "b: cannot read heats").await?;
    fixture.released_by(&["b"], fixture.guards().delete(GUARD)).await
}

async fn deleting_the_guard_frees_all_but_a_terminating_consumer(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let (controller, _) = Heat::on_a(&fixture).await?;
    let leaving = Heat::create(&fixture, "leaving", "b").await?;
    fixture.held("b", &["Heat/leaving"]).await?;
    leaving.tears_down_slowly(true).await?;
    leaving.objects.delete("leaving").await?;

    fixture.released_by(&["a"], fixture.guards().delete(GUARD)).await?;
    controller.restart(env).await?;
    fixture.listed("it is being deleted").await?;
    fixture.released_by(&["b"], leaving.tears_down_slowly(false)).await?;
    until("the gauges to go", async || {
        ensure!(controller.metric("handover_ac_holds", &[]).await?.is_none(), "they are still there");
        Ok(())
    })
    .await
}

async fn an_uninstall_that_deletes_the_guard_first_still_waits_for_the_consumer(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let (_, heat) = Heat::on_a(&fixture).await?;
    heat.tears_down_slowly(true).await?;
    let bystander = Heat::create(&fixture, "bystander", "b").await?;
    fixture.held("b", &["Heat/bystander"]).await?;

    let uninstall = async {
        fixture.secrets().delete("a").await?;
        fixture.guards().delete(GUARD).await?;
        heat.objects.delete("heat").await
    };
    // The bystander's release shows that the controller has acted on the guard's deletion.
    fixture.released_by(&["b"], uninstall).await?;
    fixture.listed("it is being deleted").await?;
    bystander.objects.delete("bystander").await?;
    fixture.released_by(&["a"], heat.tears_down_slowly(false)).await?;
    expect_gone(&fixture.secrets(), "a").await
}

async fn the_release_command_frees_holds_without_a_controller(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let (controller, heat) = Heat::on_a(&fixture).await?;
    heat.names("b").await?;
    fixture.held("b", &["Heat/heat"]).await?;
    fixture.blocked("heat", "generation 2").await?;
    controller.process().kill();
    let cli = async |args: &[&str]| env.cli(NAME, &[args, &["-n", env.namespace()]].concat(), "").await;

    let rows: Value = serde_json::from_str(&cli(&["holds", "-o", "json"]).await?)?;
    let shown: Value = items(&rows).map(|row| json!([row["secret"], row["holder"], row["state"]])).collect();
    ensure!(shown == json!([["a", "Heat/heat", "Blocked"], ["b", "Heat/heat", "InUse"]]), "{rows}");

    let before = fixture.secrets().list().await?;
    ensure!(
        cli(&["release", "--all", "--dry-run"]).await?.matches("WouldRelease").count() == 2,
        "two Secrets are held"
    );
    let refusal = cli(&["release", "a", "typo"]).await.err().context("an unknown name was accepted")?;
    ensure_mentions(&refusal.to_string(), "there is no held Secret typo")?;
    ensure!(fixture.secrets().list().await? == before, "a dry run or a refusal changed something");

    fixture.released_by(&["a"], fixture.release(&["a"])).await?;
    fixture.secrets().delete("b").await?;
    fixture.released_by(&["b"], cli(&["release", "--all"])).await?;
    expect_gone(&fixture.secrets(), "b").await
}

async fn a_copy_of_a_held_secret_gets_no_finalizer(env: &TestEnv) -> Result<()> {
    let (fixture, other) = (Fixture::of(env), Fixture::disposable(env).await?);
    fixture.launch().value("namespaces", json!([fixture.namespace, other.namespace])).start().await?;
    Heat::install(env).await?;
    Heat::guarded(&fixture).await?;
    Heat::create(&other, "heat", "a").await?;
    let annotations = fixture.secrets().get("a").await?["metadata"]["annotations"].take();
    let copy = json!({"metadata": {"name": "a", "annotations": annotations}});
    other.released_by(&["a"], other.secrets().create(&copy)).await?;
    let path = format!("/{}/secrets/a?", other.namespace);
    let written = env.requests()?.iter().filter(|made| made.uri.contains(&path) && made.code == 200).count();
    ensure!(written <= 1, "the copy was written {written} times, and not only to remove the record");
    Ok(())
}

async fn a_refused_release_with_no_guard_left_is_an_event_on_the_secret(env: &TestEnv) -> Result<()> {
    env.expect_forbidden();
    let fixture = Fixture::of(env);
    Heat::on_a(&fixture).await?;
    let rules = withhold(&fixture, "secrets", "patch").await?;
    fixture.guards().delete(GUARD).await?;
    ensure_mentions(&expect_event(env, "a", "WriteFailed").await?, "cannot release Secret a")?;
    expect_metric(env, "handover_ac_guard_failures", &[], |failures| failures == 1.0).await?;
    fixture.released_by(&["a"], set_rules(&fixture, &rules)).await
}

async fn a_garbled_record_keeps_its_finalizer(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    Heat::on_a(&fixture).await?;
    env.say("An erased record is rebuilt for a consumer that still names the Secret.");
    fixture.secrets().patch("a", &json!({"metadata": {"annotations": {HOLDS: null}}})).await?;
    fixture.held("a", &["Heat/heat"]).await?;

    fixture
        .secrets()
        .patch("a", &json!({"metadata": {"annotations": {HOLDS: "{\"version\": 9, \"holds\": []}"}}}))
        .await?;
    ensure_mentions(&fixture.guard_is("UnreadableRecord").await?, "version 9")?;
    expect(&fixture.guards(), GUARD, "no holds", |guard| guard["status"]["holds"] == 0).await?;
    fixture.released_by(&["a"], fixture.guards().delete(GUARD)).await
}

//! A consumer moves from one Secret to another.

use anyhow::{Result, ensure};
use handover_lab::{Scenario, TestEnv, kubelet::Behaviour, scenarios};
use serde_json::{Value, json};

use crate::{
    fixture::{FINALIZER, Fixture, ensure_mentions, expect, expect_metric, finalizers, nothing_in_use_is_exposed},
    service::Heat,
};

pub fn scenarios() -> Vec<Scenario> {
    scenarios![nothing_in_use_is_exposed =>
        the_new_secret_is_held_at_once_and_the_old_until_the_rollout_is_proven,
        a_stale_ready_releases_nothing_while_an_old_pod_is_left,
        a_to_b_to_c_before_ready_strands_nothing,
        a_to_b_to_a_frees_b_without_a_rollout,
        a_killed_controller_rebuilds_its_holds_from_the_secrets,
        a_rotation_that_began_before_the_guard_is_found_in_status,
        a_shared_secret_is_held_until_its_last_consumer_leaves,
        a_terminating_secret_is_reported_and_others_are_still_served,
        clearing_the_reference_is_a_rotation_to_nothing,
        a_deleted_consumer_keeps_every_secret_until_it_is_gone,
        other_finalizers_survive_every_write,
    ]
}

async fn the_new_secret_is_held_at_once_and_the_old_until_the_rollout_is_proven(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let (_, heat) = Heat::on_a(&fixture).await?;
    heat.names("b").await?;
    fixture.held("b", &["Heat/heat"]).await?;
    fixture.blocked("heat", "a: its status is not yet about generation 2").await?;
    heat.report(false).await?;
    heat.roll().await?;
    fixture.blocked("heat", "a: it is not Ready").await?;
    let is_midway = |entry: &Value| entry["applicationCredentialSecret"] == "a" && entry["held"] == json!(["a", "b"]);
    fixture.consumer("heat", "still on a", is_midway).await?;
    expect_metric(env, "handover_ac_holds", &[("state", "blocked")], |holds| holds == 1.0).await?;
    expect_metric(env, "handover_ac_oldest_hold_timestamp_seconds", &[("state", "blocked")], |at| at > 0.0).await?;

    fixture.released_by(&["a"], heat.report(true)).await?;
    fixture.proven("heat", "b").await?;
    fixture.guard_is("Guarding").await?;
    expect_metric(env, "handover_ac_holds_released_total", &[], |released| released == 1.0).await?;
    let touched = env.requests()?.into_iter().find(|request| request.resource == "heats" && request.is_write());
    ensure!(touched.is_none(), "the consumer is its operator's alone, but: {touched:?}");
    Ok(())
}

async fn a_stale_ready_releases_nothing_while_an_old_pod_is_left(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let (_, heat) = Heat::on_a(&fixture).await?;
    fixture.pods_behave(Behaviour::Lingering);
    heat.names("b").await?;
    heat.report(true).await?;
    fixture.blocked("heat", "is from before the change").await?;

    env.say("The Deployment now counts as rolled out, but its old pod is still terminating.");
    heat.roll().await?;
    fixture.listed("Blocked").await?;
    fixture.blocked("heat", "a: Pod/heat-").await?;
    fixture.released_by(&["a"], fixture.let_pods_go()).await
}

async fn a_to_b_to_c_before_ready_strands_nothing(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let (_, heat) = Heat::on_a(&fixture).await?;
    for next in ["b", "c"] {
        heat.names(next).await?;
        fixture.held(next, &["Heat/heat"]).await?;
        heat.roll().await?;
    }
    fixture.consumer("heat", "holds all three", |entry| entry["held"] == json!(["a", "b", "c"])).await?;
    fixture.released_by(&["a", "b"], heat.report(true)).await?;
    fixture.proven("heat", "c").await
}

async fn a_to_b_to_a_frees_b_without_a_rollout(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let (_, heat) = Heat::on_a(&fixture).await?;
    heat.names("b").await?;
    fixture.held("b", &["Heat/heat"]).await?;
    heat.names("a").await?;
    fixture.blocked("heat", "b: its status is not yet about generation 3").await?;
    fixture.released_by(&["b"], heat.report(true)).await?;

    env.say("This time the pods do get c before the way back, so they have to go.");
    heat.names("c").await?;
    fixture.held("c", &["Heat/heat"]).await?;
    heat.roll().await?;
    heat.names("a").await?;
    fixture.blocked("heat", "c: its status").await?;
    fixture.released_by(&["c"], heat.deploy()).await
}

async fn a_killed_controller_rebuilds_its_holds_from_the_secrets(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let (controller, heat) = Heat::on_a(&fixture).await?;
    heat.names("b").await?;
    fixture.held("b", &["Heat/heat"]).await?;
    controller.process().kill();
    fixture.guards().patch("guard/status", &json!({"status": null})).await?;

    env.say("With no controller and no status, the spec moves on and the rollout ends.");
    heat.names("c").await?;
    heat.deploy().await?;
    fixture.released_by(&["a", "b"], controller.restart(env)).await?;
    fixture.held("c", &["Heat/heat"]).await?;
    fixture.proven("heat", "c").await
}

async fn a_rotation_that_began_before_the_guard_is_found_in_status(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    fixture.launch().start().await?;
    Heat::install(env).await?;
    fixture.issue(&["a", "b"]).await?;
    let heat = Heat::create(&fixture, "heat", "a").await?;
    heat.deploy().await?;
    heat.objects.patch("heat/status", &json!({"status": {"applicationCredentialSecret": "a"}})).await?;
    heat.names("b").await?;

    fixture.guard(json!({"profiles": ["heat"]})).await?;
    fixture.held("a", &["Heat/heat"]).await?;
    fixture.held("b", &["Heat/heat"]).await?;
    fixture.released_by(&["a"], heat.deploy()).await
}

async fn a_shared_secret_is_held_until_its_last_consumer_leaves(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let (_, first) = Heat::on_a(&fixture).await?;
    let second = Heat::create(&fixture, "second", "a").await?;
    fixture.held("a", &["Heat/heat", "Heat/second"]).await?;
    first.names("b").await?;
    first.deploy().await?;
    fixture.held("a", &["Heat/second"]).await?;
    fixture.released_by(&["a"], second.objects.delete("second")).await
}

async fn a_terminating_secret_is_reported_and_others_are_still_served(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let (_, heat) = Heat::on_a(&fixture).await?;
    fixture.secrets().patch("c", &json!({"metadata": {"finalizers": ["example.com/slow"]}})).await?;
    fixture.secrets().delete("c").await?;
    Heat::create(&fixture, "late", "c").await?;
    fixture.consumer("late", "unprotected", |entry| entry["unprotected"] == json!(["c"])).await?;
    ensure_mentions(&fixture.guard_is("Unprotected").await?, "Heat/late names Secret c")?;
    expect_metric(env, "handover_ac_unprotected_references", &[], |count| count == 1.0).await?;

    env.say("A Secret that was held before its deletion is still released.");
    fixture.secrets().delete("a").await?;
    heat.names("b").await?;
    fixture.held("b", &["Heat/heat"]).await?;
    fixture.released_by(&["a"], heat.deploy()).await?;
    let tried = env.requests()?.into_iter().find(|request| request.is_write() && request.uri.contains("/secrets/c"));
    ensure!(tried.is_none(), "the terminating Secret was written: {tried:?}");
    Ok(())
}

async fn clearing_the_reference_is_a_rotation_to_nothing(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let (_, heat) = Heat::on_a(&fixture).await?;
    heat.names(Value::Null).await?;
    heat.report(true).await?;
    fixture.blocked("heat", "is from before the change").await?;
    fixture.released_by(&["a"], heat.roll()).await
}

async fn a_deleted_consumer_keeps_every_secret_until_it_is_gone(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let (_, heat) = Heat::on_a(&fixture).await?;
    fixture.pods_behave(Behaviour::Lingering);
    heat.tears_down_slowly(true).await?;
    heat.names("b").await?;
    fixture.held("b", &["Heat/heat"]).await?;
    fixture.secrets().delete("b").await?;
    heat.objects.delete("heat").await?;
    fixture.blocked("heat", "it is being deleted").await?;
    heat.tears_down_slowly(false).await?;
    fixture.blocked("heat", "is not yet gone").await?;
    fixture.released_by(&["a", "b"], fixture.let_pods_go()).await
}

async fn other_finalizers_survive_every_write(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let (_, heat) = Heat::on_a(&fixture).await?;
    let add = async |index: usize| {
        let patch = json!([{"op": "add", "path": "/metadata/finalizers/-", "value": format!("example.com/{index}")}]);
        env.kubectl(&["patch", "secret", "a", "--type=json", "--patch", &patch.to_string()], "").await
    };
    let upstream = json!([FINALIZER, "openstack.org/heat-ac-consumer"]);
    fixture.secrets().patch("a", &json!({"metadata": {"finalizers": upstream}})).await?;

    env.say("The guard takes another finalizer, and then releases, while others add theirs.");
    let ours = "openstack.org/renamed-ac-consumer";
    let rotate = async {
        fixture.guard(json!({"profiles": ["heat"], "finalizer": ours})).await?;
        expect(&fixture.secrets(), "a", "renamed", |a| {
            finalizers(a).contains(&ours) && !finalizers(a).contains(&FINALIZER)
        })
        .await?;
        heat.names("b").await?;
        fixture.released_by(&["a"], heat.deploy()).await
    };
    let interfere = async {
        for index in 0..8 {
            add(index).await?;
        }
        Ok(())
    };
    tokio::try_join!(rotate, interfere)?;
    let a = fixture.secrets().get("a").await?;
    ensure!(finalizers(&a).len() == 9 && !finalizers(&a).contains(&ours), "left: {:?}", finalizers(&a));
    Ok(())
}

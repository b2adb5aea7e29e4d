//! A guard or a profile says too little, or is replaced.

use anyhow::{Result, ensure};
use handover_lab::{Scenario, TestEnv, scenarios};
use serde_json::{Value, json};

use crate::{
    fixture::{API, FINALIZER, Fixture, GUARD, expect, finalizers, nothing_in_use_is_exposed},
    service::{Heat, profiles},
};

pub fn scenarios() -> Vec<Scenario> {
    scenarios![nothing_in_use_is_exposed =>
        a_running_pod_keeps_its_secret_under_a_profile_without_pods,
        a_running_pod_keeps_its_secret_when_the_selector_drops_it,
        a_guard_that_is_created_before_the_old_one_goes_inherits_its_holds,
        a_guard_that_is_created_long_after_the_old_one_went_inherits_a_rotation,
        a_renamed_profile_inherits_a_rotation,
    ]
}

/// A profile without `pods`, at a path that no other scenario's Heat has.
pub async fn bare_profile(env: &TestEnv, name: &str) -> Result<()> {
    let spec = json!({"group": "heat.openstack.org", "kind": "Heat", "secretPaths": ["spec.credential"]});
    let profile = json!({"apiVersion": API, "kind": "ConsumerProfile", "metadata": {"name": name}, "spec": spec});
    profiles(env).apply(&profile).await.map(drop)
}

/// A controller, Secrets a and b, a guard with a bare profile of this name, and a Heat that is proven on a.
pub async fn bare_on_a(fixture: &Fixture, profile: &str) -> Result<Heat> {
    fixture.launch().start().await?;
    Heat::install(&fixture.env).await?;
    bare_profile(&fixture.env, profile).await?;
    fixture.issue(&["a", "b"]).await?;
    let heat = Heat::create(fixture, "heat", "").await?;
    heat.patch(&json!({"spec": {"credential": "a"}})).await?;
    heat.report(true).await?;
    fixture.guard(json!({"profiles": [profile]})).await?;
    fixture.held("a", &["Heat/heat"]).await?;
    fixture.proven("heat", "a").await?;
    Ok(heat)
}

async fn a_running_pod_keeps_its_secret_under_a_profile_without_pods(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    // Each profile is a watch in every controller of the cluster, so the runs of a fault campaign share one.
    let heat = bare_on_a(&fixture, "bare").await?;
    fixture.run_pod("worker", "a").await?;
    heat.patch(&json!({"spec": {"credential": "b"}})).await?;
    fixture.held("b", &["Heat/heat"]).await?;
    heat.report(true).await?;
    fixture.blocked("heat", "a: Pod/worker still refers to it").await?;

    env.say("Nor does the consumer's deletion free it.");
    fixture.released_by(&["b"], heat.objects.delete("heat")).await?;
    fixture.blocked("heat", "a: Pod/worker still refers to it").await?;
    fixture.released_by(&["a"], fixture.pods().delete("worker")).await
}

async fn a_running_pod_keeps_its_secret_when_the_selector_drops_it(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    fixture.launch().start().await?;
    fixture.issue(&["a"]).await?;
    fixture.guard(json!({"pods": {"secretSelector": {"matchLabels": {"application-credentials": "true"}}}})).await?;
    fixture.run_pod("worker", "a").await?;
    fixture.held("a", &["Pod/worker"]).await?;
    fixture.secrets().patch("a", &json!({"metadata": {"labels": null}})).await?;
    fixture.blocked("worker", "a: Pod/worker still refers to it; no guard covers it any more").await?;

    env.say("Deleting the guard is the way out.");
    fixture.released_by(&["a"], fixture.guards().delete(GUARD)).await
}

/// A Heat that is leaving a for b under the guard `old`.
async fn leaving_under_old(fixture: &Fixture, finalizer: &str) -> Result<Heat> {
    fixture.launch().start().await?;
    Heat::install(&fixture.env).await?;
    fixture.issue(&["a", "b", "c"]).await?;
    fixture.guard_named("old", json!({"profiles": ["heat"], "finalizer": finalizer})).await?;
    let heat = Heat::create(fixture, "heat", "a").await?;
    heat.deploy().await?;
    fixture.held("a", &["Heat/heat"]).await?;
    heat.names("b").await?;
    fixture.held("b", &["Heat/heat"]).await?;
    Ok(heat)
}

async fn finish_under_successor(fixture: &Fixture, heat: &Heat) -> Result<()> {
    fixture.consumer("heat", "holds both", |entry| entry["held"] == json!(["a", "b"])).await?;
    heat.report(true).await?;
    fixture.blocked("heat", "is from before the change").await?;
    fixture.released_by(&["a"], heat.roll()).await?;
    fixture.proven("heat", "b").await
}

async fn a_guard_that_is_created_before_the_old_one_goes_inherits_its_holds(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let heat = leaving_under_old(&fixture, "openstack.org/old-ac-consumer").await?;
    fixture.guard(json!({"profiles": ["heat"]})).await?;
    fixture.consumer("heat", "holds the new one", |entry| entry["held"] == json!(["b"])).await?;
    fixture.guards().delete("old").await?;
    for secret in ["a", "b"] {
        expect(&fixture.secrets(), secret, "the successor's finalizer alone", |found| finalizers(found) == [FINALIZER])
            .await?;
    }
    finish_under_successor(&fixture, &heat).await
}

async fn a_guard_that_is_created_long_after_the_old_one_went_inherits_a_rotation(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let heat = leaving_under_old(&fixture, FINALIZER).await?;
    Heat::create(&fixture, "resting", "c").await?;
    fixture.held("c", &["Heat/resting"]).await?;
    // This release shows that the controller has stopped waiting for a new guard.
    fixture.released_by(&["c"], fixture.guards().delete("old")).await?;
    fixture.listed("`ac-finalizer release --namespace NAMESPACE SECRET` frees it").await?;
    fixture.guard(json!({"profiles": ["heat"]})).await?;
    finish_under_successor(&fixture, &heat).await
}

async fn a_renamed_profile_inherits_a_rotation(env: &TestEnv) -> Result<()> {
    let (fixture, renamed) = (Fixture::of(env), format!("{}-renamed", env.namespace()));
    let heat = bare_on_a(&fixture, &fixture.namespace).await?;
    heat.patch(&json!({"spec": {"credential": "b"}})).await?;
    fixture.held("b", &["Heat/heat"]).await?;
    env.say("The worst order: the guard lists the new name while there is neither profile.");
    profiles(env).delete(&fixture.namespace).await?;
    fixture.guard(json!({"profiles": [renamed]})).await?;
    fixture.blocked("heat", &format!("a: there is no ConsumerProfile {renamed}")).await?;
    bare_profile(env, &renamed).await?;
    let is_inherited = |entry: &Value| entry["profile"] == renamed && entry["held"] == json!(["a", "b"]);
    fixture.consumer("heat", "holds both by the new profile", is_inherited).await?;
    let consumers = fixture.guards().get(GUARD).await?["status"]["consumers"].take();
    ensure!(consumers[1].is_null(), "the old profile still has holds: {consumers}");
    fixture.released_by(&["a"], heat.report(true)).await
}

//! A guard or a profile says too little, or is replaced.

use anyhow::{Result, ensure};
use handover_lab::{Scenario, Stage, scenarios};
use serde_json::{Value, json};

use crate::{
    service::{Heat, profiles},
    site::{API, FINALIZER, GUARD, Site, expect, finalizers, nothing_in_use_is_exposed},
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
pub async fn bare_profile(stage: &Stage, name: &str) -> Result<()> {
    let spec = json!({"group": "heat.openstack.org", "kind": "Heat", "secretPaths": ["spec.credential"]});
    let profile = json!({"apiVersion": API, "kind": "ConsumerProfile", "metadata": {"name": name}, "spec": spec});
    profiles(stage).apply(&profile).await.map(drop)
}

/// A controller, Secrets a and b, a guard with a bare profile of this name, and a Heat that is proven on a.
pub async fn bare_on_a(site: &Site, profile: &str) -> Result<Heat> {
    site.launch().start().await?;
    Heat::install(&site.stage).await?;
    bare_profile(&site.stage, profile).await?;
    site.issue(&["a", "b"]).await?;
    let heat = Heat::create(site, "heat", "").await?;
    heat.patch(&json!({"spec": {"credential": "a"}})).await?;
    heat.report(true).await?;
    site.guard(json!({"profiles": [profile]})).await?;
    site.held("a", &["Heat/heat"]).await?;
    site.proven("heat", "a").await?;
    Ok(heat)
}

async fn a_running_pod_keeps_its_secret_under_a_profile_without_pods(stage: &Stage) -> Result<()> {
    let site = Site::of(stage);
    // Each profile is a watch in every controller of the cluster, so the runs of a fault campaign share one.
    let heat = bare_on_a(&site, "bare").await?;
    site.run_pod("worker", "a").await?;
    heat.patch(&json!({"spec": {"credential": "b"}})).await?;
    site.held("b", &["Heat/heat"]).await?;
    heat.report(true).await?;
    site.blocked("heat", "a: Pod/worker still refers to it").await?;

    stage.say("Nor does the consumer's deletion free it.");
    site.released_by(&["b"], heat.objects.delete("heat")).await?;
    site.blocked("heat", "a: Pod/worker still refers to it").await?;
    site.released_by(&["a"], site.pods().delete("worker")).await
}

async fn a_running_pod_keeps_its_secret_when_the_selector_drops_it(stage: &Stage) -> Result<()> {
    let site = Site::of(stage);
    site.launch().start().await?;
    site.issue(&["a"]).await?;
    site.guard(json!({"pods": {"secretSelector": {"matchLabels": {"application-credentials": "true"}}}})).await?;
    site.run_pod("worker", "a").await?;
    site.held("a", &["Pod/worker"]).await?;
    site.secrets().patch("a", &json!({"metadata": {"labels": null}})).await?;
    site.blocked("worker", "a: Pod/worker still refers to it; no guard asks for it now").await?;

    stage.say("Deleting the guard is the way out.");
    site.released_by(&["a"], site.guards().delete(GUARD)).await
}

/// A Heat that is leaving a for b under the guard `old`.
async fn leaving_under_old(site: &Site, finalizer: &str) -> Result<Heat> {
    site.launch().start().await?;
    Heat::install(&site.stage).await?;
    site.issue(&["a", "b", "c"]).await?;
    site.guard_named("old", json!({"profiles": ["heat"], "finalizer": finalizer})).await?;
    let heat = Heat::create(site, "heat", "a").await?;
    heat.deploy().await?;
    site.held("a", &["Heat/heat"]).await?;
    heat.names("b").await?;
    site.held("b", &["Heat/heat"]).await?;
    Ok(heat)
}

async fn finish_under_heir(site: &Site, heat: &Heat) -> Result<()> {
    site.consumer("heat", "holds both", |entry| entry["held"] == json!(["a", "b"])).await?;
    heat.report(true).await?;
    site.blocked("heat", "is from before the change").await?;
    site.released_by(&["a"], heat.roll()).await?;
    site.proven("heat", "b").await
}

async fn a_guard_that_is_created_before_the_old_one_goes_inherits_its_holds(stage: &Stage) -> Result<()> {
    let site = Site::of(stage);
    let heat = leaving_under_old(&site, "openstack.org/old-ac-consumer").await?;
    site.guard(json!({"profiles": ["heat"]})).await?;
    site.consumer("heat", "holds the new one", |entry| entry["held"] == json!(["b"])).await?;
    site.guards().delete("old").await?;
    for secret in ["a", "b"] {
        expect(&site.secrets(), secret, "the heir's finalizer alone", |found| finalizers(found) == [FINALIZER]).await?;
    }
    finish_under_heir(&site, &heat).await
}

async fn a_guard_that_is_created_long_after_the_old_one_went_inherits_a_rotation(stage: &Stage) -> Result<()> {
    let site = Site::of(stage);
    let heat = leaving_under_old(&site, FINALIZER).await?;
    Heat::create(&site, "resting", "c").await?;
    site.held("c", &["Heat/resting"]).await?;
    // This release shows that the controller has stopped waiting for a new guard.
    site.released_by(&["c"], site.guards().delete("old")).await?;
    site.listed("`ac-finalizer release -n NAMESPACE SECRET` frees it").await?;
    site.guard(json!({"profiles": ["heat"]})).await?;
    finish_under_heir(&site, &heat).await
}

async fn a_renamed_profile_inherits_a_rotation(stage: &Stage) -> Result<()> {
    let (site, renamed) = (Site::of(stage), format!("{}-renamed", stage.namespace()));
    let heat = bare_on_a(&site, &site.namespace).await?;
    heat.patch(&json!({"spec": {"credential": "b"}})).await?;
    site.held("b", &["Heat/heat"]).await?;
    stage.say("The worst order: the guard lists the new name while there is neither profile.");
    profiles(stage).delete(&site.namespace).await?;
    site.guard(json!({"profiles": [renamed]})).await?;
    site.blocked("heat", &format!("a: there is no ConsumerProfile {renamed}")).await?;
    bare_profile(stage, &renamed).await?;
    let is_inherited = |entry: &Value| entry["profile"] == renamed && entry["held"] == json!(["a", "b"]);
    site.consumer("heat", "holds both by the new profile", is_inherited).await?;
    let consumers = site.guards().get(GUARD).await?["status"]["consumers"].take();
    ensure!(consumers[1].is_null(), "the old profile still has holds: {consumers}");
    site.released_by(&["a"], heat.report(true)).await
}

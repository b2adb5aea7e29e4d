//! Waits and refusals are cheap, are reported, and delay nothing else.
//!
//! Each has a cluster of its own: others' profiles would add requests, and admission policies are cluster-scoped.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use handover_lab::{Scenario, Stage, scenarios, until};
use serde_json::{Value, json};

use super::{
    crowds::{each, expect_holds},
    edits::{bare_on_a, bare_profile},
};
use crate::{
    rights::{set_rules, withhold},
    service::{HEATS, Heat, profiles},
    site::{
        GUARD, HOLDS, Site, ensure_mentions, expect, expect_event, expect_gone, expect_metric, is_protected,
        nothing_in_use_is_exposed,
    },
};

const MINUTE: Duration = Duration::from_secs(60);
const POLICIES: &str = "admissionregistration.k8s.io/v1/validatingadmissionpolicies";

pub fn scenarios() -> Vec<Scenario> {
    let all = scenarios![nothing_in_use_is_exposed =>
        releases_that_admission_refuses_back_off_and_delay_no_hold,
        a_guard_whose_profile_is_gone_waits_cheaply,
        a_release_that_cannot_be_proven_and_a_status_that_cannot_be_stored_wait_cheaply,
    ];
    all.into_iter().map(Scenario::alone).collect()
}

/// Keeps the namespace busy with changes that concern no hold, and checks a minute's requests against the target.
async fn waits_cheaply(site: &Site, blocked: usize) -> Result<()> {
    let requests = || {
        Ok::<_, anyhow::Error>(Vec::from_iter(
            site.stage.requests()?.into_iter().filter(|request| !request.is_upkeep()),
        ))
    };
    site.run_pod("unrelated", "unrelated").await?;
    let controller = site.stage.controllers().remove(0);
    let passes = async || controller.metric("handover_reconciles_total", &[("controller", "guard-settle")]).await;
    let (before, began) = (requests()?.len(), Instant::now());
    while began.elapsed() < MINUTE {
        let seen = passes().await?;
        let label = json!({"metadata": {"labels": {"at": began.elapsed().as_millis().to_string()}}});
        site.pods().patch("unrelated", &label).await?;
        until("another pass", async || Ok(ensure!(passes().await? > seen, "there was none"))).await?;
    }
    let made = requests()?.split_off(before);
    let allowed = 10.0 * blocked as f64 * began.elapsed().div_duration_f64(MINUTE);
    site.stage.say(format!("{} requests in {:.0?}, with {blocked} blocked.", made.len(), began.elapsed()));
    let first = Vec::from_iter(made.iter().take(30).map(|request| &request.uri));
    ensure!((made.len() as f64) < allowed, "{} requests in {:?}: {first:#?}", made.len(), began.elapsed());
    Ok(())
}

/// Has admission refuse each write to a Secret for which `expression` is false.
async fn admit_only(site: &Site, name: &str, expression: &str, probe: (&str, Value)) -> Result<()> {
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["secrets"]});
    let validation = json!({"expression": expression, "message": "the policy says no", "reason": "Forbidden"});
    let spec = json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [validation]});
    site.stage.cluster().objects(POLICIES).create(&json!({"metadata": {"name": name}, "spec": spec})).await?;
    let binding = json!({"metadata": {"name": name}, "spec": {"policyName": name, "validationActions": ["Deny"]}});
    let bindings = site.stage.cluster().objects("admissionregistration.k8s.io/v1/validatingadmissionpolicybindings");
    bindings.create(&binding).await?;
    until("the policy to be in force", async || {
        let refused = site.secrets().patch(&format!("{}?dryRun=All", probe.0), &probe.1).await.is_err();
        Ok(ensure!(refused, "it is not"))
    })
    .await
}

async fn releases_that_admission_refuses_back_off_and_delay_no_hold(stage: &Stage) -> Result<()> {
    const COUNT: usize = 500;
    let site = Site::of(stage);
    site.launch().start().await?;
    Heat::install(stage).await?;
    profiles(stage).patch("heat", &json!({"spec": {"secretPaths": ["spec.names.*", "spec.auth.*"]}})).await?;
    let names = Vec::from_iter((0..COUNT).map(|number| format!("s{number}")));
    each(0..COUNT, async |number| site.secrets().create(&json!({"metadata": {"name": names[number]}})).await).await?;
    Heat::create(&site, "many", "").await?.patch(&json!({"spec": {"names": names}})).await?;
    site.guard(json!({"profiles": ["heat"]})).await?;
    expect_holds(&site, COUNT).await?;

    let keeps = "!has(oldObject.metadata.finalizers) || has(object.metadata.finalizers) || object.metadata.name == 'b'";
    admit_only(&site, "keep", keeps, ("s0", json!({"metadata": {"finalizers": null}}))).await?;
    site.objects(HEATS).delete("many").await?;
    ensure_mentions(&site.guard_is("WriteFailed").await?, "cannot release Secret s0")?;
    site.blocked("many", "the policy says no").await?;
    expect_event(stage, GUARD, "WriteFailed").await?;
    expect_metric(stage, "handover_ac_holds", &[("state", "blocked")], |holds| holds == COUNT as f64).await?;

    stage.say("Admission also refuses the hold on a. That on b is placed and released all the same.");
    site.issue(&["a", "b"]).await?;
    admit_only(&site, "not-a", "object.metadata.name != 'a'", ("a", json!({"metadata": {"labels": {"x": "y"}}})))
        .await?;
    Heat::create(&site, "refused", "a").await?;
    site.consumer("refused", "unprotected", |entry| entry["unprotected"] == json!(["a"])).await?;
    let heat = Heat::create(&site, "heat", "b").await?;
    site.held("b", &["Heat/heat"]).await?;
    site.released_by(&["b"], heat.objects.delete("heat")).await?;
    let tries =
        || Ok::<_, anyhow::Error>(stage.requests()?.iter().filter(|made| made.uri.contains("/secrets/a?")).count());
    let before = tries()?;
    waits_cheaply(&site, COUNT).await?;
    ensure!(tries()? - before < 10, "the refused hold was tried {} times", tries()? - before);

    for name in ["keep", "not-a"] {
        stage.cluster().objects(POLICIES).delete(name).await?;
    }
    site.held("a", &["Heat/refused"]).await?;
    expect(&site.secrets(), "s0", "released", |secret| !is_protected(secret)).await?;
    expect_holds(&site, 1).await?;
    site.guard_is("Guarding").await.map(drop)
}

async fn a_guard_whose_profile_is_gone_waits_cheaply(stage: &Stage) -> Result<()> {
    let site = Site::of(stage);
    let heat = bare_on_a(&site).await?;
    profiles(stage).delete(&site.namespace).await?;
    site.secrets().delete("a").await?;
    site.guard_is("ProfileNotFound").await?;
    waits_cheaply(&site, 1).await?;
    ensure!(!site.secrets().get("a").await?["metadata"]["annotations"][HOLDS].is_null(), "the hold is gone");
    bare_profile(stage, &site.namespace).await?;
    site.released_by(&["a"], heat.objects.delete("heat")).await?;
    expect_gone(&site.secrets(), "a").await
}

async fn a_release_that_cannot_be_proven_and_a_status_that_cannot_be_stored_wait_cheaply(stage: &Stage) -> Result<()> {
    stage.expect_forbidden();
    let site = Site::of(stage);
    let heat = bare_on_a(&site).await?;
    let rules = withhold(&site, "pods", "list").await?;
    heat.patch(&json!({"spec": {"credential": "b"}})).await?;
    heat.report(true).await?;
    site.blocked("heat", "a: cannot read pods").await?;
    withhold(&site, "credentialguards/status", "update").await?;
    Heat::create(&site, "late", "").await?.patch(&json!({"spec": {"credential": "b"}})).await?;
    site.held("b", &["Heat/heat", "Heat/late"]).await?;
    waits_cheaply(&site, 2).await?;
    site.released_by(&["a"], set_rules(&site, &rules)).await?;
    site.guard_is("Guarding").await.map(drop)
}

//! Waits and refusals are cheap, are reported, and delay nothing else.
//!
//! Each has a cluster of its own: others' profiles would add requests, and admission policies are cluster-scoped.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use axum::Router;
use base64::{Engine, prelude::BASE64_STANDARD};
use handover_lab::{Scenario, Stage, excess, pki::Authority, scenarios, until};
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::Semaphore};

use super::{
    crowds::{each, expect_holds},
    edits::{bare_on_a, bare_profile},
};
use crate::{
    gateway,
    rights::{set_rules, withhold},
    service::{HEATS, Heat, profiles},
    site::{
        FINALIZER, GUARD, HOLDS, Site, ensure_mentions, expect, expect_event, expect_gone, expect_metric, is_protected,
        nothing_in_use_is_exposed,
    },
};

const MINUTE: Duration = Duration::from_secs(60);
const POLICIES: &str = "admissionregistration.k8s.io/v1/validatingadmissionpolicies";

pub fn scenarios() -> Vec<Scenario> {
    let all = scenarios![nothing_in_use_is_exposed =>
        releases_that_admission_refuses_back_off_and_delay_no_hold,
        releases_that_time_out_in_admission_are_reported_before_all_are_tried,
        a_guard_whose_profile_is_gone_waits_cheaply,
        a_webhook_that_stalls_and_strips_one_finalizer_is_reported_and_delays_no_other,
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
        until("another pass", async || (passes().await? > seen).then_some(()).context("there was none")).await?;
    }
    let made = requests()?.split_off(before);
    let allowed = 10.0 * blocked as f64 * began.elapsed().div_duration_f64(MINUTE);
    site.stage.say(format!("{} requests in {:.0?}, with {blocked} blocked.", made.len(), began.elapsed()));
    let first = Vec::from_iter(made.iter().take(30).map(|request| &request.uri));
    ensure!((made.len() as f64) < allowed, "{} requests in {:?}: {first:#?}", made.len(), began.elapsed());
    Ok(())
}

fn updates_of(mut rule: Value) -> Value {
    (rule["apiVersions"], rule["operations"]) = (json!(["*"]), json!(["UPDATE"]));
    rule
}

fn secrets() -> Value {
    json!({"apiGroups": [""], "resources": ["secrets"]})
}

/// Has admission refuse each update for which `expression` is false, as it must that of `probe`.
async fn admit_only(
    site: &Site,
    name: &str,
    rule: Value,
    expression: &str,
    probe: impl AsyncFn() -> Result<Value>,
) -> Result<()> {
    let rule = updates_of(rule);
    let validation = json!({"expression": expression, "message": "the policy says no", "reason": "Forbidden"});
    let spec = json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [validation]});
    site.stage.cluster().objects(POLICIES).create(&json!({"metadata": {"name": name}, "spec": spec})).await?;
    let binding = json!({"metadata": {"name": name}, "spec": {"policyName": name, "validationActions": ["Deny"]}});
    let bindings = site.stage.cluster().objects("admissionregistration.k8s.io/v1/validatingadmissionpolicybindings");
    bindings.create(&binding).await?;
    until("the policy to be in force", async || probe().await.err().map(drop).context("it is not")).await
}

/// A controller, a guard, and a Heat that names the Secrets s0 and up.
async fn hold_many(site: &Site, count: usize) -> Result<()> {
    site.launch().start().await?;
    Heat::install(&site.stage).await?;
    profiles(&site.stage).patch("heat", &json!({"spec": {"secretPaths": ["spec.names.*", "spec.auth.*"]}})).await?;
    let names = Vec::from_iter((0..count).map(|number| format!("s{number}")));
    each(0..count, async |number| site.secrets().create(&json!({"metadata": {"name": names[number]}})).await).await?;
    Heat::create(site, "many", "").await?.patch(&json!({"spec": {"names": names}})).await?;
    site.guard(json!({"profiles": ["heat"]})).await?;
    expect_holds(site, count).await
}

async fn releases_that_admission_refuses_back_off_and_delay_no_hold(stage: &Stage) -> Result<()> {
    const COUNT: usize = 500;
    let site = Site::of(stage);
    hold_many(&site, COUNT).await?;

    let keeps = "!has(oldObject.metadata.finalizers) || has(object.metadata.finalizers) || object.metadata.name == 'b'";
    let probe = async || site.secrets().patch("s0?dryRun=All", &json!({"metadata": {"finalizers": null}})).await;
    admit_only(&site, "keep", secrets(), keeps, probe).await?;
    site.objects(HEATS).delete("many").await?;
    ensure_mentions(&site.guard_is("WriteFailed").await?, "cannot release Secret s0")?;
    site.blocked("many", "the policy says no").await?;
    expect_event(stage, GUARD, "WriteFailed").await?;
    expect_metric(stage, "handover_ac_holds", &[("state", "blocked")], |holds| holds == COUNT as f64).await?;

    stage.say("Admission also refuses the hold on a. That on b is placed and released all the same.");
    site.issue(&["a", "b"]).await?;
    let probe = async || site.secrets().patch("a?dryRun=All", &json!({"metadata": {"labels": {"x": "y"}}})).await;
    admit_only(&site, "not-a", secrets(), "object.metadata.name != 'a'", probe).await?;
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

async fn releases_that_time_out_in_admission_are_reported_before_all_are_tried(stage: &Stage) -> Result<()> {
    const COUNT: usize = 200;
    let site = Site::of(stage);
    hold_many(&site, COUNT).await?;
    let silent = TcpListener::bind("127.0.0.1:0").await?;
    let webhook = json!({
        "name": "silent.example.test", "admissionReviewVersions": ["v1"], "sideEffects": "None", "timeoutSeconds": 5,
        "clientConfig": {"url": format!("https://{}", silent.local_addr()?)}, "rules": [updates_of(secrets())],
    });
    let webhooks = stage.cluster().objects("admissionregistration.k8s.io/v1/validatingwebhookconfigurations");
    webhooks.create(&json!({"metadata": {"name": "silent"}, "webhooks": [webhook]})).await?;
    let probe = async || site.secrets().patch("s0?dryRun=All", &json!({"metadata": {"finalizers": null}})).await;
    until("the webhook to be in force", async || probe().await.err().map(drop).context("it is not")).await?;

    site.objects(HEATS).delete("many").await?;
    ensure_mentions(&site.guard_is("WriteFailed").await?, "silent.example.test")?;
    let tried = stage.requests()?.iter().filter(|made| made.verb == "patch" && made.code == 500).count();
    ensure!((1..COUNT).contains(&tried), "the status came after {tried} tries");
    webhooks.delete("silent").await?;
    expect_holds(&site, 0).await
}

async fn a_webhook_that_stalls_and_strips_one_finalizer_is_reported_and_delays_no_other(stage: &Stage) -> Result<()> {
    let site = Site::of(stage);
    site.launch().start().await?;
    Heat::install(stage).await?;
    site.issue(&["a", "b"]).await?;
    // A call about a write with finalizers gives `called` a permit, and waits until `open` is closed.
    let (called, open) = (Arc::new(Semaphore::new(0)), Arc::new(Semaphore::new(0)));
    let ends = (called.clone(), open.clone());
    let review = async move |body: String| {
        let request = serde_json::from_str::<Value>(&body).unwrap_or_default()["request"].take();
        if request["dryRun"] != true {
            ends.0.add_permits(1);
            _ = ends.1.acquire().await;
        }
        let patch = BASE64_STANDARD.encode(r#"[{"op": "add", "path": "/metadata/finalizers", "value": []}]"#);
        let response = json!({"uid": request["uid"], "allowed": true, "patchType": "JSONPatch", "patch": patch});
        let answer = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response});
        ([("content-type", "application/json")], answer.to_string())
    };
    let (plain, _server) = excess::serve(|_| Router::new().fallback(review)).await?;
    let authority = Authority::new()?;
    let (address, _tls) = gateway::tls(plain, &authority.issue(&["127.0.0.1"])?).await?;
    let client =
        json!({"url": format!("https://{address}"), "caBundle": BASE64_STANDARD.encode(authority.certificate())});
    let webhook = json!({
        "name": "strip.example.test", "admissionReviewVersions": ["v1"], "sideEffects": "None", "timeoutSeconds": 30,
        "clientConfig": client, "rules": [updates_of(secrets())],
        "matchConditions": [{"name": "a", "expression": "object.metadata.name == 'a'"}],
    });
    let webhooks = stage.cluster().objects("admissionregistration.k8s.io/v1/mutatingwebhookconfigurations");
    webhooks.create(&json!({"metadata": {"name": "strip"}, "webhooks": [webhook]})).await?;
    until("the webhook to be in force", async || {
        let probed = site.secrets().patch("a?dryRun=All", &json!({"metadata": {"finalizers": [FINALIZER]}})).await?;
        ensure!(!is_protected(&probed), "it is not");
        Ok(())
    })
    .await?;

    site.guard(json!({"profiles": ["heat"]})).await?;
    Heat::create(&site, "stalled", "a").await?;
    until("the webhook to be called", async || Ok(called.try_acquire().map(drop)?)).await?;
    Heat::create(&site, "heat", "b").await?;
    site.held("b", &["Heat/heat"]).await?;
    let ended = stage.requests()?.into_iter().find(|made| made.uri.contains("/secrets/a?"));
    ensure!(ended.is_none(), "the hold on b waited for {ended:?}");

    open.close();
    ensure_mentions(&site.guard_is("WriteFailed").await?, "cannot hold Secret a: admission changed")?;
    site.consumer("stalled", "unprotected", |entry| entry["unprotected"] == json!(["a"])).await?;
    webhooks.delete("strip").await?;
    site.held("a", &["Heat/stalled"]).await?;
    site.guard_is("Guarding").await.map(drop)
}

async fn a_guard_whose_profile_is_gone_waits_cheaply(stage: &Stage) -> Result<()> {
    let site = Site::of(stage);
    let heat = bare_on_a(&site, &site.namespace).await?;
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
    let heat = bare_on_a(&site, &site.namespace).await?;
    let rules = withhold(&site, "pods", "list").await?;
    heat.patch(&json!({"spec": {"credential": "b"}})).await?;
    heat.report(true).await?;
    site.blocked("heat", "a: cannot read pods").await?;
    let rule = json!({"apiGroups": ["*"], "resources": ["credentialguards/status"]});
    let probe = async || site.guards().patch("guard/status?dryRun=All", &json!({"status": {"holds": 9}})).await;
    admit_only(&site, "no-status", rule, "false", probe).await?;
    Heat::create(&site, "late", "").await?.patch(&json!({"spec": {"credential": "b"}})).await?;
    site.held("b", &["Heat/heat", "Heat/late"]).await?;
    waits_cheaply(&site, 2).await?;
    stage.cluster().objects(POLICIES).delete("no-status").await?;
    site.released_by(&["a"], set_rules(&site, &rules)).await?;
    site.guard_is("Guarding").await.map(drop)
}

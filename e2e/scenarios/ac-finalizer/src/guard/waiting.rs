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
use handover_lab::{Scenario, TestEnv, http_stub, need::Need, pki::Authority, registry::behind_tls, scenarios, until};
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::Semaphore};

use super::{
    edits::{bare_on_a, bare_profile},
    scale::{each, expect_holds},
};
use crate::{
    fixture::{
        FINALIZER, Fixture, GUARD, HOLDS, ensure_mentions, expect, expect_event, expect_gone, expect_metric,
        is_protected, nothing_in_use_is_exposed,
    },
    rights::{set_rules, withhold},
    service::{HEATS, Heat, profiles},
};

const MINUTE: Duration = Duration::from_secs(60);
const POLICIES: &str = "admissionregistration.k8s.io/v1/validatingadmissionpolicies";

pub fn scenarios() -> Vec<Scenario> {
    let with_policies = scenarios![nothing_in_use_is_exposed =>
        releases_that_admission_refuses_back_off_and_delay_no_hold,
        a_release_that_cannot_be_proven_and_a_status_that_cannot_be_stored_wait_cheaply,
    ];
    let others = scenarios![nothing_in_use_is_exposed =>
        releases_that_time_out_in_admission_are_reported_before_all_are_tried,
        a_guard_whose_profile_is_gone_waits_cheaply,
        a_webhook_that_stalls_and_strips_one_finalizer_is_reported_and_delays_no_other,
    ];
    // ValidatingAdmissionPolicy is off by default before that.
    with_policies.into_iter().map(|it| it.needs(Need::Kubernetes("1.30"))).chain(others).map(Scenario::alone).collect()
}

/// Keeps the namespace busy with changes that concern no hold, and checks a minute's requests against the target.
async fn waits_cheaply(fixture: &Fixture, blocked: usize) -> Result<()> {
    let requests = || {
        Ok::<_, anyhow::Error>(Vec::from_iter(
            fixture.env.requests()?.into_iter().filter(|request| !request.is_upkeep()),
        ))
    };
    fixture.run_pod("unrelated", "unrelated").await?;
    let controller = fixture.env.controllers().remove(0);
    let reconciles = async || controller.metric("handover_reconciles_total", &[("controller", "guard-settle")]).await;
    let (before, began) = (requests()?.len(), Instant::now());
    while began.elapsed() < MINUTE {
        let seen = reconciles().await?;
        let label = json!({"metadata": {"labels": {"at": began.elapsed().as_millis().to_string()}}});
        fixture.pods().patch("unrelated", &label).await?;
        until("another reconcile", async || (reconciles().await? > seen).then_some(()).context("there was none"))
            .await?;
    }
    let made = requests()?.split_off(before);
    let allowed = 10.0 * blocked as f64 * began.elapsed().div_duration_f64(MINUTE);
    fixture.env.say(format!("{} requests in {:.0?}, with {blocked} blocked.", made.len(), began.elapsed()));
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
    fixture: &Fixture,
    name: &str,
    rule: Value,
    expression: &str,
    probe: impl AsyncFn() -> Result<Value>,
) -> Result<()> {
    let rule = updates_of(rule);
    let validation = json!({"expression": expression, "message": "the policy says no", "reason": "Forbidden"});
    let spec = json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [validation]});
    fixture.env.cluster().objects(POLICIES).create(&json!({"metadata": {"name": name}, "spec": spec})).await?;
    let binding = json!({"metadata": {"name": name}, "spec": {"policyName": name, "validationActions": ["Deny"]}});
    let bindings = fixture.env.cluster().objects("admissionregistration.k8s.io/v1/validatingadmissionpolicybindings");
    bindings.create(&binding).await?;
    until("the policy to be in force", async || probe().await.err().map(drop).context("it is not")).await
}

/// A controller, a guard, and a Heat that names the Secrets s0 and up.
async fn hold_many(fixture: &Fixture, count: usize) -> Result<()> {
    fixture.launch().start().await?;
    Heat::install(&fixture.env).await?;
    profiles(&fixture.env).patch("heat", &json!({"spec": {"secretPaths": ["spec.names.*", "spec.auth.*"]}})).await?;
    let names = Vec::from_iter((0..count).map(|number| format!("s{number}")));
    each(0..count, async |number| fixture.secrets().create(&json!({"metadata": {"name": names[number]}})).await)
        .await?;
    Heat::create(fixture, "many", "").await?.patch(&json!({"spec": {"names": names}})).await?;
    fixture.guard(json!({"profiles": ["heat"]})).await?;
    expect_holds(fixture, count).await
}

async fn releases_that_admission_refuses_back_off_and_delay_no_hold(env: &TestEnv) -> Result<()> {
    const COUNT: usize = 500;
    let fixture = Fixture::of(env);
    hold_many(&fixture, COUNT).await?;

    let keeps = "!has(oldObject.metadata.finalizers) || has(object.metadata.finalizers) || object.metadata.name == 'b'";
    let probe = async || fixture.secrets().patch("s0?dryRun=All", &json!({"metadata": {"finalizers": null}})).await;
    admit_only(&fixture, "keep", secrets(), keeps, probe).await?;
    fixture.objects(HEATS).delete("many").await?;
    ensure_mentions(&fixture.guard_is("WriteFailed").await?, "cannot release Secret s0")?;
    fixture.blocked("many", "the policy says no").await?;
    expect_event(env, GUARD, "WriteFailed").await?;
    expect_metric(env, "handover_ac_holds", &[("state", "blocked")], |holds| holds == COUNT as f64).await?;

    env.say("Admission also refuses the hold on a. That on b is placed and released all the same.");
    fixture.issue(&["a", "b"]).await?;
    let probe = async || fixture.secrets().patch("a?dryRun=All", &json!({"metadata": {"labels": {"x": "y"}}})).await;
    admit_only(&fixture, "not-a", secrets(), "object.metadata.name != 'a'", probe).await?;
    Heat::create(&fixture, "refused", "a").await?;
    fixture.consumer("refused", "unprotected", |entry| entry["unprotected"] == json!(["a"])).await?;
    let heat = Heat::create(&fixture, "heat", "b").await?;
    fixture.held("b", &["Heat/heat"]).await?;
    fixture.released_by(&["b"], heat.objects.delete("heat")).await?;
    let tries =
        || Ok::<_, anyhow::Error>(env.requests()?.iter().filter(|made| made.uri.contains("/secrets/a?")).count());
    let before = tries()?;
    waits_cheaply(&fixture, COUNT).await?;
    ensure!(tries()? - before < 10, "the refused hold was tried {} times", tries()? - before);

    for name in ["keep", "not-a"] {
        env.cluster().objects(POLICIES).delete(name).await?;
    }
    fixture.held("a", &["Heat/refused"]).await?;
    expect(&fixture.secrets(), "s0", "released", |secret| !is_protected(secret)).await?;
    expect_holds(&fixture, 1).await?;
    fixture.guard_is("Guarding").await.map(drop)
}

async fn releases_that_time_out_in_admission_are_reported_before_all_are_tried(env: &TestEnv) -> Result<()> {
    const COUNT: usize = 200;
    let fixture = Fixture::of(env);
    hold_many(&fixture, COUNT).await?;
    let silent = TcpListener::bind("127.0.0.1:0").await?;
    let webhook = json!({
        "name": "silent.example.test", "admissionReviewVersions": ["v1"], "sideEffects": "None", "timeoutSeconds": 5,
        "clientConfig": {"url": format!("https://{}", silent.local_addr()?)}, "rules": [updates_of(secrets())],
    });
    let webhooks = env.cluster().objects("admissionregistration.k8s.io/v1/validatingwebhookconfigurations");
    webhooks.create(&json!({"metadata": {"name": "silent"}, "webhooks": [webhook]})).await?;
    let probe = async || fixture.secrets().patch("s0?dryRun=All", &json!({"metadata": {"finalizers": null}})).await;
    until("the webhook to be in force", async || probe().await.err().map(drop).context("it is not")).await?;

    fixture.objects(HEATS).delete("many").await?;
    ensure_mentions(&fixture.guard_is("WriteFailed").await?, "silent.example.test")?;
    let tried = env.requests()?.iter().filter(|made| made.verb == "patch" && made.code == 500).count();
    ensure!((1..COUNT).contains(&tried), "the status came after {tried} tries");
    webhooks.delete("silent").await?;
    expect_holds(&fixture, 0).await
}

async fn a_webhook_that_stalls_and_strips_one_finalizer_is_reported_and_delays_no_other(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    fixture.launch().start().await?;
    Heat::install(env).await?;
    fixture.issue(&["a", "b"]).await?;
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
    let (plain, _server) = http_stub::serve(|_| Router::new().fallback(review)).await?;
    let authority = Authority::new()?;
    let (address, _tls) = behind_tls(plain, &authority.issue(&["127.0.0.1"])?).await?;
    let client =
        json!({"url": format!("https://{address}"), "caBundle": BASE64_STANDARD.encode(authority.certificate())});
    let webhook = json!({
        "name": "strip.example.test", "admissionReviewVersions": ["v1"], "sideEffects": "None", "timeoutSeconds": 30,
        "clientConfig": client, "rules": [updates_of(secrets())],
        "matchConditions": [{"name": "a", "expression": "object.metadata.name == 'a'"}],
    });
    let webhooks = env.cluster().objects("admissionregistration.k8s.io/v1/mutatingwebhookconfigurations");
    webhooks.create(&json!({"metadata": {"name": "strip"}, "webhooks": [webhook]})).await?;
    until("the webhook to be in force", async || {
        let probed = fixture.secrets().patch("a?dryRun=All", &json!({"metadata": {"finalizers": [FINALIZER]}})).await?;
        ensure!(!is_protected(&probed), "it is not");
        Ok(())
    })
    .await?;

    fixture.guard(json!({"profiles": ["heat"]})).await?;
    Heat::create(&fixture, "stalled", "a").await?;
    until("the webhook to be called", async || Ok(called.try_acquire().map(drop)?)).await?;
    Heat::create(&fixture, "heat", "b").await?;
    fixture.held("b", &["Heat/heat"]).await?;
    let ended = env.requests()?.into_iter().find(|made| made.uri.contains("/secrets/a?"));
    ensure!(ended.is_none(), "the hold on b waited for {ended:?}");

    open.close();
    ensure_mentions(&fixture.guard_is("WriteFailed").await?, "cannot hold Secret a: admission changed")?;
    fixture.consumer("stalled", "unprotected", |entry| entry["unprotected"] == json!(["a"])).await?;
    webhooks.delete("strip").await?;
    fixture.held("a", &["Heat/stalled"]).await?;
    fixture.guard_is("Guarding").await.map(drop)
}

async fn a_guard_whose_profile_is_gone_waits_cheaply(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let heat = bare_on_a(&fixture, &fixture.namespace).await?;
    profiles(env).delete(&fixture.namespace).await?;
    fixture.secrets().delete("a").await?;
    fixture.guard_is("ProfileNotFound").await?;
    waits_cheaply(&fixture, 1).await?;
    ensure!(!fixture.secrets().get("a").await?["metadata"]["annotations"][HOLDS].is_null(), "the hold is gone");
    bare_profile(env, &fixture.namespace).await?;
    fixture.released_by(&["a"], heat.objects.delete("heat")).await?;
    expect_gone(&fixture.secrets(), "a").await
}

async fn a_release_that_cannot_be_proven_and_a_status_that_cannot_be_stored_wait_cheaply(env: &TestEnv) -> Result<()> {
    env.expect_forbidden();
    let fixture = Fixture::of(env);
    let heat = bare_on_a(&fixture, &fixture.namespace).await?;
    let rules = withhold(&fixture, "pods", "list").await?;
    heat.patch(&json!({"spec": {"credential": "b"}})).await?;
    heat.report(true).await?;
    fixture.blocked("heat", "a: cannot read pods").await?;
    let rule = json!({"apiGroups": ["*"], "resources": ["credentialguards/status"]});
    let probe = async || fixture.guards().patch("guard/status?dryRun=All", &json!({"status": {"holds": 9}})).await;
    admit_only(&fixture, "no-status", rule, "false", probe).await?;
    Heat::create(&fixture, "late", "").await?.patch(&json!({"spec": {"credential": "b"}})).await?;
    fixture.held("b", &["Heat/heat", "Heat/late"]).await?;
    waits_cheaply(&fixture, 2).await?;
    env.cluster().objects(POLICIES).delete("no-status").await?;
    fixture.released_by(&["a"], set_rules(&fixture, &rules)).await?;
    fixture.guard_is("Guarding").await.map(drop)
}

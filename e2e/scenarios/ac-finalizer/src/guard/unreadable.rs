//! What cannot be seen is unknown for itself alone, and what is seen is only text.

use anyhow::{Context, Result, ensure};
use handover_lab::{Scenario, TestEnv, scenarios};
use serde_json::{Value, json};

use crate::{
    NAME,
    fixture::{
        FINALIZER, Fixture, GUARD, HOLDS, ensure_mentions, expect_event, expect_gone, expect_metric,
        nothing_in_use_is_exposed,
    },
    rights::{set_rules, withhold},
    service::Heat,
};

pub fn scenarios() -> Vec<Scenario> {
    scenarios![nothing_in_use_is_exposed =>
        a_namespace_that_is_forbidden_or_deleted_stops_no_other,
        a_kind_that_cannot_be_listed_stops_no_hold_and_justifies_no_release,
        a_guard_that_cannot_see_its_secrets_says_so,
        names_from_a_consumer_or_a_record_stay_text,
    ]
}

async fn rotate(fixture: &Fixture, heat: &Heat, from: &str, to: &str) -> Result<()> {
    heat.names(to).await?;
    fixture.held(to, &["Heat/heat"]).await?;
    fixture.released_by(&[from], heat.deploy()).await?;
    fixture.proven("heat", to).await?;
    fixture.guard_is("Guarding").await.map(drop)
}

async fn a_namespace_that_is_forbidden_or_deleted_stops_no_other(env: &TestEnv) -> Result<()> {
    env.expect_forbidden();
    let (fixture, other) = (Fixture::of(env), Fixture::disposable(env).await?);
    let controller = fixture.launch().value("namespaces", json!([fixture.namespace, other.namespace])).start().await?;
    Heat::install(env).await?;
    let (heat, other_heat) = (Heat::guarded(&fixture).await?, Heat::guarded(&other).await?);
    let is_reported = async || {
        let there = [("namespace", other.namespace.as_str())];
        expect_metric(env, "handover_ac_guard_failures", &there, |failures| failures == 1.0).await?;
        expect_metric(env, "handover_watch_up", &[("watched_namespace", &other.namespace)], |watches| watches == 0.0)
            .await?;
        for gauge in ["handover_ac_holds", "handover_ac_unprotected_references"] {
            ensure!(controller.metric(gauge, &there).await?.is_none(), "{gauge} claims what cannot be seen");
        }
        expect_metric(env, "handover_ac_guard_failures", &[("namespace", &fixture.namespace)], |count| count == 0.0)
            .await
    };

    let roles = other.objects("rbac.authorization.k8s.io/v1/roles");
    let role = roles.list().await?.pop().context("no Role")?;
    let name = role["metadata"]["name"].as_str().context("no name")?;
    controller.process().kill();
    roles.patch(name, &json!({"rules": []})).await?;
    other_heat.names("b").await?;
    other_heat.deploy().await?;
    controller.restart(env).await?;
    is_reported().await?;
    rotate(&fixture, &heat, "a", "b").await?;
    other.released_by(&["a"], roles.patch(name, &json!({"rules": role["rules"]}))).await?;
    other.proven("heat", "b").await?;

    other.released_by(&["b"], other_heat.objects.delete("heat")).await?;
    let namespaces = env.cluster().objects("v1/namespaces");
    namespaces.delete(&other.namespace).await?;
    expect_gone(&namespaces, &other.namespace).await?;
    controller.restart(env).await?;
    is_reported().await?;
    rotate(&fixture, &heat, "b", "c").await
}

async fn a_kind_that_cannot_be_listed_stops_no_hold_and_justifies_no_release(env: &TestEnv) -> Result<()> {
    env.expect_forbidden();
    let fixture = Fixture::of(env);
    let controller = fixture.launch().start().await?;
    let rules = withhold(&fixture, "cronjobs", "list").await?;
    controller.restart(env).await?;
    fixture.issue(&["a"]).await?;
    fixture.guard(json!({"pods": {"secretSelector": {}}})).await?;
    fixture.run_pod("worker", "a").await?;
    fixture.held("a", &["Pod/worker"]).await?;
    ensure_mentions(&fixture.guard_is("Forbidden").await?, "cannot read cronjobs")?;
    let unprotected = controller.metric("handover_ac_unprotected_references", &[]).await?;
    ensure!(unprotected.is_none(), "a CronJob may name anything, but the gauge says {unprotected:?}");

    fixture.pods().delete("worker").await?;
    fixture.blocked("worker", "a: cannot read cronjobs").await?;
    fixture.released_by(&["a"], set_rules(&fixture, &rules)).await
}

async fn a_guard_that_cannot_see_its_secrets_says_so(env: &TestEnv) -> Result<()> {
    env.expect_forbidden();
    let (fixture, other) = (Fixture::of(env), Fixture::disposable(env).await?);
    let controller = fixture.launch().value("namespaces", json!([fixture.namespace, other.namespace])).start().await?;
    Heat::install(env).await?;
    Heat::guarded(&fixture).await?;
    let rules = withhold(&fixture, "secrets", "list").await?;
    controller.restart(env).await?;
    ensure_mentions(&fixture.guard_is("Forbidden").await?, "cannot read secrets")?;
    let status = fixture.guards().get(GUARD).await?["status"].take();
    ensure!(status["conditions"][0]["status"] == "Unknown", "{status}");
    set_rules(&fixture, &rules).await?;
    fixture.guard_is("Guarding").await.map(drop)
}

async fn names_from_a_consumer_or_a_record_stay_text(env: &TestEnv) -> Result<()> {
    const ODD: &str = "../odd?x\nsecond line\x1b[2J";
    let fixture = Fixture::of(env);
    let (controller, heat) = Heat::on_a(&fixture).await?;
    heat.names(format!("{ODD}{}", "x".repeat(100_000))).await?;
    heat.report(true).await?;
    fixture.blocked("heat", r"Secret ../odd?x\nsecond line").await?;
    let note = expect_event(env, GUARD, "Unprotected").await?;

    let claim = json!({"profile": ODD, "resource": ODD, "group": ODD, "uid": "1", "path": ODD, "generation": 1});
    let hold = json!({
        "kind": ODD, "name": ODD, "guard": GUARD, "finalizer": FINALIZER, "since": "2026-01-01T00:00:00Z",
        "basis": {"claim": claim},
    });
    fixture.run_pod("worker", "c").await?;
    let record = json!({"version": 1, "holds": [hold]}).to_string();
    fixture
        .secrets()
        .patch("c", &json!({"metadata": {"finalizers": [FINALIZER], "annotations": {HOLDS: record}}}))
        .await?;
    fixture.consumer(r"../odd?x\nsecond line\u{1b}[2J", "listed", |entry| entry["held"] == json!(["c"])).await?;

    let status = fixture.guards().get(GUARD).await?["status"].take();
    ensure!(status.to_string().len() < 5000, "the status has {} bytes", status.to_string().len());
    let mut texts = vec![note, controller.process().log()];
    gather(&status, &mut texts);
    for command in [&["holds"][..], &["release", "--all", "--dry-run"]] {
        texts.push(env.cli(NAME, &[command, &["-n", &fixture.namespace]].concat(), "").await?);
        ensure_mentions(&texts[texts.len() - 1], "odd")?;
    }
    let raw = texts.iter().find(|text| text.contains("\nsecond line") || text.contains("\x1b[2J"));
    ensure!(raw.is_none(), "the name is raw in {raw:?}");
    let asked = env.requests()?.into_iter().find(|request| request.uri.contains("odd"));
    ensure!(asked.is_none(), "the name reached a URL: {asked:?}");
    let refusal = env.cli(NAME, &["holds", "-n", "a/b"], "").await.err().context("a bad namespace was accepted")?;
    ensure_mentions(&refusal.to_string(), "not the name of a namespace")
}

fn gather(value: &Value, texts: &mut Vec<String>) {
    match value {
        Value::String(text) => texts.push(text.clone()),
        Value::Array(items) => items.iter().for_each(|item| gather(item, texts)),
        Value::Object(fields) => fields.values().for_each(|field| gather(field, texts)),
        _ => {}
    }
}

//! Switching from Reloader and Wave without editing a workload.

use anyhow::{Context, Result, ensure};
use handover_common::hash::{sha256_fields, sha256_hex};
use handover_lab::{Scenario, TestEnv, scenarios, until};
use serde_json::{Value, json};

use crate::fixture::{App, Fixture, HASH, RECORD, next_second, rule};

pub fn all() -> Vec<Scenario> {
    scenarios![rule =>
        reloaders_and_waves_workloads_roll_as_they_did_and_keep_their_old_stamps,
        a_malformed_annotation_warns_and_harms_nothing_else,
        a_stamp_over_a_password_is_keyed_and_losing_the_key_rolls_nothing,
        reloaders_scope_flags_leave_out_what_they_did,
    ]
}

const AUTO: &str = "reloader.stakater.com/auto";

fn deployment(name: &str) -> App {
    App::bare("Deployment", name)
}

/// Creates or updates a Secret or ConfigMap with one value.
async fn put(fixture: &Fixture, kind: &str, metadata: Value, value: &str) -> Result<()> {
    let field = if kind == "Secret" { "stringData" } else { "data" };
    let object = json!({"apiVersion": "v1", "kind": kind, "metadata": metadata, field: {"value": value}});
    fixture.give_cause(metadata["name"].as_str().unwrap_or_default());
    fixture.env.objects(&format!("v1/{}s", kind.to_lowercase())).apply(&object).await.map(drop)
}

async fn reloaders_and_waves_workloads_roll_as_they_did_and_keep_their_old_stamps(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let marked = |name: &str, mark: &str| json!({"name": name, "annotations": {format!("reloader.stakater.com/{mark}"): "true"}});
    let sources = [
        ("Secret", json!({"name": "db"})),
        ("Secret", json!({"name": "api-eu"})),
        ("Secret", marked("matched", "match")),
        ("Secret", marked("ignored", "ignore")),
        ("ConfigMap", json!({"name": "settings"})),
    ];
    for (kind, metadata) in &sources {
        put(&fixture, kind, metadata.clone(), "one").await?;
    }
    next_second().await?;
    let (old_variable, settings) =
        (json!([{"name": "STAKATER_DB_SECRET", "value": "f0ca847f"}]), json!({"configMap": {"name": "settings"}}));
    let rolling = [
        deployment("auto").mounting("db").annotated(AUTO, "true").container("env", old_variable),
        deployment("config")
            .volume("settings", settings.clone())
            .template_annotated("configmap.reloader.stakater.com/auto", "true"),
        deployment("pattern").annotated("secret.reloader.stakater.com/reload", "api-.*"),
        deployment("search").mounting("matched").mounting("db").annotated("reloader.stakater.com/search", "true"),
        (deployment("wave").volume("settings", settings).annotated("wave.pusher.com/update-on-config-change", "true"))
            .template_annotated("wave.pusher.com/config-hash", "0123"),
    ];
    let staying = [
        deployment("ignoring").mounting("ignored").annotated(AUTO, "true"),
        deployment("excluding")
            .mounting("db")
            .annotated(AUTO, "true")
            .annotated("secrets.exclude.reloader.stakater.com/reload", "db"),
        deployment("unmatched").mounting("db").annotated("reloader.stakater.com/search", "true"),
    ];
    fixture.deploy(rolling.iter().chain(&staying).cloned()).await?;
    fixture.launch().value("reloader", json!({"enabled": true})).start().await?;
    let mut templates = Vec::new();
    for name in rolling.iter().map(App::name) {
        fixture.completes_roll(name, 0).await?;
        templates.push(fixture.get(name).await?["spec"]["template"].take());
    }

    (0..2).for_each(|_| fixture.give_cause("pattern"));
    for (kind, metadata) in &sources {
        put(&fixture, kind, metadata.clone(), "two").await?;
    }
    for (name, mut template) in rolling.iter().map(App::name).zip(templates) {
        fixture.completes_roll(name, 1).await?;
        let now = fixture.get(name).await?["spec"]["template"].take();
        template["metadata"]["annotations"][HASH] = now["metadata"]["annotations"][HASH].clone();
        ensure!(now == template, "more than our stamp changed in {now}");
        fixture.status(name, "StartedAfterChange").await?;
    }
    fixture.stays_at(&staying.each_ref().map(App::name), 0).await?;

    env.say("A Secret that only a pattern names is remembered while it is gone.");
    fixture.secrets().delete("api-eu").await?;
    fixture.catch_up().await?;
    put(&fixture, "Secret", json!({"name": "api-eu"}), "three").await?;
    fixture.completes_roll("pattern", 2).await
}

async fn a_malformed_annotation_warns_and_harms_nothing_else(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let odd =
        App::new("odd", "odd").annotated("secret.reloader.stakater.com/reload", "(unclosed").with("delay", "soon");
    let apps = [odd.with("record", "not JSON"), App::new("web", "web")];
    fixture.open(fixture.launch().value("reloader", json!({"enabled": true})), apps).await?;
    fixture.event("odd", "InvalidAnnotation", "(unclosed").await?;
    fixture.event("odd", "InvalidAnnotation", "delay is \"soon\"").await?;
    for name in ["odd", "web"] {
        fixture.renew(name).await?;
        fixture.completes_roll(name, 1).await?;
    }
    ensure!(env.events("odd", "InvalidAnnotation").await?.len() == 2, "a Warning was repeated");
    ensure!(env.events("web", "InvalidAnnotation").await?.is_empty());
    Ok(())
}

async fn a_stamp_over_a_password_is_keyed_and_losing_the_key_rolls_nothing(env: &TestEnv) -> Result<()> {
    const PASSWORD: &str = "correct-horse";
    let fixture = Fixture::on(env);
    env.register_secret(PASSWORD);
    let set = async |password| put(&fixture, "Secret", json!({"name": "db"}), password).await;
    let annotations = async || {
        let mut workload = fixture.get("web").await?;
        Ok::<_, anyhow::Error>((
            workload["metadata"]["annotations"][RECORD].take(),
            workload["spec"]["template"]["metadata"]["annotations"][HASH].take(),
        ))
    };
    set("first").await?;
    fixture.deploy([deployment("web").mounting("db").annotated(AUTO, "true")]).await?;
    fixture.launch().value("reloader", json!({"enabled": true})).start().await?;
    fixture.state("web", "current").await?;
    set(PASSWORD).await?;
    fixture.completes_roll("web", 1).await?;
    let (record, stamp) = annotations().await?;
    let framed: String = sha256_fields(["value", PASSWORD]).iter().map(|byte| format!("{byte:02x}")).collect();
    for guess in [sha256_hex(PASSWORD), sha256_hex(format!("value={PASSWORD}")), framed] {
        ensure!(!format!("{record}{stamp}").contains(&guess[..16]), "an unkeyed digest is published");
    }

    fixture.secrets().delete(&format!("{}-cert-rotation-key", env.namespace())).await?;
    until("a record under a new key", async || {
        (annotations().await?.0 != record).then_some(()).context("it is the old one")
    })
    .await?;
    fixture.stays_at(&["web"], 1).await?;
    fixture.state("web", "current").await?;

    env.say("The same password in the same Secret now gives another stamp, so the stamp depends on the key.");
    for (password, rolls) in [("second", 2), (PASSWORD, 3)] {
        set(password).await?;
        fixture.completes_roll("web", rolls).await?;
    }
    ensure!(annotations().await?.1 != stamp);
    Ok(())
}

async fn reloaders_scope_flags_leave_out_what_they_did(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let sources = [("Secret", "chosen", "yes"), ("Secret", "unchosen", "no"), ("ConfigMap", "settings", "yes")];
    let write = async |value| {
        for (kind, name, label) in sources {
            put(&fixture, kind, json!({"name": name, "labels": {"reload": label}}), value).await?;
        }
        Ok::<_, anyhow::Error>(())
    };
    write("one").await?;
    let config = deployment("config").volume("settings", json!({"configMap": {"name": "settings"}}));
    let refusing = deployment("refusing").mounting("chosen").annotated("example.test/auto", "false");
    fixture
        .deploy([
            deployment("chosen").mounting("chosen"),
            deployment("unchosen").mounting("unchosen"),
            config,
            refusing,
        ])
        .await?;
    let reloader = json!({
        "enabled": true, "autoReloadAll": true, "ignore": ["configMaps"], "resourceLabelSelector": "reload:yes",
        "rename": {AUTO: "example.test/auto"},
    });
    let launch = fixture.launch().value("reloader", reloader).value("namespaceSelector", json!("followed=yes"));
    let controller = launch.start().await?;
    until("a first reconcile", async || controller.metric("handover_reconciles_total", &[]).await?.context("none yet"))
        .await?;
    ensure!(fixture.metric("workload_state", "chosen", &[]).await?.is_none(), "the namespace is not selected yet");
    env.kubectl(&["label", "namespace", env.namespace(), "followed=yes"], "").await?;

    fixture.state("chosen", "current").await?;
    write("two").await?;
    fixture.completes_roll("chosen", 1).await?;
    fixture.stays_at(&["unchosen", "config", "refusing"], 0).await
}

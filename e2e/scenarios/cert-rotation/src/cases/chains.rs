//! A chain for every annotation.

use anyhow::{Result, ensure};
use handover_lab::{
    Objects, Scenario, TestEnv,
    chain::{self, Chain, Driver, Field},
    scenarios,
};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::fixture::{App, Fixture, HASH, NAME, PREFIX, Pair, RECORD, next_second, rule, server};

const RELOADER_AUTO: &str = "reloader.stakater.com/auto";
const SEARCH: &str = "reloader.stakater.com/search";
const MATCH: &str = "reloader.stakater.com/match";
const WAVE: &str = "wave.pusher.com/update-on-config-change";

pub fn all() -> Vec<Scenario> {
    scenarios![rule => every_annotation_ends_as_on_a_fresh_start]
}

async fn every_annotation_ends_as_on_a_fresh_start(env: &TestEnv) -> Result<()> {
    let chains = [sources(), terms(), foreign()].concat();
    let ours = cert_rotation::WORKLOAD_ANNOTATIONS.map(|key| format!("{PREFIX}{key}"));
    chain::ensure_complete(NAME, &chains, &ours, &[RECORD, HASH, "cert-rotation.handover.dev/restarted-at"])?;

    let fixture = Fixture::on(env);
    for name in ["tls-a", "tls-b"] {
        fixture.renew(name).await?;
    }
    let metadata = json!({"name": "plain", "annotations": {MATCH: "true"}});
    fixture.secrets().create(&json!({"metadata": metadata, "stringData": {"a": "b"}})).await?;
    for name in ["bundle", "settings"] {
        env.objects("v1/configmaps").create(&json!({"metadata": {"name": name}, "data": {"a": "b"}})).await?;
    }
    server::run_in_pods(env);
    fixture.launch().value("reloader", json!({"enabled": true})).start().await?;
    next_second().await?;
    chain::run(&fixture, &chains).await
}

fn chain(app: App, field: Field) -> Chain {
    Chain::new(&app.0, [field])
}

/// A workload whose sources never change.
fn calm() -> App {
    let map = |name: &str| json!({"configMap": {"name": name}});
    (App::bare("Deployment", "$").mounting("tls-a").mounting("tls-b").mounting("plain"))
        .volume("bundle", map("bundle"))
        .volume("settings", map("settings"))
        .container("ports", json!([{"name": "https", "containerPort": server::PORT}]))
}

fn sources() -> Vec<Chain> {
    let auto = || calm().with("auto", "true");
    let list = |key, set, change| Field::annotation(key, set, change).broken("no/name", "is not the name");
    let on = Field::annotation("cert-rotation.handover.dev/auto", "true", "false");
    let port = Field::annotation("cert-rotation.handover.dev/tls-port", "8443", "https");
    let host = Field::annotation("cert-rotation.handover.dev/tls-server-name", "a.example.test", "b.example.test");
    let strategy = Field::annotation("cert-rotation.handover.dev/strategy", "template", "Template");
    vec![
        chain(calm(), on.broken("perhaps", "perhaps")),
        chain(calm(), list("cert-rotation.handover.dev/secrets", "plain", "tls-a, plain")),
        chain(calm(), list("cert-rotation.handover.dev/configmaps", "bundle", "settings")),
        chain(auto(), list("cert-rotation.handover.dev/exclude", "tls-a", "tls-b")),
        chain(auto(), list("cert-rotation.handover.dev/unchecked", "tls-a", "tls-b")),
        chain(auto(), port.broken("70000", "write a port")).alike(),
        chain(auto().with("tls-port", "8443"), host.broken("no host", "write a host name")).unseen(),
        chain(auto(), strategy.broken("restart", "write template")).unseen(),
        // A request rolls only pods that are in doubt.
        chain(auto(), Field::annotation("cert-rotation.handover.dev/roll", "1", "2").odd("é".repeat(999))).unseen(),
    ]
}

/// The terms show only while a roll is owed, so each of these workloads has one that waits.
fn terms() -> Vec<Chain> {
    let delayed = || App::new("$", "$").with("delay", "24h");
    let paused = || App::new("$", "$").with("paused", "true");
    let hour = |ahead| (Timestamp::now() + SignedDuration::from_hours(ahead)).strftime("%H:00").to_string();
    let span = |key| Field::annotation(key, "24h", "48h").broken("soon", "soon");
    let closed = format!("{}-{} UTC", hour(6), hour(7));
    let window = Field::annotation("cert-rotation.handover.dev/window", &closed, "00:00-24:00 UTC");
    let pause = Field::annotation("cert-rotation.handover.dev/paused", "true", "false");
    vec![
        chain(delayed(), pause.broken("perhaps", "perhaps")),
        chain(delayed(), window.broken("at night", "HH:MM")),
        chain(paused(), span("cert-rotation.handover.dev/delay")),
        chain(paused().annotated(RELOADER_AUTO, "true"), span("deployment.reloader.stakater.com/pause-period")),
        chain(delayed().with("tls-port", "8443"), span("cert-rotation.handover.dev/reload-timeout")).alike(),
    ]
}

/// Reloader's and Wave's.
fn foreign() -> Vec<Chain> {
    let switch = |key| Field::annotation(key, "true", "false");
    let auto = |key| chain(calm(), switch(key).broken("yes", "treats as false"));
    let reload =
        |key, set, change| chain(calm(), Field::annotation(key, set, change).broken("(", "is not a valid pattern"));
    let except = |key, set, change| {
        chain(calm().annotated(RELOADER_AUTO, "true"), Field::annotation(key, set, change).odd("no/name"))
    };
    let extra = |key, set, change| {
        let field = Field::annotation(key, set, change).broken("elsewhere/name", "is not the name");
        chain(App::bare("Deployment", "$").mounting("tls-a").annotated(WAVE, "true"), field)
    };
    let secret = |annotations| json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "$", "annotations": annotations}});
    let strategy = Field::annotation("reloader.stakater.com/rollout-strategy", "restart", "rollout").odd("other");
    vec![
        auto(RELOADER_AUTO),
        auto("secret.reloader.stakater.com/auto"),
        auto("configmap.reloader.stakater.com/auto"),
        reload("secret.reloader.stakater.com/reload", "plain", "tls-.*"),
        reload("configmap.reloader.stakater.com/reload", "bun.*", "settings"),
        except("secrets.exclude.reloader.stakater.com/reload", "plain", "tls-a"),
        except("configmaps.exclude.reloader.stakater.com/reload", "bundle", "settings"),
        chain(calm(), switch(SEARCH).odd("yes")),
        chain(calm().annotated(RELOADER_AUTO, "true"), strategy).unseen(),
        Chain::new(&secret(json!({})), [switch(MATCH).odd("yes")]),
        Chain::new(&secret(json!({MATCH: "true"})), [switch("reloader.stakater.com/ignore").odd("yes")]),
        chain(calm(), switch(WAVE).odd("yes")),
        extra("wave.pusher.com/extra-secrets", "plain", "tls-b"),
        extra("wave.pusher.com/extra-configmaps", "bundle", "settings"),
    ]
}

impl Driver for Fixture {
    fn collection(&self, kind: &str, _: &str) -> Objects {
        if kind == "Secret" { self.secrets() } else { self.env.objects("apps/v1/deployments") }
    }

    async fn create(&self, name: &str, object: &Value) -> Result<()> {
        let mut app = App(object.clone());
        let is_owed = object["spec"]["template"]["spec"]["volumes"][0]["name"] == name;
        if object["kind"] == "Secret" {
            // By another field manager than the chain's, whose writes would otherwise date the data.
            self.secrets().create(&Pair::new()?.secret(name)).await?;
            self.secrets().apply(object).await?;
            app = App::bare("Deployment", name).mounting(name).annotated(SEARCH, "true");
        } else if is_owed {
            self.renew(name).await?;
        }
        self.expect(&app);
        self.env.objects(&app.resource()).apply(&app.0).await?;
        if is_owed {
            self.rolled_out(name).await?;
            self.state(name, "current").await?;
            self.renew(name).await?;
            self.state(name, "waiting").await?;
        }
        Ok(())
    }

    async fn observe(&self, _: &str, name: &str) -> Result<Value> {
        let workload = self.get(name).await?;
        ensure!(workload["status"]["readyReplicas"] == 1, "its pod is not ready");
        ensure!(workload["spec"]["template"]["metadata"]["annotations"].is_null(), "an annotation rolled it");
        let record = workload["metadata"]["annotations"][RECORD].as_str().unwrap_or("{}");
        let record: Value = serde_json::from_str(record)?;
        let sources = record["sources"].as_array().into_iter().flatten();
        let second = |field: &str| record["pending"][field].as_str()?.parse().ok().map(Timestamp::as_second);
        let (metrics, series) = (self.controller()?.get("/metrics").await?, format!("workload=\"{name}\""));
        let is_its_state = |line: &&str| line.contains("workload_state{") && line.contains(&series);
        Ok(json!({
            "state": metrics.lines().find(is_its_state),
            "sources": Vec::from_iter(sources.map(|history| [&history["source"], &history["scope"]])),
            "hours to wait": second("until").zip(second("since")).map(|(until, since)| (until - since) / 3600),
        }))
    }

    async fn reported_errors(&self, _: &str, name: &str) -> Result<String> {
        Ok(self.env.events(name, "InvalidAnnotation").await?.join("\n"))
    }

    async fn catch_up(&self) -> Result<()> {
        Self::catch_up(self).await
    }
}

//! Knowing which pods still run on the old certificate.

use anyhow::{Context, Result, ensure};
use handover_lab::{Scenario, TestEnv, kubelet::Behaviour, scenarios, until};
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::fixture::{App, Fixture, HASH, Pair, in_days, next_second, rule};

pub fn all() -> Vec<Scenario> {
    let mut all = scenarios![rule =>
        pods_that_a_rollout_keeps_are_reported_and_never_deleted,
        a_workload_is_rolling_until_its_slow_pods_are_up_and_its_last_old_pod_is_gone,
        adopted_pods_of_doubtful_age_are_reported_and_rolled_only_on_request,
        restoring_the_old_certificate_ends_a_stuck_rollout,
        pods_that_still_mount_another_secret_are_not_current,
    ];
    let argo = scenarios![rule => argo_rollouts_are_followed_once_their_crd_arrives];
    all.extend(argo.into_iter().map(Scenario::alone));
    all
}

async fn pods_that_a_rollout_keeps_are_reported_and_never_deleted(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let old = Pair::until(in_days(5))?;
    fixture.write("tls", &old).await?;
    let set = |name, strategy| {
        App::of_kind("StatefulSet", name, "tls").spec("replicas", json!(2)).spec("updateStrategy", strategy)
    };
    fixture
        .deploy([
            App::of_kind("DaemonSet", "on-delete", "tls").spec("updateStrategy", json!({"type": "OnDelete"})),
            set("partition", json!({"type": "RollingUpdate", "rollingUpdate": {"partition": 1}})),
            App::new("paused", "tls"),
            App::new("stalled", "tls"),
        ])
        .await?;
    fixture.patch("paused", json!({"spec": {"paused": true}})).await?;
    fixture.patch("stalled", json!({"spec": {"progressDeadlineSeconds": 2}})).await?;
    fixture.keep_unready(&["stalled"]);
    fixture.launch().start().await?;
    let cases =
        [("on-delete", "OnDelete"), ("partition", "Partition"), ("paused", "RolloutPaused"), ("stalled", "Stalled")];
    for (name, _) in cases {
        fixture.state(name, "current").await?;
    }

    let new = fixture.renew("tls").await?;
    for (name, reason) in cases {
        fixture.stamped(name, &new).await?;
        fixture.event(name, "PodsStale", reason).await?;
        let row = fixture.status(name, reason).await?;
        let source =
            json!({"source": "secret/tls", "storedExpiry": new.expires, "inUseExpiry": old.expires, "rejected": null});
        ensure!(row["state"] == "stale" && row["sources"] == json!([source]), "{row}");
        for (metric, pair) in [("in_use_expiry_timestamp_seconds", &old), ("stored_expiry_timestamp_seconds", &new)] {
            ensure!(
                fixture.metric(metric, name, &[]).await? == Some(pair.expires.as_second() as f64),
                "{metric} of {name}"
            );
        }
    }
    ensure!(fixture.metric("old_pods", "on-delete", &[]).await? == Some(1.0));
    ensure!(fixture.get("paused").await?["spec"]["paused"] == true);

    env.say("Their owners let the pods go.");
    env.kubectl(&["delete", "--wait=false", "pods", "--selector=app=on-delete"], "").await?;
    fixture.patch("partition", json!({"spec": {"updateStrategy": {"rollingUpdate": {"partition": 0}}}})).await?;
    fixture.patch("paused", json!({"spec": {"paused": false}})).await?;
    fixture.keep_unready(&[]);
    for (name, _) in cases {
        fixture.completes_roll(name, 1).await?;
        ensure!(
            fixture.metric("in_use_expiry_timestamp_seconds", name, &[]).await? == Some(new.expires.as_second() as f64)
        );
    }
    Ok(())
}

async fn a_workload_is_rolling_until_its_slow_pods_are_up_and_its_last_old_pod_is_gone(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    fixture.open(fixture.launch(), [App::new("web", "web")]).await?;
    let kubelet = &env.cluster().kubelet;
    kubelet.behave(env.namespace(), |pod| {
        match (pod.name_any().starts_with("web"), pod.annotations().contains_key(HASH)) {
            (false, _) => Behaviour::Ready,
            (true, false) => Behaviour::Lingering,
            (true, true) => Behaviour::Slow(std::time::Duration::from_secs(2)),
        }
    });
    fixture.renew("web").await?;
    until("the old pod to be terminating", async || {
        fixture
            .pods("web")
            .await?
            .into_iter()
            .find(|pod| pod["metadata"]["deletionTimestamp"].is_string())
            .context("it is not")
    })
    .await?;
    fixture.catch_up().await?;
    let row = fixture.status("web", "Rollout").await?;
    ensure!(row["pods"] == 2 && row["oldPods"] == 1, "{row}");
    fixture.state("web", "rolling").await?;
    fixture.keep_unready(&[]);
    fixture.completes_roll("web", 1).await
}

async fn adopted_pods_of_doubtful_age_are_reported_and_rolled_only_on_request(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let cases =
        [("doubtful", "StartedBeforeLastWrite", "PodsUnknown"), ("outdated", "PredatesCertificate", "PodsStale")];
    for (name, ..) in cases {
        fixture.renew(name).await?;
        fixture.deploy([App::new(name, name)]).await?;
    }
    next_second().await?;
    fixture.renew("doubtful").await?;
    fixture.write("outdated", &Pair::valid(Timestamp::now(), in_days(90))?).await?;
    fixture.launch().start().await?;
    for (name, reason, event) in cases {
        fixture.event(name, event, reason).await?;
        ensure!(fixture.status(name, reason).await?["sources"][0]["inUseExpiry"].is_null(), "it claims to know");
    }
    fixture.stays_at(&["doubtful", "outdated"], 0).await?;

    for (name, ..) in cases {
        fixture.annotate(name, "roll", Some("1")).await?;
        fixture.completes_roll(name, 1).await?;
        fixture.annotate(name, "roll", Some("2")).await?;
    }
    fixture.stays_at(&["doubtful", "outdated"], 1).await
}

async fn restoring_the_old_certificate_ends_a_stuck_rollout(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let working = fixture.renew("tls").await?;
    fixture.deploy([App::new("web", "tls").spec("replicas", json!(3))]).await?;
    fixture.launch().start().await?;
    fixture.state("web", "current").await?;
    let fatal = Pair::new()?;
    let hash = fatal.hash();
    env.cluster().kubelet.behave(env.namespace(), move |pod| {
        if pod.annotations().get(HASH) == Some(&hash) { Behaviour::Stuck } else { Behaviour::Ready }
    });
    fixture.write("tls", &fatal).await?;
    until("the stuck pod", async || (fixture.pods("web").await?.len() == 4).then_some(()).context("none yet")).await?;
    fixture.write("tls", &working).await?;
    fixture.completes_roll("web", 2).await
}

async fn pods_that_still_mount_another_secret_are_not_current(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    fixture.renew("next").await?;
    let app = App::of_kind("StatefulSet", "web", "web").spec("updateStrategy", json!({"type": "OnDelete"}));
    fixture.open(fixture.launch(), [app]).await?;
    let volumes = json!([{"name": "web", "secret": {"secretName": "next"}}]);
    fixture.patch("web", json!({"spec": {"template": {"spec": {"volumes": volumes}}}})).await?;
    fixture.state("web", "OnDelete").await?;
    ensure!(fixture.status("web", "OnDelete").await?["sources"][0]["inUseExpiry"].is_null(), "it claims to know");
    env.kubectl(&["delete", "--wait=false", "pod", "web-0"], "").await?;
    fixture.completes_roll("web", 1).await
}

/// Argo's controller does not run here. This CRD has the shape that we read, and the script plays the controller.
fn rollout_crd() -> Value {
    let version = json!({
        "name": "v1alpha1", "served": true, "storage": true, "subresources": {"status": {}},
        "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}},
    });
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": "rollouts.argoproj.io"},
        "spec": {
            "group": "argoproj.io", "scope": "Namespaced", "versions": [version],
            "names": {"kind": "Rollout", "plural": "rollouts"},
        },
    })
}

/// Gives a Rollout one new pod in place of any it has, and reports on it as Argo would.
async fn play_argo(fixture: &Fixture, name: &str, hash: &str, phase: &str) -> Result<()> {
    let (env, rollout) = (&fixture.env, fixture.get(name).await?);
    let (sets, mut template) = (env.objects("apps/v1/replicasets"), rollout["spec"]["template"].clone());
    env.kubectl(&["delete", "--wait=false", "replicasets", "--selector", &format!("app={name}")], "").await?;
    template["metadata"]["labels"]["rollouts-pod-template-hash"] = hash.into();
    let labels = &template["metadata"]["labels"];
    let metadata = json!({"name": format!("{name}-{hash}"), "labels": labels});
    sets.create(&json!({"metadata": metadata, "spec": {"selector": {"matchLabels": labels}, "template": template}}))
        .await?;
    fixture.state(name, "current").await?;
    until("its pod", async || {
        fixture.pods(name).await?.into_iter().find(|pod| pod["metadata"]["labels"] == *labels).context("none yet")
    })
    .await?;
    let generation = fixture.get(name).await?["metadata"]["generation"].to_string();
    let status = json!({"observedGeneration": generation, "replicas": 1, "updatedReplicas": 1, "phase": phase});
    env.objects("argoproj.io/v1alpha1/rollouts")
        .patch(&format!("{name}/status"), &json!({"status": status}))
        .await
        .map(drop)
}

async fn argo_rollouts_are_followed_once_their_crd_arrives(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let rollouts = env.objects("argoproj.io/v1alpha1/rollouts");
    let everywhere = fixture.launch().cluster_wide().start().await?;
    fixture.renew("tls").await?;
    next_second().await?;
    env.cluster().install_crd(&rollout_crd()).await?;
    let rollout = |name| App::of_kind("Rollout", name, "tls");
    for app in [
        rollout("plain"),
        rollout("canary").with("strategy", "restart"),
        rollout("odd").spec("replicas", json!("many")),
    ] {
        fixture.expect(&app);
        rollouts.create(&app.0).await?;
    }
    fixture.event("odd", "InvalidAnnotation", "shape").await?;
    play_argo(&fixture, "plain", "v1", "Healthy").await?;
    play_argo(&fixture, "canary", "v1", "Paused").await?;

    let pair = fixture.renew("tls").await?;
    fixture.stamped("plain", &pair).await?;
    fixture.event("canary", "CertRotated", "secret/tls").await?;
    let restart_at: Timestamp = serde_json::from_value(fixture.get("canary").await?["spec"]["restartAt"].take())?;
    let created: Timestamp =
        serde_json::from_value(fixture.pods("canary").await?[0]["metadata"]["creationTimestamp"].clone())?;
    ensure!(created < restart_at, "Argo would keep the old pod");
    fixture.has_rolled("canary", 0).await?;
    for name in ["plain", "canary"] {
        fixture.state(name, "rolling").await?;
        play_argo(&fixture, name, "v2", "Healthy").await?;
        fixture.status(name, "StartedAfterChange").await?;
    }

    env.say("With Roles alone they are found too. When the CRD goes, the controller stays ready.");
    everywhere.process().kill();
    let confined = fixture.launch().start().await?;
    fixture.state("plain", "current").await?;
    env.kubectl(&["delete", "--wait=false", "crd", "rollouts.argoproj.io"], "").await?;
    until("their series to go", async || {
        fixture.metric("workload_state", "plain", &[]).await?.is_none().then_some(()).context("they stay")
    })
    .await?;
    fixture.catch_up().await?;
    confined.ready().await
}

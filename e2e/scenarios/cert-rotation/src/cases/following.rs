//! Knowing which pods still run on the old certificate.

use anyhow::{Context, Result, ensure};
use handover_lab::{Scenario, Stage, kubelet::Behaviour, scenarios, until};
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::scene::{App, HASH, Pair, Scene, in_days, next_second, rule};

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

async fn pods_that_a_rollout_keeps_are_reported_and_never_deleted(stage: &Stage) -> Result<()> {
    let scene = Scene::on(stage);
    let old = Pair::until(in_days(5))?;
    scene.write("tls", &old).await?;
    let set = |name, strategy| {
        App::of_kind("StatefulSet", name, "tls").spec("replicas", json!(2)).spec("updateStrategy", strategy)
    };
    scene
        .deploy([
            App::of_kind("DaemonSet", "on-delete", "tls").spec("updateStrategy", json!({"type": "OnDelete"})),
            set("partition", json!({"type": "RollingUpdate", "rollingUpdate": {"partition": 1}})),
            App::new("paused", "tls"),
            App::new("stalled", "tls"),
        ])
        .await?;
    scene.patch("paused", json!({"spec": {"paused": true}})).await?;
    scene.patch("stalled", json!({"spec": {"progressDeadlineSeconds": 2}})).await?;
    scene.jam(&["stalled"]);
    scene.launch().start().await?;
    let cases =
        [("on-delete", "OnDelete"), ("partition", "Partition"), ("paused", "RolloutPaused"), ("stalled", "Stalled")];
    for (name, _) in cases {
        scene.state(name, "current").await?;
    }

    let new = scene.renew("tls").await?;
    for (name, reason) in cases {
        scene.stamped(name, &new).await?;
        scene.event(name, "PodsStale", reason).await?;
        let row = scene.status(name, reason).await?;
        let source =
            json!({"source": "secret/tls", "storedExpiry": new.expires, "inUseExpiry": old.expires, "rejected": null});
        ensure!(row["state"] == "stale" && row["sources"] == json!([source]), "{row}");
        for (metric, pair) in [("in_use_expiry_timestamp_seconds", &old), ("stored_expiry_timestamp_seconds", &new)] {
            ensure!(
                scene.metric(metric, name, &[]).await? == Some(pair.expires.as_second() as f64),
                "{metric} of {name}"
            );
        }
    }
    ensure!(scene.metric("old_pods", "on-delete", &[]).await? == Some(1.0));
    ensure!(scene.get("paused").await?["spec"]["paused"] == true);

    stage.say("Their owners let the pods go.");
    stage.kubectl(&["delete", "--wait=false", "pods", "--selector=app=on-delete"], "").await?;
    scene.patch("partition", json!({"spec": {"updateStrategy": {"rollingUpdate": {"partition": 0}}}})).await?;
    scene.patch("paused", json!({"spec": {"paused": false}})).await?;
    scene.jam(&[]);
    for (name, _) in cases {
        scene.lands(name, 1).await?;
        ensure!(
            scene.metric("in_use_expiry_timestamp_seconds", name, &[]).await? == Some(new.expires.as_second() as f64)
        );
    }
    Ok(())
}

async fn a_workload_is_rolling_until_its_slow_pods_are_up_and_its_last_old_pod_is_gone(stage: &Stage) -> Result<()> {
    let scene = Scene::on(stage);
    scene.open(scene.launch(), [App::new("web", "web")]).await?;
    let kubelet = &stage.cluster().kubelet;
    kubelet.behave(stage.namespace(), |pod| {
        match (pod.name_any().starts_with("web"), pod.annotations().contains_key(HASH)) {
            (false, _) => Behaviour::Ready,
            (true, false) => Behaviour::Lingering,
            (true, true) => Behaviour::Slow(std::time::Duration::from_secs(2)),
        }
    });
    scene.renew("web").await?;
    until("the old pod to be terminating", async || {
        scene
            .pods("web")
            .await?
            .into_iter()
            .find(|pod| pod["metadata"]["deletionTimestamp"].is_string())
            .context("it is not")
    })
    .await?;
    scene.catch_up().await?;
    let row = scene.status("web", "Rollout").await?;
    ensure!(row["pods"] == 2 && row["oldPods"] == 1, "{row}");
    scene.state("web", "rolling").await?;
    scene.jam(&[]);
    scene.lands("web", 1).await
}

async fn adopted_pods_of_doubtful_age_are_reported_and_rolled_only_on_request(stage: &Stage) -> Result<()> {
    let scene = Scene::on(stage);
    let cases =
        [("doubtful", "StartedBeforeLastWrite", "PodsUnknown"), ("outdated", "PredatesCertificate", "PodsStale")];
    for (name, ..) in cases {
        scene.renew(name).await?;
        scene.deploy([App::new(name, name)]).await?;
    }
    next_second().await?;
    scene.renew("doubtful").await?;
    scene.write("outdated", &Pair::valid(Timestamp::now(), in_days(90))?).await?;
    scene.launch().start().await?;
    for (name, reason, event) in cases {
        scene.event(name, event, reason).await?;
        ensure!(scene.status(name, reason).await?["sources"][0]["inUseExpiry"].is_null(), "it claims to know");
    }
    scene.stays_at(&["doubtful", "outdated"], 0).await?;

    for (name, ..) in cases {
        scene.annotate(name, "roll", Some("1")).await?;
        scene.lands(name, 1).await?;
        scene.annotate(name, "roll", Some("2")).await?;
    }
    scene.stays_at(&["doubtful", "outdated"], 1).await
}

async fn restoring_the_old_certificate_ends_a_stuck_rollout(stage: &Stage) -> Result<()> {
    let scene = Scene::on(stage);
    let working = scene.renew("tls").await?;
    scene.deploy([App::new("web", "tls").spec("replicas", json!(3))]).await?;
    scene.launch().start().await?;
    scene.state("web", "current").await?;
    let fatal = Pair::new()?;
    let hash = fatal.hash();
    stage.cluster().kubelet.behave(stage.namespace(), move |pod| {
        if pod.annotations().get(HASH) == Some(&hash) { Behaviour::Stuck } else { Behaviour::Ready }
    });
    scene.write("tls", &fatal).await?;
    until("the stuck pod", async || (scene.pods("web").await?.len() == 4).then_some(()).context("none yet")).await?;
    scene.write("tls", &working).await?;
    scene.lands("web", 2).await
}

async fn pods_that_still_mount_another_secret_are_not_current(stage: &Stage) -> Result<()> {
    let scene = Scene::on(stage);
    scene.renew("next").await?;
    let app = App::of_kind("StatefulSet", "web", "web").spec("updateStrategy", json!({"type": "OnDelete"}));
    scene.open(scene.launch(), [app]).await?;
    let volumes = json!([{"name": "web", "secret": {"secretName": "next"}}]);
    scene.patch("web", json!({"spec": {"template": {"spec": {"volumes": volumes}}}})).await?;
    scene.state("web", "OnDelete").await?;
    ensure!(scene.status("web", "OnDelete").await?["sources"][0]["inUseExpiry"].is_null(), "it claims to know");
    stage.kubectl(&["delete", "--wait=false", "pod", "web-0"], "").await?;
    scene.lands("web", 1).await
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
async fn play_argo(scene: &Scene, name: &str, hash: &str, phase: &str) -> Result<()> {
    let (stage, rollout) = (&scene.stage, scene.get(name).await?);
    let (sets, mut template) = (stage.objects("apps/v1/replicasets"), rollout["spec"]["template"].clone());
    stage.kubectl(&["delete", "--wait=false", "replicasets", "--selector", &format!("app={name}")], "").await?;
    template["metadata"]["labels"]["rollouts-pod-template-hash"] = hash.into();
    let labels = &template["metadata"]["labels"];
    let metadata = json!({"name": format!("{name}-{hash}"), "labels": labels});
    sets.create(&json!({"metadata": metadata, "spec": {"selector": {"matchLabels": labels}, "template": template}}))
        .await?;
    scene.state(name, "current").await?;
    until("its pod", async || {
        scene.pods(name).await?.into_iter().find(|pod| pod["metadata"]["labels"] == *labels).context("none yet")
    })
    .await?;
    let generation = scene.get(name).await?["metadata"]["generation"].to_string();
    let status = json!({"observedGeneration": generation, "replicas": 1, "updatedReplicas": 1, "phase": phase});
    stage
        .objects("argoproj.io/v1alpha1/rollouts")
        .patch(&format!("{name}/status"), &json!({"status": status}))
        .await
        .map(drop)
}

async fn argo_rollouts_are_followed_once_their_crd_arrives(stage: &Stage) -> Result<()> {
    let scene = Scene::on(stage);
    let rollouts = stage.objects("argoproj.io/v1alpha1/rollouts");
    let everywhere = scene.launch().cluster_wide().start().await?;
    scene.renew("tls").await?;
    next_second().await?;
    stage.cluster().install_crd(&rollout_crd()).await?;
    let rollout = |name| App::of_kind("Rollout", name, "tls");
    for app in [
        rollout("plain"),
        rollout("canary").with("strategy", "restart"),
        rollout("odd").spec("replicas", json!("many")),
    ] {
        scene.expect(&app);
        rollouts.create(&app.0).await?;
    }
    scene.event("odd", "InvalidAnnotation", "shape").await?;
    play_argo(&scene, "plain", "v1", "Healthy").await?;
    play_argo(&scene, "canary", "v1", "Paused").await?;

    let pair = scene.renew("tls").await?;
    scene.stamped("plain", &pair).await?;
    scene.event("canary", "CertRotated", "secret/tls").await?;
    let restart_at: Timestamp = serde_json::from_value(scene.get("canary").await?["spec"]["restartAt"].take())?;
    let created: Timestamp =
        serde_json::from_value(scene.pods("canary").await?[0]["metadata"]["creationTimestamp"].clone())?;
    ensure!(created < restart_at, "Argo would keep the old pod");
    scene.has_rolled("canary", 0).await?;
    for name in ["plain", "canary"] {
        scene.state(name, "rolling").await?;
        play_argo(&scene, name, "v2", "Healthy").await?;
        scene.status(name, "StartedAfterChange").await?;
    }

    stage.say("With Roles alone they are found too. When the CRD goes, the controller stays ready.");
    everywhere.process().kill();
    let confined = scene.launch().start().await?;
    scene.state("plain", "current").await?;
    stage.kubectl(&["delete", "--wait=false", "crd", "rollouts.argoproj.io"], "").await?;
    until("their series to go", async || {
        scene.metric("workload_state", "plain", &[]).await?.is_none().then_some(()).context("they stay")
    })
    .await?;
    scene.catch_up().await?;
    confined.ready().await
}

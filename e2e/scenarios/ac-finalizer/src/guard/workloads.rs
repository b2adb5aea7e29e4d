//! Plain pods, and the workloads that make them.

use anyhow::{Result, ensure};
use handover_lab::{Scenario, TestEnv, kubelet::Behaviour, scenarios};
use serde_json::{Value, json};

use crate::fixture::{Fixture, finalizers, nothing_in_use_is_exposed, pod_spec, workload};

pub fn scenarios() -> Vec<Scenario> {
    scenarios![nothing_in_use_is_exposed =>
        every_kind_of_workload_holds_even_with_no_pods,
        a_deployment_holds_its_old_secret_until_the_new_pods_are_ready,
    ]
}

async fn guarded(env: &TestEnv) -> Result<Fixture> {
    let fixture = Fixture::of(env);
    fixture.launch().start().await?;
    fixture.issue(&["a", "b"]).await?;
    fixture.guard(json!({"pods": {"secretSelector": {"matchLabels": {"application-credentials": "true"}}}})).await?;
    Ok(fixture)
}

async fn every_kind_of_workload_holds_even_with_no_pods(env: &TestEnv) -> Result<()> {
    let fixture = guarded(env).await?;
    fixture.secrets().create(&json!({"metadata": {"name": "unselected"}})).await?;
    fixture.run_pod("other", "unselected").await?;
    fixture.run_pod("bare", "a").await?;
    for kind in ["Deployment", "StatefulSet", "ReplicaSet"] {
        let mut idle = workload(kind, &kind.to_lowercase(), Some("a"));
        idle["spec"]["replicas"] = json!(0);
        fixture.objects(&format!("apps/v1/{}s", kind.to_lowercase())).apply(&idle).await?;
    }
    fixture.objects("apps/v1/daemonsets").apply(&workload("DaemonSet", "daemonset", Some("a"))).await?;
    let mut legacy = workload("ReplicationController", "replicationcontroller", Some("a"));
    (legacy["apiVersion"], legacy["spec"]["selector"]) = (json!("v1"), Value::Null);
    fixture.objects("v1/replicationcontrollers").create(&legacy).await?;
    let mut job = json!({"suspend": true, "template": {"spec": pod_spec(Some("a"))}});
    job["template"]["spec"]["restartPolicy"] = json!("Never");
    fixture.objects("batch/v1/jobs").create(&json!({"metadata": {"name": "job"}, "spec": job})).await?;
    let cron = json!({"schedule": "@yearly", "suspend": true, "jobTemplate": {"spec": job}});
    fixture.objects("batch/v1/cronjobs").create(&json!({"metadata": {"name": "cronjob"}, "spec": cron})).await?;

    let kinds = ["CronJob", "DaemonSet", "Deployment", "Job", "ReplicaSet", "ReplicationController", "StatefulSet"];
    let workloads = kinds.map(|kind| format!("{kind}/{}", kind.to_lowercase()));
    let holders: Vec<&str> = workloads.iter().map(String::as_str).collect();
    fixture.held("a", &[&holders[..], &["Pod/bare"]].concat()).await?;
    ensure!(
        finalizers(&fixture.secrets().get("unselected").await?).is_empty(),
        "a Secret outside the selector is held"
    );

    env.kubectl(&[&["delete", "--wait=false"], &holders[..]].concat(), "").await?;
    fixture.held("a", &["Pod/bare"]).await?;
    fixture.released_by(&["a"], fixture.pods().patch("bare/status", &json!({"status": {"phase": "Succeeded"}}))).await
}

async fn a_deployment_holds_its_old_secret_until_the_new_pods_are_ready(env: &TestEnv) -> Result<()> {
    let fixture = guarded(env).await?;
    let deploy = async |secret, strategy| {
        let mut deployment = workload("Deployment", "csi", Some(secret));
        deployment["spec"]["strategy"] = strategy;
        fixture.deployments().apply(&deployment).await
    };
    deploy("a", json!({"type": "Recreate"})).await?;
    fixture.held("a", &["Deployment/csi"]).await?;
    fixture.proven("csi", "a").await?;

    fixture.pods_behave(Behaviour::Lingering);
    deploy("b", json!({"type": "Recreate"})).await?;
    fixture.held("b", &["Deployment/csi"]).await?;
    fixture.blocked("csi", "a: Pod/csi-").await?;

    env.say("The old pod is gone and the new one is stuck, so a rollback may yet need the old Secret.");
    fixture.pods_behave(Behaviour::Stuck);
    fixture.blocked("csi", "a: its rollout is not finished").await?;
    fixture.proven("csi", "a").await?;
    fixture.released_by(&["a"], fixture.let_pods_go()).await?;
    fixture.proven("csi", "b").await
}

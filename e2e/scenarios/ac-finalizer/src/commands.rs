//! `holds` and `release` where the manual runs them: in the controller's pod, and for a namespace that is deleted.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use handover_lab::{
    Launch, Scenario, TestEnv, chart, manual, output, scenarios, until,
    workspace::{self, Profile},
};
use serde_json::{Value, json};

use crate::{
    NAME,
    cloud::{Cloud, RESOURCE, TARGET, nothing_in_use_is_revoked},
    fixture::{API, Fixture, ensure_mentions, expect, expect_gone, finalizers, is_protected, items, text, workload},
};

const REVOKE: &str = "credentials.handover.dev/revoke";

pub fn scenarios() -> Vec<Scenario> {
    let alone = scenarios![nothing_in_use_is_revoked => release_works_in_the_pod_of_a_cluster_wide_controller];
    let shared = scenarios![nothing_in_use_is_revoked =>
        release_works_in_the_pod_of_a_controller_with_listed_namespaces,
        the_manuals_steps_revoke_before_a_listed_namespace_is_deleted,
        the_manuals_steps_end_the_deletion_of_a_listed_namespace,
    ];
    alone.into_iter().map(Scenario::alone).chain(shared).collect()
}

async fn release_works_in_the_pod_of_a_cluster_wide_controller(env: &TestEnv) -> Result<()> {
    release_in_the_pod(&Fixture::disposable(env).await?, Fixture::of(env).launch().cluster_wide()).await
}

async fn release_works_in_the_pod_of_a_controller_with_listed_namespaces(env: &TestEnv) -> Result<()> {
    let (home, other) = (Fixture::of(env), Fixture::disposable(env).await?);
    release_in_the_pod(&other, home.launch().value("namespaces", json!([home.namespace, other.namespace]))).await
}

/// Runs commands with the account, the namespace and the variables of the chart's pod.
async fn exec(env: &TestEnv, launch: &Launch) -> Result<impl AsyncFn(&[&str]) -> Result<String> + use<>> {
    let (objects, cluster) = (launch.render().await?, env.cluster());
    let pod = chart::pod_spec(&objects, "Deployment")?.clone();
    let token = env.kubectl(&["create", "token", text(&pod["serviceAccountName"])], "").await?;
    let kubeconfig = cluster.credentials.kubeconfig(cluster.address, token.trim(), env.namespace());
    let (kubeconfig, binary) =
        (env.write("pod.kubeconfig", kubeconfig.to_string())?, workspace::binary(NAME, Profile::Debug).await?);
    Ok(async move |args: &[&str]| {
        let mut command = Command::new(&binary);
        let variables = items(&pod["containers"][0]["env"]).map(|it| (text(&it["name"]), text(&it["value"])));
        command.args(args).env_clear().envs(variables).env("KUBECONFIG", &kubeconfig);
        output(command, "").await
    })
}

async fn release_in_the_pod(other: &Fixture, launch: Launch) -> Result<()> {
    let home = Fixture::of(&other.env);
    let controller = launch.clone().start().await?;
    for fixture in [&home, other] {
        fixture.issue(&["a", "b"]).await?;
        fixture.guard(json!({"pods": {"secretSelector": {}}})).await?;
        for secret in ["a", "b"] {
            fixture.run_pod(secret, secret).await?;
            expect(&fixture.secrets(), secret, "held", is_protected).await?;
        }
    }
    let resources = other.objects(&format!("{API}/applicationcredentials"));
    let resource = json!({
        "apiVersion": API, "kind": "ApplicationCredential", "metadata": {"name": RESOURCE, "finalizers": [REVOKE]},
        "spec": {"authSecretRef": {"name": "login"}, "target": {"name": TARGET}},
    });
    resources.create(&resource).await?;
    controller.process().kill();
    let run = exec(&home.env, &launch).await?;
    let held = async || {
        let rows: Value = serde_json::from_str(&run(&["holds", "-o", "json"]).await?)?;
        let place = |row: &Value| if row["namespace"] == home.namespace { "home" } else { "other" };
        anyhow::Ok(Vec::from_iter(items(&rows).map(|row| format!("{}/{}", place(row), text(&row["secret"])))).join(" "))
    };
    for vague in [&["release"][..], &["release", "-A"], &["release", "-n", &other.namespace]] {
        ensure_mentions(&run(vague).await.err().context("it needs neither names nor --all")?.to_string(), "--all")?;
    }
    ensure!(run(&["release", "-A", "a"]).await.is_err() && run(&["release", "--all", "a"]).await.is_err());
    ensure!(held().await? == "home/a home/b other/a other/b", "{}", held().await?);
    for (command, left) in [
        (&["release", "a"][..], "home/b other/a other/b"),
        (&["release", "-n", &other.namespace, "b"], "home/b other/a"),
        (&["release", "--all"], "other/a"),
    ] {
        run(command).await?;
        ensure!(held().await? == left, "{command:?} left {}", held().await?);
        ensure!(finalizers(&resources.get(RESOURCE).await?) == [REVOKE], "{command:?} freed the resource");
    }
    run(&["release", "--all", "-A"]).await?;
    ensure!(held().await?.is_empty() && finalizers(&resources.get(RESOURCE).await?).is_empty());
    Ok(())
}

/// A listed namespace in which a Deployment uses an issued credential, and a guard holds a Secret for another.
async fn furnish(cloud: &Cloud) -> Result<String> {
    let fixture = &cloud.fixture;
    cloud.set_login(json!({"clouds.yaml": cloud.clouds_yaml(&format!("http://{}", cloud.address))})).await?;
    let id = cloud.issue(json!({})).await?;
    fixture.issue(&["a"]).await?;
    fixture.guard(json!({"pods": {"secretSelector": {}}})).await?;
    for (secret, replicas) in [(TARGET, 1), ("a", 0)] {
        let mut deployment = workload("Deployment", secret, Some(secret));
        deployment["spec"]["replicas"] = json!(replicas);
        fixture.deployments().create(&deployment).await?;
        fixture.rolled(secret).await?;
        expect(&fixture.secrets(), secret, "held", is_protected).await?;
    }
    Ok(id)
}

async fn the_manuals_steps_revoke_before_a_listed_namespace_is_deleted(env: &TestEnv) -> Result<()> {
    env.expect_forbidden();
    let (_, _, disposable) = Cloud::start_with_neighbour(env).await?;
    furnish(&disposable).await?;
    let steps = manual::steps(env, "ac-finalizer/guide.md#delete-a-namespace")?;
    steps.with("NAMESPACE", &disposable.fixture.namespace).run().await?;
    expect_gone(&env.cluster().objects("v1/namespaces"), &disposable.fixture.namespace).await?;
    ensure!(disposable.keystone.credentials(&disposable.user).await?.is_empty(), "a credential is left in Keystone");
    Ok(())
}

async fn the_manuals_steps_end_the_deletion_of_a_listed_namespace(env: &TestEnv) -> Result<()> {
    env.expect_forbidden();
    let (controller, _, disposable) = Cloud::start_with_neighbour(env).await?;
    let (id, fixture, namespaces) =
        (furnish(&disposable).await?, &disposable.fixture, env.cluster().objects("v1/namespaces"));
    env.say("Kubernetes empties a namespace in no set order. Here the Role has gone before the controller can act.");
    controller.process().kill();
    namespaces.delete(&fixture.namespace).await?;
    until("the Role to go", async || {
        ensure!(fixture.objects("rbac.authorization.k8s.io/v1/roles").list().await?.is_empty(), "it is there");
        Ok(())
    })
    .await?;
    controller.restart(env).await?;
    ensure!(finalizers(&disposable.resources.get(RESOURCE).await?) == [REVOKE]);
    ensure!(is_protected(&fixture.secrets().get("a").await?));

    let steps = manual::steps(env, "ac-finalizer/troubleshooting.md#a-namespace-stays-terminating")?;
    let printed = steps.with("NAMESPACE", &fixture.namespace).run().await?;
    expect_gone(&namespaces, &fixture.namespace).await?;
    ensure_mentions(&printed, text(&disposable.described(&id).await?["name"]))
}

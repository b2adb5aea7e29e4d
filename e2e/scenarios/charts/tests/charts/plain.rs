//! What `deploy/` has for those who do not use Helm.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use handover_lab::{Scenario, TestEnv, history, scenarios, until, workspace::root};
use handover_packaging::{NAMES, bundle, objects};
use serde_json::{Value, json};

use crate::{admit, dry_run, examples, items, no_rule, restrict, stream};

pub fn all() -> Vec<Scenario> {
    let alone = scenarios![no_rule => kustomize_installs_all_four_and_their_examples_apply];
    let upgrades = scenarios![no_rule => the_examples_of_the_last_release_apply_after_an_upgrade];
    let alone = alone.into_iter().map(Scenario::alone).chain(upgrades.into_iter().map(Scenario::upgrading));
    alone.chain(scenarios![no_rule => the_bundle_holds_together_and_names_every_image]).collect()
}

async fn kustomize_installs_all_four_and_their_examples_apply(env: &TestEnv) -> Result<()> {
    kustomize(env, root()).await?;
    examples::apply_all(env, root()).await
}

async fn the_examples_of_the_last_release_apply_after_an_upgrade(env: &TestEnv) -> Result<()> {
    let released = &history::last_release().await?.root;
    kustomize(env, released).await?;
    kustomize(env, root()).await?;
    examples::apply_all(env, released).await
}

/// Installs the plain manifests of the commit whose top folder is `root`.
async fn kustomize(env: &TestEnv, root: &Path) -> Result<()> {
    let apply = async |folder: &str| {
        let folder = format!("--kustomize={}", root.join("deploy").join(folder).display());
        env.kubectl(&["apply", "--validate=strict", "--warnings-as-errors", &folder], "").await
    };
    for name in NAMES {
        apply(name).await?;
    }
    env.kubectl(&["wait", "--for=condition=Established", "--timeout=120s", "crds", "--all"], "").await?;
    until("the profiles to be accepted", async || apply("ac-finalizer/profiles").await).await?;
    until("a pod of each controller", async || {
        let query = "labelSelector=app.kubernetes.io/component=controller";
        let pods = env.cluster().objects("v1/pods").list_where(query).await?;
        ensure!(pods.len() == NAMES.len(), "there are {}", pods.len());
        Ok(())
    })
    .await
}

/// OLM is not run. This does by hand what it would do with the bundle's parts.
async fn the_bundle_holds_together_and_names_every_image(env: &TestEnv) -> Result<()> {
    let [image, trustee_image] =
        ["a", "b"].map(|digit| format!("registry.example/{digit}@sha256:{}", digit.repeat(64)));
    let wanted = json!([image, trustee_image]);
    let files = bundle::files(&bundle::Images { image, trustee_image }).await?;
    let manifests = files.iter().filter(|(path, _)| path.starts_with("manifests")).map(|(_, text)| objects(text));
    let (version, crds): (Vec<_>, Vec<_>) = manifests
        .collect::<Result<Vec<_>>>()?
        .concat()
        .into_iter()
        .partition(|it| it["kind"] == "ClusterServiceVersion");
    let [version] = &version[..] else { anyhow::bail!("a bundle has one ClusterServiceVersion") };
    ensure!(!version.to_string().contains("localhost"), "a placeholder is left");

    let install = &version["spec"]["install"]["spec"];
    let (deployment, permission) = (&install["deployments"][0], &install["permissions"][0]);
    let pod = &deployment["spec"]["template"]["spec"];
    let container = &pod["containers"][0];
    let trustee = items(&container["env"]).find(|variable| variable["name"] == "RELATED_IMAGE_TRUSTEE");
    ensure!(json!([container["image"], trustee.context("no Trustee is named")?["value"]]) == wanted);
    ensure!(items(&version["spec"]["relatedImages"]).map(|it| it["image"].clone()).collect::<Value>() == wanted);
    ensure!(pod["serviceAccountName"] == permission["serviceAccountName"]);
    let cluster_rules = &install["clusterPermissions"][0]["rules"];
    ensure!(cluster_rules[0]["resources"] == json!(["customresourcedefinitions"]), "no Role can grant that");
    let owned: Vec<_> = items(&version["spec"]["customresourcedefinitions"]["owned"]).collect();
    ensure!(owned.iter().map(|it| &it["name"]).eq(crds.iter().map(|crd| &crd["metadata"]["name"])), "{owned:?}");
    let shown: Value = serde_json::from_str(version["metadata"]["annotations"]["alm-examples"].as_str().unwrap_or(""))?;
    ensure!(owned.iter().all(|it| items(&shown).any(|example| example["kind"] == it["kind"])), "a kind has no example");

    restrict(env).await?;
    admit(env, pod).await?;
    let metadata = json!({"name": deployment["name"], "labels": deployment["label"]});
    let made = [
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": deployment["spec"]}),
        json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "Role", "metadata": metadata, "rules": permission["rules"]}),
    ];
    dry_run(env, &stream(made.iter().chain(&crds))).await
}

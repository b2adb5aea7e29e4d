//! pcr-store's rights to deploy a Trustee, which come only with its image.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use handover_lab::{Scenario, TestEnv, chart, history, scenarios, until, workspace::root};
use handover_packaging::{bundle, read_yaml};
use serde_json::{Value, json};

use crate::{items, no_rule, refused};

const IMAGE: &str = "registry.example/kbs:v0.21.0";
const RIGHTS: [&str; 6] = [
    "create deployments.apps",
    "create secrets",
    "patch secrets",
    "list configmaps",
    "patch services",
    "create persistentvolumeclaims",
];

pub fn all() -> Vec<Scenario> {
    let alone = scenarios![no_rule => the_rights_to_deploy_a_trustee_come_only_with_its_image];
    let upgrades = scenarios![no_rule => the_rights_to_deploy_a_trustee_go_with_an_upgrade_that_has_no_image];
    alone.into_iter().map(Scenario::alone).chain(upgrades.into_iter().map(Scenario::upgrading)).collect()
}

/// Waits until the service account `pcr-store` of `namespace` has all of those rights in another, or none.
async fn may_deploy(env: &TestEnv, namespace: &str, wanted: bool) -> Result<()> {
    let user = format!("system:serviceaccount:{namespace}:pcr-store");
    let reviews = env.cluster().objects("authorization.k8s.io/v1/subjectaccessreviews");
    for (right, wanted) in [("get secrets", true)].into_iter().chain(RIGHTS.map(|right| (right, wanted))) {
        let (verb, resource) = right.split_once(' ').context("no verb")?;
        let (resource, group) = resource.split_once('.').unwrap_or((resource, ""));
        let request = json!({"namespace": "kube-system", "verb": verb, "group": group, "resource": resource});
        let review = json!({"spec": {"user": user, "resourceAttributes": request}});
        until(&format!("the right to {right} to be {wanted}"), async || {
            ensure!(reviews.create(&review).await?["status"]["allowed"] == wanted, "it is not");
            Ok(())
        })
        .await?;
    }
    Ok(())
}

async fn the_rights_to_deploy_a_trustee_come_only_with_its_image(env: &TestEnv) -> Result<()> {
    let (chart, own) = (chart::dir("pcr-store").display().to_string(), env.namespace());
    let upgrade = async |flag: &str| env.helm(&["upgrade", "pcr-store", &chart, "--reuse-values", flag]).await;
    env.helm(&["install", "pcr-store", &chart]).await?;
    may_deploy(env, own, false).await?;
    for flag in [
        format!("--set=extraEnv[0].name=RELATED_IMAGE_TRUSTEE,extraEnv[0].value={IMAGE}"),
        format!("--set=extraArgs={{--trustee-image={IMAGE}}}"),
        format!("--set=extraArgs={{--trustee-image,{IMAGE}}}"),
    ] {
        refused(upgrade(&flag).await, "to trusteeImage")?;
    }
    upgrade(&format!("--set=trusteeImage={IMAGE}")).await?;
    may_deploy(env, own, true).await?;
    upgrade("--set=managedTrustees.enabled=false").await?;
    may_deploy(env, own, false).await?;

    env.say("The plain manifests have them in a folder of their own, and the bundle always.");
    let apply = async |folder: &Path| env.kubectl(&["apply", &format!("--kustomize={}", folder.display())], "").await;
    apply(&root().join("deploy/pcr-store")).await?;
    may_deploy(env, "pcr-store-system", false).await?;
    let (guide, folder) = (fs_err::read_to_string(root().join("docs/pcr-store/guide.md"))?, tempfile::tempdir()?);
    let mut blocks = guide.split("```").filter_map(|block| block.strip_prefix("yaml\n"));
    let kustomization = blocks.find(|block| block.starts_with("resources:")).context("the guide has none")?;
    std::os::unix::fs::symlink(root(), folder.path().join("handover"))?;
    fs_err::create_dir(folder.path().join("own"))?;
    fs_err::write(folder.path().join("own/kustomization.yaml"), kustomization)?;
    apply(&folder.path().join("own")).await?;
    may_deploy(env, "pcr-store-system", true).await?;
    let deployment = env.cluster().objects_in("pcr-store-system", "apps/v1/deployments").get("pcr-store").await?;
    ensure!(deployment["spec"]["template"]["spec"]["containers"][0]["env"][0]["name"] == "RELATED_IMAGE_TRUSTEE");
    let version: Value = read_yaml(&format!("{}/manifests/pcr-store.clusterserviceversion.yaml", bundle::DIR))?;
    let mut rules = items(&version["spec"]["install"]["spec"]["permissions"][0]["rules"]);
    ensure!(rules.any(|rule| rule["resources"] == json!(["deployments"])), "the bundle cannot deploy");
    Ok(())
}

async fn the_rights_to_deploy_a_trustee_go_with_an_upgrade_that_has_no_image(env: &TestEnv) -> Result<()> {
    let released = chart::dir_in(&history::last_release().await?.root, "pcr-store").display().to_string();
    env.helm(&["install", "pcr-store", &released, "--set=crds.enabled=false"]).await?;
    may_deploy(env, env.namespace(), true).await?;
    env.helm(&["upgrade", "pcr-store", &chart::dir("pcr-store").display().to_string(), "--reuse-values"]).await?;
    may_deploy(env, env.namespace(), false).await
}

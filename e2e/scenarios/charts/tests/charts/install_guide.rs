//! The commands of `docs/install.md`, as they are typed.

use anyhow::{Result, ensure};
use handover_lab::{Scenario, TestEnv, manual, scenarios};
use serde_json::json;

use crate::no_rule;

const NAME: &str = "ac-finalizer";
const DEPLOYMENTS: &str = "apps/v1/deployments";
const PROFILES: &str = "credentials.handover.dev/v1alpha1/consumerprofiles";

pub fn all() -> Vec<Scenario> {
    let all = scenarios![no_rule => the_install_guide_works_with_helm, the_install_guide_works_without_helm];
    all.into_iter().map(Scenario::alone).collect()
}

async fn follow(env: &TestEnv, place: &str) -> Result<String> {
    manual::steps(env, place)?.with("NAME", NAME).with("REGISTRY", "registry.example").with("TAG", "2").run().await
}

async fn the_install_guide_works_with_helm(env: &TestEnv) -> Result<()> {
    let deployments = env.cluster().objects_in("handover", DEPLOYMENTS);
    let account = format!("--as=system:serviceaccount:handover:{NAME}");
    let may_list = async |scope| env.kubectl(&["auth", "can-i", "list", "secrets", scope, &account], "").await.is_ok();
    follow(env, "install.md#install-a-chart").await?;
    follow(env, "install.md#scale").await?;
    follow(env, "install.md#upgrade").await?;
    let spec = &deployments.get(NAME).await?["spec"];
    let found = json!([spec["replicas"], spec["template"]["spec"]["containers"][0]["image"]]);
    ensure!(found == json!([2, "registry.example/ac-finalizer:2"]), "an upgrade lost a value: {found}");

    let own = format!("--namespace={}", env.namespace());
    ensure!(may_list("--all-namespaces").await);
    follow(env, "install.md#serve-only-some-namespaces").await?;
    ensure!(may_list(&own).await && !may_list("--all-namespaces").await);

    follow(env, "install.md#uninstall").await?;
    ensure!(deployments.list().await?.is_empty() && !env.cluster().objects(PROFILES).list().await?.is_empty());
    Ok(())
}

async fn the_install_guide_works_without_helm(env: &TestEnv) -> Result<()> {
    let deployments = env.cluster().objects_in("ac-finalizer-system", DEPLOYMENTS);
    follow(env, "install.md#install-without-helm/1").await?;
    follow(env, "install.md#install-without-helm/2").await?;
    let image = &deployments.get(NAME).await?["spec"]["template"]["spec"]["containers"][0]["image"];
    ensure!(image.as_str().is_some_and(|image| image.starts_with("registry.example/ac-finalizer:")), "{image}");
    follow(env, "install.md#install-without-helm/3").await?;
    ensure!(deployments.list().await?.is_empty() && !env.cluster().objects(PROFILES).list().await?.is_empty());
    Ok(())
}

//! A rollback to the last release's chart, in which ac-finalizer's profiles were not marked to be kept.

use anyhow::{Result, ensure};
use handover_lab::{Scenario, TestEnv, chart, scenarios, workspace::Profile};
use handover_packaging::NAMES;

use crate::{
    lifecycle::{Helm, example_of},
    no_rule,
};

const NAME: &str = "ac-finalizer";

pub fn all() -> Vec<Scenario> {
    let all = scenarios![no_rule =>
        a_rollback_takes_the_schemas_back_and_keeps_the_resources,
        a_rollback_keeps_the_profiles_with_helm_3,
        a_rollback_keeps_the_profiles_with_helm_4,
    ];
    all.into_iter().map(Scenario::upgrading).collect()
}

async fn a_rollback_takes_the_schemas_back_and_keeps_the_resources(env: &TestEnv) -> Result<()> {
    let helm = Helm::v4(env).await?;
    let schemas = async || env.kubectl(&["get", "crds", "--output=jsonpath={.items[*].spec.versions}"], "").await;
    for name in NAMES {
        let (release, chart) = (format!("one/{name}"), chart::dir(name));
        helm.install(&release, &chart::dir_in(Profile::LastRelease.root().await?, name)).await?;
        let former = schemas().await?;
        helm.put(&release, &chart, &["--reuse-values"]).await?;
        let example = chart.join("crd").exists().then(|| example_of(env, name)).transpose()?;
        if let Some((objects, example)) = &example {
            objects.create(example).await?;
        }
        helm.run("one", &["rollback", name, "1"]).await?;
        ensure!(schemas().await? == former, "the schemas of {name} are not the former ones");
        helm.put(&release, &chart, &["--reuse-values"]).await?;
        if let Some((objects, example)) = example {
            ensure!(objects.list().await?.len() == 1, "the {} is gone", example["kind"]);
        }
    }
    Ok(())
}

async fn a_rollback_keeps_the_profiles_with_helm_3(env: &TestEnv) -> Result<()> {
    roll_back(env, &Helm::v3(env).await?).await
}

async fn a_rollback_keeps_the_profiles_with_helm_4(env: &TestEnv) -> Result<()> {
    roll_back(env, &Helm::v4(env).await?).await
}

async fn roll_back(env: &TestEnv, helm: &Helm<'_>) -> Result<()> {
    let (chart, former) = (chart::dir(NAME), chart::dir_in(Profile::LastRelease.root().await?, NAME));
    let profiles = async || env.kubectl(&["get", "consumerprofiles", "--output=name"], "").await;
    let has_new_schema = async || {
        let crd = ["get", "crd", "credentialguards.credentials.handover.dev", "--output=json"];
        anyhow::Ok(env.kubectl(&crd, "").await?.contains("firstExpiry"))
    };
    helm.install("one/first", &former).await?;
    helm.put("one/first", &former, &[]).await?;
    let before = profiles().await?;
    ensure!(before.contains("heat"), "{before}");
    // Revision 2 has the profiles in its manifest, and revision 1 in a hook.
    for revision in ["2", "1"] {
        helm.put("one/first", &chart, &["--set=issuer.enabled=true"]).await?;
        ensure!(has_new_schema().await? && profiles().await? == before, "the upgrade left\n{}", profiles().await?);
        helm.run("one", &["rollback", "first", revision]).await?;
        ensure!(!has_new_schema().await? && profiles().await? == before, "{revision} has\n{}", profiles().await?);
    }
    Ok(())
}

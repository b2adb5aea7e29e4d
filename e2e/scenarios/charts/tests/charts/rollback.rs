//! ac-finalizer is rolled back to the last release, whose profiles were not marked to be kept.

use anyhow::{Result, ensure};
use handover_lab::{Scenario, Stage, chart, scenarios, workspace::Profile};

use crate::{lifecycle::Helm, no_rule};

const NAME: &str = "ac-finalizer";

pub fn all() -> Vec<Scenario> {
    let all =
        scenarios![no_rule => a_rollback_keeps_the_profiles_with_helm_3, a_rollback_keeps_the_profiles_with_helm_4];
    all.into_iter().map(Scenario::upgrading).collect()
}

async fn a_rollback_keeps_the_profiles_with_helm_3(stage: &Stage) -> Result<()> {
    roll_back(stage, &Helm::v3(stage).await?).await
}

async fn a_rollback_keeps_the_profiles_with_helm_4(stage: &Stage) -> Result<()> {
    roll_back(stage, &Helm::v4(stage).await?).await
}

async fn roll_back(stage: &Stage, helm: &Helm<'_>) -> Result<()> {
    let (chart, former) = (chart::dir(NAME), chart::dir_in(Profile::LastRelease.root().await?, NAME));
    let profiles = async || stage.kubectl(&["get", "consumerprofiles", "--output=name"], "").await;
    let has_new_schema = async || {
        let crd = ["get", "crd", "credentialguards.credentials.handover.dev", "--output=json"];
        anyhow::Ok(stage.kubectl(&crd, "").await?.contains("firstExpiry"))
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

//! ac-finalizer's profiles and CRDs pass from one release to another.

use std::path::Path;

use anyhow::{Result, ensure};
use handover_lab::{Scenario, Stage, chart, scenarios, workspace::Profile};

use crate::{lifecycle::Helm, no_rule};

const NAME: &str = "ac-finalizer";

pub fn all() -> Vec<Scenario> {
    let all = scenarios![no_rule => profiles_that_are_taken_over_stay_with_helm_3, profiles_that_are_taken_over_stay_with_helm_4];
    all.into_iter().map(Scenario::upgrading).collect()
}

async fn profiles_that_are_taken_over_stay_with_helm_3(stage: &Stage) -> Result<()> {
    pass_on(stage, &Helm::v3(stage).await?).await
}

async fn profiles_that_are_taken_over_stay_with_helm_4(stage: &Stage) -> Result<()> {
    pass_on(stage, &Helm::v4(stage).await?).await
}

async fn pass_on(stage: &Stage, helm: &Helm<'_>) -> Result<()> {
    let (chart, former) = (chart::dir(NAME), chart::dir_in(Profile::LastRelease.root().await?, NAME));
    helm.install("one/first", &former).await?;
    helm.put("one/first", &former, &["--set=crds.keep=false"]).await?;
    let columns = "--output=custom-columns=:metadata.name,:metadata.uid";
    let present = async || stage.kubectl(&["get", "crds,consumerprofiles", columns], "").await;
    let before = present().await?;
    ensure!(before.contains("heat"), "{before}");

    // The first is of the last release, and keeps nothing. The second is of this one.
    for (old, new) in [("one/first", "two/second"), ("two/second", "three/third")] {
        let notes = helm.put(new, &chart, &[]).await?;
        ensure!(notes.contains("would DELETE") == (old == "one/first"), "{notes}");
        follow(stage, helm, &chart, &notes).await?;
        helm.put(new, &chart, &[]).await?;
        helm.remove(old).await?;
        ensure!(present().await? == before, "uninstalling {old} left\n{}", present().await?);
    }

    stage.say("A profile that is disabled stays too, until the command of the notes deletes it.");
    follow(stage, helm, &chart, &helm.put("three/third", &chart, &["--set=profiles.disabled={heat}"]).await?).await?;
    let left = present().await?;
    ensure!(!left.contains("heat") && left.lines().count() + 1 == before.lines().count(), "{left}");
    Ok(())
}

/// Runs the commands of the notes that concern CRDs and profiles.
async fn follow(stage: &Stage, helm: &Helm<'_>, chart: &Path, notes: &str) -> Result<()> {
    let chart = chart.to_string_lossy();
    for line in notes.lines() {
        match Vec::from_iter(line.split_whitespace()).as_slice() {
            ["kubectl", words @ ..] if ["annotate", "delete"].contains(&words[0]) => {
                _ = stage.kubectl(words, "").await?;
            }
            ["helm", verb, name, "charts/ac-finalizer", "--namespace", namespace, flags @ ..] => {
                helm.run(namespace, &[&[*verb, name, &chart], flags].concat()).await?;
            }
            _ => {}
        }
    }
    Ok(())
}

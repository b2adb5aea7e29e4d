//! A release passes its CRDs and profiles on to another.

use std::path::Path;

use anyhow::{Result, ensure};
use handover_lab::{Scenario, TestEnv, chart, scenarios, workspace::Profile};

use crate::{lifecycle::Helm, no_rule};

pub fn all() -> Vec<Scenario> {
    let all = scenarios![no_rule =>
        what_is_taken_over_stays_with_helm_3,
        what_is_taken_over_stays_with_helm_4,
    ];
    all.into_iter().map(Scenario::upgrading).collect()
}

async fn what_is_taken_over_stays_with_helm_3(env: &TestEnv) -> Result<()> {
    let helm = Helm::v3(env).await?;
    pass_on(env, &helm, "kms-hsm").await?;
    pass_profiles_on(env, &helm).await
}

async fn what_is_taken_over_stays_with_helm_4(env: &TestEnv) -> Result<()> {
    let helm = Helm::v4(env).await?;
    pass_on(env, &helm, "pcr-store").await?;
    pass_profiles_on(env, &helm).await
}

async fn present(env: &TestEnv, name: &str) -> Result<String> {
    let kinds = if name == "ac-finalizer" { "crds,consumerprofiles" } else { "crds" };
    env.kubectl(&["get", kinds, "--output=custom-columns=:metadata.name,:metadata.uid"], "").await
}

/// Leaves the release `three/NAME` installed.
async fn pass_on(env: &TestEnv, helm: &Helm<'_>, name: &str) -> Result<()> {
    let (chart, former) = (chart::dir(name), chart::dir_in(Profile::LastRelease.root().await?, name));
    let [first, second, third] = ["one", "two", "three"].map(|namespace| format!("{namespace}/{name}"));
    helm.install(&first, &former).await?;
    helm.put(&first, &former, &["--set=crds.keep=false"]).await?;
    let before = present(env, name).await?;

    // The first is of the last release, and keeps nothing. The second is of this one.
    for (old, new) in [(&first, &second), (&second, &third)] {
        let notes = helm.put(new, &chart, &[]).await?;
        ensure!(notes.contains("would DELETE") == (*old == first), "{notes}");
        follow(env, helm, &chart, &notes).await?;
        helm.put(new, &chart, &[]).await?;
        helm.remove(old).await?;
        let left = present(env, name).await?;
        ensure!(left == before, "uninstalling {old} left\n{left}");
    }
    Ok(())
}

async fn pass_profiles_on(env: &TestEnv, helm: &Helm<'_>) -> Result<()> {
    let (name, chart) = ("ac-finalizer", chart::dir("ac-finalizer"));
    pass_on(env, helm, name).await?;
    let before = present(env, name).await?;
    env.say("A profile that is disabled stays too, until the command of the notes deletes it.");
    let notes = helm.put("three/ac-finalizer", &chart, &["--set=profiles.disabled={heat}"]).await?;
    follow(env, helm, &chart, &notes).await?;
    let left = present(env, name).await?;
    ensure!(!left.contains("heat") && left.lines().count() + 1 == before.lines().count(), "{left}");
    Ok(())
}

/// Runs the commands of the notes that concern CRDs and profiles.
async fn follow(env: &TestEnv, helm: &Helm<'_>, chart: &Path, notes: &str) -> Result<()> {
    let chart = chart.to_string_lossy();
    for line in notes.lines() {
        match Vec::from_iter(line.split_whitespace()).as_slice() {
            ["kubectl", words @ ..] if ["annotate", "delete"].contains(&words[0]) => {
                _ = env.kubectl(words, "").await?;
            }
            ["helm", verb, name, named, "--namespace", namespace, flags @ ..] if chart.ends_with(named) => {
                helm.run(namespace, &[&[*verb, name, &chart], flags].concat()).await?;
            }
            _ => {}
        }
    }
    Ok(())
}

//! What is rolled onto, and what is not.

use anyhow::{Context, Result, ensure};
use handover_lab::{Scenario, Stage, scenarios, workspace};
use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use crate::scene::{App, NAME, Pair, Scene, in_days, rule, second_of};

pub fn all() -> Vec<Scenario> {
    scenarios![rule =>
        every_form_that_go_or_openssl_loads_rolls,
        no_form_that_both_refuse_rolls,
        broken_material_is_rejected_and_its_repair_rolls_once_or_not_at_all,
        one_broken_secret_holds_the_roll_for_another,
        a_temporary_certificate_is_waited_out,
        a_certificate_that_is_not_yet_valid_rolls_when_it_is,
        an_unchecked_secret_rolls_whatever_it_holds,
    ]
}

/// The pairs in a folder of the crate's test forms, by name.
fn forms(folder: &str) -> Result<Vec<(String, Pair)>> {
    let mut forms = Vec::new();
    for file in fs_err::read_dir(workspace::root().join("crates/cert-rotation/tests/forms").join(folder))? {
        let path = file?.path();
        if path.extension().is_some_and(|ending| ending == "crt") {
            let name = path.file_stem().context("no name")?.to_string_lossy().replace('_', "-");
            forms.push((name, Pair::raw(fs_err::read(&path)?, fs_err::read(path.with_extension("key"))?)));
        }
    }
    ensure!(!forms.is_empty(), "no forms in {folder}");
    Ok(forms)
}

async fn every_form_that_go_or_openssl_loads_rolls(stage: &Stage) -> Result<()> {
    let (scene, forms) = (Scene::on(stage), forms("loads")?);
    scene.open(scene.launch(), forms.iter().map(|(name, _)| App::new(name, name))).await?;
    for (name, pair) in &forms {
        scene.write(name, pair).await?;
    }
    for (name, pair) in &forms {
        scene.stamped(name, pair).await?;
    }
    scene.event("ed448", "CertUnverified", "cannot tell whether tls.key belongs").await.map(drop)
}

async fn no_form_that_both_refuse_rolls(stage: &Stage) -> Result<()> {
    let (scene, forms) = (Scene::on(stage), forms("refused")?);
    scene.open(scene.launch(), forms.iter().map(|(name, _)| App::new(name, name))).await?;
    for (name, pair) in &forms {
        scene.spoil(name, pair).await?;
    }
    for (name, _) in &forms {
        scene.event(name, "CertRejected", &format!("secret/{name}")).await?;
        scene.has_rolled(name, 0).await?;
    }
    Ok(())
}

async fn broken_material_is_rejected_and_its_repair_rolls_once_or_not_at_all(stage: &Stage) -> Result<()> {
    let scene = Scene::on(stage);
    let working = scene.renew("tls").await?;
    scene.deploy([App::new("web", "tls")]).await?;
    scene.launch().start().await?;
    scene.state("web", "current").await?;
    for (pair, cause, words) in [
        (Pair::raw("garbage", "garbage"), "BadCertificate", "it is not PEM"),
        (Pair::raw(working.certificate.clone(), ""), "BadKey", "it is empty"),
        (Pair::mismatched()?, "KeyMismatch", "does not belong"),
        (Pair::until(in_days(-1))?, "Expired", "expired at"),
    ] {
        scene.spoil("tls", &pair).await?;
        scene.event("web", "CertRejected", words).await?;
        ensure!(scene.metric("rejected", "web", &[("secret", "tls"), ("cause", cause)]).await? == Some(1.0), "{cause}");
        let checked = stage.cli(NAME, &["check", "tls"], "").await;
        ensure!(checked.is_err_and(|error| error.to_string().contains(words)), "`check` disagrees about {cause}");
    }

    scene.write("tls", &working).await?;
    scene.state("web", "current").await?;
    ensure!(scene.metric("rejected", "web", &[]).await?.is_none());
    ensure!(stage.cli(NAME, &["check", "tls"], "").await?.contains(&working.hash()[..8]));
    scene.stays_at(&["web"], 0).await?;

    scene.spoil("tls", &Pair::mismatched()?).await?;
    scene.state("web", "Rejected").await?;
    scene.renew("tls").await?;
    scene.lands("web", 1).await
}

async fn one_broken_secret_holds_the_roll_for_another(stage: &Stage) -> Result<()> {
    let scene = Scene::on(stage);
    let client = scene.renew("client").await?;
    scene.open(scene.launch(), [App::new("web", "web").mounting("client")]).await?;
    scene.spoil("client", &Pair::mismatched()?).await?;
    scene.state("web", "Rejected").await?;
    scene.renew("web").await?;
    scene.stays_at(&["web"], 0).await?;
    scene.write("client", &client).await?;
    scene.lands("web", 1).await
}

async fn a_temporary_certificate_is_waited_out(stage: &Stage) -> Result<()> {
    let scene = Scene::on(stage);
    scene.open(scene.launch(), [App::new("web", "web")]).await?;
    scene.spoil("web", &Pair::temporary()?).await?;
    scene.event("web", "CertRejected", "Temporary").await?;
    scene.deploy([App::new("newcomer", "web")]).await?;
    scene.state("newcomer", "Rejected").await?;
    scene.has_rolled("web", 0).await?;

    scene.renew("web").await?;
    scene.lands("web", 1).await?;
    scene.lands("newcomer", 1).await
}

async fn a_certificate_that_is_not_yet_valid_rolls_when_it_is(stage: &Stage) -> Result<()> {
    let scene = Scene::on(stage);
    scene.open(scene.launch(), [App::new("web", "web")]).await?;
    scene.spoil("web", &Pair::valid(in_days(1), in_days(90))?).await?;
    scene.event("web", "RollWaiting", "NotYetValid").await?;

    let begins = second_of(Timestamp::now() + SignedDuration::from_secs(4));
    scene.write("web", &Pair::valid(begins, in_days(90))?).await?;
    scene.lands("web", 1).await?;
    let created: Timestamp =
        serde_json::from_value(json!(scene.pods("web").await?[0]["metadata"]["creationTimestamp"]))?;
    ensure!(created >= begins, "the pod of {created} met a certificate that begins at {begins}");
    Ok(())
}

async fn an_unchecked_secret_rolls_whatever_it_holds(stage: &Stage) -> Result<()> {
    let scene = Scene::on(stage);
    scene.open(scene.launch(), [App::new("web", "web").with("unchecked", "web")]).await?;
    let (_, encrypted) =
        forms("refused")?.into_iter().find(|(name, _)| name == "encrypted-pkcs8").context("no such form")?;
    scene.write("web", &encrypted).await?;
    scene.lands("web", 1).await
}

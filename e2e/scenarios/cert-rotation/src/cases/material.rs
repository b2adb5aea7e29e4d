//! What is rolled onto, and what is not.

use anyhow::{Context, Result, ensure};
use handover_lab::{Scenario, TestEnv, scenarios, workspace};
use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use crate::fixture::{App, Fixture, NAME, Pair, in_days, rule, second_of};

pub fn all() -> Vec<Scenario> {
    scenarios![rule =>
        every_form_that_go_or_openssl_loads_rolls,
        no_form_that_both_refuse_rolls,
        broken_material_is_rejected_and_its_repair_rolls_once_or_not_at_all,
        one_broken_secret_blocks_the_roll_for_another,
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

async fn every_form_that_go_or_openssl_loads_rolls(env: &TestEnv) -> Result<()> {
    let (fixture, forms) = (Fixture::on(env), forms("loads")?);
    fixture.open(fixture.launch(), forms.iter().map(|(name, _)| App::new(name, name))).await?;
    for (name, pair) in &forms {
        fixture.write(name, pair).await?;
    }
    for (name, pair) in &forms {
        fixture.stamped(name, pair).await?;
    }
    fixture.event("ed448", "CertUnverified", "cannot tell whether tls.key belongs").await.map(drop)
}

async fn no_form_that_both_refuse_rolls(env: &TestEnv) -> Result<()> {
    let (fixture, forms) = (Fixture::on(env), forms("refused")?);
    fixture.open(fixture.launch(), forms.iter().map(|(name, _)| App::new(name, name))).await?;
    for (name, pair) in &forms {
        fixture.write_unusable(name, pair).await?;
    }
    for (name, _) in &forms {
        fixture.event(name, "CertRejected", &format!("secret/{name}")).await?;
        fixture.has_rolled(name, 0).await?;
    }
    Ok(())
}

async fn broken_material_is_rejected_and_its_repair_rolls_once_or_not_at_all(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let working = fixture.renew("tls").await?;
    fixture.deploy([App::new("web", "tls")]).await?;
    fixture.launch().start().await?;
    fixture.state("web", "current").await?;
    for (pair, cause, words) in [
        (Pair::raw("garbage", "garbage"), "BadCertificate", "it is not PEM"),
        (Pair::raw(working.certificate.clone(), ""), "BadKey", "it is empty"),
        (Pair::mismatched()?, "KeyMismatch", "does not belong"),
        (Pair::until(in_days(-1))?, "Expired", "expired at"),
    ] {
        fixture.write_unusable("tls", &pair).await?;
        fixture.event("web", "CertRejected", words).await?;
        ensure!(
            fixture.metric("rejected", "web", &[("secret", "tls"), ("cause", cause)]).await? == Some(1.0),
            "{cause}"
        );
        let checked = env.cli(NAME, &["check", "tls"], "").await;
        ensure!(checked.is_err_and(|error| error.to_string().contains(words)), "`check` disagrees about {cause}");
    }

    fixture.write("tls", &working).await?;
    fixture.state("web", "current").await?;
    ensure!(fixture.metric("rejected", "web", &[]).await?.is_none());
    ensure!(env.cli(NAME, &["check", "tls"], "").await?.contains(&working.hash()[..8]));
    fixture.stays_at(&["web"], 0).await?;

    fixture.write_unusable("tls", &Pair::mismatched()?).await?;
    fixture.state("web", "Rejected").await?;
    fixture.renew("tls").await?;
    fixture.completes_roll("web", 1).await
}

async fn one_broken_secret_blocks_the_roll_for_another(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    let client = fixture.renew("client").await?;
    fixture.open(fixture.launch(), [App::new("web", "web").mounting("client")]).await?;
    fixture.write_unusable("client", &Pair::mismatched()?).await?;
    fixture.state("web", "Rejected").await?;
    fixture.renew("web").await?;
    fixture.stays_at(&["web"], 0).await?;
    fixture.write("client", &client).await?;
    fixture.completes_roll("web", 1).await
}

async fn a_temporary_certificate_is_waited_out(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    fixture.open(fixture.launch(), [App::new("web", "web")]).await?;
    fixture.write_unusable("web", &Pair::temporary()?).await?;
    fixture.event("web", "CertRejected", "Temporary").await?;
    fixture.deploy([App::new("newcomer", "web")]).await?;
    fixture.state("newcomer", "Rejected").await?;
    fixture.has_rolled("web", 0).await?;

    fixture.renew("web").await?;
    fixture.completes_roll("web", 1).await?;
    fixture.completes_roll("newcomer", 1).await
}

async fn a_certificate_that_is_not_yet_valid_rolls_when_it_is(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    fixture.open(fixture.launch(), [App::new("web", "web")]).await?;
    fixture.write_unusable("web", &Pair::valid(in_days(1), in_days(90))?).await?;
    fixture.event("web", "RollWaiting", "NotYetValid").await?;

    let begins = second_of(Timestamp::now() + SignedDuration::from_secs(4));
    fixture.write("web", &Pair::valid(begins, in_days(90))?).await?;
    fixture.completes_roll("web", 1).await?;
    let created: Timestamp =
        serde_json::from_value(json!(fixture.pods("web").await?[0]["metadata"]["creationTimestamp"]))?;
    ensure!(created >= begins, "the pod of {created} met a certificate that begins at {begins}");
    Ok(())
}

async fn an_unchecked_secret_rolls_whatever_it_holds(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::on(env);
    fixture.open(fixture.launch(), [App::new("web", "web").with("unchecked", "web")]).await?;
    let (_, encrypted) =
        forms("refused")?.into_iter().find(|(name, _)| name == "encrypted-pkcs8").context("no such form")?;
    fixture.write("web", &encrypted).await?;
    fixture.completes_roll("web", 1).await
}

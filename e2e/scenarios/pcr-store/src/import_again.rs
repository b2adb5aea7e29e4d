//! A repeated import undoes nothing.

use anyhow::{Result, ensure};
use handover_lab::{
    TestEnv, output, until,
    workspace::{self, Profile},
};
use pcr_store::api::{BootPlatformSpec, IMPORT_RECORD, IMPORTED};
use serde_json::{Value, json};
use trustee_double::Kind;

use crate::{
    fixture::{Fixture, gone, object, reaches, ready, remove, says},
    import::{import, offer, refused},
    operator::Operator,
    restore::lose,
    takeover::approve_upstream,
    webhook::{Decision, REFUSAL, Webhook},
};

/// Waits until Trustee approves these PCRs, or until it does not. Their PCR 7 is that of no platform.
async fn approves(fixture: &Fixture, pcrs: &Value, expected: bool) -> Result<()> {
    let value = |id| pcrs.as_array().into_iter().flatten().find(|pcr| pcr["id"] == id).map(|pcr| &pcr["value"]);
    let quote = json!({"pcr04": value(4), "pcr07": "other", "pcr14": value(14)});
    until(&format!("the approval of {quote} to be {expected}"), async || {
        ensure!(fixture.verifier.approves(&quote).await? == expected, "it is not");
        Ok(())
    })
    .await
}

async fn imports(env: &TestEnv, flags: &[&str], expected: &[&str]) -> Result<()> {
    let done = Vec::from_iter(import(env, flags).await?.iter().map(|line| line.replace("ApprovedImage/", "")));
    ensure!(done == expected, "it did {done:?}");
    Ok(())
}

pub async fn a_repeated_import_undoes_nothing(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::LocalFs).await?;
    fixture.excuse();
    let controller = fixture.launch().start().await?;
    let operator = Operator::install(&fixture).await?;
    let (bad, bad_pcrs) = offer(&fixture, &operator, "bad", 1).await?;
    let (_, strict) = offer(&fixture, &operator, "strict", 2).await?;
    imports(env, &[], &["bad Import", "strict Import"]).await?;

    env.say("Before the takeover, an image is withdrawn, and brought back on request.");
    remove(&fixture.images, "bad").await?;
    imports(env, &[], &["bad Withdrawn", "strict Unchanged"]).await?;
    imports(env, &["--again", "bad"], &["bad Import", "strict Unchanged"]).await?;
    fixture.connect(json!({"takeOver": true})).await?;
    ready(&fixture.trustees, "main").await?;
    approves(&fixture, &strict, true).await?;

    env.say("After it, one is withdrawn and the other is bound to a platform's PCR 7.");
    remove(&fixture.images, "bad").await?;
    let platform = json!(BootPlatformSpec::from(&fixture.distribution.machine()));
    fixture.platforms.create(&object("BootPlatform", "lab", platform)).await?;
    let tighter = json!({"metadata": {"annotations": {IMPORTED: null}}, "spec": {"platformRefs": [{"name": "lab"}]}});
    fixture.images.patch("strict", &tighter).await?;
    approves(&fixture, &strict, false).await?;
    let before = ready(&fixture.images, "strict").await?;
    imports(env, &[], &["bad Withdrawn", "strict Unchanged"]).await?;
    ensure!(fixture.images.list().await?.iter().map(|it| &it["spec"]).eq([&before["spec"]]));
    ensure!(fixture.images.get("strict").await?["metadata"]["annotations"][IMPORTED].is_null());

    env.say("One that was approved on both sides by hand, and withdrawn here, was never imported.");
    let (by_hand, _) = offer(&fixture, &operator, "hand", 3).await?;
    fixture.approve("hand", &by_hand).await?;
    ready(&fixture.images, "hand").await?;
    remove(&fixture.images, "hand").await?;

    env.say("Upstream gives the withdrawn image another name, and an old name to a new image.");
    operator.withdraw("bad").await?;
    operator.approve("renamed", &bad, &bad_pcrs).await?;
    let (_, new) = offer(&fixture, &operator, "bad", 4).await?;
    let settled = ["bad Import", "hand Withdrawn", "renamed Withdrawn", "strict Unchanged"];
    imports(env, &[], &settled).await?;

    env.say("A restore brings everything back with new UIDs and no status.");
    controller.process().kill();
    let maps = env.objects("v1/configmaps");
    for objects in [&maps, &fixture.images, &fixture.trustees] {
        for object in lose(objects).await? {
            objects.create(&object).await?;
        }
    }
    imports(env, &[], &settled).await?;
    controller.restart(env).await?;
    reaches(&fixture.images, "strict", "Committed", "ImageCommitted").await?;
    for (pcrs, expected) in [(&new, true), (&bad_pcrs, false), (&strict, false)] {
        approves(&fixture, pcrs, expected).await?;
    }

    env.say("Without the record, nothing tells.");
    maps.delete(IMPORT_RECORD).await?;
    refused(env, &["import"], "--again renamed").await?;
    ensure!(fixture.images.list().await?.len() == 2);
    Ok(())
}

pub async fn a_withdrawn_image_stays_until_the_imports_record_has_it(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::LocalFs).await?;
    fixture.launch().start().await?;
    env.expect_forbidden();
    let operator = Operator::install(&fixture).await?;
    import(env, &[]).await?;
    fixture.connect(json!({"takeOver": true})).await?;
    ready(&fixture.trustees, "main").await?;
    let webhook = Webhook::install(env, &[env.namespace()]).await?;
    webhook.enforce(|resource, _| if resource == "configmaps" { Decision::Refuse } else { Decision::Allow });

    let image = fixture.publish("hand", 1, 1).await?;
    fixture.images.delete("hand").await?;
    says(&fixture.images, "hand", "Ready", REFUSAL).await?;
    ensure!(fixture.verifier.our_pcr4().await?.is_empty(), "the withdrawal itself must not wait");
    webhook.enforce(|resource, _| if resource == "configmaps" { Decision::Strip("/data") } else { Decision::Allow });
    says(&fixture.images, "hand", "Ready", "admission has undone").await?;
    webhook.enforce(|_, _| Decision::Allow);
    gone(&fixture.images, "hand").await?;

    approve_upstream(&operator, &image).await?;
    imports(env, &[], &["hand Withdrawn"]).await
}

pub async fn an_import_after_an_upgrade_approves_nothing_that_may_have_been_withdrawn(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::LocalFs).await?;
    fixture.excuse();
    let released = fixture.launch().profile(Profile::LastRelease).start().await?;
    let operator = Operator::install(&fixture).await?;
    for (name, number) in [("bad", 1), ("strict", 2)] {
        offer(&fixture, &operator, name, number).await?;
    }
    let program = workspace::binary("pcr-store", Profile::LastRelease).await?;
    let mut command = env.cluster().command(program, env.namespace())?;
    command.arg("import");
    output(command, "").await?;
    remove(&fixture.images, "bad").await?;
    fixture.images.patch("strict", &json!({"metadata": {"annotations": {IMPORTED: null}}})).await?;
    released.process().terminate().await?;

    fixture.launch().start().await?;
    refused(env, &["import"], "--again bad").await?;
    offer(&fixture, &operator, "since", 3).await?;
    refused(env, &["import"], "--again bad").await?;
    let images = fixture.images.list().await?;
    let state = |image: &Value| json!([image["metadata"]["name"], image["metadata"]["annotations"][IMPORTED]]);
    ensure!(Value::from_iter(images.iter().map(state)) == json!([["since", "true"], ["strict", null]]), "{images:?}");
    imports(env, &["--again", "bad"], &["bad Import", "since Unchanged", "strict Unchanged"]).await
}

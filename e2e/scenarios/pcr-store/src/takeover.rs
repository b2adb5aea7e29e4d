//! The first takeover of a Trustee that nodes depend on.

use anyhow::{Context, Result, ensure};
use handover_lab::{Controller, TestEnv, until};
use pcr_store::{
    api::{ACCEPT_DIFFERENCE, BootPlatformSpec},
    trustee::record::RECORD,
};
use serde_json::{Value, json};
use trustee_double::Kind;

use crate::{
    fixture::{
        Fixture, attestation_key, condition, message, object, pcr, reaches, ready, remove, says, some_checks_pass,
    },
    operator::Operator,
};

const WAITS: &str = "AccessWouldChange";

/// Creates the Trustee `main` with `takeOver`, for a verifier that runs already.
pub async fn take_over(fixture: &Fixture, mut spec: Value) -> Result<()> {
    let url = fixture.verifier_url().await?;
    spec["external"] = json!({"url": url, "adminKeySecretRef": {"name": "trustee-auth"}, "takeOver": true});
    fixture.trustees.create(&object("Trustee", "main", spec)).await.map(drop)
}

/// Runs the command that the waiting Trustee names, until it has taken over.
pub async fn accept(fixture: &Fixture) -> Result<()> {
    until("the takeover", async || {
        let trustee = fixture.trustees.get("main").await?;
        if let Some((_, command)) = message(&trustee, "Ready").split_once("kubectl ") {
            fixture.env.kubectl(&Vec::from_iter(command.split(' ')), "").await?;
        }
        ensure!(trustee["status"]["ownership"]["takenOver"] == true, "it has {}", trustee["status"]);
        Ok(())
    })
    .await
}

/// Approves an image here, and returns it once it is computed.
pub async fn computed(fixture: &Fixture, name: &str, version: u32) -> Result<Value> {
    fixture.approve(name, &fixture.push(version, version).await?).await?;
    reaches(&fixture.images, name, "Committed", "ImageCommitted").await
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

async fn approve_again(fixture: &Fixture, image: &Value) -> Result<()> {
    fixture.approve(text(&image["metadata"]["name"]), text(&image["spec"]["image"])).await
}

/// Approves upstream what [`computed`] has returned.
pub async fn approve_upstream(operator: &Operator<'_>, image: &Value) -> Result<()> {
    operator.approve(text(&image["metadata"]["name"]), text(&image["spec"]["image"]), &image["status"]["pcrs"]).await
}

/// The claims of a node that has booted `image`.
pub fn quote(image: &Value, key: &str) -> Value {
    json!({"tpm": {"pcr04": pcr(image, 4), "pcr14": pcr(image, 14), "ak_public": key}})
}

/// Waits until several checks in a row read no value.
async fn reads_end(fixture: &Fixture, controller: &Controller) -> Result<usize> {
    until("the reads to end", async || {
        let before = fixture.verifier.reads()?;
        controller.counts("handover_reconciles_total", &[("controller", "trustee")], 6).await?;
        (fixture.verifier.reads()? == before).then_some(before).context("it goes on reading")
    })
    .await
}

pub async fn take_over_waits_while_anyone_would_gain_or_lose_access(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::LocalFs).await?;
    let (operator, verifier) = (Operator::install(&fixture).await?, &*fixture.verifier);
    let controller = fixture.launch().start().await?;
    fixture.excuse();
    let kept = computed(&fixture, "kept", 1).await?;
    let (withdrawn, added) = (computed(&fixture, "withdrawn", 2).await?, computed(&fixture, "added", 3).await?);
    remove(&fixture.images, "added").await?;
    let (public_key, key) = attestation_key()?;
    operator.register("a", &public_key).await?;
    operator.add_machine("azure").await?;
    for image in [&kept, &withdrawn] {
        approve_upstream(&operator, image).await?;
    }
    let admitted = async || {
        let azure = json!({"az-snp-vtpm": quote(&kept, "")});
        let mut verdicts = Vec::new();
        for claims in [quote(&kept, &key), quote(&added, &key), azure, quote(&withdrawn, &key)] {
            verdicts.push(verifier.accepts(&claims).await?);
        }
        anyhow::Ok(verdicts)
    };

    env.say("Both sides agreed. Then upstream approves one image and withdraws another, and takeOver is set.");
    approve_upstream(&operator, &added).await?;
    operator.withdraw("withdrawn").await?;
    take_over(&fixture, json!({})).await?;
    let trustee = until("a verdict", async || {
        let trustee = fixture.trustees.get("main").await?;
        (!condition(&trustee, "Ready").is_null()).then_some(trustee).context("there is none")
    })
    .await?;
    ensure!(admitted().await? == [true, true, true, false], "access has changed: {trustee}");
    for words in ["nodes would be denied: added", "nodes would be admitted: withdrawn", "Machines: machine-azure"] {
        says(&fixture.trustees, "main", "Ready", words).await?;
    }
    reaches(&fixture.images, "kept", "Ready", WAITS).await?;

    env.say("It reads nothing while it waits, also when a pass is made.");
    let reads = reads_end(&fixture, &controller).await?;
    fixture.trustees.patch("main", &json!({"metadata": {"annotations": {"nudge": "1"}}})).await?;
    ensure!(reads_end(&fixture, &controller).await? == reads && !verifier.has_policy());

    env.say("Trustee's pod is replaced. That it holds nothing for now is no reason to go ahead.");
    verifier.stop();
    verifier.storage.wipe()?;
    verifier.restart().await?;
    says(&fixture.trustees, "main", "Ready", "holds no PCR values").await?;
    says(&fixture.trustees, "main", "Ready", "nodes would be denied: added").await?;
    operator.restart().await?;
    ensure!(!verifier.has_policy());

    env.say("An image that is not computed or has no platform is waited for.");
    let unpushed = format!("{}/{}", fixture.registry.address, fixture.distribution.image(4, 4)?.name());
    fixture.approve("late", &unpushed).await?;
    says(&fixture.trustees, "main", "Ready", "late (not computed)").await?;
    remove(&fixture.images, "late").await?;
    remove(&fixture.platforms, "default").await?;
    says(&fixture.trustees, "main", "Ready", "kept (no BootPlatform)").await?;
    reaches(&fixture.trustees, "main", "Ready", "ImagesNotReady").await?;
    fixture.platforms.create(&object("BootPlatform", "default", json!({"secureBoot": true}))).await?;

    env.say("Each step that the message names is taken, and the mixed states of the two images are no difference.");
    remove(&fixture.images, "withdrawn").await?;
    approve_again(&fixture, &added).await?;
    ensure!(admitted().await? == [true, true, true, false] && !verifier.has_policy());
    fixture.trustees.patch("main", &json!({"spec": {"requireTrustedKey": false}})).await?;
    ready(&fixture.trustees, "main").await?;
    ensure!(admitted().await? == [true, true, true, false] && verifier.has_policy());
    ensure!(verifier.our_pcr4().await? == verifier.list("tpm_pcr4").await? && verifier.our_pcr4().await?.len() == 4);

    env.say("From now on the two may differ. The wait does not come back with a new pod and a new controller.");
    remove(&fixture.images, "added").await?;
    controller.process().kill();
    operator.replace_trustee().await?;
    controller.restart(env).await?;
    until("our policy", async || verifier.has_policy().then_some(()).context("it is the operator's")).await?;
    ready(&fixture.trustees, "main").await?;
    ensure!(admitted().await? == [true, false, true, false]);

    env.say("Nor after a restore without status, unless the operator's rules have held meanwhile.");
    remove(&fixture.trustees, "main").await?;
    take_over(&fixture, json!({"requireTrustedKey": false})).await?;
    ensure!(ready(&fixture.trustees, "main").await?["status"]["ownership"]["takenOver"] == true);
    remove(&fixture.trustees, "main").await?;
    reaches(&fixture.images, "kept", "Ready", "NoTrustee").await?;
    operator.restart().await?;
    take_over(&fixture, json!({"requireTrustedKey": false})).await?;
    says(&fixture.trustees, "main", "Ready", "nodes would be denied: added").await?;
    ensure!(admitted().await? == [true, true, true, false]);
    Ok(())
}

pub async fn only_the_very_difference_that_was_shown_can_be_accepted(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::LocalFs).await?;
    let (operator, verifier) = (Operator::install(&fixture).await?, &*fixture.verifier);
    let controller = fixture.launch().start().await?;
    fixture.excuse();
    let (image, (public_key, key)) = (computed(&fixture, "os", 1).await?, attestation_key()?);
    operator.register("a", &public_key).await?;
    approve_upstream(&operator, &image).await?;
    let annotate = async |value: &str| {
        fixture.trustees.patch("main", &json!({"metadata": {"annotations": {ACCEPT_DIFFERENCE: value}}})).await
    };

    env.say("Upstream has withdrawn its last image, whose values stay in Trustee. Empty lists would deny its nodes.");
    operator.withdraw("os").await?;
    remove(&fixture.images, "os").await?;
    take_over(&fixture, json!({})).await?;
    let first = says(&fixture.trustees, "main", "Ready", "left its last list").await?;
    let digest = message(&first, "Ready").rsplit('=').next().unwrap_or_default();
    annotate("true").await?;
    says(&fixture.trustees, "main", "Ready", "for another difference").await?;

    env.say("Those lists are no approval either.");
    approve_again(&fixture, &image).await?;
    says(&fixture.trustees, "main", "Ready", "nodes would be admitted: os").await?;

    env.say("Both approve it, and we would check its PCR 7. The earlier digest does not stand for that.");
    let machine = json!(BootPlatformSpec::from(&fixture.distribution.machine()));
    fixture.platforms.patch("default", &json!({"spec": machine})).await?;
    says(
        &fixture.trustees,
        "main",
        "Ready",
        "Nothing checks PCR 7 now, and it would have to match on the nodes of: image os",
    )
    .await?;
    approve_upstream(&operator, &image).await?;
    annotate(digest).await?;
    until("the images to be the same", async || {
        let trustee = reaches(&fixture.trustees, "main", "Ready", WAITS).await?;
        ensure!(!message(&trustee, "Ready").contains("these images"), "{trustee}");
        Ok(())
    })
    .await?;
    some_checks_pass(&controller).await?;
    ensure!(verifier.accepts(&quote(&image, &key)).await? && !verifier.has_policy());

    accept(&fixture).await?;
    let mut node = quote(&image, &key);
    ensure!(!verifier.accepts(&node).await?);
    node["tpm"]["pcr07"] = pcr(&ready(&fixture.images, "os").await?, 7).into();
    ensure!(verifier.accepts(&node).await?);
    Ok(())
}

/// As with a Trustee resource in another namespace than the operator's.
pub async fn a_trustee_that_someone_else_filled_is_not_emptied(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::LocalFs).await?;
    let (verifier, controller) = (&*fixture.verifier, fixture.launch().start().await?);
    fixture.excuse();
    let (image, (public_key, key)) = (computed(&fixture, "os", 1).await?, attestation_key()?);
    remove(&fixture.images, "os").await?;
    verifier.restart().await?;
    let fill = async || {
        for (name, item) in [("tpm_pcr4", pcr(&image, 4)), ("tpm_pcr14", pcr(&image, 14)), ("trusted_aks", key.clone())]
        {
            verifier.write(name, json!([item, item])).await?;
        }
        anyhow::Ok(())
    };
    fill().await?;
    fixture.connect(json!({"takeOver": true})).await?;
    let trustee = reaches(&fixture.trustees, "main", "Ready", WAITS).await?;
    for words in ["has no TrustedExecutionCluster", &pcr(&image, 4)[..12], "keys would be denied"] {
        ensure!(message(&trustee, "Ready").contains(words), "{trustee}");
    }
    let reads = verifier.reads()?;
    ensure!(reads_end(&fixture, &controller).await? == reads);
    ensure!(verifier.read(RECORD).await?.is_null() && !verifier.has_policy(), "it has left a trace");
    ensure!(verifier.list("trusted_aks").await?.len() == 2);

    env.say("Its pod is replaced while pcr-store is down, and whoever filled it has yet to do so again.");
    controller.process().kill();
    verifier.stop();
    verifier.storage.wipe()?;
    verifier.restart().await?;
    controller.restart(env).await?;
    says(&fixture.trustees, "main", "Ready", "has lost its lists").await?;
    ensure!(verifier.read(RECORD).await?.is_null() && !verifier.has_policy(), "it has taken over");
    fill().await?;

    approve_again(&fixture, &image).await?;
    fixture.keys.create(&object("AttestationKey", "node", json!({"publicKey": public_key}))).await?;
    ensure!(ready(&fixture.trustees, "main").await?["status"]["takeoverWaits"].is_null());
    ensure!(verifier.accepts(&quote(&image, &key)).await?);
    Ok(())
}

pub async fn a_trustee_without_an_admin_api_is_named(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::LocalFs).await?;
    Operator::install(&fixture).await?.secrets.delete("trustee-auth").await?;
    fixture.launch().start().await?;
    take_over(&fixture, json!({})).await?;
    ensure!(message(&reaches(&fixture.trustees, "main", "Ready", "NoAdminApi").await?, "Ready").contains("0.2.2"));
    fixture.share_admin_key().await?;
    ready(&fixture.trustees, "main").await.map(drop)
}

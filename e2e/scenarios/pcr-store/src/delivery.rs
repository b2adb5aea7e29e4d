//! From stored values to what Trustee holds.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use handover_lab::{TestEnv, pki::Authority, registry::behind_tls, until};
use handover_runtime::lock;
use pcr_store::api::FINALIZER;
use serde_json::{Value, json};
use trustee_double::{Kind, admin::Admin};

use crate::fixture::{
    Fixture, attestation_key, condition, gone, message, object, pcr, reaches, ready, remove, some_checks_pass, withhold,
};
use crate::takeover::accept;
use crate::verifier::REAL;

/// The PCRs of a node that has booted `image`.
fn booted(image: &Value) -> Value {
    json!({"pcr04": pcr(image, 4), "pcr14": pcr(image, 14)})
}

/// Upstream does not notice an empty Trustee, and leaves the last image's values in it.
pub async fn two_images_are_published_healed_and_withdrawn(env: &TestEnv) -> Result<()> {
    let (fixture, controller) = Fixture::standard(env).await?;
    let registry = if fixture.registry.real().is_some() { "a real registry" } else { "the lab's small registry" };
    let trustee = if REAL.is_some() { "the real server" } else { "a stand-in" };
    env.say(format!(
        "Two bootable images with different boot loaders and kernels are in {registry}. Trustee is {trustee}."
    ));
    let old = fixture.publish("os-v1", 1, 1).await?;
    env.say(format!(
        "Approved the image os-v1. pcr-store read it, and predicts that PCR 4 will be {:.16}...",
        pcr(&old, 4)
    ));
    let new = fixture.publish("os-v2", 2, 2).await?;
    env.say("Approved os-v2. A node may boot either loader with either kernel, so Trustee accepts four values:");
    let values = fixture.verifier.list("tpm_pcr4").await?;
    ensure!(values.len() == 4, "{values:?}");
    for value in &values {
        let own = [(&old, "os-v1"), (&new, "os-v2")].into_iter().find(|(image, _)| pcr(image, 4) == *value);
        env.say(format!(
            "  {value:.16}...  {}",
            own.map_or("a node that is halfway through the upgrade", |(_, name)| name)
        ));
    }
    ready(&fixture.trustees, "main").await?;
    ensure!(fixture.verifier.approves(&booted(&old)).await? && fixture.verifier.approves(&booted(&new)).await?);

    env.say("Trustee restarts and loses its storage.");
    let wiped = Instant::now();
    fixture.verifier.restart().await?;
    ensure!(fixture.published("tpm_pcr4", 4).await? == values);
    until("the policy", async || fixture.verifier.approves(&booted(&old)).await?.then_some(()).context("refused"))
        .await?;
    env.say(format!(
        "pcr-store noticed, and restored the values and the policies in {:.1} s.",
        wiped.elapsed().as_secs_f64()
    ));
    let repairs = async || controller.metric("handover_pcr_store_trustee_repairs_total", &[]).await?.context("none");
    if !env.has_faults() {
        until("the repair to be counted", repairs).await?;
    }

    remove(&fixture.images, "os-v1").await?;
    ensure!(fixture.verifier.list("tpm_pcr4").await? == [pcr(&new, 4)]);
    ensure!(!fixture.verifier.approves(&booted(&old)).await? && fixture.verifier.approves(&booted(&new)).await?);
    env.say("Deleted os-v1. The deletion finished only after Trustee had begun to refuse that image.");

    remove(&fixture.images, "os-v2").await?;
    for name in ["tpm_pcr4", "tpm_pcr14", "tpm_pcr_tuples"] {
        ensure!(fixture.verifier.read(name).await? == json!([]), "{name} is not empty");
    }
    ensure!(!fixture.verifier.approves(&booted(&new)).await?);
    env.say("Deleted os-v2 too, and Trustee now refuses every image. Approving os-v2 again.");
    fixture.approve("os-v2", new["spec"]["image"].as_str().unwrap_or_default()).await?;
    ready(&fixture.images, "os-v2").await?;
    env.export("NEW_IMAGE", fixture.push(3, 3).await?);
    let get = format!("kubectl get --namespace {}", env.namespace());
    env.suggest(format!("{get} approvedimages.attestation.handover.dev,trustees.attestation.handover.dev"));
    env.suggest(format!("{get} approvedimages.attestation.handover.dev os-v2 --output yaml"));
    // What `demo --keep` leaves running must outlive this script.
    lock(&env.state::<std::sync::Mutex<Vec<Fixture>>>()).push(fixture);
    Ok(())
}

/// Upstream only logs a failed push: the image counts as usable, and finalizers are released.
pub async fn an_unreachable_trustee_blocks_ready_and_deletion(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::LocalFs).await?;
    let controller = fixture.launch().start().await?;
    fixture.connect(json!({"takeOver": true})).await?;
    fixture.publish("old", 1, 1).await?;
    fixture.verifier.stop();
    reaches(&fixture.trustees, "main", "Ready", "TrusteeUnreachable").await?;
    fixture.approve("new", &fixture.push(1, 2).await?).await?;
    let new = reaches(&fixture.images, "new", "Ready", "TrusteeUnreachable").await?;
    ensure!(condition(&new, "Committed")["status"] == "True");

    fixture.images.delete("old").await?;
    let stored = reaches(&fixture.images, "old", "Ready", "TrusteeUnreachable").await?;
    ensure!(message(&stored, "Ready").contains(FINALIZER), "the way out is not named: {stored}");
    controller.restart(env).await?;
    some_checks_pass(&controller).await?;
    ensure!(controller.metric("handover_pcr_store_objects", &[("state", "withdrawing")]).await? == Some(1.0));
    ensure!(controller.metric("handover_pcr_store_trustee_ready", &[]).await? == Some(0.0));
    fixture.verifier.restart().await?;
    gone(&fixture.images, "old").await?;
    ensure!(fixture.verifier.list("tpm_pcr4").await? == [pcr(&new, 4)]);

    env.say("Trustee is gone for good, and its resource is deleted.");
    fixture.verifier.stop();
    fixture.images.delete("new").await?;
    reaches(&fixture.images, "new", "Ready", "TrusteeUnreachable").await?;
    fixture.trustees.delete("main").await?;
    gone(&fixture.images, "new").await?;
    let cleared = async || {
        controller.metric("handover_pcr_store_trustee_ready", &[]).await?.is_none().then_some(()).context("there")
    };
    until("the gauges to go", cleared).await
}

/// With LocalJson, Trustee v0.20.0 answers 200 to an update and keeps the old value.
pub async fn a_dropped_write_is_not_taken_for_success(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::LocalJson).await?;
    fixture.launch().start().await?;
    fixture.approve("old", &fixture.push(1, 1).await?).await?;
    reaches(&fixture.images, "old", "Ready", "NoTrustee").await?;
    fixture.connect(json!({})).await?;
    let old = reaches(&fixture.images, "old", "Ready", "AdmitsStrangers").await?;

    fixture.approve("new", &fixture.push(1, 2).await?).await?;
    reaches(&fixture.images, "new", "Ready", "WriteDropped").await?;
    fixture.images.delete("old").await?;
    reaches(&fixture.images, "old", "Ready", "WriteDropped").await?;
    reaches(&fixture.trustees, "main", "Ready", "WriteDropped").await?;
    ensure!(fixture.verifier.list("tpm_pcr4").await? == [pcr(&old, 4)]);

    env.say("It drops our policies too.");
    fixture.trustees.patch("main", &json!({"spec": {"external": {"takeOver": true}}})).await?;
    let trustee = reaches(&fixture.trustees, "main", "Enforcing", "AdmitsStrangers").await?;
    ensure!(message(&trustee, "Enforcing").contains("LocalJson"), "{trustee}");
    Ok(())
}

pub async fn what_others_wrote_is_overwritten_only_with_take_over(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::LocalFs).await?;
    fixture.excuse();
    fixture.verifier.restart().await?;
    fixture.verifier.write("tpm_pcr4", json!(["theirs"])).await?;
    fixture.verifier.write("unrelated", json!(1)).await?;
    fixture.launch().start().await?;
    fixture.connect(json!({})).await?;
    fixture.approve("os", &fixture.push(1, 1).await?).await?;
    let image = reaches(&fixture.images, "os", "Ready", "NotOurs").await?;
    reaches(&fixture.trustees, "main", "PolicyInstalled", "NotOurs").await?;
    ensure!(fixture.verifier.list("tpm_pcr4").await? == ["theirs"] && !fixture.verifier.has_policy());

    let take_over =
        async |on: bool| fixture.trustees.patch("main", &json!({"spec": {"external": {"takeOver": on}}})).await;
    take_over(true).await?;
    accept(&fixture).await?;
    ready(&fixture.images, "os").await?;
    reaches(&fixture.trustees, "main", "PolicyInstalled", "Installed").await?;
    ensure!(
        fixture.verifier.list("tpm_pcr4").await? == [pcr(&image, 4)] && fixture.verifier.read("unrelated").await? == 1
    );
    fixture.verifier.write("tpm_pcr4", json!(["one", "two"])).await?;
    fixture.published("tpm_pcr4", 1).await?;

    env.say("Without takeOver, what we wrote is still ours, until someone else writes it.");
    take_over(false).await?;
    reaches(&fixture.trustees, "main", "PolicyInstalled", "NotOurs").await?;
    fixture.publish("next", 1, 2).await?;
    fixture.verifier.write("tpm_pcr4", json!(["theirs"])).await?;
    reaches(&fixture.trustees, "main", "Ready", "NotOurs").await?;
    ensure!(fixture.verifier.list("tpm_pcr4").await? == ["theirs"]);
    Ok(())
}

/// Upstream never passes on a changed key.
pub async fn keys_are_trusted_changed_and_withdrawn(env: &TestEnv) -> Result<()> {
    let (fixture, _) = Fixture::standard(env).await?;
    let image = fixture.publish("os", 1, 1).await?;
    ready(&fixture.trustees, "main").await?;
    let passes = async |key: &str| {
        fixture
            .verifier
            .accepts(&json!({"tpm": {"pcr04": pcr(&image, 4), "pcr14": pcr(&image, 14), "ak_public": key}}))
            .await
    };
    let ((first, first_claim), (second, second_claim)) = (attestation_key()?, attestation_key()?);
    ensure!(!passes(&first_claim).await?);
    let pasted = format!("\u{feff}{}", first.replace('\n', "\r\n"));
    fixture.keys.create(&object("AttestationKey", "node", json!({"publicKey": pasted}))).await?;
    ready(&fixture.keys, "node").await?;
    ensure!(passes(&first_claim).await? && !passes(&second_claim).await?);

    env.say("Azure's vTPM names no key, and passes only where none is required.");
    let azure = json!({"az-snp-vtpm": {"tpm": booted(&image)}});
    ensure!(!fixture.verifier.accepts(&azure).await?);
    fixture.trustees.patch("main", &json!({"spec": {"requireTrustedKey": false}})).await?;
    ready(&fixture.trustees, "main").await?;
    ensure!(fixture.verifier.accepts(&azure).await? && !passes(&second_claim).await?);

    fixture.keys.patch("node", &json!({"spec": {"publicKey": second}})).await?;
    ready(&fixture.keys, "node").await?;
    ensure!(!passes(&first_claim).await? && passes(&second_claim).await?);
    fixture.keys.patch("node", &json!({"spec": {"publicKey": "a slip"}})).await?;
    reaches(&fixture.keys, "node", "Ready", "InvalidKey").await?;
    ensure!(passes(&second_claim).await?, "a slip must not lock the node out");
    fixture.keys.patch("node", &json!({"spec": {"publicKey": rcgen::KeyPair::generate()?.public_key_pem()}})).await?;
    let elliptic = reaches(&fixture.keys, "node", "Ready", "InvalidKey").await?;
    ensure!(
        message(&elliptic, "Ready").contains("RSASSA") && fixture.verifier.list("trusted_aks").await? == [second_claim]
    );

    fixture.verifier.stop();
    fixture.keys.delete("node").await?;
    reaches(&fixture.keys, "node", "Ready", "TrusteeUnreachable").await?;
    fixture.verifier.restart().await?;
    gone(&fixture.keys, "node").await?;
    ensure!(fixture.verifier.read("trusted_aks").await? == json!([]));
    Ok(())
}

pub async fn a_failed_list_or_a_restart_shrinks_nothing(env: &TestEnv) -> Result<()> {
    let (fixture, controller) = Fixture::standard(env).await?;
    fixture.publish("old", 1, 1).await?;
    fixture.publish("new", 2, 2).await?;
    fixture.keys.create(&object("AttestationKey", "node", json!({"publicKey": attestation_key()?.0}))).await?;
    ready(&fixture.keys, "node").await?;
    some_checks_pass(&controller).await?;

    env.say("The controller restarts while the registry is away, and has nothing to write.");
    let writes = || anyhow::Ok(env.requests()?.iter().filter(|request| request.is_write()).count());
    let (before, downloads) = (writes()?, fixture.registry.pulled().len());
    controller.restart(env).await?;
    some_checks_pass(&controller).await?;
    ensure!(controller.metric("handover_pcr_store_trustee_writes_total", &[]).await? == Some(0.0));
    ensure!((writes()?, fixture.registry.pulled().len()) == (before, downloads));

    let withhold = async |group: &str| {
        let chosen = |rule: &Value| rule["apiGroups"][0] == group;
        withhold(env, env.namespace(), chosen, &["get"]).await
    };

    env.say("Upstream's keys cannot be listed: keys can be added, but none leaves.");
    withhold(pcr_store::upstream::GROUP).await?;
    until("the failure to be noticed", async || {
        fixture
            .trustees
            .patch("main", &json!({"metadata": {"annotations": {"nudge": fastrand::u32(..).to_string()}}}))
            .await?;
        // Another change during the pass would make its status conflict.
        some_checks_pass(&controller).await?;
        (condition(&fixture.trustees.get("main").await?, "Ready")["reason"] == "ListFailed")
            .then_some(())
            .context("not yet")
    })
    .await?;
    fixture.keys.delete("node").await?;
    fixture.keys.create(&object("AttestationKey", "other", json!({"publicKey": attestation_key()?.0}))).await?;
    reaches(&fixture.keys, "node", "Ready", "ListFailed").await?;
    ready(&fixture.keys, "other").await?;
    ensure!(fixture.verifier.our_keys().await?.len() == 2);

    withhold("none").await?;
    gone(&fixture.keys, "node").await?;
    fixture.published("trusted_aks", 1).await.map(drop)
}

pub async fn a_refused_write_does_not_delay_a_repair(env: &TestEnv) -> Result<()> {
    let (fixture, controller) = Fixture::standard(env).await?;
    fixture.publish("os", 1, 1).await?;
    let forbid = async |resource: &str| {
        let chosen = |rule: &Value| rule["resources"].as_array().is_some_and(|all| all.contains(&json!(resource)));
        withhold(env, env.namespace(), chosen, &["list", "watch"]).await
    };
    // A Role takes a moment to bind, so keys are added until one is affected.
    let add_key = async || {
        let (name, spec) = (format!("node-{}", fastrand::u64(..)), json!({"publicKey": attestation_key()?.0}));
        fixture.keys.create(&object("AttestationKey", &name, spec)).await
    };

    env.say("A new key is refused its finalizer, and Trustee restarts empty.");
    forbid("attestationkeys").await?;
    until("a finalizer to be refused", async || {
        add_key().await?;
        let trustee = fixture.trustees.get("main").await?;
        ensure!(message(&trustee, "Ready").contains("cannot be given its finalizer"), "{trustee}");
        Ok(())
    })
    .await?;
    fixture.verifier.restart().await?;
    fixture.published("tpm_pcr4", 1).await?;
    let trusted = until("the keys", async || fixture.verifier.list("trusted_aks").await).await?;
    ensure!(trusted.len() < fixture.keys.list().await?.len());
    forbid("nothing").await?;
    fixture.published("trusted_aks", fixture.keys.list().await?.len()).await?;

    env.say("No status can be written. The retries of that back off, and the checks of Trustee do not.");
    forbid("trustees/status").await?;
    until("a status to be refused", async || {
        add_key().await?;
        env.events("main", "StatusRefused").await?.pop().context("not yet")
    })
    .await?;
    controller.counts("handover_reconciles_total", &[("controller", "trustee")], 15).await?;
    fixture.verifier.restart().await?;
    fixture.published("tpm_pcr4", 1).await.map(drop)
}

pub async fn the_size_limit_is_announced_and_keeps_only_newcomers_out(env: &TestEnv) -> Result<()> {
    let (fixture, _) = Fixture::standard(env).await?;
    // Sixteen combinations take 3,400 bytes of this, and twenty-five do not fit.
    fixture.trustees.patch("main", &json!({"spec": {"requestLimitBytes": 4096}})).await?;
    for index in 1..=3 {
        fixture.publish(&format!("os-{index}"), index, index).await?;
    }
    reaches(&fixture.trustees, "main", "WithinLimit", "Fits").await?;
    fixture.publish("os-4", 4, 4).await?;
    ensure!(
        condition(&reaches(&fixture.trustees, "main", "WithinLimit", "NearLimit").await?, "Ready")["status"] == "True"
    );
    let before = fixture.verifier.list("tpm_pcr4").await?;

    fixture.approve("a-newcomer", &fixture.push(5, 5).await?).await?;
    reaches(&fixture.images, "a-newcomer", "Ready", "TooLarge").await?;
    reaches(&fixture.trustees, "main", "WithinLimit", "TooLarge").await?;
    ensure!(before.len() == 16 && fixture.verifier.list("tpm_pcr4").await? == before);
    remove(&fixture.images, "os-1").await?;
    ready(&fixture.images, "a-newcomer").await.map(drop)
}

pub async fn tls_and_a_rotated_admin_key_need_no_restart(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::LocalFs).await?;
    fixture.launch().value("managedTrustees", json!({"enabled": false})).start().await?;
    let authority = Authority::new()?;
    let (address, _tls) = behind_tls(fixture.verifier.address, &authority.issue(&["127.0.0.1"])?).await?;
    let url = format!("https://{address}");
    fixture.connect(json!({"url": url, "caBundle": Authority::new()?.certificate(), "takeOver": true})).await?;
    let refused = reaches(&fixture.trustees, "main", "Ready", "TrusteeUnreachable").await?;
    ensure!(message(&refused, "Ready").contains("certificate"), "{refused}");
    fixture.trustees.patch("main", &json!({"spec": {"external": {"caBundle": authority.certificate()}}})).await?;
    ready(&fixture.trustees, "main").await?;

    *lock(&fixture.verifier.admin) = Admin::generate()?;
    fixture.verifier.restart().await?;
    reaches(&fixture.trustees, "main", "Ready", "Unauthorized").await?;
    fixture.put_secret("trustee-auth", "private.key", "not a key").await?;
    reaches(&fixture.trustees, "main", "Ready", "InvalidSecret").await?;
    fixture.share_admin_key().await?;
    ready(&fixture.trustees, "main").await.map(drop)
}

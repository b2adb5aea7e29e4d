//! From stored values to what Trustee holds.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use handover_lab::{Stage, pki::Authority, registry::behind_tls, until};
use handover_runtime::lock;
use pcr_store::api::FINALIZER;
use serde_json::{Value, json};
use trustee_double::{Kind, admin::Admin};

use crate::takeover::accept;
use crate::verifier::REAL;
use crate::world::{
    World, attestation_key, condition, gone, message, object, pcr, reaches, ready, remove, some_checks_pass, withhold,
};

/// The PCRs of a node that has booted `image`.
fn booted(image: &Value) -> Value {
    json!({"pcr04": pcr(image, 4), "pcr14": pcr(image, 14)})
}

/// Upstream does not notice an empty Trustee, and leaves the last image's values in it.
pub async fn two_images_are_published_healed_and_withdrawn(stage: &Stage) -> Result<()> {
    let (world, controller) = World::standard(stage).await?;
    let registry = if world.registry.real().is_some() { "a real registry" } else { "the lab's small registry" };
    let trustee = if REAL.is_some() { "the real one" } else { "a double" };
    stage.say(format!(
        "Two generated images, which differ in GRUB and kernel, are in {registry}. Trustee is {trustee}."
    ));
    let old = world.publish("stable", 1, 1).await?;
    stage.say(format!("Approved \"stable\". Its layers were streamed, and its PCR 4 is {:.16}...", pcr(&old, 4)));
    let new = world.publish("next", 2, 2).await?;
    stage.say("Approved \"next\". A node may have either loader with either kernel, so Trustee holds four values:");
    let values = world.verifier.list("tpm_pcr4").await?;
    ensure!(values.len() == 4, "{values:?}");
    for value in &values {
        let own = [(&old, "stable"), (&new, "next")].into_iter().find(|(image, _)| pcr(image, 4) == *value);
        stage.say(format!("  {value:.16}...  {}", own.map_or("in the middle of an upgrade", |(_, name)| name)));
    }
    ready(&world.trustees, "main").await?;
    ensure!(world.verifier.approves(&booted(&old)).await? && world.verifier.approves(&booted(&new)).await?);

    stage.say("Trustee restarts with empty storage.");
    let wiped = Instant::now();
    world.verifier.restart().await?;
    ensure!(world.published("tpm_pcr4", 4).await? == values);
    until("the policy", async || world.verifier.approves(&booted(&old)).await?.then_some(()).context("refused"))
        .await?;
    stage.say(format!("The values and the policy were back after {:.1} s.", wiped.elapsed().as_secs_f64()));
    let repairs = async || controller.metric("handover_pcr_store_trustee_repairs_total", &[]).await?.context("none");
    if !stage.has_faults() {
        until("the repair to be counted", repairs).await?;
    }

    remove(&world.images, "stable").await?;
    ensure!(world.verifier.list("tpm_pcr4").await? == [pcr(&new, 4)]);
    ensure!(!world.verifier.approves(&booted(&old)).await? && world.verifier.approves(&booted(&new)).await?);
    stage.say("Withdrew \"stable\". It went only once Trustee had dropped its values, and the policy now refuses it.");

    remove(&world.images, "next").await?;
    for name in ["tpm_pcr4", "tpm_pcr14", "tpm_pcr_tuples"] {
        ensure!(world.verifier.read(name).await? == json!([]), "{name} is not empty");
    }
    ensure!(!world.verifier.approves(&booted(&new)).await?);
    stage.say("Withdrew the last image. Trustee holds empty lists, and not the last ones. Approving it once more.");
    world.approve("next", new["spec"]["image"].as_str().unwrap_or_default()).await?;
    ready(&world.images, "next").await?;
    stage.suggest("kubectl get approvedimages,trustees");
    stage.suggest("kubectl get approvedimage next -o yaml");
    // What `demo --keep` leaves running must outlive this script.
    lock(&stage.state::<std::sync::Mutex<Vec<World>>>()).push(world);
    Ok(())
}

/// Upstream only logs a failed push: the image counts as usable, and finalizers are released.
pub async fn an_unreachable_trustee_holds_back_ready_and_deletion(stage: &Stage) -> Result<()> {
    let world = World::new(stage, Kind::LocalFs).await?;
    let controller = world.launch().start().await?;
    world.connect(json!({"takeOver": true})).await?;
    world.publish("old", 1, 1).await?;
    world.verifier.stop();
    reaches(&world.trustees, "main", "Ready", "TrusteeUnreachable").await?;
    world.approve("new", &world.push(1, 2).await?).await?;
    let new = reaches(&world.images, "new", "Ready", "TrusteeUnreachable").await?;
    ensure!(condition(&new, "Committed")["status"] == "True");

    world.images.delete("old").await?;
    let held = reaches(&world.images, "old", "Ready", "TrusteeUnreachable").await?;
    ensure!(message(&held, "Ready").contains(FINALIZER), "the way out is not named: {held}");
    controller.restart(stage).await?;
    some_checks_pass(&controller).await?;
    ensure!(controller.metric("handover_pcr_store_objects", &[("state", "withdrawing")]).await? == Some(1.0));
    ensure!(controller.metric("handover_pcr_store_trustee_ready", &[]).await? == Some(0.0));
    world.verifier.restart().await?;
    gone(&world.images, "old").await?;
    ensure!(world.verifier.list("tpm_pcr4").await? == [pcr(&new, 4)]);

    stage.say("Trustee is gone for good, and its resource is deleted.");
    world.verifier.stop();
    world.images.delete("new").await?;
    reaches(&world.images, "new", "Ready", "TrusteeUnreachable").await?;
    world.trustees.delete("main").await?;
    gone(&world.images, "new").await?;
    let cleared = async || {
        controller.metric("handover_pcr_store_trustee_ready", &[]).await?.is_none().then_some(()).context("there")
    };
    until("the gauges to go", cleared).await
}

/// With LocalJson, Trustee v0.20.0 answers 200 to an update and keeps the old value.
pub async fn a_dropped_write_is_not_taken_for_success(stage: &Stage) -> Result<()> {
    let world = World::new(stage, Kind::LocalJson).await?;
    world.launch().start().await?;
    world.approve("old", &world.push(1, 1).await?).await?;
    reaches(&world.images, "old", "Ready", "NoTrustee").await?;
    world.connect(json!({})).await?;
    let old = reaches(&world.images, "old", "Ready", "AdmitsStrangers").await?;

    world.approve("new", &world.push(1, 2).await?).await?;
    reaches(&world.images, "new", "Ready", "WriteDropped").await?;
    world.images.delete("old").await?;
    reaches(&world.images, "old", "Ready", "WriteDropped").await?;
    reaches(&world.trustees, "main", "Ready", "WriteDropped").await?;
    ensure!(world.verifier.list("tpm_pcr4").await? == [pcr(&old, 4)]);

    stage.say("It drops our policies too.");
    world.trustees.patch("main", &json!({"spec": {"external": {"takeOver": true}}})).await?;
    let trustee = reaches(&world.trustees, "main", "Enforcing", "AdmitsStrangers").await?;
    ensure!(message(&trustee, "Enforcing").contains("LocalJson"), "{trustee}");
    Ok(())
}

pub async fn what_others_wrote_is_overwritten_only_with_take_over(stage: &Stage) -> Result<()> {
    let world = World::new(stage, Kind::LocalFs).await?;
    world.excuse();
    world.verifier.restart().await?;
    world.verifier.write("tpm_pcr4", json!(["theirs"])).await?;
    world.verifier.write("unrelated", json!(1)).await?;
    world.launch().start().await?;
    world.connect(json!({})).await?;
    world.approve("os", &world.push(1, 1).await?).await?;
    let image = reaches(&world.images, "os", "Ready", "NotOurs").await?;
    reaches(&world.trustees, "main", "PolicyInstalled", "NotOurs").await?;
    ensure!(world.verifier.list("tpm_pcr4").await? == ["theirs"] && !world.verifier.has_policy());

    let take_over =
        async |on: bool| world.trustees.patch("main", &json!({"spec": {"external": {"takeOver": on}}})).await;
    take_over(true).await?;
    accept(&world).await?;
    ready(&world.images, "os").await?;
    reaches(&world.trustees, "main", "PolicyInstalled", "Installed").await?;
    ensure!(world.verifier.list("tpm_pcr4").await? == [pcr(&image, 4)] && world.verifier.read("unrelated").await? == 1);
    world.verifier.write("tpm_pcr4", json!(["one", "two"])).await?;
    world.published("tpm_pcr4", 1).await?;

    stage.say("Without takeOver, what we wrote is still ours, until someone else writes it.");
    take_over(false).await?;
    reaches(&world.trustees, "main", "PolicyInstalled", "NotOurs").await?;
    world.publish("next", 1, 2).await?;
    world.verifier.write("tpm_pcr4", json!(["theirs"])).await?;
    reaches(&world.trustees, "main", "Ready", "NotOurs").await?;
    ensure!(world.verifier.list("tpm_pcr4").await? == ["theirs"]);
    Ok(())
}

/// Upstream never passes on a changed key.
pub async fn keys_are_trusted_changed_and_withdrawn(stage: &Stage) -> Result<()> {
    let (world, _) = World::standard(stage).await?;
    let image = world.publish("os", 1, 1).await?;
    ready(&world.trustees, "main").await?;
    let passes = async |key: &str| {
        world
            .verifier
            .accepts(&json!({"tpm": {"pcr04": pcr(&image, 4), "pcr14": pcr(&image, 14), "ak_public": key}}))
            .await
    };
    let ((first, first_claim), (second, second_claim)) = (attestation_key()?, attestation_key()?);
    ensure!(!passes(&first_claim).await?);
    let pasted = format!("\u{feff}{}", first.replace('\n', "\r\n"));
    world.keys.create(&object("AttestationKey", "node", json!({"publicKey": pasted}))).await?;
    ready(&world.keys, "node").await?;
    ensure!(passes(&first_claim).await? && !passes(&second_claim).await?);

    stage.say("Azure's vTPM names no key, and passes only where none is required.");
    let azure = json!({"az-snp-vtpm": {"tpm": booted(&image)}});
    ensure!(!world.verifier.accepts(&azure).await?);
    world.trustees.patch("main", &json!({"spec": {"requireTrustedKey": false}})).await?;
    ready(&world.trustees, "main").await?;
    ensure!(world.verifier.accepts(&azure).await? && !passes(&second_claim).await?);

    world.keys.patch("node", &json!({"spec": {"publicKey": second}})).await?;
    ready(&world.keys, "node").await?;
    ensure!(!passes(&first_claim).await? && passes(&second_claim).await?);
    world.keys.patch("node", &json!({"spec": {"publicKey": "a slip"}})).await?;
    reaches(&world.keys, "node", "Ready", "InvalidKey").await?;
    ensure!(passes(&second_claim).await?, "a slip must not lock the node out");
    world.keys.patch("node", &json!({"spec": {"publicKey": rcgen::KeyPair::generate()?.public_key_pem()}})).await?;
    let elliptic = reaches(&world.keys, "node", "Ready", "InvalidKey").await?;
    ensure!(
        message(&elliptic, "Ready").contains("RSASSA") && world.verifier.list("trusted_aks").await? == [second_claim]
    );

    world.verifier.stop();
    world.keys.delete("node").await?;
    reaches(&world.keys, "node", "Ready", "TrusteeUnreachable").await?;
    world.verifier.restart().await?;
    gone(&world.keys, "node").await?;
    ensure!(world.verifier.read("trusted_aks").await? == json!([]));
    Ok(())
}

pub async fn a_failed_list_or_a_restart_shrinks_nothing(stage: &Stage) -> Result<()> {
    let (world, controller) = World::standard(stage).await?;
    world.publish("old", 1, 1).await?;
    world.publish("new", 2, 2).await?;
    world.keys.create(&object("AttestationKey", "node", json!({"publicKey": attestation_key()?.0}))).await?;
    ready(&world.keys, "node").await?;
    some_checks_pass(&controller).await?;

    stage.say("The controller restarts while the registry is away, and has nothing to write.");
    let writes = || anyhow::Ok(stage.requests()?.iter().filter(|request| request.is_write()).count());
    let (before, downloads) = (writes()?, world.registry.pulled().len());
    controller.restart(stage).await?;
    some_checks_pass(&controller).await?;
    ensure!(controller.metric("handover_pcr_store_trustee_writes_total", &[]).await? == Some(0.0));
    ensure!((writes()?, world.registry.pulled().len()) == (before, downloads));

    let withhold = async |group: &str| {
        let chosen = |rule: &Value| rule["apiGroups"][0] == group;
        withhold(stage, stage.namespace(), chosen, &["get"]).await
    };

    stage.say("Upstream's keys cannot be listed: keys can be added, but none leaves.");
    withhold(pcr_store::upstream::GROUP).await?;
    until("the failure to be noticed", async || {
        world
            .trustees
            .patch("main", &json!({"metadata": {"annotations": {"nudge": fastrand::u32(..).to_string()}}}))
            .await?;
        // Another change during the pass would make its status conflict.
        some_checks_pass(&controller).await?;
        (condition(&world.trustees.get("main").await?, "Ready")["reason"] == "ListFailed")
            .then_some(())
            .context("not yet")
    })
    .await?;
    world.keys.delete("node").await?;
    world.keys.create(&object("AttestationKey", "other", json!({"publicKey": attestation_key()?.0}))).await?;
    reaches(&world.keys, "node", "Ready", "ListFailed").await?;
    ready(&world.keys, "other").await?;
    ensure!(world.verifier.our_keys().await?.len() == 2);

    withhold("none").await?;
    gone(&world.keys, "node").await?;
    world.published("trusted_aks", 1).await.map(drop)
}

pub async fn a_refused_write_does_not_hold_up_a_repair(stage: &Stage) -> Result<()> {
    let (world, controller) = World::standard(stage).await?;
    world.publish("os", 1, 1).await?;
    let forbid = async |resource: &str| {
        let chosen = |rule: &Value| rule["resources"].as_array().is_some_and(|all| all.contains(&json!(resource)));
        withhold(stage, stage.namespace(), chosen, &["list", "watch"]).await
    };
    // A Role takes a moment to bind, so keys are added until one is affected.
    let add_key = async || {
        let (name, spec) = (format!("node-{}", fastrand::u64(..)), json!({"publicKey": attestation_key()?.0}));
        world.keys.create(&object("AttestationKey", &name, spec)).await
    };

    stage.say("A new key is refused its finalizer, and Trustee restarts empty.");
    forbid("attestationkeys").await?;
    until("a finalizer to be refused", async || {
        add_key().await?;
        let trustee = world.trustees.get("main").await?;
        ensure!(message(&trustee, "Ready").contains("cannot be given its finalizer"), "{trustee}");
        Ok(())
    })
    .await?;
    world.verifier.restart().await?;
    world.published("tpm_pcr4", 1).await?;
    let trusted = until("the keys", async || world.verifier.list("trusted_aks").await).await?;
    ensure!(trusted.len() < world.keys.list().await?.len());
    forbid("nothing").await?;
    world.published("trusted_aks", world.keys.list().await?.len()).await?;

    stage.say("No status can be written. The retries of that back off, and the checks of Trustee do not.");
    forbid("trustees/status").await?;
    until("a status to be refused", async || {
        add_key().await?;
        stage.events("main", "StatusRefused").await?.pop().context("not yet")
    })
    .await?;
    controller.counts("handover_reconciles_total", &[("controller", "trustee")], 15).await?;
    world.verifier.restart().await?;
    world.published("tpm_pcr4", 1).await.map(drop)
}

pub async fn the_size_limit_is_announced_and_keeps_only_newcomers_out(stage: &Stage) -> Result<()> {
    let (world, _) = World::standard(stage).await?;
    // Sixteen combinations take 3,400 bytes of this, and twenty-five do not fit.
    world.trustees.patch("main", &json!({"spec": {"requestLimitBytes": 4096}})).await?;
    for index in 1..=3 {
        world.publish(&format!("os-{index}"), index, index).await?;
    }
    reaches(&world.trustees, "main", "WithinLimit", "Fits").await?;
    world.publish("os-4", 4, 4).await?;
    ensure!(
        condition(&reaches(&world.trustees, "main", "WithinLimit", "NearLimit").await?, "Ready")["status"] == "True"
    );
    let before = world.verifier.list("tpm_pcr4").await?;

    world.approve("a-newcomer", &world.push(5, 5).await?).await?;
    reaches(&world.images, "a-newcomer", "Ready", "TooLarge").await?;
    reaches(&world.trustees, "main", "WithinLimit", "TooLarge").await?;
    ensure!(before.len() == 16 && world.verifier.list("tpm_pcr4").await? == before);
    remove(&world.images, "os-1").await?;
    ready(&world.images, "a-newcomer").await.map(drop)
}

pub async fn tls_and_a_rotated_admin_key_need_no_restart(stage: &Stage) -> Result<()> {
    let world = World::new(stage, Kind::LocalFs).await?;
    world.launch().value("managedTrustees", json!({"enabled": false})).start().await?;
    let authority = Authority::new()?;
    let (address, _tls) = behind_tls(world.verifier.address, &authority.issue(&["127.0.0.1"])?).await?;
    let url = format!("https://{address}");
    world.connect(json!({"url": url, "caBundle": Authority::new()?.certificate(), "takeOver": true})).await?;
    let refused = reaches(&world.trustees, "main", "Ready", "TrusteeUnreachable").await?;
    ensure!(message(&refused, "Ready").contains("certificate"), "{refused}");
    world.trustees.patch("main", &json!({"spec": {"external": {"caBundle": authority.certificate()}}})).await?;
    ready(&world.trustees, "main").await?;

    *lock(&world.verifier.admin) = Admin::generate()?;
    world.verifier.restart().await?;
    reaches(&world.trustees, "main", "Ready", "Unauthorized").await?;
    world.put_secret("trustee-auth", "private.key", "not a key").await?;
    reaches(&world.trustees, "main", "Ready", "InvalidSecret").await?;
    world.share_admin_key().await?;
    ready(&world.trustees, "main").await.map(drop)
}

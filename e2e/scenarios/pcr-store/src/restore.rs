//! Resources that come back from a backup, in place or somewhere else.

use anyhow::{Context, Result, ensure};
use handover_lab::{Objects, TestEnv, manual, registry::Fault, until};
use pcr_store::{
    api::CLAIM,
    trustee::{
        record::RECORD,
        values::{ACCESS, KEYS, TUPLES},
    },
};
use serde_json::{Value, json};
use trustee_double::Kind;

use crate::fixture::{
    Fixture, GROUP, attestation_key, gone, message, object, pcr, reaches, ready, remove, some_checks_pass,
};

/// An object as a backup without statuses holds it.
pub fn backed_up(mut object: Value) -> Value {
    let metadata = object["metadata"].take();
    object["metadata"] = ["name", "labels", "annotations"].into_iter().map(|it| (it, metadata[it].clone())).collect();
    object.as_object_mut().map(|fields| fields.remove("status"));
    object
}

/// Takes a backup of a collection, and loses its objects without a word to the controller.
pub async fn lose(objects: &Objects) -> Result<Vec<Value>> {
    let backup = objects.list().await?;
    for name in backup.iter().filter_map(|object| object["metadata"]["name"].as_str()) {
        objects.delete(name).await?;
        if objects.find(name).await?.is_some() {
            objects.patch(name, &json!({"metadata": {"finalizers": null}})).await?;
        }
    }
    Ok(backup.into_iter().map(backed_up).collect())
}

pub async fn a_restore_without_status_or_registry_withdraws_only_what_is_deleted(env: &TestEnv) -> Result<()> {
    let (fixture, controller) = Fixture::standard(env).await?;
    let verifier = &*fixture.verifier;
    fixture.excuse();
    let [old, new] = [fixture.publish("old", 1, 1).await?, fixture.publish("new", 2, 2).await?];
    fixture.publish("other", 3, 3).await?;
    for name in ["kept", "withdrawn", "gone"] {
        fixture.keys.create(&object("AttestationKey", name, json!({"publicKey": attestation_key()?.0}))).await?;
        ready(&fixture.keys, name).await?;
    }
    remove(&fixture.keys, "gone").await?;
    let stored =
        async || anyhow::Ok([verifier.read(TUPLES).await?, verifier.read(KEYS).await?, verifier.read(ACCESS).await?]);
    let before = stored().await?;

    env.say("Everything is lost, and comes back in the worst order while the registry is down.");
    controller.process().kill();
    let collections = [&fixture.trustees, &fixture.images, &fixture.keys, &fixture.platforms];
    let backups = futures::future::try_join_all(collections.map(lose)).await?;
    fixture.registry.inject(Some(Fault::Outage));
    controller.restart(env).await?;
    for (objects, backup) in collections.iter().zip(&backups) {
        for object in backup {
            objects.create(object).await?;
        }
        if backup[0]["kind"] != "BootPlatform" {
            reaches(&fixture.trustees, "main", "Ready", "Restoring").await?;
        }
        some_checks_pass(&controller).await?;
        ensure!(stored().await? == before, "something was withdrawn after the {} came back", backup[0]["kind"]);
    }
    let trustee = ready(&fixture.trustees, "main").await?;
    ensure!(trustee["status"]["reservedResources"].to_string().contains("default/gone/*"), "{trustee}");
    controller.restart(env).await?;
    some_checks_pass(&controller).await?;
    ensure!(stored().await? == before, "something was withdrawn at a restart");

    env.say("A key and an image that has no values yet are deleted. The other two keep their mixed states.");
    remove(&fixture.keys, "withdrawn").await?;
    ensure!(verifier.list(KEYS).await?.len() == 1);
    fixture.put_secret("trustee-auth", "private.key", "lost").await?;
    reaches(&fixture.trustees, "main", "Ready", "InvalidSecret").await?;
    fixture.images.delete("other").await?;
    reaches(&fixture.images, "other", "Ready", "InvalidSecret").await?;
    fixture.share_admin_key().await?;
    gone(&fixture.images, "other").await?;
    let left = verifier.list("tpm_pcr4").await?;
    ensure!(left.len() == 4 && left.contains(&pcr(&old, 4)) && left.contains(&pcr(&new, 4)), "{left:?}");

    env.say("The registry is back. One image is computed, and the other fails for good.");
    fixture.images.patch("old", &json!({"spec": {"chain": "uki"}})).await?;
    fixture.registry.inject(None);
    ready(&fixture.images, "new").await?;
    reaches(&fixture.images, "old", "Stalled", "ComputationFailed").await?;
    ensure!(fixture.published("tpm_pcr4", 1).await? == [pcr(&new, 4)]);
    Ok(())
}

pub async fn a_second_resource_on_one_trustee_writes_nothing_until_it_is_claimed(env: &TestEnv) -> Result<()> {
    let (fixture, drill) = (Fixture::new(env, Kind::Memory).await?, format!("{}-drill", env.namespace()));
    let verifier = &*fixture.verifier;
    fixture.excuse();
    env.cluster().create_namespace(&drill).await?;
    let controller = fixture.launch().value("namespaces", json!([env.namespace(), drill])).start().await?;
    fixture.connect(json!({"takeOver": true})).await?;
    let image = fixture.publish("os", 1, 1).await?;
    let uid = async |namespace: &str| {
        anyhow::Ok(env.cluster().objects("v1/namespaces").get(namespace).await?["metadata"]["uid"].take())
    };
    let claim = async |trustees: &Objects, value: Value| {
        trustees.patch("main", &json!({"metadata": {"annotations": {CLAIM: value}}})).await
    };
    claim(&fixture.trustees, uid(env.namespace()).await?).await?;
    until("the claim to be noted", async || {
        fixture.trustees.get("main").await?["status"]["ownership"]["claimed"].as_str().map(drop).context("not yet")
    })
    .await?;

    env.say(
        "A drill restores the Trustee resource in another namespace, annotation and all, with a key and an image of \
         its own.",
    );
    let [trustees, keys, images, platforms] = ["trustees", "attestationkeys", "approvedimages", "bootplatforms"]
        .map(|it| env.cluster().objects_in(&drill, &format!("{GROUP}/{it}")));
    let secret = backed_up(env.objects("v1/secrets").get("trustee-auth").await?);
    env.cluster().objects_in(&drill, "v1/secrets").create(&secret).await?;
    keys.create(&object("AttestationKey", "drill", json!({"publicKey": attestation_key()?.0}))).await?;
    platforms.create(&backed_up(fixture.platforms.get("default").await?)).await?;
    images.create(&object("ApprovedImage", "os", json!({"image": fixture.push(2, 2).await?}))).await?;
    trustees.create(&backed_up(fixture.trustees.get("main").await?)).await?;
    let waiting = reaches(&trustees, "main", "Ready", "ClaimRequired").await?;
    let drill_uid = uid(&drill).await?;
    ensure!(message(&waiting, "Ready").contains(&format!("{CLAIM}={}", drill_uid.as_str().unwrap_or_default())));
    reaches(&keys, "drill", "Ready", "ClaimRequired").await?;
    let reads = verifier.reads()?;
    some_checks_pass(&controller).await?;
    ensure!(verifier.reads()? == reads, "the drill keeps reading");
    ensure!(verifier.list("tpm_pcr4").await? == [pcr(&image, 4)] && verifier.list(KEYS).await?.is_empty());

    env.say("Trustee loses its storage while production cannot write. The drill does not move in.");
    fixture.put_secret("trustee-auth", "private.key", "lost").await?;
    reaches(&fixture.trustees, "main", "Ready", "InvalidSecret").await?;
    verifier.stop();
    reaches(&trustees, "main", "Ready", "TrusteeUnreachable").await?;
    verifier.restart().await?;
    reaches(&trustees, "main", "Ready", "ClaimRequired").await?;
    reaches(&trustees, "main", "Enforcing", "AdmitsStrangers").await?;
    ensure!(verifier.read(RECORD).await?.is_null());
    fixture.share_admin_key().await?;
    ready(&fixture.trustees, "main").await?;

    env.say("It is a move after all. The first resource steps back, though it still has its own claim.");
    manual::steps(env, "pcr-store/guide.md#claim-a-trustee")?.with("NAMESPACE", &drill).run().await?;
    let moved = ready(&images, "os").await?;
    reaches(&fixture.trustees, "main", "Ready", "ClaimRequired").await?;
    some_checks_pass(&controller).await?;
    ensure!(verifier.list(KEYS).await?.len() == 1 && verifier.list("tpm_pcr4").await? == [pcr(&moved, 4)]);

    env.say("Created again in place, the second is the same owner, with no claim.");
    let mut again = backed_up(trustees.get("main").await?);
    again["metadata"]["annotations"].take();
    trustees.delete("main").await?;
    gone(&trustees, "main").await?;
    trustees.create(&again).await?;
    ready(&trustees, "main").await.map(drop)
}

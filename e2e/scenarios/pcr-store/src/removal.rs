//! Removing pcr-store, or a part of it, withdraws nothing, and every deletion ends.

use anyhow::{Context, Result, ensure};
use handover_common::duration;
use handover_lab::{Controller, Launch, Objects, TestEnv, manual, until};
use pcr_store::{
    api::{CLAIM, crds},
    trustee::values::{ACCESS, KEYS, TUPLES},
};
use serde_json::{Value, json};
use trustee_double::Kind;

use crate::{
    fixture::{
        CHECK_INTERVAL, Fixture, attestation_key, gone, message, object, pcr, reaches, ready, remove, says,
        some_checks_pass,
    },
    operator::Operator,
    restore::backed_up,
    upstream_nodes,
};

const ALL: [&str; 4] = ["approvedimages", "attestationkeys", "bootplatforms", "trustees"];
const LEFT: &str = "LeftInTrustee";

fn definitions(env: &TestEnv) -> Objects {
    env.cluster().objects("apiextensions.k8s.io/v1/customresourcedefinitions")
}

fn crd_name(plural: &str) -> String {
    format!("{plural}.attestation.handover.dev")
}

async fn delete_crds(env: &TestEnv, plurals: &[&str]) -> Result<()> {
    for plural in plurals {
        definitions(env).delete(&crd_name(plural)).await?;
    }
    crds_go(env, plurals).await
}

async fn crds_go(env: &TestEnv, plurals: &[&str]) -> Result<()> {
    for plural in plurals {
        gone(&definitions(env), &crd_name(plural)).await?;
    }
    Ok(())
}

async fn install_crds(env: &TestEnv, plurals: &[&str]) -> Result<()> {
    for crd in crds().iter().filter(|crd| plurals.contains(&crd.spec.names.plural.as_str())) {
        env.cluster().install_crd(&json!(crd)).await?;
    }
    Ok(())
}

/// All that decides which node gets in.
pub async fn stored(fixture: &Fixture) -> Result<[Value; 3]> {
    Ok([fixture.verifier.read(TUPLES).await?, fixture.verifier.read(KEYS).await?, fixture.verifier.read(ACCESS).await?])
}

pub async fn still_has(fixture: &Fixture, before: &[Value; 3]) -> Result<()> {
    let now = stored(fixture).await?;
    ensure!(now == *before, "Trustee held {before:?}, and holds {now:?}");
    Ok(())
}

pub async fn add_key(fixture: &Fixture, name: &str) -> Result<Value> {
    fixture.keys.create(&object("AttestationKey", name, json!({"publicKey": attestation_key()?.0}))).await?;
    ready(&fixture.keys, name).await
}

/// Publishes the image `os` and the key `node`.
async fn fill(fixture: &Fixture) -> Result<[Value; 3]> {
    fixture.excuse();
    fixture.publish("os", 1, 1).await?;
    add_key(fixture, "node").await?;
    ready(&fixture.trustees, "main").await?;
    stored(fixture).await
}

pub async fn event_says(env: &TestEnv, name: &str, reason: &str, words: &str) -> Result<()> {
    until(&format!("an Event {reason} on {name} that says {words:?}"), async || {
        let notes = env.events(name, reason).await?;
        ensure!(notes.iter().any(|note| note.contains(words)), "there are {notes:?}");
        Ok(())
    })
    .await
}

async fn counts_as_unknown(controller: &Controller, is_unknown: bool) -> Result<()> {
    until(&format!("the metric of unknown states to be {is_unknown}"), async || {
        let unknown = controller.metric("handover_pcr_store_unknown", &[]).await?;
        ensure!(unknown == Some(f64::from(u8::from(is_unknown))), "it is {unknown:?}");
        Ok(())
    })
    .await
}

async fn log_says(controller: &Controller, words: &str) -> Result<()> {
    let says = async || controller.process().log().contains(words).then_some(()).context("it does not");
    until(&format!("the log to say {words:?}"), says).await
}

pub async fn the_images_outlive_their_crd_until_they_are_back_or_given_up(env: &TestEnv) -> Result<()> {
    let (fixture, controller) = Fixture::standard(env).await?;
    let other = fixture.publish("other", 1, 2).await?;
    let before = fill(&fixture).await?;
    let image = fixture.images.get("os").await?;

    env.say("The images' CRD is deleted. Keys come and go meanwhile.");
    delete_crds(env, &["approvedimages"]).await?;
    says(&fixture.trustees, "main", "Ready", "combinations of PCR values: 2, keys: 1").await?;
    reaches(&fixture.trustees, "main", "Ready", "CrdMissing").await?;
    event_says(env, "os", LEFT, image["spec"]["image"].as_str().unwrap_or_default()).await?;
    counts_as_unknown(&controller, true).await?;
    still_has(&fixture, &before).await?;
    controller.restart(env).await?;
    add_key(&fixture, "passing").await?;
    remove(&fixture.keys, "passing").await?;
    let before = stored(&fixture).await?;
    ensure!(fixture.verifier.list(KEYS).await?.len() == 1 && fixture.verifier.list("tpm_pcr4").await?.len() == 2);

    env.say("It is installed again, empty, while the controller is down. Then Trustee loses its storage.");
    controller.process().kill();
    install_crds(env, &["approvedimages"]).await?;
    controller.restart(env).await?;
    let waiting = reaches(&fixture.trustees, "main", "Ready", "CrdReinstalled").await?;
    ensure!(message(&waiting, "Ready").contains("the images os, other"), "{waiting}");
    still_has(&fixture, &before).await?;
    fixture.verifier.restart().await?;
    until("the values to be put back", async || still_has(&fixture, &before).await).await?;

    env.say("One comes back under another name. Deleting that withdraws it, and no other.");
    fixture.approve("renamed", image["spec"]["image"].as_str().unwrap_or_default()).await?;
    ready(&fixture.images, "renamed").await?;
    says(&fixture.trustees, "main", "Ready", "the images other.").await?;
    still_has(&fixture, &before).await?;
    remove(&fixture.images, "renamed").await?;
    ensure!(fixture.verifier.list("tpm_pcr4").await? == [pcr(&other, 4)]);

    env.say("The rest is given up as the condition says.");
    let uid = message(&waiting, "Ready").rsplit_once(&format!("{CLAIM}=")).context("it names no claim")?.1;
    fixture.trustees.patch("main", &json!({"metadata": {"annotations": {CLAIM: uid}}})).await?;
    fixture.published("tpm_pcr4", 0).await?;
    ready(&fixture.trustees, "main").await.map(drop)
}

pub async fn the_keys_and_platforms_outlive_their_crds(env: &TestEnv) -> Result<()> {
    let (fixture, controller) = Fixture::standard(env).await?;
    let before = fill(&fixture).await?;
    let (key, platform) = (fixture.keys.get("node").await?, fixture.platforms.get("default").await?);

    env.say("The keys' CRD is deleted and installed again, and the controller sees none of it.");
    controller.process().kill();
    definitions(env).delete(&crd_name("attestationkeys")).await?;
    until("the key's deletion", async || {
        fixture.keys.get("node").await?["metadata"]["deletionTimestamp"].as_str().map(drop).context("not yet")
    })
    .await?;
    fixture.keys.patch("node", &json!({"metadata": {"finalizers": null}})).await?;
    crds_go(env, &["attestationkeys"]).await?;
    install_crds(env, &["attestationkeys"]).await?;
    controller.restart(env).await?;
    says(&fixture.trustees, "main", "Ready", "1 of its keys").await?;
    still_has(&fixture, &before).await?;
    fixture.keys.create(&backed_up(key)).await?;
    ready(&fixture.keys, "node").await?;
    ready(&fixture.trustees, "main").await?;

    env.say("The platforms' CRD is deleted. An image can still be withdrawn.");
    fixture.publish("other", 1, 2).await?;
    delete_crds(env, &["bootplatforms"]).await?;
    reaches(&fixture.trustees, "main", "Ready", "CrdMissing").await?;
    some_checks_pass(&controller).await?;
    counts_as_unknown(&controller, true).await?;
    ensure!(fixture.verifier.list("tpm_pcr4").await?.len() == 2);
    remove(&fixture.images, "other").await?;
    still_has(&fixture, &before).await?;
    install_crds(env, &["bootplatforms"]).await?;
    controller.restart(env).await?;
    says(&fixture.trustees, "main", "Ready", "the platform of os").await?;
    says(&fixture.images, "os", "Ready", "went with a deleted CRD").await?;
    still_has(&fixture, &before).await?;
    fixture.platforms.create(&backed_up(platform)).await?;
    ready(&fixture.images, "os").await?;
    ready(&fixture.trustees, "main").await?;
    still_has(&fixture, &before).await?;

    env.say("All is back, so deleting the platform withdraws its images again.");
    remove(&fixture.platforms, "default").await?;
    fixture.published("tpm_pcr4", 0).await?;

    env.say("The keys' CRD is deleted while the controller runs.");
    delete_crds(env, &["attestationkeys"]).await?;
    event_says(env, "node", LEFT, "key node stays").await?;
    counts_as_unknown(&controller, true).await?;
    reaches(&fixture.trustees, "main", "Ready", "CrdMissing").await?;
    install_crds(env, &ALL).await?;
    says(&fixture.trustees, "main", "Ready", "1 of its keys").await?;
    ensure!(stored(&fixture).await?[1..] == before[1..]);
    add_key(&fixture, "new").await?;
    remove(&fixture.keys, "new").await?;
    ensure!(fixture.verifier.read(KEYS).await? == before[1]);
    Ok(())
}

pub async fn without_crds_it_does_what_it_can_and_every_deletion_ends(env: &TestEnv) -> Result<()> {
    let (fixture, controller) = Fixture::standard(env).await?;
    let before = fill(&fixture).await?;
    let [trustee, key] = [fixture.trustees.get("main").await?, fixture.keys.get("node").await?].map(backed_up);

    env.say("The Trustees' CRD is deleted, and is missing at the next start.");
    delete_crds(env, &["trustees"]).await?;
    event_says(env, "main", LEFT, "combinations of PCR values: 1, keys: 1").await?;
    reaches(&fixture.keys, "node", "Ready", "CrdMissing").await?;
    controller.restart(env).await?;
    fixture.approve("new", &fixture.push(1, 2).await?).await?;
    says(&fixture.images, "new", "Ready", &crd_name("trustees")).await?;
    counts_as_unknown(&controller, true).await?;
    remove(&fixture.images, "new").await?;
    install_crds(env, &ALL).await?;
    fixture.trustees.create(&trustee).await?;
    ready(&fixture.images, "os").await?;
    ready(&fixture.trustees, "main").await?;
    counts_as_unknown(&controller, false).await?;

    env.say("All four are deleted at once.");
    delete_crds(env, &ALL).await?;
    controller.restart(env).await?;
    still_has(&fixture, &before).await?;

    env.say("A new Trustee resource without the images' CRD writes nothing, and holds up no deletion.");
    install_crds(env, &ALL[1..]).await?;
    fixture.trustees.create(&trustee).await?;
    fixture.keys.create(&key).await?;
    reaches(&fixture.trustees, "main", "Ready", "CrdMissing").await?;
    reaches(&fixture.keys, "node", "Ready", "CrdMissing").await?;
    remove(&fixture.keys, "node").await?;
    still_has(&fixture, &before).await?;

    env.say("Without the keys' CRD, it publishes images.");
    delete_crds(env, &["attestationkeys"]).await?;
    install_crds(env, &["approvedimages"]).await?;
    fixture.platforms.create(&object("BootPlatform", "default", json!({"secureBoot": true}))).await?;
    fixture.publish("next", 1, 3).await?;
    ensure!(stored(&fixture).await?[1..] == before[1..]);
    install_crds(env, &ALL).await
}

pub async fn nothing_is_withdrawn_while_a_crd_cannot_be_read(env: &TestEnv) -> Result<()> {
    let (fixture, _) = Fixture::standard(env).await?;
    let before = fill(&fixture).await?;
    env.expect_forbidden();
    let roles = env.cluster().objects("rbac.authorization.k8s.io/v1/clusterroles");
    let name = format!("{0}-pcr-store:{0}", env.namespace());
    let rules = roles.get(&name).await?["rules"].take();
    roles.patch(&name, &json!({"rules": []})).await?;
    reaches(&fixture.trustees, "main", "Ready", "ReadFailed").await?;
    for (objects, name) in [(&fixture.images, "os"), (&fixture.keys, "node")] {
        objects.delete(name).await?;
        says(objects, name, "Ready", "is being deleted").await?;
    }
    still_has(&fixture, &before).await?;
    roles.patch(&name, &json!({"rules": rules})).await?;
    gone(&fixture.images, "os").await?;
    gone(&fixture.keys, "node").await?;
    ensure!(fixture.verifier.list(KEYS).await?.is_empty() && fixture.verifier.list("tpm_pcr4").await?.is_empty());
    Ok(())
}

pub async fn what_goes_with_the_trustee_resource_is_not_withdrawn(env: &TestEnv) -> Result<()> {
    let (fixture, _) = Fixture::standard(env).await?;
    let before = fill(&fixture).await?;
    env.say("The resource lingers, as in a deletion in the foreground, while its images and keys go.");
    fixture.trustees.patch("main", &json!({"metadata": {"finalizers": ["example.com/slow"]}})).await?;
    fixture.trustees.delete("main").await?;
    remove(&fixture.images, "os").await?;
    remove(&fixture.keys, "node").await?;
    still_has(&fixture, &before).await?;
    reaches(&fixture.trustees, "main", "Ready", "Deleting").await?;
    if !env.has_faults() {
        event_says(env, "main", LEFT, "combinations of PCR values: 1, keys: 1").await?;
    }
    fixture.trustees.patch("main", &json!({"metadata": {"finalizers": null}})).await.map(drop)
}

/// A fixture in a namespace alongside the release's, and how to start a controller for both.
async fn tenant(env: &TestEnv) -> Result<(Fixture, Launch)> {
    let fixture = Fixture::new(&env.neighbour("going").await?, Kind::Memory).await?;
    let launch = (env.controller("pcr-store").value("checkInterval", json!(duration::format(CHECK_INTERVAL))))
        .value("insecureRegistries", json!([fixture.registry.address]))
        .value("namespaces", json!([env.namespace(), fixture.env.namespace()]));
    // A namespace that is being deleted refuses a new Lease, whatever the rights.
    env.expect_forbidden();
    Ok((fixture, launch))
}

pub async fn a_deleted_namespace_withdraws_nothing_and_goes(env: &TestEnv) -> Result<()> {
    let (fixture, launch) = tenant(env).await?;
    let controller = launch.cluster_wide().start().await?;
    fixture.connect(json!({"takeOver": true})).await?;
    let (before, namespaces) = (fill(&fixture).await?, env.cluster().objects("v1/namespaces"));

    env.say("Kubernetes empties a namespace in no fixed order. Here the image goes before the Trustee resource.");
    namespaces.delete(fixture.env.namespace()).await?;
    // Kubernetes may have been quicker.
    _ = fixture.images.delete("os").await;
    gone(&namespaces, fixture.env.namespace()).await?;
    still_has(&fixture, &before).await?;
    log_says(&controller, "goes on trusting what it has (combinations of PCR values: 1, keys: 1)").await?;
    log_says(&controller, "key node stays in the Trustee").await
}

pub async fn a_deleted_namespace_takes_upstreams_objects_with_it(env: &TestEnv) -> Result<()> {
    let (fixture, launch) = tenant(env).await?;
    let operator = Operator::install(&fixture).await?;
    let _controller = launch.cluster_wide().start().await?;
    fixture.connect(json!({"takeOver": true})).await?;
    ready(&fixture.trustees, "main").await?;
    upstream_nodes::join(&fixture, &operator, "a").await?;
    let (before, namespaces) = (fixture.verifier.read(ACCESS).await?, env.cluster().objects("v1/namespaces"));
    namespaces.delete(fixture.env.namespace()).await?;
    upstream_nodes::finalized(&operator, &namespaces, fixture.env.namespace()).await?;
    ensure!(fixture.verifier.read(ACCESS).await? == before);
    Ok(())
}

pub async fn a_listed_namespace_goes_by_the_steps_of_the_guide(env: &TestEnv) -> Result<()> {
    let (fixture, launch) = tenant(env).await?;
    let controller = launch.start().await?;
    fixture.connect(json!({"takeOver": true})).await?;
    let (before, namespaces) = (fill(&fixture).await?, env.cluster().objects("v1/namespaces"));

    env.say("Its Role goes first, so the finalizers stay.");
    fixture.env.kubectl(&["delete", "roles", "--all"], "").await?;
    loses_sight(&controller).await?;
    namespaces.delete(fixture.env.namespace()).await?;
    log_says(&controller, "If the namespace stays Terminating").await?;
    until("only our finalizers to be left", async || {
        let conditions = namespaces.get(fixture.env.namespace()).await?["status"]["conditions"].to_string();
        ensure!(conditions.contains("attestation.handover.dev/published in 2 resource instances"), "{conditions}");
        Ok(())
    })
    .await?;
    manual::steps(&fixture.env, "pcr-store/troubleshooting.md#a-namespace-or-crd-stays-terminating")?.run().await?;
    gone(&namespaces, fixture.env.namespace()).await?;
    still_has(&fixture, &before).await?;
    until("its alerts to end", async || {
        for name in ["handover_pcr_store_trustee_ready", "handover_pcr_store_objects"] {
            ensure!(controller.metric(name, &[]).await?.is_none(), "{name} stays");
        }
        Ok(())
    })
    .await
}

async fn loses_sight(controller: &Controller) -> Result<()> {
    until("the loss of the Role to show", async || {
        let ready = controller.metric("handover_pcr_store_trustee_ready", &[]).await?;
        ensure!(ready == Some(0.0), "it is {ready:?}");
        Ok(())
    })
    .await
}

pub async fn uninstalling_withdraws_nothing_with_or_without_the_steps(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::Memory).await?;
    let release = env.namespace();
    manual::steps(env, "pcr-store/guide.md#install")?
        .replace("install pcr-store", format!("install {release} --set crds.keep=false"))
        .with("handover", release)
        .with("REGISTRY", "registry.example")
        .with("TRUSTEE_IMAGE", crate::managed::FIRST)
        .run()
        .await?;
    let controller = fixture.launch().value("crds", json!({"keep": false})).start().await?;
    fixture.connect(json!({"takeOver": true})).await?;
    let before = fill(&fixture).await?;
    let backup =
        [fixture.images.get("os").await?, fixture.keys.get("node").await?, fixture.trustees.get("main").await?]
            .map(backed_up);

    env.say("The guide's steps leave no object, and Trustee as it was.");
    manual::steps(env, "pcr-store/guide.md#uninstall/1")?.run().await?;
    ensure!(fixture.images.list().await?.is_empty() && fixture.keys.list().await?.is_empty());
    still_has(&fixture, &before).await?;
    for (objects, object) in [&fixture.images, &fixture.keys, &fixture.trustees].into_iter().zip(&backup) {
        objects.create(object).await?;
    }
    for (objects, name) in [(&fixture.images, "os"), (&fixture.keys, "node"), (&fixture.trustees, "main")] {
        ready(objects, name).await?;
    }

    env.say("Without them, Helm takes the rights and then the CRDs, while the pod still runs.");
    env.expect_forbidden();
    env.helm(&["uninstall", release]).await?;
    crds_go(env, &["bootplatforms", "trustees"]).await?;
    controller.process().kill();
    manual::steps(env, "pcr-store/troubleshooting.md#a-namespace-or-crd-stays-terminating")?.run().await?;
    crds_go(env, &ALL).await?;
    still_has(&fixture, &before).await?;
    install_crds(env, &ALL).await
}

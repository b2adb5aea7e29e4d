//! The cutover from the trusted-execution-clusters operator.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use fs_err as fs;
use handover_lab::{Objects, Stage, until};
use pcr_store::{
    api::{CLAIM, IMPORTED, KEY_LABEL},
    upstream::{GROUP, KEYS_CRD},
};
use serde_json::{Value, json};
use trustee_double::Kind;

use crate::{
    fixtures::shared,
    removal::{event_says, follow, held, still_holds},
    world::{World, attestation_key, gone, message, object, pcr, reaches, ready, remove, says},
};

fn upstream(stage: &Stage, plural: &str) -> Objects {
    stage.objects(&format!("{GROUP}/v1alpha1/{plural}"))
}

fn theirs(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": format!("{GROUP}/v1alpha1"), "kind": kind, "metadata": {"name": name}, "spec": spec})
}

/// Installs upstream's CRDs, or without the samples, two that take any content.
async fn install_upstream(stage: &Stage) -> Result<()> {
    let loose = |kind: &str| {
        let plural = format!("{}s", kind.to_lowercase());
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let version = json!({"name": "v1alpha1", "served": true, "storage": true, "schema": schema, "subresources": {"status": {}}});
        json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.{GROUP}")},
            "spec": {"group": GROUP, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": [version]},
        })
    };
    let crds: Vec<Value> = match std::env::var_os("HANDOVER_SHARED").and_then(|_| shared("tec")) {
        Some(samples) => serde_saphyr::from_multiple(&fs::read_to_string(samples.join("crds-reconstructed.yaml"))?)?,
        None => vec![loose("ApprovedImage"), loose("AttestationKey")],
    };
    for crd in &crds {
        stage.cluster().install_crd(crd).await?;
    }
    Ok(())
}

/// Creates a sample ConfigMap, and returns the JSON in it.
async fn install_sample(stage: &Stage, file: &Path) -> Result<Value> {
    let map: Value = serde_saphyr::from_str(&fs::read_to_string(file)?)?;
    stage.objects("v1/configmaps").create(&map).await?;
    let text =
        map["data"].as_object().and_then(|data| data.values().next()?.as_str()).context("the sample is empty")?;
    Ok(serde_json::from_str(text)?)
}

async fn approve_upstream(stage: &Stage, name: &str, reference: &Value) -> Result<()> {
    upstream(stage, "approvedimages")
        .create(&theirs("ApprovedImage", name, json!({"image": reference})))
        .await
        .map(drop)
}

/// Registers a key as upstream does. An approved one gets an unlabelled Secret with `in_secret`.
async fn register(stage: &Stage, name: &str, public_key: &str, in_secret: Option<&str>) -> Result<()> {
    let keys = upstream(stage, "attestationkeys");
    let key = keys.create(&theirs("AttestationKey", name, json!({"publicKey": public_key}))).await?;
    let Some(in_secret) = in_secret else { return Ok(()) };
    let approved = json!({"type": "Approved", "status": "True", "reason": "MachineCreated", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"});
    keys.patch(&format!("{name}/status"), &json!({"status": {"conditions": [approved]}})).await?;
    let owner =
        json!({"apiVersion": key["apiVersion"], "kind": "AttestationKey", "name": name, "uid": key["metadata"]["uid"]});
    let secret =
        json!({"metadata": {"name": name, "ownerReferences": [owner]}, "stringData": {"public_key": in_secret}});
    stage.objects("v1/secrets").create(&secret).await.map(drop)
}

/// Runs the import, and returns a line of `KIND/NAME ACTION` for each object.
async fn import(stage: &Stage, flags: &[&str]) -> Result<Vec<String>> {
    let report: Value =
        serde_json::from_str(&stage.cli("pcr-store", &[&["import", "-o", "json"], flags].concat(), "").await?)?;
    let line = |row: &Value| format!("{}/{} {}", row["kind"], row["name"], row["action"]).replace('"', "");
    Ok(report["objects"].as_array().into_iter().flatten().map(line).collect())
}

pub async fn upstream_keys_are_imported_and_followed(stage: &Stage) -> Result<()> {
    let (world, _) = World::standard(stage).await?;
    ready(&world.trustees, "main").await?;
    install_upstream(stage).await?;
    let [plain, edited, stale, pending, later] = [(); 5].map(|()| attestation_key());
    let (plain, edited, stale, pending, later) = (plain?, edited?, stale?, pending?, later?);
    register(stage, "ak-plain", &plain.0, Some(&plain.0)).await?;
    register(stage, "ak-pending", &pending.0, None).await?;
    ensure!(world.published("trusted_aks", 1).await? == [plain.1.as_str()]);
    register(stage, "ak-edited", &edited.0, Some(&stale.0)).await?;

    let secrets = stage.objects("v1/secrets");
    let planned = import(stage, &["--dry-run"]).await?;
    ensure!(world.keys.list().await?.is_empty() && secrets.get("ak-plain").await?["metadata"]["labels"].is_null());
    ensure!(import(stage, &[]).await? == planned && planned.contains(&"AttestationKey/ak-pending Skip".to_owned()));
    ensure!(secrets.get("ak-plain").await?["metadata"]["labels"][KEY_LABEL] == "true");
    let trusted = world.published("trusted_aks", 3).await?;
    ensure!(trusted.contains(&stale.1) && trusted.contains(&edited.1), "the node still has the key in its Secret");

    stage.say("Upstream changes one key and removes the other.");
    upstream(stage, "attestationkeys").patch("ak-edited", &json!({"spec": {"publicKey": later.0}})).await?;
    reaches(&world.keys, "ak-edited", "Ready", "Superseded").await?;
    upstream(stage, "attestationkeys").delete("ak-plain").await?;
    gone(&world.keys, "ak-plain").await?;
    ensure!(world.published("trusted_aks", 1).await? == [later.1]);
    Ok(())
}

pub async fn upstream_keys_stay_when_their_version_is_no_longer_served(stage: &Stage) -> Result<()> {
    let (world, _) = World::standard(stage).await?;
    install_upstream(stage).await?;
    let (public_key, trusted) = attestation_key()?;
    register(stage, "ak", &public_key, Some(&public_key)).await?;
    world.published("trusted_aks", 1).await?;

    let definitions = stage.cluster().objects("apiextensions.k8s.io/v1/customresourcedefinitions");
    let name = format!("attestationkeys.{GROUP}");
    let mut versions = vec![definitions.get(&name).await?["spec"]["versions"][0].take(); 2];
    (versions[0]["served"], versions[0]["storage"], versions[1]["name"]) = (json!(false), json!(false), json!("v1"));
    definitions.patch(&name, &json!({"spec": {"versions": versions}})).await?;
    until("the old version to go", async || {
        ensure!(upstream(stage, "attestationkeys").list().await.is_err(), "it is served");
        Ok(())
    })
    .await?;
    world.trustees.patch("main", &json!({"metadata": {"labels": {"look": "again"}}})).await?;
    reaches(&world.trustees, "main", "Ready", "ListFailed").await?;
    ensure!(world.verifier.list("trusted_aks").await? == [trusted]);

    stage.say("Nor does the end of the kind end its keys. The setting does.");
    definitions.delete(&name).await?;
    says(&world.trustees, "main", "Ready", "set ignoreUpstreamKeys").await?;
    ensure!(world.verifier.list("trusted_aks").await?.len() == 1);
    world.trustees.patch("main", &json!({"spec": {"ignoreUpstreamKeys": true}})).await?;
    world.published("trusted_aks", 0).await?;
    ready(&world.trustees, "main").await.map(drop)
}

pub async fn upstream_keys_and_their_copies_outlive_their_crd(stage: &Stage) -> Result<()> {
    install_upstream(stage).await?;
    let (world, controller) = World::standard(stage).await?;
    let definitions = stage.cluster().objects("apiextensions.k8s.io/v1/customresourcedefinitions");
    let (detached, imported, followed) = (attestation_key()?, attestation_key()?, attestation_key()?);
    register(stage, "detached", &detached.0, Some(&detached.0)).await?;
    import(stage, &[]).await?;
    follow(stage, "pcr-store-import.md", "ownerReferences").await?;
    register(stage, "imported", &imported.0, Some(&imported.0)).await?;
    import(stage, &[]).await?;
    world.keys.patch("imported", &json!({"spec": {"resources": ["default/machine/*"]}})).await?;
    ready(&world.keys, "imported").await?;
    register(stage, "followed", &followed.0, Some(&followed.0)).await?;
    world.published("trusted_aks", 3).await?;
    world.trustees.patch("main", &json!({"spec": {"requestLimitBytes": 1 << 21}})).await?;
    ready(&world.trustees, "main").await?;
    let before = held(&world).await?;

    stage.say("The operator's CRD is deleted. One of its keys lingers under a finalizer, and a copy is collected.");
    let (keys, finalizers) = (upstream(stage, "attestationkeys"), |all| json!({"metadata": {"finalizers": all}}));
    keys.patch("followed", &finalizers(json!(["example.com/slow"]))).await?;
    definitions.delete(KEYS_CRD).await?;
    gone(&world.keys, "imported").await?;
    reaches(&world.trustees, "main", "Ready", "CrdMissing").await?;
    event_says(stage, "imported", "LeftInTrustee", KEYS_CRD).await?;
    still_holds(&world, &before).await?;
    keys.patch("followed", &finalizers(Value::Null)).await?;
    gone(&definitions, KEYS_CRD).await?;

    stage.say("After a restart, one key is withdrawn as the guide says.");
    controller.restart(stage).await?;
    world.keys.create(&object("AttestationKey", "followed", json!({"publicKey": followed.0}))).await?;
    ready(&world.keys, "followed").await?;
    remove(&world.keys, "followed").await?;
    let (before, trusted) = (held(&world).await?, world.verifier.list("trusted_aks").await?);
    ensure!(trusted.len() == 2 && !trusted.contains(&followed.1), "Trustee has {trusted:?}");

    stage.say("The CRD is installed again, empty. The claim gives up what is left.");
    install_upstream(stage).await?;
    let waiting = reaches(&world.trustees, "main", "Ready", "CrdReinstalled").await?;
    still_holds(&world, &before).await?;
    let uid = message(&waiting, "Ready").rsplit_once(&format!("{CLAIM}=")).context("it names no claim")?.1;
    world.trustees.patch("main", &json!({"metadata": {"annotations": {CLAIM: uid}}})).await?;
    ensure!(world.published("trusted_aks", 1).await? == [detached.1]);
    ready(&world.trustees, "main").await?;

    stage.say("With only a detached key, the operator goes and nothing is amiss.");
    definitions.delete(KEYS_CRD).await?;
    gone(&definitions, KEYS_CRD).await?;
    world.trustees.patch("main", &json!({"spec": {"requestLimitBytes": null}})).await?;
    ensure!(ready(&world.trustees, "main").await?["status"]["crds"][KEYS_CRD].is_null());
    Ok(())
}

pub async fn version_0_2_2_is_imported(stage: &Stage) -> Result<()> {
    let Some(samples) = shared("tec") else { return Ok(()) };
    let world = World::new(stage, Kind::LocalFs).await?;
    install_upstream(stage).await?;
    let entries = install_sample(stage, &samples.join("image-pcrs-0.2.2.yaml")).await?;
    let trusted = install_sample(stage, &samples.join("trustee-data-0.2.2.yaml")).await?;
    let maps = stage.objects("v1/configmaps");
    maps.patch("trustee-data", &json!({"data": {"kbs-config.toml": ""}})).await?;
    for name in ["coreos", "coreos-next"] {
        approve_upstream(stage, name, &entries[name]["reference"]).await?;
    }
    let pod = json!({"spec": {"restartPolicy": "Never", "containers": [{"name": "c", "image": "compute-pcrs"}]}});
    let job = json!({"metadata": {"name": "failed", "labels": {"kind": "compute-pcrs"}}, "spec": {"suspend": true, "template": pod}});
    stage.objects("batch/v1/jobs").create(&job).await?;
    // The samples name a registry that does not exist, so the controller stays down until it has their values.
    let controller = world.launch().start().await?;
    controller.process().kill();

    let imported = ["ApprovedImage/coreos Import", "ApprovedImage/coreos-next Import"];
    ensure!(import(stage, &["--dry-run"]).await? == imported && world.images.list().await?.is_empty());
    stage.say("An earlier import was stopped between creating an image and storing its values.");
    world.approve("coreos", entries["coreos"]["reference"].as_str().unwrap_or_default()).await?;
    ensure!(import(stage, &[]).await? == imported);
    let stored = world.images.list().await?;
    ensure!(
        import(stage, &[]).await?.iter().all(|line| line.ends_with("Unchanged"))
            && world.images.list().await? == stored
    );
    let refusal = import(stage, &["--delete-old"]).await.err().context("nothing is Ready yet")?;
    ensure!(format!("{refusal:#}").contains("not Ready") && maps.find("image-pcrs").await?.is_some());

    controller.restart(stage).await?;
    let image = reaches(&world.images, "coreos", "Committed", "ImageCommitted").await?;
    ensure!(pcr(&image, 4).starts_with("ff2b357b") && image["status"]["pcrs"][0]["events"][3]["id"] == "Pcr4Grub");
    world.connect(json!({"takeOver": true})).await?;
    let next = ready(&world.images, "coreos-next").await?;
    ready(&world.images, "coreos").await?;
    ready(&world.trustees, "main").await?;
    let values: Vec<String> =
        world.verifier.list("tpm_pcr4").await?.iter().map(|value| format!("{value:.8}")).collect();
    ensure!(values == ["0c4e52c0", "37517a1f", "cc5a5360", "ff2b357b"], "{values:?}");
    for old in trusted.as_array().into_iter().flatten() {
        let now = world.verifier.list(old["name"].as_str().unwrap_or_default()).await?;
        ensure!(
            old["value"].as_array().into_iter().flatten().all(|value| now.iter().any(|held| value == held)),
            "{old}"
        );
    }
    // Upstream never checked PCR 7, so a node that passes today may have any.
    let quote = json!({"pcr04": pcr(&next, 4), "pcr07": "other", "pcr14": pcr(&next, 14)});
    ensure!(world.verifier.approves(&quote).await?);
    ensure!(controller.metric("handover_pcr_store_predictions_total", &[]).await?.is_none());

    let done = import(stage, &["--delete-old", "--dry-run"]).await?;
    ensure!(maps.find("image-pcrs").await?.is_some() && import(stage, &["--delete-old"]).await? == done);
    ensure!(done == ["Job/failed Delete", "ConfigMap/trustee-data Skip", "ConfigMap/image-pcrs Delete"], "{done:?}");
    ensure!(maps.find("image-pcrs").await?.is_none() && maps.find("trustee-data").await?.is_some());
    ensure!(import(stage, &["--delete-old"]).await? == ["ConfigMap/trustee-data Skip"]);
    Ok(())
}

pub async fn the_later_format_is_imported_beside_what_we_have(stage: &Stage) -> Result<()> {
    let Some(samples) = shared("tec") else { return Ok(()) };
    let (world, _) = World::standard(stage).await?;
    install_upstream(stage).await?;
    let mut entries = install_sample(stage, &samples.join("image-pcrs-a49c6e0.yaml")).await?;
    let predicted = world.publish("coreos", 1, 1).await?;
    entries["coreos"]["reference"] = predicted["spec"]["image"].clone();
    entries["coreos-next"]["reference"] = world.push(1, 2).await?.into();
    entries["coreos-next"]["pcrs"][0]["events"][2]["hash"] = "0".repeat(64).into();
    entries["withdrawn"] = entries["coreos"].clone();
    let maps = stage.objects("v1/configmaps");
    maps.patch("image-pcrs", &json!({"data": {"image-pcrs.json": entries.to_string()}})).await?;
    for name in ["coreos", "coreos-next"] {
        approve_upstream(stage, name, &entries[name]["reference"]).await?;
    }

    let done = import(stage, &[]).await?;
    ensure!(
        done == ["ApprovedImage/coreos Import", "ApprovedImage/coreos-next Recompute", "ApprovedImage/withdrawn Skip"]
    );
    let (both, recomputed) = (ready(&world.images, "coreos").await?, ready(&world.images, "coreos-next").await?);
    let upstream_value = entries["coreos"]["pcrs"][0]["value"].as_str().unwrap_or_default().to_owned();
    let held = world.verifier.list("tpm_pcr4").await?;
    ensure!([&upstream_value, &pcr(&predicted, 4), &pcr(&recomputed, 4)].iter().all(|value| held.contains(value)));
    ensure!(both["status"]["variants"][0]["imported"] == true && recomputed["status"]["imported"].is_null());

    stage.say("Upstream trusts a value that we do not have, so its ConfigMaps stay.");
    let old = json!([{"name": "tpm_pcr4", "value": [entries["coreos-next"]["pcrs"][0]["value"]]}]);
    maps.create(&json!({"metadata": {"name": "trustee-rv-data"}, "data": {"reference-values.json": old.to_string()}}))
        .await?;
    let refusal = import(stage, &["--delete-old"]).await.err().context("trust would be lost")?;
    ensure!(format!("{refusal:#}").contains("37517a1f") && maps.find("image-pcrs").await?.is_some(), "{refusal:#}");

    world.images.patch("coreos", &json!({"metadata": {"annotations": {IMPORTED: null}}})).await?;
    ensure!(!world.published("tpm_pcr4", 2).await?.contains(&upstream_value));

    stage.say("What was withdrawn since the import is not brought back by the clean-up.");
    remove(&world.images, "coreos-next").await?;
    let refusal = import(stage, &["--delete-old"]).await.err().context("upstream still approves it")?;
    ensure!(format!("{refusal:#}").contains("ours is missing"), "{refusal:#}");
    let left = world.images.list().await?;
    ensure!(left.len() == 1 && left[0]["metadata"]["annotations"][IMPORTED].is_null(), "{left:?}");
    Ok(())
}

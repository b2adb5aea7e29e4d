//! The formats in which the trusted-execution-clusters operator stores an image's values.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use fs_err as fs;
use handover_lab::{TestEnv, need::shared_data, until};
use pcr_store::{
    api::{IMPORT_RECORD, IMPORTED},
    upstream::GROUP,
};
use serde_json::{Value, json};
use trustee_double::Kind;

use crate::{
    fixture::{Fixture, pcr, reaches, ready},
    operator::{Operator, install_upstream, theirs, upstream},
};

/// Creates a sample ConfigMap, and returns the JSON in it.
async fn install_sample(env: &TestEnv, file: &Path) -> Result<Value> {
    let map: Value = serde_saphyr::from_str(&fs::read_to_string(file)?)?;
    env.objects("v1/configmaps").create(&map).await?;
    let text =
        map["data"].as_object().and_then(|data| data.values().next()?.as_str()).context("the sample is empty")?;
    Ok(serde_json::from_str(text)?)
}

async fn approve_upstream(env: &TestEnv, name: &str, reference: &Value) -> Result<()> {
    upstream(env, "approvedimages").create(&theirs("ApprovedImage", name, json!({"image": reference}))).await.map(drop)
}

/// Runs the import, and returns a line of `KIND/NAME ACTION` for each object.
pub async fn import(env: &TestEnv, flags: &[&str]) -> Result<Vec<String>> {
    let report: Value =
        serde_json::from_str(&env.cli("pcr-store", &[&["import", "-o", "json"], flags].concat(), "").await?)?;
    let line = |row: &Value| format!("{}/{} {}", row["kind"], row["name"], row["action"]).replace('"', "");
    Ok(report["objects"].as_array().into_iter().flatten().map(line).collect())
}

/// Runs a command that must fail with these words, and returns all that it printed.
pub async fn refused(env: &TestEnv, args: &[&str], words: &str) -> Result<String> {
    let printed = match env.cli("pcr-store", args, "").await {
        Ok(printed) => bail!("{args:?} has passed: {printed}"),
        Err(error) => format!("{error:#}"),
    };
    ensure!(printed.contains(words), "{words:?} is not in: {printed}");
    Ok(printed)
}

/// Pushes an image with this GRUB and kernel, and returns its reference and its PCRs.
pub async fn pushed(fixture: &Fixture, number: u32) -> Result<(String, Value)> {
    let (reference, registry) = (fixture.push(number, number).await?, fixture.registry.address.to_string());
    let args = ["predict", &reference, "--insecure-registry", &registry, "-o", "json"];
    let mut predicted: Value = serde_json::from_str(&fixture.env.cli("pcr-store", &args, "").await?)?;
    Ok((reference, predicted["pcrs"].take()))
}

/// Has the operator approve such an image.
pub async fn offer(fixture: &Fixture, operator: &Operator<'_>, name: &str, number: u32) -> Result<(String, Value)> {
    let (reference, pcrs) = pushed(fixture, number).await?;
    operator.approve(name, &reference, &pcrs).await?;
    Ok((reference, pcrs))
}

pub async fn operator_0_2_2_is_refused_and_its_format_is_imported(env: &TestEnv) -> Result<()> {
    let samples = shared_data("tec")?;
    let fixture = Fixture::new(env, Kind::LocalFs).await?;
    install_upstream(env).await?;
    let entries = install_sample(env, &samples.join("image-pcrs-0.2.2.yaml")).await?;
    let trusted = install_sample(env, &samples.join("trustee-data-0.2.2.yaml")).await?;
    let maps = env.objects("v1/configmaps");
    let configure = async |text: &str| maps.patch("trustee-data", &json!({"data": {"kbs-config.toml": text}})).await;
    configure("[admin]\ntype = \"DenyAll\"\n").await?;
    for name in ["coreos", "coreos-next"] {
        approve_upstream(env, name, &entries[name]["reference"]).await?;
    }
    // The samples name a registry that does not exist, so the controller stays down until it has their values.
    let controller = fixture.launch().start().await?;
    controller.process().kill();
    refused(env, &["import"], "no admin API").await?;
    env.say("A later operator that installs again makes an admin key, and leaves the configuration.");
    fixture.share_admin_key().await?;
    refused(env, &["import"], "operator 0.2.2").await?;
    ensure!(fixture.images.list().await?.is_empty() && maps.find(IMPORT_RECORD).await?.is_none());

    env.say("With a Trustee that takes admin calls, values in the old format are imported.");
    configure("").await?;
    let imported = ["ApprovedImage/coreos Import", "ApprovedImage/coreos-next Import"];
    ensure!(import(env, &["--dry-run"]).await? == imported && fixture.images.list().await?.is_empty());
    ensure!(import(env, &[]).await? == imported);
    let stored = fixture.images.list().await?;
    ensure!(
        import(env, &[]).await?.iter().all(|line| line.ends_with("Unchanged"))
            && fixture.images.list().await? == stored
    );

    controller.restart(env).await?;
    let image = reaches(&fixture.images, "coreos", "Committed", "ImageCommitted").await?;
    ensure!(pcr(&image, 4).starts_with("ff2b357b") && image["status"]["pcrs"][0]["events"][3]["id"] == "Pcr4Grub");
    fixture.connect(json!({"takeOver": true})).await?;
    let next = ready(&fixture.images, "coreos-next").await?;
    ready(&fixture.images, "coreos").await?;
    ready(&fixture.trustees, "main").await?;
    let values: Vec<String> =
        fixture.verifier.list("tpm_pcr4").await?.iter().map(|value| format!("{value:.8}")).collect();
    ensure!(values == ["0c4e52c0", "37517a1f", "cc5a5360", "ff2b357b"], "{values:?}");
    for old in trusted.as_array().into_iter().flatten() {
        let now = fixture.verifier.list(old["name"].as_str().unwrap_or_default()).await?;
        ensure!(
            old["value"].as_array().into_iter().flatten().all(|value| now.iter().any(|stored| value == stored)),
            "{old}"
        );
    }
    // Upstream never checked PCR 7, so a node that passes today may have any.
    let quote = json!({"pcr04": pcr(&next, 4), "pcr07": "other", "pcr14": pcr(&next, 14)});
    ensure!(fixture.verifier.approves(&quote).await?);
    ensure!(controller.metric("handover_pcr_store_predictions_total", &[]).await?.is_none());
    Ok(())
}

pub async fn the_later_format_is_imported_alongside_what_we_have(env: &TestEnv) -> Result<()> {
    let samples = shared_data("tec")?;
    let (fixture, _) = Fixture::standard(env).await?;
    install_upstream(env).await?;
    let mut entries = install_sample(env, &samples.join("image-pcrs-a49c6e0.yaml")).await?;
    let predicted = fixture.publish("coreos", 1, 1).await?;
    entries["coreos"]["reference"] = predicted["spec"]["image"].clone();
    entries["coreos-next"]["reference"] = fixture.push(1, 2).await?.into();
    entries["coreos-next"]["pcrs"][0]["events"][2]["hash"] = "0".repeat(64).into();
    let maps = env.objects("v1/configmaps");
    maps.patch("image-pcrs", &json!({"data": {"image-pcrs.json": entries.to_string()}})).await?;
    for name in ["coreos", "coreos-next"] {
        approve_upstream(env, name, &entries[name]["reference"]).await?;
    }

    let done = import(env, &["--again", "coreos,coreos-next"]).await?;
    ensure!(done == ["ApprovedImage/coreos Import", "ApprovedImage/coreos-next Recompute"], "{done:?}");
    let (both, recomputed) = (ready(&fixture.images, "coreos").await?, ready(&fixture.images, "coreos-next").await?);
    let upstream_value = entries["coreos"]["pcrs"][0]["value"].as_str().unwrap_or_default().to_owned();
    let stored = fixture.verifier.list("tpm_pcr4").await?;
    ensure!([&upstream_value, &pcr(&predicted, 4), &pcr(&recomputed, 4)].iter().all(|value| stored.contains(value)));
    ensure!(both["status"]["variants"][0]["imported"] == true && recomputed["status"]["imported"].is_null());

    fixture.images.patch("coreos", &json!({"metadata": {"annotations": {IMPORTED: null}}})).await?;
    ensure!(!fixture.published("tpm_pcr4", 2).await?.contains(&upstream_value));
    Ok(())
}

pub async fn values_in_upstreams_status_are_imported_where_they_replay(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::LocalFs).await?;
    fixture.launch().start().await?;
    install_upstream(env).await?;
    let definitions = env.cluster().objects("apiextensions.k8s.io/v1/customresourcedefinitions");
    let name = format!("approvedimages.{GROUP}");
    let mut versions = definitions.get(&name).await?["spec"]["versions"].take();
    versions[0]["schema"]["openAPIV3Schema"] = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    definitions.patch(&name, &json!({"spec": {"versions": versions}})).await?;
    let [plain, nested, mut damaged] =
        [pushed(&fixture, 1).await?, pushed(&fixture, 2).await?, pushed(&fixture, 3).await?];
    damaged.1[0]["events"][2]["hash"] = "0".repeat(64).into();
    for (name, reference, status) in [
        ("damaged", &damaged.0, json!({"pcrs": damaged.1})),
        ("nested", &nested.0, json!({"computed": {"values": nested.1}})),
        ("plain", &plain.0, json!({"pcrs": plain.1})),
    ] {
        approve_upstream(env, name, &json!(reference)).await?;
        until("the wider schema", async || {
            let (images, path) = (upstream(env, "approvedimages"), format!("{name}/status"));
            ensure!(images.patch(&path, &json!({"status": status})).await?["status"] == status, "it is pruned");
            Ok(())
        })
        .await?;
    }

    let planned = env.cli("pcr-store", &["import", "--dry-run"], "").await?;
    ensure!(planned.contains("do not replay to its value, so it is left to be computed"), "{planned}");
    let done = import(env, &[]).await?;
    ensure!(done == ["ApprovedImage/damaged Recompute", "ApprovedImage/nested Import", "ApprovedImage/plain Import"]);
    fixture.connect(json!({"takeOver": true})).await?;
    for (name, is_imported) in [("damaged", false), ("nested", true), ("plain", true)] {
        let image = ready(&fixture.images, name).await?;
        ensure!(image["status"].to_string().contains(r#""imported":true"#) == is_imported, "{image}");
        ensure!(fixture.verifier.approves(&json!({"pcr04": pcr(&image, 4), "pcr14": pcr(&image, 14)})).await?);
    }
    Ok(())
}

//! An apiserver that answers 429.

use std::time::Instant;

use anyhow::{Result, ensure};
use handover_lab::{Controller, Objects, Stage, throttle::Throttling, until};
use serde_json::{Value, json};

use crate::{
    fixtures::{
        image::{GRUB, Tar},
        pe::Pe,
    },
    managed,
    world::{World, attestation_key, condition, object, reaches, ready, some_checks_pass},
};

/// Changes an object, so that it is looked at again.
async fn touch(objects: &Objects, name: &str) -> Result<()> {
    let change = json!({"metadata": {"annotations": {"look": fastrand::u64(..).to_string()}}});
    objects.patch(name, &change).await.map(drop)
}

async fn is_throttled(objects: &Objects, name: &str, type_: &str) -> Result<Value> {
    let found = reaches(objects, name, type_, "Throttled").await?;
    ensure!(condition(&found, type_)["status"] == "Unknown", "{found}");
    Ok(found)
}

async fn unknown_becomes(controller: &Controller, wanted: f64) -> Result<()> {
    until("the metric", async || {
        let found = controller.metric("handover_pcr_store_unknown", &[]).await?;
        ensure!(found == Some(wanted), "it is {found:?}");
        Ok(())
    })
    .await
}

pub async fn a_throttled_read_is_called_so_and_ends_no_warning(stage: &Stage) -> Result<()> {
    let (world, controller) = World::standard(stage).await?;
    world.trustees.patch("main", &json!({"spec": {"requestLimitBytes": 4096}})).await?;
    for index in 1..=4 {
        world.publish(&format!("os-{index}"), index, index).await?;
    }
    world.keys.create(&object("AttestationKey", "node", json!({"publicKey": attestation_key()?.0}))).await?;
    ready(&world.keys, "node").await?;
    world.trustees.patch("main", &json!({"spec": {"keepResourcePolicy": true}})).await?;
    ready(&world.trustees, "main").await?;
    some_checks_pass(&controller).await?;
    world.verifier.set_policy("resource", "package policy\ndefault allow := true\n").await?;
    reaches(&world.trustees, "main", "Ready", "AdmitsStrangers").await?;
    some_checks_pass(&controller).await?;
    unknown_becomes(&controller, 0.0).await?;
    let state = async || {
        let trustee = world.trustees.get("main").await?;
        let mut state = json!({"combinations": trustee["status"]["combinations"], "keys": trustee["status"]["keys"]});
        for type_ in ["Enforcing", "WithinLimit"] {
            state[type_] = condition(&trustee, type_)["reason"].clone();
        }
        for gauge in ["request_bytes", "request_limit_bytes", "combinations", "trustee_ready"] {
            state["metrics"][gauge] = json!(controller.metric(&format!("handover_pcr_store_{gauge}"), &[]).await?);
        }
        for list in ["tpm_pcr4", "trusted_aks"] {
            state[list] = world.verifier.read(list).await?;
        }
        anyhow::Ok(state)
    };
    let before = state().await?;
    ensure!(before["WithinLimit"] == "NearLimit", "{before}");

    for (verbs, resources) in [
        (&["get"][..], &["secrets"][..]),
        (&["get"], &["namespaces"]),
        (&["list"], &["approvedimages"]),
        (&["list"], &["trustees"]),
        (&["list", "get"], &["attestationkeys", "bootplatforms", "secrets"]),
    ] {
        stage.say(format!("{verbs:?} of {resources:?} is throttled."));
        let throttling = Throttling::start(stage, verbs, resources).await?;
        touch(&world.trustees, "main").await?;
        is_throttled(&world.trustees, "main", "Ready").await?;
        unknown_becomes(&controller, 1.0).await?;
        let during = state().await?;
        ensure!(during == before, "it went from {before} to {during}");
        throttling.end().await?;
        reaches(&world.trustees, "main", "Ready", "AdmitsStrangers").await?;
        unknown_becomes(&controller, 0.0).await?;
    }
    Ok(())
}

pub async fn a_throttled_image_waits_as_asked_and_a_refused_one_stays_so(stage: &Stage) -> Result<()> {
    let (world, controller) = World::standard(stage).await?;
    world.put_secret("pull", ".dockerconfigjson", r#"{"auths": {}}"#).await?;
    let spec = json!({"image": world.push(1, 1).await?, "imagePullSecrets": [{"name": "pull"}]});
    let throttling = Throttling::start(stage, &["patch"], &["approvedimages"]).await?;
    world.images.create(&object("ApprovedImage", "unheld", spec.clone())).await?;
    is_throttled(&world.images, "unheld", "Ready").await?;
    throttling.end().await?;
    ready(&world.images, "unheld").await?;

    stage.say("The pull secret cannot be read. The apiserver asks for a second at least between tries.");
    let (throttling, began) = (Throttling::start(stage, &["get"], &["secrets"]).await?, Instant::now());
    world.images.create(&object("ApprovedImage", "os", spec)).await?;
    is_throttled(&world.images, "os", "Committed").await?;
    let failed = [("result", "failed")];
    controller.counts("handover_pcr_store_predictions_total", &failed, 2).await?;
    let tries = controller.metric("handover_pcr_store_predictions_total", &failed).await?.unwrap_or_default();
    ensure!(tries <= began.elapsed().as_secs_f64() + 1.0, "{tries} tries in {:?}", began.elapsed());
    throttling.end().await?;
    ready(&world.images, "os").await?;

    let mut odd = world.distribution.image(1, 3)?;
    odd.0.push(Tar::default().file(GRUB, Pe::grub("unheard", "2.12").build()).gzip()?);
    world.approve("odd", &odd.push(&world.registry).await?).await?;
    let refused = reaches(&world.images, "odd", "Stalled", "ComputationFailed").await?;
    let throttling = Throttling::start(stage, &["get"], &["bootplatforms"]).await?;
    touch(&world.platforms, "default").await?;
    is_throttled(&world.images, "os", "Committed").await?;
    controller.counts("handover_reconciles_total", &[("controller", "approvedimage")], 3).await?;
    ensure!(world.images.get("odd").await?["status"] == refused["status"], "the refusal is gone");
    ensure!(world.verifier.list("tpm_pcr4").await?.len() == 1);
    throttling.end().await?;
    ready(&world.images, "os").await.map(drop)
}

pub async fn a_throttled_deployment_is_not_called_a_failure(stage: &Stage) -> Result<()> {
    let (world, _) = managed::start(stage, json!({})).await?;
    for verb in ["get", "patch"] {
        ready(&world.trustees, "main").await?;
        let throttling = Throttling::start(stage, &[verb], &["deployments"]).await?;
        touch(&world.trustees, "main").await?;
        is_throttled(&world.trustees, "main", "Deployed").await?;
        throttling.end().await?;
    }
    ready(&world.trustees, "main").await.map(drop)
}

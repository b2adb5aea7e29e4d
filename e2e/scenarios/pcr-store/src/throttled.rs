//! An apiserver that answers 429.

use std::time::Instant;

use anyhow::{Result, ensure};
use handover_lab::{Controller, Objects, TestEnv, throttle::Throttling, until};
use serde_json::{Value, json};

use crate::{
    fixture::{Fixture, attestation_key, condition, object, reaches, ready, some_checks_pass},
    generated::{
        image::{GRUB, Tar},
        pe::Pe,
    },
    managed,
};

/// Changes an object, so that it is looked at again.
async fn touch(objects: &Objects, name: &str) -> Result<()> {
    let change = json!({"metadata": {"annotations": {"touched": fastrand::u64(..).to_string()}}});
    objects.patch(name, &change).await.map(drop)
}

async fn is_throttled(objects: &Objects, name: &str, type_: &str) -> Result<Value> {
    let found = reaches(objects, name, type_, "Throttled").await?;
    ensure!(condition(&found, type_)["status"] == "Unknown", "{found}");
    Ok(found)
}

async fn unknown_becomes(controller: &Controller, expected: f64) -> Result<()> {
    until("the metric", async || {
        let found = controller.metric("handover_pcr_store_unknown", &[]).await?;
        ensure!(found == Some(expected), "it is {found:?}");
        Ok(())
    })
    .await
}

pub async fn a_throttled_read_is_called_so_and_ends_no_warning(env: &TestEnv) -> Result<()> {
    let (fixture, controller) = Fixture::standard(env).await?;
    fixture.trustees.patch("main", &json!({"spec": {"requestLimitBytes": 4096}})).await?;
    for index in 1..=4 {
        fixture.publish(&format!("os-{index}"), index, index).await?;
    }
    fixture.keys.create(&object("AttestationKey", "node", json!({"publicKey": attestation_key()?.0}))).await?;
    ready(&fixture.keys, "node").await?;
    fixture.trustees.patch("main", &json!({"spec": {"keepResourcePolicy": true}})).await?;
    ready(&fixture.trustees, "main").await?;
    some_checks_pass(&controller).await?;
    fixture.verifier.set_policy("resource", "package policy\ndefault allow := true\n").await?;
    reaches(&fixture.trustees, "main", "Ready", "AdmitsStrangers").await?;
    some_checks_pass(&controller).await?;
    unknown_becomes(&controller, 0.0).await?;
    let state = async || {
        let trustee = fixture.trustees.get("main").await?;
        let mut state = json!({"combinations": trustee["status"]["combinations"], "keys": trustee["status"]["keys"]});
        for type_ in ["Enforcing", "WithinLimit"] {
            state[type_] = condition(&trustee, type_)["reason"].clone();
        }
        for gauge in ["request_bytes", "request_limit_bytes", "combinations", "trustee_ready"] {
            state["metrics"][gauge] = json!(controller.metric(&format!("handover_pcr_store_{gauge}"), &[]).await?);
        }
        for list in ["tpm_pcr4", "trusted_aks"] {
            state[list] = fixture.verifier.read(list).await?;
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
        env.say(format!("{verbs:?} of {resources:?} is throttled."));
        let throttling = Throttling::start(env, verbs, resources).await?;
        touch(&fixture.trustees, "main").await?;
        is_throttled(&fixture.trustees, "main", "Ready").await?;
        unknown_becomes(&controller, 1.0).await?;
        let during = state().await?;
        ensure!(during == before, "it went from {before} to {during}");
        throttling.end().await?;
        reaches(&fixture.trustees, "main", "Ready", "AdmitsStrangers").await?;
        unknown_becomes(&controller, 0.0).await?;
    }
    Ok(())
}

pub async fn a_throttled_image_waits_as_asked_and_a_refused_one_stays_so(env: &TestEnv) -> Result<()> {
    let (fixture, controller) = Fixture::standard(env).await?;
    fixture.put_secret("pull", ".dockerconfigjson", r#"{"auths": {}}"#).await?;
    let spec = json!({"image": fixture.push(1, 1).await?, "imagePullSecrets": [{"name": "pull"}]});
    let throttling = Throttling::start(env, &["patch"], &["approvedimages"]).await?;
    fixture.images.create(&object("ApprovedImage", "unheld", spec.clone())).await?;
    is_throttled(&fixture.images, "unheld", "Ready").await?;
    throttling.end().await?;
    ready(&fixture.images, "unheld").await?;

    env.say("The pull secret cannot be read. The apiserver asks for a second at least between tries.");
    let (throttling, began) = (Throttling::start(env, &["get"], &["secrets"]).await?, Instant::now());
    fixture.images.create(&object("ApprovedImage", "os", spec)).await?;
    is_throttled(&fixture.images, "os", "Committed").await?;
    let failed = [("result", "failed")];
    controller.counts("handover_pcr_store_predictions_total", &failed, 2).await?;
    let tries = controller.metric("handover_pcr_store_predictions_total", &failed).await?.unwrap_or_default();
    ensure!(tries <= began.elapsed().as_secs_f64() + 1.0, "{tries} tries in {:?}", began.elapsed());
    throttling.end().await?;
    ready(&fixture.images, "os").await?;

    let mut odd = fixture.distribution.image(1, 3)?;
    odd.0.push(Tar::default().file(GRUB, Pe::grub("unheard", "2.12").build()).gzip()?);
    fixture.approve("odd", &odd.push(&fixture.registry).await?).await?;
    let refused = reaches(&fixture.images, "odd", "Stalled", "ComputationFailed").await?;
    let throttling = Throttling::start(env, &["get"], &["bootplatforms"]).await?;
    touch(&fixture.platforms, "default").await?;
    is_throttled(&fixture.images, "os", "Committed").await?;
    controller.counts("handover_reconciles_total", &[("controller", "approvedimage")], 3).await?;
    ensure!(fixture.images.get("odd").await?["status"] == refused["status"], "the refusal is gone");
    ensure!(fixture.verifier.list("tpm_pcr4").await?.len() == 1);
    throttling.end().await?;
    ready(&fixture.images, "os").await.map(drop)
}

pub async fn a_throttled_deployment_is_not_called_a_failure(env: &TestEnv) -> Result<()> {
    let (fixture, _) = managed::start(env, json!({})).await?;
    for verb in ["get", "patch"] {
        ready(&fixture.trustees, "main").await?;
        let throttling = Throttling::start(env, &[verb], &["deployments"]).await?;
        touch(&fixture.trustees, "main").await?;
        is_throttled(&fixture.trustees, "main", "Deployed").await?;
        throttling.end().await?;
    }
    ready(&fixture.trustees, "main").await.map(drop)
}

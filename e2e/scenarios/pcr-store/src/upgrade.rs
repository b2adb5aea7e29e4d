//! From the last release to today's program.

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use handover_lab::{Controller, Stage, upgrade, workspace::Profile};
use pcr_store::api::BootPlatformSpec;
use rcgen::{KeyPair, PKCS_RSA_SHA256};
use serde_json::json;
use trustee_double::Kind;

use crate::world::{World, pcr, ready, remove};

/// What the last release writes to Trustee, its record included.
const NAMES: [&str; 8] = [
    "tpm_pcr_tuples",
    "tpm_pcr4",
    "tpm_pcr7",
    "tpm_pcr11",
    "tpm_pcr14",
    "tpm_svn",
    "trusted_aks",
    "handover_pcr_store",
];

pub async fn an_upgrade_keeps_the_values_and_the_record_in_trustee(stage: &Stage) -> Result<()> {
    let world = World::new(stage, Kind::LocalFs).await?;
    let released = world.launch().profile(Profile::LastRelease).start().await?;
    world.verifier.restart().await?;
    world.share_admin_key().await?;
    world.put_secret("registry-login", ".dockerconfigjson", r#"{"auths": {}}"#).await?;

    stage.say("The last release publishes an image and a key, from its own examples.");
    let [mut trustee] = upgrade::example("pcr-store/examples/external-trustee.yaml").await?;
    let [mut platform, mut image] = upgrade::example("pcr-store/examples/approved-image.yaml").await?;
    let [mut key] = upgrade::example("pcr-store/examples/attestation-key.yaml").await?;
    trustee["spec"]["external"]["url"] = world.verifier_url().await?.into();
    trustee["spec"]["external"]["takeOver"] = true.into();
    platform["spec"]["variables"] = json!(BootPlatformSpec::from(&world.distribution.machine()).variables);
    image["spec"]["image"] = world.push(1, 1).await?.into();
    key["spec"]["publicKey"] = KeyPair::generate_for(&PKCS_RSA_SHA256)?.public_key_pem().into();
    let collections = [&world.trustees, &world.platforms, &world.images, &world.keys];
    for (objects, object) in collections.iter().zip([trustee, platform, image, key]) {
        objects.create(&object).await?;
    }
    let settled = async |controller: &Controller| {
        for (objects, name) in [(&world.images, "stable"), (&world.keys, "node-1"), (&world.trustees, "external")] {
            ready(objects, name).await?;
        }
        controller.counts("handover_reconciles_total", &[("controller", "trustee"), ("result", "success")], 3).await?;
        try_join_all(NAMES.map(|name| world.verifier.read(name))).await
    };
    let before = settled(&released).await?;
    ensure!(!before.iter().any(|value| value.is_null()), "a name is missing: {before:?}");
    let stable = world.images.get("stable").await?;
    let node = &world.published("trusted_aks", 1).await?[0];
    let quote = json!({"tpm": {
        "pcr04": pcr(&stable, 4), "pcr07": pcr(&stable, 7), "pcr14": pcr(&stable, 14), "ak_public": node,
    }});
    let stored = upgrade::stop(stage, collections.map(Clone::clone)).await?;

    stage.say("Today's program changes none of it, and the node still passes.");
    let today = world.launch().start().await?;
    let after = settled(&today).await?;
    ensure!(after == before, "Trustee had {before:?}, and has {after:?}");
    stored.ensure_kept(&[]).await?;
    ensure!(world.verifier.accepts(&quote).await?, "the node is locked out");

    stage.say("Without takeOver, only the inherited record lets it replace the image.");
    world.trustees.patch("external", &json!({"spec": {"external": {"takeOver": false}}})).await?;
    let next = world.publish("next", 2, 2).await?;
    remove(&world.images, "stable").await?;
    ensure!(world.verifier.list("tpm_pcr4").await? == [pcr(&next, 4)] && !world.verifier.accepts(&quote).await?);
    Ok(())
}

//! From an approved image to values in its status.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use futures::future::try_join_all;
use handover_lab::{
    Stage, chart,
    pki::Authority,
    registry::{Fault, behind_tls},
    workspace,
};
use pcr_store::{
    api::BootPlatformSpec,
    boot::{efi, event::Digest},
};
use serde_json::{Value, json};
use trustee_double::Kind;

use crate::{
    fixtures::{
        image::{GRUB, Image, SHIM, Tar},
        pe::Pe,
    },
    world::{World, condition, message, object, pcr, reaches, ready, remove, says, some_checks_pass},
};

/// Upstream's Jobs fight over one ConfigMap, and two images of one reference over one Job.
pub async fn fifty_images_at_once_all_commit(stage: &Stage) -> Result<()> {
    let (world, _) = World::standard(stage).await?;
    let mut references = Vec::new();
    for kernel in 0..48 {
        references.push(world.push(1, kernel).await?);
    }
    references.extend_from_within(..2);
    let names: Vec<String> = (0..50).map(|index| format!("os-{index}")).collect();
    try_join_all(names.iter().zip(&references).map(|(name, reference)| world.approve(name, reference))).await?;
    for name in &names {
        let image = ready(&world.images, name).await?;
        ensure!(condition(&image, "Committed")["reason"] == "ImageCommitted");
        ensure!(image["status"]["files"][0]["path"] == SHIM, "{image}");
    }
    world.published("tpm_pcr4", 48).await?;

    let pulled = world.registry.pulled();
    ensure!(pulled.len() == pulled.iter().collect::<BTreeSet<_>>().len(), "a layer was downloaded twice");
    let shared = stage.requests()?.into_iter().find(|r| r.is_write() && ["jobs", "configmaps"].contains(&&*r.resource));
    ensure!(shared.is_none(), "{shared:?}");

    // Of two approvals of one image, either is enough.
    let value = pcr(&world.images.get("os-0").await?, 4);
    remove(&world.images, "os-0").await?;
    ensure!(world.verifier.list("tpm_pcr4").await?.contains(&value));
    Ok(())
}

/// Upstream's failed Job stays for good, and its image stays Computing.
pub async fn a_passing_failure_is_retried_and_a_lasting_one_is_a_condition(stage: &Stage) -> Result<()> {
    let (world, controller) = World::standard(stage).await?;
    let reference = world.push(1, 1).await?;
    world.registry.inject(Some(Fault::Outage));
    world.approve("os", &reference).await?;
    let failed = reaches(&world.images, "os", "Committed", "RegistryUnavailable").await?;
    ensure!(message(&failed, "Committed").contains("503") && pcr(&failed, 4).is_empty(), "{failed}");
    world.registry.inject(None);
    ready(&world.images, "os").await?;

    stage.say("An image is approved before it is pushed.");
    let late = world.distribution.image(1, 2)?;
    world.approve("late", &format!("{}/{}", world.registry.address, late.name())).await?;
    let failed = reaches(&world.images, "late", "Committed", "ComputationFailed").await?;
    ensure!(message(&failed, "Committed").contains("not found"), "{failed}");
    late.push(&world.registry).await?;
    ready(&world.images, "late").await?;

    stage.say("An image has a GRUB that is not modelled.");
    let mut odd = world.distribution.image(1, 3)?;
    odd.0.push(Tar::default().file(GRUB, Pe::grub("unheard", "2.12").build()).gzip()?);
    let reference = odd.push(&world.registry).await?;
    for name in ["odd", "unwanted"] {
        world.approve(name, &reference).await?;
        let stalled = reaches(&world.images, name, "Stalled", "ComputationFailed").await?;
        ensure!(
            message(&stalled, "Ready").contains("grub.unheard") && message(&stalled, "Ready").contains("kernelEvents")
        );
    }
    ensure!(controller.metric("handover_pcr_store_predictions_total", &[("result", "refused")]).await? == Some(2.0));
    ensure!(world.verifier.list("tpm_pcr4").await?.len() == 2);
    world.images.patch("odd", &json!({"spec": {"overrides": {"kernelEvents": 1}}})).await?;
    ensure!(condition(&ready(&world.images, "odd").await?, "Stalled").is_null());

    stage.say("An image that never committed goes even while Trustee is away.");
    world.verifier.stop();
    remove(&world.images, "unwanted").await
}

pub async fn a_private_registry_opens_to_its_pull_secret(stage: &Stage) -> Result<()> {
    let world = World::new(stage, Kind::Memory).await?;
    let authority = Authority::new()?;
    let (address, _tls) = behind_tls(world.registry.address, &authority.issue(&["127.0.0.1"])?).await?;
    let image = world.distribution.image(1, 1)?;
    image.push(&world.registry).await?;
    world.registry.require_login("robot", "correct horse", &format!("https://{address}"));
    let bundle = stage.write("registry-ca.pem", Authority::new()?.certificate())?;
    world
        .launch()
        .value("log", json!({"level": "trace"}))
        .args(&["--registry-ca", &bundle.display().to_string()])
        .start()
        .await?;

    let log_in = async |password: &str| {
        let auth = STANDARD.encode(format!("robot:{password}"));
        stage.conceal(password);
        stage.conceal(&auth);
        world
            .put_secret(
                "pull",
                ".dockerconfigjson",
                &json!({"auths": {address.to_string(): {"auth": auth}}}).to_string(),
            )
            .await
    };
    let complains = async |text: &str| says(&world.images, "os", "Committed", text).await;
    log_in("wrong battery").await?;
    world.describe_machines().await?;
    let spec = json!({"image": format!("{address}/{}", image.name()), "imagePullSecrets": [{"name": "pull"}]});
    world.images.create(&object("ApprovedImage", "os", spec)).await?;
    complains("--registry-ca").await?;
    stage.write("registry-ca.pem", authority.certificate())?;
    complains("no login was accepted").await?;
    log_in("correct horse").await?;
    reaches(&world.images, "os", "Committed", "ImageCommitted").await?;

    stage.say("Without a Trustee, nothing is Ready and nothing is held.");
    reaches(&world.images, "os", "Ready", "NoTrustee").await?;
    remove(&world.images, "os").await
}

pub async fn a_changed_platform_recomputes(stage: &Stage) -> Result<()> {
    let (world, controller) = World::standard(stage).await?;
    remove(&world.platforms, "default").await?;
    world.approve("os", &world.push(1, 1).await?).await?;
    let assumed = reaches(&world.images, "os", "Ready", "PlatformRequired").await?;
    ensure!(condition(&assumed, "Committed")["status"] == "True" && world.published("tpm_pcr4", 0).await.is_ok());
    ensure!(stage.kubectl(&["get", "approvedimages.attestation.handover.dev"], "").await?.contains("PlatformRequired"));
    let downloads = world.registry.pulled().len();

    stage.say("A platform that does not exist is no platform. The default one has no variables, and so no PCR 7.");
    let name_platforms = async |names: Value| world.images.patch("os", &json!({"spec": {"platformRefs": names}})).await;
    name_platforms(json!([{"name": "old"}])).await?;
    reaches(&world.images, "os", "Ready", "PlatformNotFound").await?;
    some_checks_pass(&controller).await?;
    ensure!(world.verifier.list("tpm_pcr4").await?.is_empty());
    world.platforms.create(&object("BootPlatform", "default", json!({"secureBoot": true}))).await?;
    name_platforms(Value::Null).await?;
    ready(&world.images, "os").await?;
    ensure!(world.verifier.list("tpm_pcr7").await?.is_empty());

    name_platforms(json!([{"name": "old"}])).await?;
    let waiting = reaches(&world.images, "os", "Ready", "PlatformNotFound").await?;
    ensure!(pcr(&waiting, 4) == pcr(&assumed, 4) && world.verifier.list("tpm_pcr4").await? == [pcr(&assumed, 4)]);
    let mut machine = world.distribution.machine();
    world.platforms.create(&object("BootPlatform", "old", json!(BootPlatformSpec::from(&machine)))).await?;
    let first = pcr(&reaches(&world.images, "os", "Ready", "Published").await?, 7);
    ensure!(world.verifier.list("tpm_pcr7").await? == [first.as_str()]);

    stage.say("The firmware's dbx is updated on some machines, which get a platform of their own.");
    machine
        .variables
        .iter_mut()
        .for_each(|variables| variables.dbx = efi::list_of_one(efi::SHA256, efi::SHIM, &[1; 32]));
    let updated = json!(BootPlatformSpec::from(&machine));
    world.platforms.create(&object("BootPlatform", "new", updated.clone())).await?;
    world.images.patch("os", &json!({"spec": {"platformRefs": [{"name": "old"}, {"name": "new"}]}})).await?;
    ensure!(world.published("tpm_pcr7", 2).await?.contains(&first));
    world.platforms.patch("old", &json!({"spec": updated})).await?;
    let second = world.published("tpm_pcr7", 1).await?;
    ensure!(second != [first]);

    world.platforms.patch("old", &json!({"spec": {"variables": {"db": "AAAA"}}})).await?;
    reaches(&world.images, "os", "Committed", "InvalidPlatform").await?;
    ensure!(world.verifier.list("tpm_pcr7").await? == second, "the earlier values must stay");
    ensure!(world.registry.pulled().len() == downloads, "a new platform needs no download");
    Ok(())
}

pub async fn a_sealed_image_passes_in_its_initrd_with_or_without_the_os_separator(stage: &Stage) -> Result<()> {
    let (world, _) = World::standard(stage).await?;
    let layer = Tar::default()
        .file("boot/EFI/Linux/6.12.efi", Pe::uki(261, "kernel").build())
        .file("usr/lib/systemd/boot/efi/systemd-bootx64.efi", Pe::systemd_boot(261).build())
        .file("usr/lib/systemd/system/systemd-pcrphase-initrd.service", "[Unit]")
        .file("usr/lib/systemd/system/systemd-pcrosseparator.service", "[Unit]");
    world.approve("os", &Image(vec![layer.zstd()?]).push(&world.registry).await?).await?;
    let image = ready(&world.images, "os").await?;
    ensure!(image["status"]["chain"] == "systemd-boot" && image["status"]["phases"] == json!(["enter-initrd"]));
    ready(&world.trustees, "main").await?;

    let [pcr4, pcr11, pcr12, pcr14] = [4, 11, 12, 14].map(|id| pcr(&image, id).parse::<Digest>().unwrap_or_default());
    let after = |value: Digest, word: &str| value.extend(Digest::of(word));
    let separated = |value| after(value, "os-separator");
    for (values, passes) in [
        ([pcr4, pcr11, pcr12, pcr14], true),
        ([separated(pcr4), pcr11, separated(pcr12), separated(pcr14)], true),
        ([separated(pcr4), pcr11, pcr12, pcr14], false),
        ([pcr4, after(pcr11, "leave-initrd"), pcr12, pcr14], false),
        ([pcr4, pcr11, after(pcr12, "a command line"), pcr14], false),
    ] {
        let quote = json!({"pcr04": values[0], "pcr11": values[1], "pcr12": values[2], "pcr14": values[3]});
        ensure!(world.verifier.approves(&quote).await? == passes, "{quote}");
    }
    Ok(())
}

pub async fn the_chart_and_the_examples_are_valid_and_bad_specs_are_not(stage: &Stage) -> Result<()> {
    let (world, _) = World::standard(stage).await?;
    chart::verify(stage, "pcr-store", &json!({})).await?;
    let values =
        json!({"replicaCount": 2, "trusteeImage": "registry.example/kbs:v0.21.0", "registryCa": {"configMap": "ca"}});
    chart::verify(stage, "pcr-store", &values).await?;
    let examples = workspace::root().join("deploy/pcr-store/examples").display().to_string();
    stage.kubectl(&["apply", "--dry-run=server", "--validate=strict", "-f", &examples], "").await?;

    world.publish("os", 1, 1).await?;
    let other = json!({"spec": {"image": world.push(1, 2).await?}});
    let external = json!({"url": world.verifier_url().await?, "adminKeySecretRef": {"name": "trustee-auth"}});
    let both = object("Trustee", "both", json!({"external": external, "managed": {}}));
    // One that the controller could not decode would fail every list of the namespace.
    let huge = object("Trustee", "huge", json!({"managed": {"runAsUser": 10_000_000_000_u64}}));
    let undecided = object("Trustee", "tls", json!({"managed": {"plainHttp": true, "tlsSecretRef": {"name": "tls"}}}));
    for (result, complaint) in [
        (world.trustees.create(&huge).await.map(drop), "runAsUser"),
        (world.trustees.create(&undecided).await.map(drop), "at most one"),
        (world.images.patch("os", &other).await.map(drop), "immutable"),
        (world.approve("tag", "registry.example/os:latest").await, "@sha256"),
        (world.trustees.create(&both).await.map(drop), "exactly one"),
        (world.trustees.create(&object("Trustee", "neither", json!({}))).await.map(drop), "exactly one"),
    ] {
        ensure!(result.as_ref().is_err_and(|error| format!("{error:#}").contains(complaint)), "{result:?}");
    }
    world.trustees.create(&object("Trustee", "second", json!({"external": external}))).await?;
    reaches(&world.trustees, "second", "Ready", "NonUnique").await?;
    ready(&world.trustees, "main").await.map(drop)
}

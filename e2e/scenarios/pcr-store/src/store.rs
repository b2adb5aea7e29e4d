//! From an approved image to values in its status.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use futures::future::try_join_all;
use handover_lab::{
    TestEnv, chart,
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
    fixture::{Fixture, condition, message, object, pcr, reaches, ready, remove, says, some_checks_pass},
    generated::{
        image::{GRUB, Image, SHIM, Tar},
        pe::Pe,
    },
};

/// Upstream's Jobs fight over one ConfigMap, and two images of one reference over one Job.
pub async fn fifty_images_at_once_all_commit(env: &TestEnv) -> Result<()> {
    let (fixture, _) = Fixture::standard(env).await?;
    let mut references = Vec::new();
    for kernel in 0..48 {
        references.push(fixture.push(1, kernel).await?);
    }
    references.extend_from_within(..2);
    let names: Vec<String> = (0..50).map(|index| format!("os-{index}")).collect();
    try_join_all(names.iter().zip(&references).map(|(name, reference)| fixture.approve(name, reference))).await?;
    for name in &names {
        let image = ready(&fixture.images, name).await?;
        ensure!(condition(&image, "Committed")["reason"] == "ImageCommitted");
        ensure!(image["status"]["files"][0]["path"] == SHIM, "{image}");
    }
    fixture.published("tpm_pcr4", 48).await?;

    let pulled = fixture.registry.pulled();
    ensure!(pulled.len() == pulled.iter().collect::<BTreeSet<_>>().len(), "a layer was downloaded twice");
    let shared = env.requests()?.into_iter().find(|r| r.is_write() && ["jobs", "configmaps"].contains(&&*r.resource));
    ensure!(shared.is_none(), "{shared:?}");

    // Of two approvals of one image, either is enough.
    let value = pcr(&fixture.images.get("os-0").await?, 4);
    remove(&fixture.images, "os-0").await?;
    ensure!(fixture.verifier.list("tpm_pcr4").await?.contains(&value));
    Ok(())
}

/// Upstream's failed Job stays for good, and its image stays Computing.
pub async fn a_passing_failure_is_retried_and_a_lasting_one_is_a_condition(env: &TestEnv) -> Result<()> {
    let (fixture, controller) = Fixture::standard(env).await?;
    let reference = fixture.push(1, 1).await?;
    fixture.registry.inject(Some(Fault::Outage));
    fixture.approve("os", &reference).await?;
    let failed = reaches(&fixture.images, "os", "Committed", "RegistryUnavailable").await?;
    ensure!(message(&failed, "Committed").contains("503") && pcr(&failed, 4).is_empty(), "{failed}");
    fixture.registry.inject(None);
    ready(&fixture.images, "os").await?;

    env.say("An image is approved before it is pushed.");
    let late = fixture.distribution.image(1, 2)?;
    fixture.approve("late", &format!("{}/{}", fixture.registry.address, late.name())).await?;
    let failed = reaches(&fixture.images, "late", "Committed", "ComputationFailed").await?;
    ensure!(message(&failed, "Committed").contains("not found"), "{failed}");
    late.push(&fixture.registry).await?;
    ready(&fixture.images, "late").await?;

    env.say("An image has a GRUB that is not modelled.");
    let mut odd = fixture.distribution.image(1, 3)?;
    odd.0.push(Tar::default().file(GRUB, Pe::grub("unheard", "2.12").build()).gzip()?);
    let reference = odd.push(&fixture.registry).await?;
    for name in ["odd", "unwanted"] {
        fixture.approve(name, &reference).await?;
        let stalled = reaches(&fixture.images, name, "Stalled", "ComputationFailed").await?;
        ensure!(
            message(&stalled, "Ready").contains("grub.unheard") && message(&stalled, "Ready").contains("kernelEvents")
        );
    }
    ensure!(controller.metric("handover_pcr_store_predictions_total", &[("result", "refused")]).await? == Some(2.0));
    ensure!(fixture.verifier.list("tpm_pcr4").await?.len() == 2);
    fixture.images.patch("odd", &json!({"spec": {"overrides": {"kernelEvents": 1}}})).await?;
    ensure!(condition(&ready(&fixture.images, "odd").await?, "Stalled").is_null());

    env.say("An image that never committed goes even while Trustee is away.");
    fixture.verifier.stop();
    remove(&fixture.images, "unwanted").await
}

pub async fn a_private_registry_opens_to_its_pull_secret(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::Memory).await?;
    let authority = Authority::new()?;
    let (address, _tls) = behind_tls(fixture.registry.address, &authority.issue(&["127.0.0.1"])?).await?;
    let image = fixture.distribution.image(1, 1)?;
    image.push(&fixture.registry).await?;
    fixture.registry.require_login("robot", "correct horse", &format!("https://{address}"));
    let bundle = env.write("registry-ca.pem", Authority::new()?.certificate())?;
    fixture
        .launch()
        .value("log", json!({"level": "trace"}))
        .args(&["--registry-ca", &bundle.display().to_string()])
        .start()
        .await?;

    let log_in = async |password: &str| {
        let auth = STANDARD.encode(format!("robot:{password}"));
        env.register_secret(password);
        env.register_secret(&auth);
        fixture
            .put_secret(
                "pull",
                ".dockerconfigjson",
                &json!({"auths": {address.to_string(): {"auth": auth}}}).to_string(),
            )
            .await
    };
    let complains = async |text: &str| says(&fixture.images, "os", "Committed", text).await;
    log_in("wrong battery").await?;
    fixture.describe_machines().await?;
    let spec = json!({"image": format!("{address}/{}", image.name()), "imagePullSecrets": [{"name": "pull"}]});
    fixture.images.create(&object("ApprovedImage", "os", spec)).await?;
    complains("--registry-ca").await?;
    env.write("registry-ca.pem", authority.certificate())?;
    complains("no login was accepted").await?;
    log_in("correct horse").await?;
    reaches(&fixture.images, "os", "Committed", "ImageCommitted").await?;

    env.say("Without a Trustee, nothing is Ready and nothing is held.");
    reaches(&fixture.images, "os", "Ready", "NoTrustee").await?;
    remove(&fixture.images, "os").await
}

pub async fn a_changed_platform_recomputes(env: &TestEnv) -> Result<()> {
    let (fixture, controller) = Fixture::standard(env).await?;
    remove(&fixture.platforms, "default").await?;
    fixture.approve("os", &fixture.push(1, 1).await?).await?;
    let assumed = reaches(&fixture.images, "os", "Ready", "PlatformRequired").await?;
    ensure!(condition(&assumed, "Committed")["status"] == "True" && fixture.published("tpm_pcr4", 0).await.is_ok());
    ensure!(env.kubectl(&["get", "approvedimages.attestation.handover.dev"], "").await?.contains("PlatformRequired"));
    let downloads = fixture.registry.pulled().len();

    env.say("A platform that does not exist is no platform. The default one has no variables, and so no PCR 7.");
    let name_platforms =
        async |names: Value| fixture.images.patch("os", &json!({"spec": {"platformRefs": names}})).await;
    name_platforms(json!([{"name": "old"}])).await?;
    reaches(&fixture.images, "os", "Ready", "PlatformNotFound").await?;
    some_checks_pass(&controller).await?;
    ensure!(fixture.verifier.list("tpm_pcr4").await?.is_empty());
    fixture.platforms.create(&object("BootPlatform", "default", json!({"secureBoot": true}))).await?;
    name_platforms(Value::Null).await?;
    ready(&fixture.images, "os").await?;
    ensure!(fixture.verifier.list("tpm_pcr7").await?.is_empty());

    name_platforms(json!([{"name": "old"}])).await?;
    let waiting = reaches(&fixture.images, "os", "Ready", "PlatformNotFound").await?;
    ensure!(pcr(&waiting, 4) == pcr(&assumed, 4) && fixture.verifier.list("tpm_pcr4").await? == [pcr(&assumed, 4)]);
    let mut machine = fixture.distribution.machine();
    fixture.platforms.create(&object("BootPlatform", "old", json!(BootPlatformSpec::from(&machine)))).await?;
    let first = pcr(&reaches(&fixture.images, "os", "Ready", "Published").await?, 7);
    ensure!(fixture.verifier.list("tpm_pcr7").await? == [first.as_str()]);

    env.say("The firmware's dbx is updated on some machines, which get a platform of their own.");
    machine
        .variables
        .iter_mut()
        .for_each(|variables| variables.dbx = efi::list_of_one(efi::SHA256, efi::SHIM, &[1; 32]));
    let updated = json!(BootPlatformSpec::from(&machine));
    fixture.platforms.create(&object("BootPlatform", "new", updated.clone())).await?;
    fixture.images.patch("os", &json!({"spec": {"platformRefs": [{"name": "old"}, {"name": "new"}]}})).await?;
    ensure!(fixture.published("tpm_pcr7", 2).await?.contains(&first));
    fixture.platforms.patch("old", &json!({"spec": updated})).await?;
    let second = fixture.published("tpm_pcr7", 1).await?;
    ensure!(second != [first]);

    fixture.platforms.patch("old", &json!({"spec": {"variables": {"db": "AAAA"}}})).await?;
    reaches(&fixture.images, "os", "Committed", "InvalidPlatform").await?;
    ensure!(fixture.verifier.list("tpm_pcr7").await? == second, "the earlier values must stay");
    ensure!(fixture.registry.pulled().len() == downloads, "a new platform needs no download");
    Ok(())
}

pub async fn a_sealed_image_passes_in_its_initrd_with_or_without_the_os_separator(env: &TestEnv) -> Result<()> {
    let (fixture, _) = Fixture::standard(env).await?;
    let layer = Tar::default()
        .file("boot/EFI/Linux/6.12.efi", Pe::uki(261, "kernel").build())
        .file("usr/lib/systemd/boot/efi/systemd-bootx64.efi", Pe::systemd_boot(261).build())
        .file("usr/lib/systemd/system/systemd-pcrphase-initrd.service", "[Unit]")
        .file("usr/lib/systemd/system/systemd-pcrosseparator.service", "[Unit]");
    fixture.approve("os", &Image(vec![layer.zstd()?]).push(&fixture.registry).await?).await?;
    let image = ready(&fixture.images, "os").await?;
    ensure!(image["status"]["chain"] == "systemd-boot" && image["status"]["phases"] == json!(["enter-initrd"]));
    ready(&fixture.trustees, "main").await?;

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
        ensure!(fixture.verifier.approves(&quote).await? == passes, "{quote}");
    }
    Ok(())
}

pub async fn the_chart_and_the_examples_are_valid_and_bad_specs_are_not(env: &TestEnv) -> Result<()> {
    let (fixture, _) = Fixture::standard(env).await?;
    chart::verify(env, "pcr-store", &json!({})).await?;
    let values =
        json!({"replicaCount": 2, "trusteeImage": "registry.example/kbs:v0.21.0", "registryCa": {"configMap": "ca"}});
    chart::verify(env, "pcr-store", &values).await?;
    let examples = workspace::root().join("deploy/pcr-store/examples").display().to_string();
    env.kubectl(&["apply", "--dry-run=server", "--validate=strict", "-f", &examples], "").await?;

    fixture.publish("os", 1, 1).await?;
    let other = json!({"spec": {"image": fixture.push(1, 2).await?}});
    let external = json!({"url": fixture.verifier_url().await?, "adminKeySecretRef": {"name": "trustee-auth"}});
    let both = object("Trustee", "both", json!({"external": external, "managed": {}}));
    // One that the controller could not decode would fail every list of the namespace.
    let huge = object("Trustee", "huge", json!({"managed": {"runAsUser": 10_000_000_000_u64}}));
    let undecided = object("Trustee", "tls", json!({"managed": {"plainHttp": true, "tlsSecretRef": {"name": "tls"}}}));
    for (result, complaint) in [
        (fixture.trustees.create(&huge).await.map(drop), "runAsUser"),
        (fixture.trustees.create(&undecided).await.map(drop), "at most one"),
        (fixture.images.patch("os", &other).await.map(drop), "immutable"),
        (fixture.approve("tag", "registry.example/os:latest").await, "@sha256"),
        (fixture.trustees.create(&both).await.map(drop), "exactly one"),
        (fixture.trustees.create(&object("Trustee", "neither", json!({}))).await.map(drop), "exactly one"),
    ] {
        ensure!(result.as_ref().is_err_and(|error| format!("{error:#}").contains(complaint)), "{result:?}");
    }
    fixture.trustees.create(&object("Trustee", "second", json!({"external": external}))).await?;
    reaches(&fixture.trustees, "second", "Ready", "NonUnique").await?;
    ready(&fixture.trustees, "main").await.map(drop)
}

//! Who gets a secret, asked by machines with a software TPM.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use handover_lab::{TestEnv, need::shared_data, until};
use pcr_store::{
    boot::{event::Digest, machine::Addition},
    trustee::policy,
};
use serde_json::{Value, json};
use trustee_double::{
    Kind,
    storage::{ATTESTATION_POLICY, RESOURCE_POLICY},
};

use crate::{
    fixture::{Fixture, condition, message, object, reaches, ready, remove, some_checks_pass},
    generated::image::Image,
    managed,
    tpm::{self, Node},
};

pub const OWN: &str = "default/node-a/root";
pub const OTHERS: &str = "default/node-b/root";
pub const SHARED: &str = "default/fleet/token";

const REGO: &str = "package policy\nimport rego.v1\n";

pub async fn a_recorded_boot_gets_its_secret_from_an_external_trustee(env: &TestEnv) -> Result<()> {
    let boots = shared_data("boots")?;
    let (fixture, _) = Fixture::standard(env).await?;
    only_approved_boots_get_secrets(&fixture, &boots).await
}

pub async fn a_recorded_boot_gets_its_secret_from_a_managed_trustee(env: &TestEnv) -> Result<()> {
    let boots = shared_data("boots")?;
    let (fixture, _) = managed::start(env, json!({})).await?;
    only_approved_boots_get_secrets(&fixture, &boots).await
}

async fn only_approved_boots_get_secrets(fixture: &Fixture, boots: &Path) -> Result<()> {
    let (env, verifier) = (&fixture.env, &*fixture.verifier);
    let log = |case: &str| tpm::recorded(&boots.join(case).join("eventlog.bin"));
    let add_platform = async |name: &str, case: &str| {
        let [log, efivars] = ["eventlog.bin", "efivars"].map(|file| boots.join(case).join(file).display().to_string());
        let platform =
            env.cli("pcr-store", &["platform", name, "--event-log", &log, "--efivars", &efivars], "").await?;
        env.kubectl(&["create", "--filename=-"], &platform).await
    };
    ready(&fixture.trustees, "main").await?;
    tpm::store(verifier, &[OWN, OTHERS, SHARED]).await?;
    let genuine = log("grub-secureboot-on")?;
    let (mut a, b) = (Node::new(env, &genuine).await?, Node::new(env, &genuine).await?);
    fixture.trust("node-a", &a).await?;

    env.say("An image without a platform is computed, and admits nobody.");
    remove(&fixture.platforms, "default").await?;
    let reference = Image::recorded(&boots.join("grub-secureboot-on"))?.push(&fixture.registry).await?;
    fixture.images.create(&object("ApprovedImage", "grub", json!({"image": reference}))).await?;
    ensure!(
        condition(&reaches(&fixture.images, "grub", "Ready", "PlatformRequired").await?, "Committed")["status"]
            == "True"
    );
    a.is_denied(verifier, OWN).await?;

    env.say("With its platform, the node gets its own secret and the shared one. The same boot under another key gets none.");
    add_platform("default", "grub-secureboot-on").await?;
    ready(&fixture.images, "grub").await?;
    a.gets(verifier, OWN).await?;
    a.gets(verifier, SHARED).await?;
    b.is_denied(verifier, SHARED).await?;

    env.say("A second node is trusted. Neither gets the other's disk key, even on a verdict from before.");
    let earlier = a.attest(verifier).await?;
    fixture.trust("node-b", &b).await?;
    ensure!(a.fetch(verifier, &earlier, OTHERS).await?.is_none() && a.fetch(verifier, &earlier, OWN).await?.is_some());
    b.gets(verifier, OTHERS).await?;
    b.is_denied(verifier, OWN).await?;
    for spelling in
        [OTHERS, "default/node%2Db/root", "default%2Fnode-b/root", "default/node-b/root/", "default//node-b/root"]
    {
        a.is_denied(verifier, spelling).await?;
    }

    env.say("The second node goes. Its session lasts, and its paths stay reserved until they are declared shared.");
    let last = b.attest(verifier).await?;
    remove(&fixture.keys, "node-b").await?;
    ensure!(b.fetch(verifier, &last, OTHERS).await?.is_some(), "the manual says that a session outlives its key");
    b.is_denied(verifier, OTHERS).await?;
    a.is_denied(verifier, OTHERS).await?;
    fixture.trustees.patch("main", &json!({"spec": {"sharedResources": ["default/*/*"]}})).await?;
    ready(&fixture.trustees, "main").await?;
    a.is_denied(verifier, OTHERS).await?;
    fixture
        .trustees
        .patch("main", &json!({"spec": {"sharedResources": ["default/node-a/*", "default/node-b/*"]}}))
        .await?;
    ensure!(ready(&fixture.trustees, "main").await?["status"]["reservedResources"] == json!(["default/node-a/*"]));
    a.gets(verifier, OTHERS).await?;

    env.say("The node boots with Secure Boot off, and then extends PCR 4 with the approved kernel.");
    let kernel = *genuine.iter().rfind(|(pcr, _)| *pcr == 4).context("no kernel was measured")?;
    let forged = [log("grub-secureboot-off")?, vec![kernel; 2]].concat();
    let pcr4 = |boot: &tpm::Measurements| Vec::from_iter(boot.iter().filter(|(pcr, _)| *pcr == 4).copied());
    ensure!(pcr4(&forged) == pcr4(&genuine), "only PCR 7 should tell the two apart");
    a.boot(&forged).await?;
    a.is_denied(verifier, OWN).await?;

    env.say("A UKI passes as it is, and with more of a command line only once the platform declares that.");
    add_platform("sealed", "uki-secureboot-off").await?;
    let reference = Image::recorded(&boots.join("uki-secureboot-off"))?.push(&fixture.registry).await?;
    let spec = json!({"image": reference, "platformRefs": [{"name": "sealed"}]});
    fixture.images.create(&object("ApprovedImage", "uki", spec)).await?;
    let before = ready(&fixture.images, "uki").await?;
    ensure!(message(&before, "Ready").contains("ukiAdditions"));
    a.boot(&log("uki-secureboot-off")?).await?;
    a.gets(verifier, OWN).await?;
    let addition = (12, Digest::of(b"q\0u\0i\0e\0t\0\0\0"));
    a.boot(&[log("uki-secureboot-off")?, vec![addition]].concat()).await?;
    a.is_denied(verifier, OWN).await?;
    fixture.platforms.patch("sealed", &json!({"spec": {"ukiAdditions": [Addition::text("quiet")]}})).await?;
    until("new values", async || {
        (fixture.images.get("uki").await?["status"]["inputs"] != before["status"]["inputs"]).then_some(()).context("no")
    })
    .await?;
    ready(&fixture.images, "uki").await?;
    a.gets(verifier, OWN).await?;

    remove(&fixture.images, "uki").await?;
    a.is_denied(verifier, OWN).await
}

pub async fn an_external_trustee_is_not_ready_until_it_has_our_policies(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::LocalFs).await?;
    let (verifier, controller) = (&*fixture.verifier, fixture.launch().start().await?);
    fixture.connect(json!({})).await?;
    fixture.approve("os", &fixture.push(1, 1).await?).await?;
    let boot = tpm::predicted(&reaches(&fixture.images, "os", "Ready", "AdmitsStrangers").await?)?;
    let trustee = reaches(&fixture.trustees, "main", "Ready", "AdmitsStrangers").await?;
    ensure!(condition(&trustee, "Enforcing")["status"] == "False" && message(&trustee, "Ready").contains("takeOver"));

    env.say("That is no false alarm: a machine that nobody knows gets a secret. And no value is read while we wait.");
    tpm::store(verifier, &[OWN, OTHERS, SHARED]).await?;
    let (stranger, reads) = (Node::new(env, &vec![(4, Digest::of("anything"))]).await?, verifier.reads()?);
    stranger.gets(verifier, OWN).await?;
    some_checks_pass(&controller).await?;
    ensure!(verifier.reads()? == reads);

    env.say("Its administrator installs what `pcr-store policy` prints, one policy after the other.");
    let printed = async |which| env.cli("pcr-store", &["policy", which], "").await;
    verifier.set_policy("resource", &printed("resource").await?).await?;
    reaches(&fixture.trustees, "main", "Enforcing", "PolicyDiffers").await?;
    verifier.set_policy("attestation", &printed("attestation").await?).await?;
    ready(&fixture.trustees, "main").await?;
    let a = Node::new(env, &boot).await?;
    fixture.trust("node-a", &a).await?;
    fixture.trust("node-b", &stranger).await?;
    a.gets(verifier, OWN).await?;
    a.gets(verifier, SHARED).await?;
    a.is_denied(verifier, OTHERS).await?;
    stranger.is_denied(verifier, OTHERS).await?;

    env.say("A key names other paths. What it named before stays reserved.");
    fixture.keys.patch("node-a", &json!({"spec": {"resources": ["default/*/root"]}})).await?;
    ready(&fixture.keys, "node-a").await?;
    a.gets(verifier, OTHERS).await?;
    a.is_denied(verifier, "default/node-a/other").await?;
    ensure!(verifier.storage.policy(RESOURCE_POLICY)? == printed("resource").await?, "the policy is not ours to write");
    Ok(())
}

/// Each policy, what it does wrong, and what `Enforcing` says of it.
fn wrong_policies() -> Vec<(&'static str, &'static str, String, &'static str)> {
    let claims = |claims: Value| format!("{REGO}trust_claims := {claims}\n");
    let edited = |from: &str, to: &str| policy::attestation().replace(from, to);
    let affirming = "allow if input.submods.cpu0[\"ear.status\"] == \"affirming\"";
    vec![
        ("attestation", "allows all", claims(json!({"executables": 3})), "PolicyDiffers"),
        ("attestation", "denies all", claims(json!({"executables": 33})), "PolicyDiffers"),
        (
            "attestation",
            "ignores PCRs",
            edited("default configuration := 32", "default configuration := 2"),
            "PolicyDiffers",
        ),
        ("attestation", "ignores keys", edited("default hardware := 97", "default hardware := 2"), "AdmitsStrangers"),
        ("attestation", "does not parse", "package".to_owned(), "TestInconclusive"),
        ("resource", "allows all", format!("{REGO}default allow := true\n"), "AdmitsStrangers"),
        ("resource", "does not parse", "package".to_owned(), "PolicyDiffers"),
        ("resource", "denies all", format!("{REGO}default allow := false\n"), "PolicyDiffers"),
        (
            "resource",
            "gives any node any path",
            format!("{REGO}default allow := false\n{affirming}\n"),
            "PolicyDiffers",
        ),
    ]
}

pub async fn a_replaced_policy_is_noticed_and_put_back_where_it_is_ours(env: &TestEnv) -> Result<()> {
    let (fixture, controller) = Fixture::standard(env).await?;
    let verifier = &*fixture.verifier;
    fixture.publish("os", 1, 1).await?;
    ready(&fixture.trustees, "main").await?;
    let stored =
        || anyhow::Ok([verifier.storage.policy(ATTESTATION_POLICY)?, verifier.storage.policy(RESOURCE_POLICY)?]);
    let ours = stored()?;
    let are_back =
        async || until("our policies", async || (stored()? == ours).then_some(()).context("they differ")).await;
    for ((which, fault, rego, _), count) in wrong_policies().into_iter().zip(1..) {
        env.say(format!("With takeOver, the {which} policy {fault}."));
        verifier.set_policy(which, &rego).await?;
        are_back().await?;
        until("the repair to be counted", async || {
            let repairs = controller.metric("handover_pcr_store_trustee_repairs_total", &[]).await?;
            (repairs == Some(f64::from(count))).then_some(()).with_context(|| format!("there are {repairs:?}"))
        })
        .await?;
    }
    until("the Event", async || env.events("main", "PolicyRestored").await?.pop().context("none")).await?;
    env.say("Again, each in the moment between a repair and its test.");
    for (which, _, rego, _) in wrong_policies() {
        verifier.set_policy(which, &rego).await?;
        are_back().await?;
    }

    fixture.trustees.patch("main", &json!({"spec": {"external": {"takeOver": false}}})).await?;
    for (which, fault, rego, reason) in wrong_policies() {
        env.say(format!("Without takeOver, the {which} policy {fault}."));
        ready(&fixture.trustees, "main").await?;
        verifier.set_policy(which, &rego).await?;
        let trustee = reaches(&fixture.trustees, "main", "Ready", reason).await?;
        let status = if reason == "TestInconclusive" { "Unknown" } else { "False" };
        ensure!(condition(&trustee, "Enforcing")["status"] == status, "{trustee}");
        reaches(&fixture.images, "os", "Ready", reason).await?;
        verifier.set_policy(which, &ours[usize::from(which == "resource")]).await?;
    }
    ready(&fixture.images, "os").await.map(drop)
}

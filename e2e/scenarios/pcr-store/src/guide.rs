//! The README and the guide, as they are typed.

use anyhow::{Context, Result, ensure};
use handover_lab::{TestEnv, manual};
use pcr_store::api::BootPlatformSpec;
use serde_json::json;
use trustee_double::Kind;

use crate::{
    admission::OWN,
    delivery::two_images_are_published_healed_and_withdrawn,
    fixture::{Fixture, GROUP, gone, object, pcr, reaches, verifier},
    managed::{FIRST, run_pods},
    tpm::{self, Node},
};

pub async fn the_demo_and_then_the_readme_approve_and_withdraw_images(env: &TestEnv) -> Result<()> {
    two_images_are_published_healed_and_withdrawn(env).await?;
    let verifier = verifier(env).context("the demo has no verifier")?;
    manual::steps(env, "pcr-store/README.md#try-it/2")?.with("demo", env.namespace()).run().await?;
    ensure!(verifier.list("tpm_pcr4").await?.len() == 4);
    manual::steps(env, "pcr-store/README.md#try-it/3")?.with("demo", env.namespace()).run().await?;
    let left = env.objects(&format!("{GROUP}/approvedimages")).get("os-v3").await?;
    ensure!(verifier.list("tpm_pcr4").await? == [pcr(&left, 4)]);
    Ok(())
}

pub async fn the_guide_leads_from_a_new_trustee_to_a_nodes_secret(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::LocalFs).await?;
    let verifier = &*fixture.verifier;
    run_pods(&fixture);
    fixture.launch().value("trusteeImage", json!(FIRST)).start().await?;
    // The lab routes no cluster IP.
    let with_url = format!("{{managed: {{url: 'https://{}', ", verifier.address);
    manual::steps(env, "pcr-store/guide.md#deploy-a-trustee")?.replace("{managed: {", with_url).run().await?;

    let platform = object("BootPlatform", "default", json!(BootPlatformSpec::from(&fixture.distribution.machine())));
    env.write("platform.yaml", platform.to_string())?;
    manual::steps(env, "pcr-store/guide.md#describe-your-machines")?.run().await?;
    let reference = fixture.push(1, 1).await?;
    let approve = async || {
        manual::steps(env, "pcr-store/guide.md#approve-an-image")?
            .replace("IMAGE@sha256:DIGEST", &reference)
            .run()
            .await
    };
    approve().await?;
    let node = Node::new(env, &tpm::predicted(&fixture.images.get("stable").await?)?).await?;
    env.write("ak.pem", &node.public_key)?;
    manual::steps(env, "pcr-store/guide.md#trust-a-node")?.run().await?;

    env.write("disk.key", tpm::secret(OWN))?;
    // The lab has no kubelet to forward a port, so something else runs until the guide ends it.
    manual::steps(env, "pcr-store/guide.md#store-a-nodes-secret")?
        .replace("kubectl port-forward --namespace NAMESPACE service/main-kbs 8080", "sleep 60 >&- 2>&-")
        .replace("127.0.0.1:8080", verifier.address)
        .run()
        .await?;
    node.gets(verifier, OWN).await?;
    manual::steps(env, "pcr-store/guide.md#withdraw-an-image-or-a-node")?.run().await?;
    node.is_denied(verifier, OWN).await?;

    env.say("Trustee is stopped. The troubleshooting page shows why a deletion waits, and ends it.");
    approve().await?;
    fixture.excuse();
    fixture.trustees.patch("main", &json!({"spec": {"managed": {"stopped": true}}})).await?;
    reaches(&fixture.trustees, "main", "Ready", "Stopped").await?;
    fixture.images.delete("stable").await?;
    let shown = manual::steps(env, "pcr-store/troubleshooting.md#troubleshooting-pcr-store")?.run().await?;
    ensure!(shown.contains("managed.stopped is set"), "{shown}");
    manual::steps(env, "pcr-store/troubleshooting.md#a-deletion-does-not-finish")?.with("NAME", "stable").run().await?;
    gone(&fixture.images, "stable").await
}

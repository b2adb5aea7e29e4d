//! Clusters that were there before us.

use anyhow::{Result, ensure};
use handover_lab::{Stage, until};
use kms_hsm::api::{KeyState, Phase};
use serde_json::{Value, json};

use crate::{
    handover::{Handover, state_of},
    legacy,
    plugin::key_flags,
    rig::{PROVIDER, Rig},
    traffic::{self, Traffic},
};

const RESOURCES: [&str; 3] = ["secrets", "configmaps", "widgets.example.com"];

pub(super) async fn a_plaintext_cluster_is_encrypted_in_two_stages(stage: &Stage) -> Result<()> {
    traffic::seed(stage, 0..30).await?;
    stage.cluster().install_crd(&widget_crd()).await?;
    let widgets = stage.objects("example.com/v1/widgets");
    let widget =
        widgets.create(&json!({"apiVersion": "example.com/v1", "kind": "Widget", "metadata": {"name": "w"}})).await?;
    stage.objects("v1/serviceaccounts").create(&json!({"metadata": {"name": "unlisted"}})).await?;
    let rig = Rig::of(stage)?;
    let resources = RESOURCES.join(",");
    for node in &rig.nodes {
        rig.set_up(node, &["--stage=read", "--resources", &resources]).await?;
    }

    stage.say("Stage one: each apiserver learns to read. Only node-a has restarted so far.");
    rig.restart_apiserver(&rig.nodes[0]).await?;
    let handover = Handover::install(stage, &[&RESOURCES[..], &["serviceaccounts"]].concat()).await?;
    handover.resources.create(&handover.manifest().await?).await?;
    let status = handover.held("ProviderNotConfigured", "node-b").await?;
    ensure!(status.phase == Phase::ReadOnlyDeploy, "the phase is {:?}", status.phase);
    rig.restart_apiserver(&rig.nodes[1]).await?;
    handover.held("ResourceNotEncrypted", "writes secrets as identity").await?;
    ensure!(rig.raw("secrets").await?.values().all(|value| !value.starts_with("k8s:enc:")), "stage one encrypted");
    handover.edit(json!({"resources": ["secrets", "serviceaccounts", "widgets.example.com"]})).await?;
    handover.held("ResourceNotEncrypted", "lacks serviceaccounts").await?;
    handover.edit(json!({"resources": RESOURCES})).await?;
    handover.held("ResourceNotEncrypted", "every apiserver has the provider").await?;
    handover.edit(json!({"resources": ["secrets"]})).await?;

    stage.say("Stage two: each apiserver starts to write. Until both do, nothing is rewritten.");
    rig.set_up(&rig.nodes[0], &["--stage=write", "--resources", &resources]).await?;
    rig.restart_apiserver(&rig.nodes[0]).await?;
    let traffic = Traffic::start(stage)?;
    let status = handover.held("ResourceNotEncrypted", "node-b writes secrets as identity").await?;
    ensure!(status.progress.is_none(), "a pass began while node-b wrote plaintext");
    traffic.stop().await?;
    rig.set_up(&rig.nodes[1], &["--stage=write", "--resources", &resources]).await?;
    rig.restart_apiserver(&rig.nodes[1]).await?;

    let traffic = Traffic::start(stage)?;
    stage.objects("v1/configmaps").create(&json!({"metadata": {"name": "settings"}})).await?;
    handover.held("UndeclaredResource", "configmaps").await?;
    handover.edit(json!({"resources": RESOURCES})).await?;
    handover.verified(&rig.first_key).await?;
    for folder in ["configmaps", "example.com/widgets"] {
        rig.all_under(folder, &rig.first_key).await?;
    }
    let after = widgets.get("w").await?;
    ensure!(after["metadata"]["generation"] == widget["metadata"]["generation"], "the widget changed: {after}");
    ensure!(after["metadata"]["annotations"].is_null(), "the canary left a trace: {after}");
    traffic.stop().await?;
    traffic::verify(stage).await.map(drop)
}

fn widget_crd() -> Value {
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "widgets.example.com"},
        "spec": {
            "group": "example.com", "scope": "Namespaced", "names": {"kind": "Widget", "plural": "widgets"},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}}],
        },
    })
}

pub(super) async fn a_cluster_is_taken_over_from_the_existing_plugins(stage: &Stage) -> Result<()> {
    let rig = Rig::of(stage)?;
    let (node, old) = (&rig.nodes[0], &rig.first_key);
    let (ours, hypershifts) = (node.provider("v2", PROVIDER), node.provider("v2", &old.provider_name()));
    let (v1, identity) = (node.provider("v1", "azurekmsv1"), json!({"identity": {}}));

    stage.say("A double of Azure's plugin writes under HyperShift's provider name.");
    let azure = legacy::start(&rig.site, old, &node.socket)?;
    node.configure(&["secrets"], &[hypershifts.clone(), identity.clone()])?;
    rig.restart_apiserver(node).await?;
    traffic::seed(stage, 0..10).await?;
    let handover = Handover::install(stage, &["secrets"]).await?;
    let mut resource = handover.manifest().await?;
    resource["spec"]["providerName"] = old.provider_name().into();
    handover.resources.create(&resource).await?;
    handover.held("PluginTooOld", "node-a").await?;

    stage.say("Ours takes its socket and its flags under the running apiserver.");
    let traffic = Traffic::start(stage)?;
    azure.stop().await?;
    rig.restart_plugin_with(node, key_flags(old)).await?;
    handover.held("Verified", old.version()).await?;
    let (plugin, apiserver) = (node.plugin()?, node.apiserver()?);
    until("the apiserver to poll our plugin", async || {
        apiserver.get("/readyz").await?;
        ensure!(plugin.metrics().await?.contains(r#"code="Ok",operation="status""#), "it has not yet");
        Ok(())
    })
    .await?;
    traffic.stop().await?;

    stage.say("Data from the days of KMS v1 and of OpenShift's encoding joins that of Azure's plugin.");
    handover.stop();
    rig.restart_plugin_with(node, [key_flags(old), vec!["--ciphertext-encoding=openshift".into()]].concat()).await?;
    node.configure(&["secrets"], &[v1.clone(), hypershifts.clone(), identity.clone()])?;
    rig.restart_apiserver(node).await?;
    traffic::seed(stage, 10..20).await?;
    ensure!(rig.raw("secrets").await?.values().any(|value| value.starts_with("k8s:enc:kms:v1:")), "nothing is v1");

    stage.say("All of it moves to one provider. The old plugin can still read the result.");
    rig.restart_plugin_with(node, key_flags(old)).await?;
    node.configure(&["secrets"], &[ours.clone(), hypershifts, v1, identity])?;
    rig.restart_apiserver(node).await?;
    handover.edit(json!({"providerName": PROVIDER})).await?;
    handover.resume().await?;
    handover.verified(old).await?;
    handover.stop();
    node.plugin()?.process.kill();
    let azure = legacy::start(&rig.site, old, &node.socket)?;
    node.configure(&["secrets"], &[ours])?;
    rig.restart_apiserver(node).await?;
    traffic::verify(stage).await?;
    azure.stop().await?;

    stage
        .say("After a rotation, the key in the plugin's flags is held until the plugin can no longer fall back to it.");
    rig.restart_plugin_with(node, key_flags(old)).await?;
    handover.resume().await?;
    let new = rig.site.new_version().await?;
    handover.want(&new).await?;
    let status = handover.verified(&new).await?;
    ensure!(state_of(&status, old) == Some(KeyState::Unused), "a fallback key is retirable");
    ensure!(status.keys[0].held_by.as_ref().is_some_and(|why| why.contains("node-a")), "{:?}", status.keys);
    rig.restart_plugin(node).await?;
    handover.until("the retirement", |status| state_of(status, old) == Some(KeyState::Retired)).await?;
    traffic::verify(stage).await.map(drop)
}

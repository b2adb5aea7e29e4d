//! The README and the guide, followed as they are typed.

use anyhow::{Context, Result, ensure};
use handover_lab::{TestEnv, programs};
use kms_hsm::files::load_keyring;

use super::rotation::the_key_changes_under_running_apiservers;
use crate::{
    fixture::{Fixture, PROVIDER},
    handover::Handover,
    manual::{self, roll_out},
    traffic,
};

pub(super) async fn the_readme_rotates_the_key_after_the_demo(env: &TestEnv) -> Result<()> {
    the_key_changes_under_running_apiservers(env).await?;
    handover_lab::manual::steps(env, "kms-hsm/README.md#try-it/2")?.run().await?;
    // The rewrite's own reads of the old key may be reported after the short drain of these scenarios.
    handover_lab::manual::steps(env, "kms-hsm/README.md#try-it/3")?.run_until_shown().await?;
    let audit = handover_lab::manual::steps(env, "kms-hsm/README.md#try-it/4")?.run().await?;
    let fixture = Fixture::of(env)?;
    let write = load_keyring(&fixture.nodes[0].keyring)?.context("the node has no keyring")?.write;
    let version = env.exported("NEW_VERSION")?;
    ensure!(write.azure().version() == version && audit.contains(&version), "{audit}");
    fixture.all_under("secrets", &write).await?;
    traffic::verify(env).await.map(drop)
}

pub(super) async fn the_guide_leads_from_install_to_uninstall(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env)?;
    let (node, key) = (&fixture.nodes[0], &fixture.first_key);
    let steps = |place| manual::steps(env, place, key);
    traffic::seed(env, 0..10).await?;
    manual::steps_with_vault(env, "kms-hsm/guide.md#create-the-key", key)?.run().await?;
    steps("kms-hsm/guide.md#start-the-plugin")?.run().await?;
    roll_out(env, "files").await?;
    steps("kms-hsm/guide.md#install-the-chart/1")?.run().await?;
    let handover = Handover::install(env, &["secrets", "configmaps"]).await?;
    steps("kms-hsm/guide.md#install-the-chart/2")?.run_until_shown().await?;
    steps("kms-hsm/guide.md#turn-encryption-on/1")?.run().await?;
    roll_out(env, "write").await?;
    steps("kms-hsm/guide.md#turn-encryption-on/2")?.run().await?;
    fixture.all_under("secrets", key).await?;

    let etcdctl = programs::path("etcdctl").await?;
    let removal = steps("kms-hsm/guide.md#remove-old-values-from-etcd")?.with("MEMBER", fixture.etcd_url());
    removal.with("etcdctl", etcdctl.display()).run().await?;

    steps("kms-hsm/guide.md#encrypt-another-resource/1")?.run().await?;
    roll_out(env, "add-read").await?;
    // The lab has applied the CRDs too, as another field manager.
    let upgrade = steps("kms-hsm/guide.md#encrypt-another-resource/2")?;
    upgrade.replace("helm upgrade", "helm upgrade --force-conflicts").run().await?;
    handover.ready_says("ResourceNotEncrypted", "every apiserver has the provider").await?;
    roll_out(env, "add-write").await?;
    let status = handover.verified(key).await?;
    fixture.all_under("configmaps", key).await?;

    let shown = steps("kms-hsm/troubleshooting.md#troubleshooting-kms-hsm")?.run().await?;
    ensure!(shown.contains("Ready=True Verified: ") && shown.contains(&node.name), "{shown}");
    steps("kms-hsm/guide.md#add-or-remove-a-control-plane-node")?.run().await?;
    ensure!(load_keyring(&env.folder().join("node/keyring.json"))? == status.keyring, "the export differs");
    node.configure(&["secrets", "configmaps"], &[node.provider("v2", PROVIDER)])?;
    steps("kms-hsm/guide.md#remove-a-provider")?.with("NEW_FILE", node.encryption.display()).run().await?;
    steps("kms-hsm/guide.md#uninstall")?.run().await?;
    handover.resources.get("cluster").await?;
    traffic::verify(env).await.map(drop)
}

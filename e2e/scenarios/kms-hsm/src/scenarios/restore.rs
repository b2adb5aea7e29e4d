//! A backup that is older than the EncryptionConfiguration.

use anyhow::{Context, Result, bail, ensure};
use handover_lab::{TestEnv, until};
use serde_json::json;

use super::swap::all_forty_are_read;
use crate::{
    fixture::{Fixture, PROVIDER},
    traffic,
};

const REFUSAL: &str = "no matching prefix found";

pub(super) async fn a_restore_needs_the_provider_that_audit_names(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env)?;
    let (node, snapshot) = (&fixture.nodes[0], fixture.vault.sandbox.dir().join("snapshot.db"));
    let audit = async |source: &str| {
        fixture.vault.cli(&["audit", source, &format!("--encryption-config={}", node.encryption.display())]).await
    };
    let (live, backup) = (format!("--endpoints={}", fixture.etcd_url()), format!("--snapshot={}", snapshot.display()));
    fixture.set_up(node, &["--provider-name=former"]).await?;
    fixture.restart_apiserver(node).await?;
    traffic::seed(env, 0..40).await?;
    fixture.back_up().await?;
    ensure!(fixture.vault.cli(&["audit", &backup]).await?.contains("\nProviders: kms:v2:former ("));
    ensure!(audit(&backup).await?.contains("\nMissing: no provider\n"));

    env.say("The data moves to another provider. Only then may the former one go.");
    let both = [node.provider("v2", PROVIDER), node.provider("v2", "former"), json!({"identity": {}})];
    node.configure(&["secrets"], &both)?;
    fixture.restart_apiserver(node).await?;
    fixture.set_up(node, &[]).await?;
    let early = audit(&live).await.err().context("the provider could go before its data had")?.to_string();
    ensure!(early.contains("lacks kms:v2:former"), "{early}");
    env.kubectl(&["replace", "-f-"], &env.kubectl(&["get", "secrets", "-ojson"], "").await?).await?;
    audit(&live).await?;

    env.say("The backup is restored under that file.");
    let report = audit(&backup).await.err().context("audit missed the provider")?.to_string();
    ensure!(report.contains("\nMissing: kms:v2:former (40 live, 0 in history) of secrets") && report.contains(REFUSAL));
    fixture.restore().await?;
    let former = node.apiserver()?;
    let logs_it = async || former.process.log().contains(REFUSAL).then_some(()).context("it has not yet");
    ensure!(logs_it().await.is_err(), "the apiserver failed before the restore");
    tokio::select! {
        started = fixture.restart_apiserver(node) => bail!("the apiserver's start ended with {started:?}"),
        logged = until("the apiserver to fail on the backup", logs_it) => logged?,
    }

    let entry = report.lines().find(|line| line.starts_with("  - kms:")).context("audit printed no entry")?;
    fs_err::write(
        &node.encryption,
        format!("{}\n    {entry}\n", fs_err::read_to_string(&node.encryption)?.trim_end()),
    )?;
    audit(&backup).await?;
    all_forty_are_read(env).await
}

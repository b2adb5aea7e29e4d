//! `kms-hsm keyring`: exports the keyring.

use std::path::PathBuf;

use anyhow::{Context, bail};
use handover_common::{
    output::{Format, OutputArgs},
    process::{ClusterArgs, connect},
};
use kube::{Api, ResourceExt, api::ListParams};

use crate::{
    agent::should_write,
    api::{EtcdEncryption, KeyringReport, NAME},
    keyring::Keyring,
};

/// The arguments of `keyring`.
#[derive(Debug, clap::Args)]
pub struct KeyringArgs {
    /// Write the keyring to this file, in one step. A keyring that is already there is never set back.
    #[arg(long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// How to print it. The JSON is the keyring file.
    #[arg(short, long, value_enum, ignore_case = true, default_value = "json")]
    output: Format,
    #[command(flatten)]
    cluster: ClusterArgs,
}

pub(super) async fn run(args: &KeyringArgs) -> anyhow::Result<()> {
    let client = connect(&args.cluster).await?;
    let reports = Api::<KeyringReport>::all(client.clone()).list(&ListParams::default()).await;
    let resource = Api::<EtcdEncryption>::all(client).get(NAME).await.context("cannot read the EtcdEncryption")?;
    let status = resource.status.unwrap_or_default();
    let keyring = status.keyring.context("there is no keyring yet; `kubectl get etcdencryption` says why")?;
    for report in reports.context("cannot list the KeyringReports")? {
        let served = report.spec.plugin.as_ref().and_then(|plugin| plugin.keyring.as_ref());
        if let Err(why) = should_write(&keyring, None, served) {
            bail!("the keyring is behind node {}: {why}; wait for the controller to catch up", report.name_any());
        }
    }
    if let Some(path) = &args.file {
        let held = Keyring::load(path)?;
        if should_write(&keyring, held.as_ref(), None).with_context(|| format!("not replacing {}", path.display()))? {
            keyring.store(path)?;
        }
        return Ok(());
    }
    let rows = status.keys.into_iter().map(|key| {
        let retires = key.retires_at.map(|time| format!("{time:.0}")).unwrap_or_default();
        [key.url.to_string(), format!("{:?}", key.state), retires, key.held_by.unwrap_or_default()]
    });
    Ok(OutputArgs { output: args.output }.print(&keyring, ["KEY", "STATE", "RETIRES", "HELD BY"], rows)?)
}

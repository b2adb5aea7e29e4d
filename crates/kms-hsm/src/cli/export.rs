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
    api::{EncryptionStatus, EtcdEncryption, KeyState, KeyringReport, NAME, ReportSpec},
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
    let keyring = status.keyring.clone().context("there is no keyring yet; `kubectl get etcdencryption` says why")?;
    let reports = reports.context("cannot list the KeyringReports")?;
    for report in &reports {
        let served = report.spec.plugin.as_ref().and_then(|plugin| plugin.keyring.as_ref());
        if let Err(why) = should_write(&keyring, None, served) {
            bail!("the keyring is behind node {}: {why}; wait for the controller to catch up", report.name_any());
        }
    }
    if let Some(path) = &args.file {
        let held = Keyring::load(path)?;
        if should_write(&keyring, held.as_ref(), None).with_context(|| format!("not replacing {}", path.display()))? {
            // A node that is only now joining has no such folder yet.
            path.parent().map(fs_err::create_dir_all).transpose()?;
            keyring.store(path)?;
        }
        return Ok(());
    }
    let outdated = is_outdated(&status, resource.metadata.generation, reports.iter().map(|report| &report.spec));
    let rows = status.keys.into_iter().map(|mut key| {
        if outdated && matches!(key.state, KeyState::Unused | KeyState::Retired) {
            key.state = KeyState::Unverified;
        }
        let retires = key.retires_at.map(|time| format!("{time:.0}")).unwrap_or_default();
        [key.url.to_string(), format!("{:?}", key.state), retires, key.held_by.unwrap_or_default()]
    });
    Ok(OutputArgs { output: args.output }.print(&keyring, ["KEY", "STATE", "RETIRES", "HELD BY"], rows)?)
}

/// A controller that is down takes no claim back, so look for what it would have seen since it verified the data.
fn is_outdated<'a>(
    status: &EncryptionStatus,
    generation: Option<i64>,
    reports: impl IntoIterator<Item = &'a ReportSpec>,
) -> bool {
    let Some(verified_at) = status.proof.as_ref().and_then(|proof| proof.verified_at) else { return true };
    let mut since = reports.into_iter().filter(|report| report.reported_at > verified_at);
    status.observed_generation != generation
        || since.any(|report| report.plugin.as_ref().is_some_and(|plugin| plugin.keyring != status.keyring))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::key::example;

    #[test]
    fn a_claim_is_not_repeated_past_an_edit_or_a_node_that_the_controller_has_not_seen() {
        let (before, verified, after) = ("2030-01-01T00:00:00Z", "2030-01-02T00:00:00Z", "2030-01-03T00:00:00Z");
        let (old, new) = (Keyring::new(0, example("1")), Keyring::new(3, example("2")));
        let proof = json!({
            "since": before, "providerName": "p", "resources": [], "nodes": [], "passes": 2, "verifiedAt": verified,
        });
        let status = from_value(json!({"observedGeneration": 1, "keyring": new, "proof": proof})).unwrap();
        for (generation, at, served, expected) in
            [(1, after, &new, false), (1, before, &old, false), (1, after, &old, true), (2, after, &new, true)]
        {
            let report = from_value(json!({"reportedAt": at, "plugin": {"keyring": served}})).unwrap();
            assert_eq!(is_outdated(&status, Some(generation), [&report]), expected, "{generation} {report:?}");
        }
    }
}

//! `kms-hsm keyring`: exports the keyring.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::{Context, bail};
use handover_common::duration;
use handover_runtime::{
    clock,
    output::{Format, OutputArgs},
    process::{ClusterArgs, connect},
};
use jiff::{SignedDuration, Timestamp};
use kube::{
    Api, ResourceExt,
    api::{ListParams, ObjectMeta},
};

use crate::{
    agent::plan::should_write,
    api::{EncryptionStatus, EtcdEncryption, KeyState, KeyStatus, KeyringReport, NAME, ReportSpec},
    files,
    rotation::plan::new_uses,
};

/// A running controller renews `keysCheckedAt` within 10 minutes.
const LONGEST_SILENCE: SignedDuration = SignedDuration::from_mins(15);

/// The arguments of `keyring`.
#[derive(Debug, clap::Args)]
pub struct KeyringArgs {
    /// Write the keyring to this file atomically. A newer keyring in the file is never replaced.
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
        if let Err(why) = should_write(&keyring, None, report.spec.served()) {
            bail!("the keyring is behind node {}: {why}; wait for the controller to catch up", report.name_any());
        }
    }
    if let Some(path) = &args.file {
        let in_file = files::load_keyring(path)?;
        if should_write(&keyring, in_file.as_ref(), None)
            .with_context(|| format!("not replacing {}", path.display()))?
        {
            // A node that is only now joining has no such folder yet.
            path.parent().map(fs_err::create_dir_all).transpose()?;
            files::store_keyring(&keyring, path)?;
        }
        return Ok(());
    }
    let reports = reports.into_iter().map(|report| (report.name_any(), report.spec)).collect();
    let now = clock::now();
    let age = status.keys_checked_at.map(|at| now.duration_since(at).unsigned_abs().as_secs());
    let checked = age.map(|seconds| format!("{} ago", duration::format(Duration::from_secs(seconds))));
    let rows = status.keys.iter().map(|key| {
        let state = present_state(key, &status, &resource.metadata, &reports, now);
        let retires = key.retires_at.map(|time| format!("{time:.0}")).unwrap_or_default();
        let checked = checked.clone().filter(|_| key.unused_since.is_some()).unwrap_or_default();
        [key.url.to_string(), format!("{state:?}"), retires, checked, key.held_by.clone().unwrap_or_default()]
    });
    Ok(OutputArgs { output: args.output }.print(&keyring, ["KEY", "STATE", "RETIRES", "CHECKED", "HELD BY"], rows)?)
}

/// A controller that is down takes no claim back, so look for what it would have seen since it verified the data.
fn present_state(
    key: &KeyStatus,
    status: &EncryptionStatus,
    resource: &ObjectMeta,
    reports: &BTreeMap<String, ReportSpec>,
    now: Timestamp,
) -> KeyState {
    if key.state.is_needed() {
        return key.state;
    }
    if !new_uses(key, reports).is_empty() {
        return KeyState::ReadOnly;
    }
    let verified_at = status.proof.as_ref().and_then(|proof| proof.verified_at);
    let Some((verified_at, checked_at)) = verified_at.zip(status.keys_checked_at) else { return KeyState::Unverified };
    let serves_another =
        |report: &ReportSpec| report.plugin.as_ref().is_some_and(|plugin| plugin.keyring != status.keyring);
    let is_outdated = (&status.observed_uid, status.observed_generation) != (&resource.uid, resource.generation)
        || now.duration_since(checked_at) > LONGEST_SILENCE
        || reports.values().any(|report| report.reported_at > verified_at && serves_another(report));
    if is_outdated { KeyState::Unverified } else { key.state }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::{key::example, keyring::Keyring};

    #[test]
    fn a_claim_is_not_repeated_past_what_the_controller_has_not_seen() {
        let at = |minute: i64| Timestamp::from_second(minute * 60).unwrap();
        let (old, new) = (Keyring::new(0, example("1")), Keyring::new(3, example("2")));
        let proof = json!({
            "since": at(0), "providerName": "p", "resources": [], "nodes": [], "passes": 2, "verifiedAt": at(1),
        });
        let key = json!({"url": example("1"), "fingerprint": "", "state": "Retired", "lastUses": {"a": at(0)}});
        let status: EncryptionStatus = from_value(json!({
            "observedUid": "u", "observedGeneration": 1, "keyring": new, "proof": proof, "keys": [key],
            "keysCheckedAt": at(1),
        }))
        .unwrap();
        for (uid, generation, reported, served, used, now, expected) in [
            ("u", 1, 2, &new, 0, 2, KeyState::Retired),
            ("u", 1, 0, &old, 0, 2, KeyState::Retired),
            ("u", 1, 2, &old, 0, 2, KeyState::Unverified),
            ("u", 2, 2, &new, 0, 2, KeyState::Unverified),
            ("restored", 1, 2, &new, 0, 2, KeyState::Unverified),
            ("u", 1, 2, &new, 0, 17, KeyState::Unverified),
            ("u", 1, 2, &new, 2, 2, KeyState::ReadOnly),
        ] {
            let uses = json!([{"key": example("1"), "count": 1, "lastUsedAt": at(used)}]);
            let reports = json!({"a": {"reportedAt": at(reported), "plugin": {"keyring": served, "uses": uses}}});
            let resource = from_value(json!({"uid": uid, "generation": generation})).unwrap();
            let state =
                present_state(&status.keys[0], &status, &resource, &from_value(reports.clone()).unwrap(), at(now));
            assert_eq!(state, expected, "{uid} {generation} {now} {reports}");
        }
    }
}

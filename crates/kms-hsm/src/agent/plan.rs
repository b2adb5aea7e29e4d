//! Decides whether to replace the node's keyring file, and what to report.
//!
//! The file is never set back: a keyring replaces it only if both the file and the plugin admit it as their successor.
//! With no resource, or no keyring in it, the file is left alone.

use jiff::SignedDuration;

use super::{snapshot::Snapshot, uses::UseLog};
use crate::{
    api::ReportSpec,
    keyring::{Keyring, Regression},
    report::KeyUse,
};

const HEARTBEAT: SignedDuration = SignedDuration::from_secs(15);

#[derive(Debug, PartialEq)]
pub(super) enum Plan {
    /// Replace the file, ask the plugin again, and plan again.
    WriteKeyring {
        keyring: Box<Keyring>,
        /// What is wrong with the file. It may be the only record of a key, so a copy is kept for a person to look at.
        damage: Option<String>,
    },
    /// Keep the uses on the node, and store the report. There is none if the last one will do.
    Report { uses: UseLog, report: Option<Box<ReportSpec>> },
}

pub(super) fn plan(snapshot: &Snapshot) -> Plan {
    let mut report = snapshot.answer.clone();
    let served = snapshot.answer.served();
    let file = snapshot.file.as_ref().ok().and_then(Option::as_ref);
    let problem = match (&snapshot.written, &snapshot.status.keyring) {
        (Some(written), _) => written.clone().err(),
        (None, None) => None,
        (None, Some(wanted)) => match should_write(wanted, file, served) {
            Ok(true) => {
                return Plan::WriteKeyring { keyring: wanted.clone().into(), damage: snapshot.file.clone().err() };
            }
            Ok(false) => None,
            Err(why) => Some(format!("not taking keyring {}: {why}", wanted.epoch)),
        },
    };
    report.problem = report.problem.or(problem);
    // The file may know keys that the plugin does not, and no keyring that lacks them could replace it.
    report.unserved = file.filter(|_| file != served).cloned();
    match snapshot.encryption_config.clone() {
        Ok(config) => report.encryption_config = config,
        Err(why) => report.encryption_config_problem = Some(why),
    }

    // All known uses take the place of those that the plugin's present process has counted.
    let counted = report.plugin.as_mut().and_then(|plugin| plugin.uses.as_mut());
    let uses = snapshot.uses.updated(counted.as_deref().map_or(&[], Vec::as_slice), &snapshot.status.keys);
    if let Some(counted) = counted {
        counted.clone_from(&uses.last);
    }
    report.outside_uses = uses.outside.clone();
    let is_due = snapshot.sent.as_ref().is_none_or(|sent| !can_wait(&report, sent));
    Plan::Report { uses, report: is_due.then(|| report.into()) }
}

/// Whether to write `wanted` to the keyring file, given what the file and the plugin hold.
pub fn should_write(wanted: &Keyring, file: Option<&Keyring>, served: Option<&Keyring>) -> Result<bool, Regression> {
    if file == Some(wanted) {
        return Ok(false);
    }
    file.into_iter()
        .chain(served)
        .filter(|current| *current != wanted)
        .try_for_each(|current| current.admits(wanted))?;
    Ok(true)
}

/// Whether `report` can wait for the next heartbeat. A key's first use cannot, but those that soon follow it can.
fn can_wait(report: &ReportSpec, sent: &ReportSpec) -> bool {
    let mut rest = ReportSpec { reported_at: sent.reported_at, node_time: sent.node_time, ..report.clone() };
    let told = || sent.plugin.iter().flat_map(|plugin| plugin.uses.iter().flatten());
    for latest in rest.plugin.iter_mut().flat_map(|plugin| plugin.uses.iter_mut().flatten()) {
        let just_before = |told: &&KeyUse| latest.last_used_at.duration_since(told.last_used_at).abs() < HEARTBEAT * 2;
        if let Some(told) = told().find(|told| told.key == latest.key).filter(just_before) {
            *latest = told.clone();
        }
    }
    rest == *sent && report.reported_at.duration_since(sent.reported_at).abs() < HEARTBEAT
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{api::EncryptionStatus, key::example, report::PluginReport};

    #[test]
    fn the_file_is_written_once_and_whatever_prevents_that_is_reported() {
        let [older, newer] = [1, 2].map(|epoch| Some(Keyring::new(epoch, example("1"))));
        for (wanted, file, written, expected) in [
            (&newer, Ok(older.clone()), None, "write"),
            (&newer, Err("half".to_owned()), None, "write, after a copy"),
            (&newer, Ok(newer.clone()), None, "report"),
            (&None, Err("half".to_owned()), None, "report"),
            (&older, Ok(newer.clone()), None, "not taking keyring 1: its epoch, 1, is not above 2"),
            (&newer, Ok(None), Some(Ok(())), "report"),
            (&newer, Ok(None), Some(Err("the disk is full".to_owned())), "the disk is full"),
        ] {
            let status = EncryptionStatus { keyring: wanted.clone(), ..EncryptionStatus::default() };
            let (answer, uses, sent) = Default::default();
            let done = match plan(&Snapshot { status, answer, file, encryption_config: Ok(None), uses, sent, written })
            {
                Plan::WriteKeyring { damage, .. } => damage.map_or("write", |_| "write, after a copy").to_owned(),
                Plan::Report { report, .. } => report.unwrap().problem.unwrap_or("report".to_owned()),
            };
            assert_eq!(done, expected);
        }
    }

    #[test]
    fn a_lost_file_is_restored_but_never_to_less_than_the_plugin_serves() {
        let older = Keyring::new(1, example("1"));
        let newer = Keyring { epoch: 2, read: vec![example("2")], ..older.clone() };
        assert_eq!(should_write(&newer, None, Some(&newer)), Ok(true));
        assert_eq!(should_write(&newer, Some(&newer), Some(&older)), Ok(false));
        assert!(should_write(&older, None, Some(&newer)).is_err());
        assert!(should_write(&Keyring::new(3, example("2")), Some(&newer), None).is_err());
    }

    #[test]
    fn a_first_use_is_reported_at_once_and_steady_use_with_the_heartbeat() {
        let report = |second, used: Option<i64>| {
            let at = |second| jiff::Timestamp::from_second(second).unwrap();
            let used = used.map(|count| KeyUse { key: example("1"), count, last_used_at: at(count), failed: false });
            let plugin = PluginReport { uses: Some(used.into_iter().collect()), ..PluginReport::default() };
            ReportSpec { reported_at: at(second), plugin: Some(plugin), ..ReportSpec::default() }
        };
        assert!(!can_wait(&report(102, Some(101)), &report(100, None)));
        assert!(!can_wait(&report(102, Some(101)), &report(100, Some(1))));
        assert!(can_wait(&report(102, Some(101)), &report(100, Some(99))));
        assert!(!can_wait(&report(116, Some(101)), &report(100, Some(99))));
    }
}

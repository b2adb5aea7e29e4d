//! What the spec asks for, and which key's turn it is.

use std::time::Duration;

use handover_common::duration;
use jiff::{SignedDuration, Timestamp};

use super::{
    hold::{Hold, Reason},
    members::Members,
};
use crate::{
    api::{EncryptionSpec, EncryptionStatus, check_resource},
    key::Key,
    keyring::Keyring,
};

/// How far the user's clock may be ahead of ours.
const CLOCK_ERROR: SignedDuration = SignedDuration::from_secs(60);

/// A time in the future would excuse uses that nobody has seen yet.
fn past_time(text: &str, now: Timestamp) -> Result<Timestamp, &'static str> {
    let time: Timestamp = text.trim().parse().map_err(|_| "write a time such as 2026-01-31T12:00:00Z")?;
    if time.duration_since(now) > CLOCK_ERROR { Err("it is in the future; check its time zone") } else { Ok(time) }
}

/// A spec that makes sense.
pub(super) struct Wanted {
    pub active: Key,
    pub backup: Option<Key>,
    pub follow: bool,
    /// In order, and each once.
    pub resources: Vec<String>,
    pub retention: Duration,
    pub expiry_warning: Duration,
    pub outside_data_rewritten_at: Option<Timestamp>,
}

impl Wanted {
    pub(super) fn parse(spec: &EncryptionSpec, now: Timestamp) -> Result<Self, Hold> {
        let invalid = |field: &str, why: &dyn std::fmt::Display| Reason::InvalidSpec.because(format!("{field}: {why}"));
        let key = |reference| spec.azure.key(reference).map_err(|error| invalid("spec.azure", &error));
        let time = |field, text| duration::parse(text).map_err(|error| invalid(field, &error));
        let (active, backup) = (key(&spec.azure.active_key)?, spec.azure.backup_key.as_ref().map(key).transpose()?);
        if backup.as_ref().is_some_and(|backup| backup.vault != active.vault) {
            return Err(invalid("spec.azure", &"activeKey and backupKey must be in the same vault"));
        }
        let mut resources = spec.resources.clone();
        resources.sort();
        resources.dedup();
        if resources.is_empty() {
            return Err(invalid("spec.resources", &"name at least one"));
        }
        resources.iter().try_for_each(|name| check_resource(name)).map_err(|why| invalid("spec.resources", &why))?;
        let rewritten_at = spec.outside_data_rewritten_at.as_deref().map(|text| past_time(text, now)).transpose();
        Ok(Self {
            active,
            backup,
            follow: spec.azure.follow_versions,
            resources,
            retention: time("spec.backupRetention", &spec.backup_retention)?,
            expiry_warning: time("spec.expiryWarning", &spec.expiry_warning)?,
            outside_data_rewritten_at: rewritten_at.map_err(|why| invalid("spec.outsideDataRewrittenAt", &why))?,
        })
    }

    /// The field that keeps `key` from being retired.
    pub(super) fn field_naming(&self, key: &Key) -> Option<&'static str> {
        let backup = (self.backup.as_ref() == Some(key)).then_some("spec.azure.backupKey");
        backup.or((self.active == *key && !self.follow).then_some("spec.azure.activeKey"))
    }

    /// The CRD cannot remember a type across a deletion, but the keyring does.
    pub(super) fn fits(&self, keyring: &Keyring) -> Result<(), Hold> {
        let (wanted, in_use) = (&self.active.vault, &keyring.write.vault);
        if (wanted.type_, wanted.cloud) == (in_use.type_, in_use.cloud) {
            return Ok(());
        }
        Err(Reason::KeyVaultTypeChanged.because(format!(
            "the spec names a {} in {}, but the data is under {}, a {} in {}; neither can change, so delete \
             this resource and create it again with those",
            wanted.type_, wanted.cloud.name, keyring.write, in_use.type_, in_use.cloud.name
        )))
    }

    /// The key that the data should end up under.
    pub(super) fn key(&self, status: &EncryptionStatus, keyring: &Keyring, members: &Members) -> Result<Key, Hold> {
        self.fits(keyring)?;
        let spent = |key: &Key| {
            keyring.superseded.contains(key) || status.keys.iter().any(|known| known.url == *key && known.once_retired)
        };
        let (active, write) = (&self.active, &keyring.write);
        if self.follow && active.is_sibling(write) && (active == write || spent(active)) {
            return Ok(newest(write, members)?.filter(|newest| !spent(newest)).unwrap_or(write).clone());
        }
        if active != write && spent(active) {
            return Err(Reason::KeyReused.because(format!(
                "{active} has had its turn and is never written with again; set activeKey to {write}, which is in \
                 use, or to a new version"
            )));
        }
        Ok(active.clone())
    }
}

/// The newest version of `write`, once every plugin sees the same.
fn newest<'a>(write: &Key, members: &Members<'a>) -> Result<Option<&'a Key>, Hold> {
    if let Some((name, why)) =
        members.plugins().find_map(|(name, plugin)| Some((name, plugin.newest_problem.as_ref()?)))
    {
        return Err(Reason::NewestVersionUnknown.because(format!("node {name}: {why}")));
    }
    let mut seen = members.plugins().map(|(_, plugin)| plugin.newest.as_ref());
    let first = seen.next().flatten();
    Ok(first.filter(|newest| newest.is_sibling(write) && seen.all(|other| other == first)))
}

/// Which key to move to now, and which one waits.
#[derive(Debug, Default)]
pub(super) struct Turn {
    pub target: Option<Key>,
    pub queued: Option<Key>,
}

/// A rotation under way is finished first, unless the vault refuses its key: then waiting would never end.
/// Overtaking it is safe, since every key stays readable.
pub(super) fn turn(desired: Option<Key>, under_way: Option<&Key>, keyring: &Keyring, members: &Members) -> Turn {
    let desired = desired.filter(|key| *key != keyring.write);
    match under_way {
        Some(key) if desired.is_none() || !members.refused(key) => Turn {
            target: Some(key.clone()).filter(|key| *key != keyring.write),
            queued: desired.filter(|desired| desired != key),
        },
        _ => Turn { target: desired, queued: None },
    }
}

//! What the spec asks for, and which key comes next.

use std::time::Duration;

use handover_common::{conditions::Because, duration};
use jiff::{SignedDuration, Timestamp};

use super::{members::Members, proof::Goal};
use crate::{
    api::{EncryptionSpec, EncryptionStatus},
    encoding::Encoding,
    encryption_config::check_resource,
    key::Key,
    keyring::Keyring,
    rotation::reason::{Finding, Reason},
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
    pub provider: String,
    pub active: Key,
    pub backup: Option<Key>,
    follow: bool,
    pub encoding: Option<Encoding>,
    store_field: &'static str,
    /// In order, and each once.
    pub resources: Vec<String>,
    pub retention: Duration,
    pub expiry_warning: Duration,
    pub outside_data_rewritten_at: Option<Timestamp>,
}

impl Wanted {
    pub(super) fn parse(spec: &EncryptionSpec, now: Timestamp) -> Result<Self, Finding> {
        let invalid = |field: &str, why: &dyn std::fmt::Display| Reason::InvalidSpec.because(format!("{field}: {why}"));
        let invalid_key = |error| invalid(spec.store_field(), &error);
        let time = |field, text| duration::parse(text).map_err(|error| invalid(field, &error));
        let (active, backup) = (spec.active_key().map_err(invalid_key)?, spec.backup_key().map_err(invalid_key)?);
        let mut resources = spec.resources.clone();
        resources.sort();
        resources.dedup();
        if resources.is_empty() {
            return Err(invalid("spec.resources", &"name at least one"));
        }
        resources.iter().try_for_each(|name| check_resource(name)).map_err(|why| invalid("spec.resources", &why))?;
        let rewritten_at = spec.outside_data_rewritten_at.as_deref().map(|text| past_time(text, now)).transpose();
        Ok(Self {
            provider: spec.provider_name.clone(),
            active,
            backup,
            follow: spec.follows_versions(),
            encoding: spec.encoding(),
            store_field: spec.store_field(),
            resources,
            retention: time("spec.backupRetention", &spec.backup_retention)?,
            expiry_warning: time("spec.expiryWarning", &spec.expiry_warning)?,
            outside_data_rewritten_at: rewritten_at.map_err(|why| invalid("spec.outsideDataRewrittenAt", &why))?,
        })
    }

    /// How the data should be stored while `keyring` is served.
    pub(super) fn goal<'a>(&'a self, keyring: &'a Keyring) -> Goal<'a> {
        Goal { provider: &self.provider, resources: &self.resources, keyring }
    }

    /// The field that keeps `key` from being retired.
    pub(super) fn field_naming(&self, key: &Key) -> Option<String> {
        let backup = (self.backup.as_ref() == Some(key)).then_some("backupKey");
        let field = backup.or((self.active == *key && !self.follow).then_some("activeKey"))?;
        Some(format!("{}.{field}", self.store_field))
    }

    /// The CRD cannot remember a type across a deletion, but the keyring does.
    pub(super) fn fits(&self, keyring: &Keyring) -> Result<(), Finding> {
        if keyring.write.can_rotate_to(&self.active) {
            return Ok(());
        }
        Err(Reason::KeyVaultTypeChanged.because(format!(
            "the spec names a {}, but the data is under {}, a {}; neither can change, so delete \
             this resource and create it again with those",
            self.active.store_kind(),
            keyring.write,
            keyring.write.store_kind()
        )))
    }

    /// The key that the data should end up under.
    fn key(&self, status: &EncryptionStatus, keyring: &Keyring, members: &Members) -> Result<Key, Finding> {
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
                "{active} is a former write key and is never written with again; set activeKey to {write}, which is in \
                 use, or to a new version"
            )));
        }
        Ok(active.clone())
    }
}

/// The newest version of `write`, once every plugin sees the same.
fn newest<'a>(write: &Key, members: &Members<'a>) -> Result<Option<&'a Key>, Finding> {
    if let Some((name, why)) =
        members.plugins().find_map(|(name, plugin)| Some((name, plugin.newest_problem.as_ref()?)))
    {
        return Err(Reason::NewestVersionUnknown.because(format!("node {name}: {why}")));
    }
    let mut seen = members.plugins().map(|(_, plugin)| plugin.newest.as_ref());
    let first = seen.next().flatten();
    Ok(first.filter(|newest| newest.is_sibling(write) && seen.all(|other| other == first)))
}

/// Chooses the key that is to become the write key, and queues one that must wait. Also returns why the spec's key is
/// not followed, if it is not.
///
/// A rotation under way is finished first, unless the key store refuses its key: then waiting would never end.
/// Overtaking it is safe, since every key stays readable.
pub(super) fn choose(
    status: &mut EncryptionStatus,
    wanted: &Wanted,
    keyring: &Keyring,
    members: &Members,
) -> (Option<Key>, Option<Finding>) {
    let desired = wanted.key(status, keyring, members);
    // A rotation that has written nothing yet is called off by naming the write key again.
    // That is also the answer while the plugins differ on the newest version, which calls nothing off.
    let followed = |to: &Key| wanted.follow && to.is_sibling(&keyring.write);
    let called_off = |to: &Key| desired.as_ref() == Ok(&keyring.write) && *to != keyring.write && !followed(to);
    status.rotation.take_if(|rotation| keyring.superseded.contains(&rotation.to) || called_off(&rotation.to));

    let (objection, desired) = (desired.clone().err(), desired.ok().filter(|key| *key != keyring.write));
    let (target, queued) = match status.rotation.as_ref().map(|rotation| &rotation.to) {
        Some(key) if desired.is_none() || !members.refused(key) => {
            (Some(key.clone()).filter(|key| *key != keyring.write), desired.filter(|desired| desired != key))
        }
        _ => (desired, None),
    };
    status.queued_key = queued;
    (target, objection)
}

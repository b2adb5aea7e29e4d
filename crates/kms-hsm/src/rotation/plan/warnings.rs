//! What `Ready` and `KeyExpiring` warn of, whatever the state of the data.

use std::time::Duration;

use handover_common::conditions::{self, Because, READY, Status};
use jiff::Timestamp;

use super::{members::Members, target::Wanted};
use crate::{
    api::{EncryptionStatus, KeyState, KeyStatus},
    key::Key,
    rotation::{
        reason::{Finding, Reason, finding_of},
        snapshot::Snapshot,
    },
};

/// When the write key stops encrypting.
#[derive(Debug, Clone, PartialEq)]
pub enum Expiry {
    /// There is none yet, or the spec makes no sense.
    NoWriteKey,
    /// No plugin can tell.
    Unread,
    /// It has no expiry date.
    Never(Key),
    /// After `spec.expiryWarning`.
    Later(Key, Timestamp),
    /// Within that duration.
    Soon(Key, Timestamp, Duration),
    /// It has stopped.
    Past(Key, Timestamp),
}

/// A key that the apiservers may need, and that the key store refuses. Their caches hide that until they restart.
pub(super) fn broken_key(status: &EncryptionStatus, members: &Members) -> Option<Finding> {
    let needed = status.keys.iter().filter(|key| matches!(key.state, KeyState::Active | KeyState::ReadOnly));
    needed.flat_map(|key| members.plugins().map(move |member| (key, member))).find_map(|(key, (name, plugin))| {
        let failure = plugin.key_check(&key.url)?.failure.as_ref().filter(|failure| failure.cause.is_definite())?;
        let reason = match key.state {
            KeyState::Active => Reason::KeyUnusable,
            _ if failure.cause.still_decrypts() => return None,
            _ => Reason::KeyUnreadable,
        };
        Some(reason.because(format!("node {name}: {}", failure.message)))
    })
}

/// What `Ready` warned of, if this reconcile could not see whether that is over.
pub(super) fn unrefuted_warning(snapshot: &Snapshot, members: &Members, found: &Finding) -> Option<Finding> {
    let ready = conditions::find(&snapshot.status.conditions, READY)?;
    let former =
        finding_of(ready).filter(|former| former.reason.status() == Status::False && !former.reason.is_progress())?;
    let read_failed = snapshot.membership.gap.is_some() || found.reason == Reason::Throttled;
    let remains = match former.reason {
        Reason::KeyUnusable | Reason::KeyUnreadable => {
            snapshot.membership.gap.is_some() || members.all_present(snapshot.api_servers).is_err()
        }
        _ => read_failed && ready.observed_generation == snapshot.generation,
    };
    remains.then_some(former)
}

/// When `key` expires, or that it never does, if any plugin can tell.
pub(super) fn expiry_date(key: &Key, members: &Members) -> Option<Option<Timestamp>> {
    let checks = || members.plugins().filter_map(|(_, plugin)| plugin.key_check(key));
    checks().any(|check| !check.expiry_unknown).then(|| checks().filter_map(|check| check.expires_at).min())
}

/// An expired key still decrypts, so nothing fails until an apiserver next needs it to encrypt.
pub(super) fn expiry(status: &EncryptionStatus, wanted: Option<&Wanted>, members: &Members, now: Timestamp) -> Expiry {
    let active = status.keys.iter().find(|key| key.state == KeyState::Active);
    let Some((KeyStatus { url, expires_at, .. }, wanted)) = active.zip(wanted) else { return Expiry::NoWriteKey };
    let is_near = |end: Timestamp| !now.checked_add(wanted.expiry_warning).is_ok_and(|horizon| horizon < end);
    // The last known date is enough for a warning, though not for an all-clear.
    if expiry_date(url, members).is_none() && !expires_at.is_some_and(is_near) {
        return Expiry::Unread;
    }
    match *expires_at {
        None => Expiry::Never(url.clone()),
        Some(end) if end <= now => Expiry::Past(url.clone(), end),
        Some(end) if is_near(end) => Expiry::Soon(url.clone(), end, wanted.expiry_warning),
        Some(end) => Expiry::Later(url.clone(), end),
    }
}

//! How an imported key follows its original.

use handover_common::conditions::{self, READY};

use crate::{
    api::{AttestationKey, Reason, Trustee},
    publisher::snapshot::Approved,
    upstream::{UpstreamKey, is_copy, original_of},
};

/// Upstream's key that this is a copy of, detached or not.
pub fn original<'a>(key: &AttestationKey, upstream: &'a [UpstreamKey]) -> Option<&'a UpstreamKey> {
    let name = key.metadata.name.as_deref().filter(|_| is_copy(key))?;
    let found = upstream.get(upstream.binary_search_by(|it| it.name.as_str().cmp(name)).ok()?)?;
    original_of(key).is_none_or(|uid| uid == found.uid).then_some(found)
}

/// Whether `original` admits the very key that `copy` holds.
fn agree(copy: &AttestationKey, original: &UpstreamKey) -> bool {
    original.trusted && copy.ak() == Some(original.ak())
}

/// Whether this is the imported copy of a key that upstream no longer admits.
pub fn is_superseded(key: &AttestationKey, approved: &Approved) -> bool {
    let is_attached = original_of(key).is_some();
    match original(key, approved.upstream_keys.as_deref().unwrap_or_default()) {
        Some(original) if agree(key, original) => false,
        Some(original) if is_attached || original.is_orphaning => true,
        None if is_attached && approved.sees_upstream && !approved.lost.upstream => true,
        // An original that cannot be listed, or was detached, neither withdraws the copy nor brings it back.
        _ => key.status.as_ref().filter(|_| is_copy(key)).is_some_and(|status| {
            // The last release noted it only as the reason of Ready.
            let ready = conditions::find(&status.conditions, READY);
            status.superseded || ready.is_some_and(|ready| Reason::of(ready) == Some(Reason::Superseded))
        }),
    }
}

/// Upstream's key through which Trustee would go on trusting `key` after its deletion.
pub fn followed_twin<'a>(key: &AttestationKey, approved: &'a Approved, trustee: &Trustee) -> Option<&'a UpstreamKey> {
    let upstream = approved.followed_keys(trustee);
    // Kubernetes deletes a copy whose original has got another UID, as in a restore. Nobody has withdrawn that one.
    if original_of(key).is_some() && original(key, upstream).is_none() {
        return None;
    }
    let claim = key.ak()?;
    upstream.iter().find(|it| it.trusted && it.ak() == claim)
}

//! Which keyring is published next.
//!
//! The nodes know more than the resource when a cluster is adopted, when the resource is re-created and when etcd is
//! restored. All three are one case: take every key that anyone knows, and go on above the highest epoch.

use handover_common::conditions::Because;
use jiff::Timestamp;

use super::{members::Members, target::Wanted};
use crate::{
    api::{EncryptionStatus, Rotation},
    key::Key,
    keyring::Keyring,
    report::PluginReport,
    rotation::{
        reason::{Finding, Reason},
        snapshot::{Membership, Snapshot},
    },
};

const HISTORY_LENGTH: usize = 5;

/// Makes the published keyring a successor of every node's own, and one that reads with the backup key.
pub(super) fn merge_nodes(
    status: &mut EncryptionStatus,
    snapshot: &Snapshot,
    wanted: &Wanted,
    members: &Members,
    now: Timestamp,
) -> Result<Keyring, Finding> {
    let (published, membership) = (status.keyring.clone(), &snapshot.membership);
    let all_present = members.all_present(snapshot.api_servers);
    if published.is_none() {
        // A node that has not reported may be the only one that knows a key.
        all_present.clone()?;
        if membership.reports.values().all(|report| report.served().is_none() && report.unserved.is_none()) {
            // The spec's key is about to be the first write key, and a mistyped one could not be taken back.
            members.all_use(&wanted.active)?;
        }
    }
    let may_switch = |from: &Key, to: &Key| all_present.is_ok() && members.can_switch(from, to);
    let mut keyring = merge(published.as_ref(), membership, &wanted.active, may_switch);
    if published.as_ref() != Some(&keyring) {
        // The nodes have a past that the status did not know of, so nothing that it says of the data counts.
        status.restart_retention(|_| true);
        if let Some(former) = published.map(|former| former.write).filter(|former| *former != keyring.write) {
            begin_rotation(status, &former, &keyring.write, now);
        }
        publish(status, &keyring);
    }
    let backup = wanted.backup.as_ref().filter(|_| wanted.fits(&keyring).is_ok());
    if let Some(backup) = backup.filter(|backup| !keyring.contains(backup)) {
        keyring.add(backup);
        keyring.epoch = keyring.epoch.saturating_add(1);
        publish(status, &keyring);
    }
    Ok(keyring)
}

/// The agents take the keyring from the status. Nothing is proven of a new one.
pub(super) fn publish(status: &mut EncryptionStatus, keyring: &Keyring) {
    status.keyring = Some(keyring.clone());
    status.void_proof();
}

/// Adds `target` for reading, or makes it the write key if it is there already. The caller has seen every plugin serve
/// `keyring`, so a key that is in it can be read on every node.
pub(super) fn stage_or_promote(
    status: &mut EncryptionStatus,
    mut keyring: Keyring,
    target: &Key,
    now: Timestamp,
) -> Finding {
    if status.rotation.as_ref().is_none_or(|rotation| rotation.to != *target) {
        begin_rotation(status, &keyring.write, target, now);
    }
    let message = if keyring.contains(target) {
        keyring.promote(target);
        format!("the nodes are switching to {target}")
    } else {
        keyring.add(target);
        format!("the nodes are learning to read with {target}")
    };
    keyring.epoch = keyring.epoch.saturating_add(1);
    publish(status, &keyring);
    Reason::WaitingForNodes.because(message)
}

fn begin_rotation(status: &mut EncryptionStatus, from: &Key, to: &Key, now: Timestamp) {
    status.rotation = Some(Rotation { from: Some(from.clone()), to: to.clone(), started_at: now, completed_at: None });
}

/// Moves the rotation to the history. A cluster's first verification is entered as `first`.
pub(super) fn complete_rotation(status: &mut EncryptionStatus, first: Rotation, now: Timestamp) {
    if let Some(rotation) = status.rotation.take().or(status.history.is_empty().then_some(first)) {
        status.history.insert(0, Rotation { completed_at: Some(now), ..rotation });
        status.history.truncate(HISTORY_LENGTH);
    }
}

/// The keyring that follows `published` and every node's own. It is `published` itself if that already does.
///
/// Stale reports count too, since a key that was once in use may still be needed. The write key changes only
/// where `may_switch` allows it, from the one key to the other.
fn merge(
    published: Option<&Keyring>,
    membership: &Membership,
    active: &Key,
    may_switch: impl Fn(&Key, &Key) -> bool,
) -> Keyring {
    let mut on_nodes: Vec<&Keyring> = membership.reports.values().filter_map(|report| report.served()).collect();
    on_nodes.sort_by_key(|keyring| (std::cmp::Reverse(keyring.epoch), keyring.write != *active));
    on_nodes.extend(membership.reports.values().filter_map(|report| report.unserved.as_ref()));
    let known: Vec<&Keyring> = published.into_iter().chain(on_nodes.iter().copied()).collect();

    // A keyring that has not moved past our write key is from elsewhere, and is only read with. One that has may descend
    // from ours, or may have been built by hand on one node, so its own key is staged like any other.
    let is_superseded = |key: &Key| known.iter().any(|keyring| keyring.superseded.contains(key));
    let present = known.first().map_or(active, |keyring| &keyring.write);
    let successor = known.iter().map(|keyring| &keyring.write).find(|key| !is_superseded(key));
    let write = successor.filter(|successor| may_switch(present, successor)).unwrap_or(present);

    let mut next = published.cloned().unwrap_or_else(|| Keyring::new(0, write.clone()));
    if !next.superseded.contains(write) {
        next.promote(write);
    }
    for keyring in &known {
        keyring.superseded.iter().for_each(|key| next.supersede(key));
        keyring.keys().for_each(|key| next.add(key));
    }
    for flagged in membership.reports.values().filter_map(|report| report.plugin.as_ref()?.flagged_key()) {
        next.add(flagged);
    }
    // Data that was restored with an older status is still in the encoding of its day.
    let later = on_nodes.iter().filter(|keyring| keyring.encoding.is_some() && keyring.epoch > next.epoch);
    if let Some(later) = later.max_by_key(|keyring| keyring.epoch) {
        next.interim |= later.interim || (published.is_some() && next.encoding != later.encoding);
        next.encoding = later.encoding;
    }

    // A plugin of an earlier release serves a keyring without its encoding, and no new epoch would change that.
    let bare = Keyring { encoding: None, interim: false, ..next.clone() };
    let is_old = |plugin: &PluginReport| plugin.encoding.is_none() && plugin.keyring.as_ref() == Some(&bare);
    let excused = membership.reports.values().filter_map(|report| report.plugin.as_ref()).any(is_old);
    let differs = |keyring: &Keyring| *keyring != next && !(excused && *keyring == bare);
    let outranked = on_nodes.iter().any(|keyring| keyring.epoch >= next.epoch && differs(keyring));
    if outranked || published != Some(&next) {
        next.epoch = known.iter().map(|keyring| keyring.epoch).max().unwrap_or(0).saturating_add(1);
    }
    next
}

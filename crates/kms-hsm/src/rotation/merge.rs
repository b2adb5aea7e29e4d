//! Learning from the nodes' keyrings.
//!
//! The nodes know more than the resource when a cluster is adopted, when the resource is re-created and when etcd is
//! restored. All three are one case: take every key that anyone knows, and go on above the highest epoch.

use super::{evidence::Roll, members::served};
use crate::{key::Key, keyring::Keyring};

/// The keyring that follows `published` and every node's own. It is `published` itself if that already does.
///
/// Stale reports count too, since a key that was once in use may still be needed.
pub(super) fn merge(published: Option<&Keyring>, roll: &Roll, active: &Key) -> Keyring {
    let mut held: Vec<&Keyring> = roll.reports.values().filter_map(served).collect();
    held.sort_by_key(|keyring| (std::cmp::Reverse(keyring.epoch), keyring.write != *active));
    held.extend(roll.reports.values().filter_map(|report| report.unserved.as_ref()));
    let known: Vec<&Keyring> = published.into_iter().chain(held.iter().copied()).collect();

    // A keyring that has moved past our write key descends from ours, so its own was staged on every node. A keyring
    // that has not is a stranger's, and the other nodes may be unable to use its key.
    let had_its_turn = |key: &Key| known.iter().any(|keyring| keyring.superseded.contains(key));
    let mut writers = known.iter().map(|keyring| &keyring.write);
    let write = writers.clone().find(|key| !had_its_turn(key)).or(writers.next()).unwrap_or(active);

    let mut next = published.cloned().unwrap_or_else(|| Keyring::new(0, write.clone()));
    if !next.superseded.contains(write) {
        next.promote(write);
    }
    for keyring in &known {
        keyring.superseded.iter().for_each(|key| next.supersede(key));
        keyring.keys().for_each(|key| next.add(key));
    }
    for fallback in roll.reports.values().filter_map(|report| report.plugin.as_ref()?.fallback.as_ref()) {
        next.add(fallback);
    }

    let outranked = held.iter().any(|keyring| keyring.epoch >= next.epoch && **keyring != next);
    if outranked || published != Some(&next) {
        next.epoch = known.iter().map(|keyring| keyring.epoch).max().unwrap_or(0).saturating_add(1);
    }
    next
}

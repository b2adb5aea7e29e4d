//! Moves a hold to another guard or profile when its own is renamed or replaced.

use super::policy::Policy;
use crate::{api::Hold, cluster::SecretInfo};

pub struct Inheritance {
    /// The Secret's holds, each under the guard that has it now.
    pub holds: Vec<Hold>,
    /// The holds as they were, where the finalizer changes. They stay until a live read lets it go.
    pub replaced: Vec<Hold>,
}

/// `None` if no hold changes its guard or profile.
pub fn inherit(secret: &SecretInfo, policies: &[Policy]) -> Option<Inheritance> {
    let successor = |hold: &Hold| {
        let is_covered = policies.iter().any(|policy| policy.covers(secret, hold));
        let is_orphan = hold.guard.is_some() && !hold.is_login() && !is_covered;
        policies.iter().filter(|_| is_orphan).find_map(|policy| policy.adopt(secret, hold))
    };
    let adopted: Vec<Option<Hold>> = secret.holds().iter().map(successor).collect();
    if adopted.iter().all(Option::is_none) {
        return None;
    }
    let (mut holds, mut replaced) = (Vec::new(), Vec::new());
    for (before, after) in secret.holds().iter().zip(adopted) {
        replaced
            .extend(after.as_ref().is_some_and(|after| after.finalizer != before.finalizer).then(|| before.clone()));
        holds.push(after.unwrap_or_else(|| before.clone()));
    }
    // Where the successor has a hold of its own, the older one knows more of the past.
    holds.sort_by_key(|hold| hold.since);
    Some(Inheritance { holds: Hold::merged(holds), replaced })
}

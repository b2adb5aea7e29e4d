//! Hands a hold to another guard or profile when its own is renamed or replaced.

use super::{holds::Hold, policy::Policy, summary::merged};
use crate::cluster::SecretInfo;

pub struct Inheritance {
    /// The Secret's holds, each under the guard that has it now.
    pub holds: Vec<Hold>,
    /// The former selves of those whose finalizer changes. They stay until a live read lets it go.
    pub replaced: Vec<Hold>,
}

/// `None` if no hold changes hands.
pub fn inherit(secret: &SecretInfo, policies: &[Policy]) -> Option<Inheritance> {
    let heir = |hold: &Hold| {
        let is_cared_for = policies.iter().any(|policy| policy.covers(secret, hold));
        let is_orphan = hold.guard.is_some() && !hold.is_login() && !is_cared_for;
        policies.iter().filter(|_| is_orphan).find_map(|policy| policy.adopt(secret, hold))
    };
    let adopted: Vec<Option<Hold>> = secret.holds().iter().map(heir).collect();
    if adopted.iter().all(Option::is_none) {
        return None;
    }
    let (mut holds, mut replaced) = (Vec::new(), Vec::new());
    for (before, after) in secret.holds().iter().zip(adopted) {
        replaced
            .extend(after.as_ref().is_some_and(|after| after.finalizer != before.finalizer).then(|| before.clone()));
        holds.push(after.unwrap_or_else(|| before.clone()));
    }
    // Where the heir has a hold of its own, the older one knows more of the past.
    holds.sort_by_key(|hold| hold.since);
    Some(Inheritance { holds: merged(holds), replaced })
}

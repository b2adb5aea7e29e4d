//! Keeps the ledger in line with what is so, before anything rests on it.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Secret;

use super::{
    planner::{Flow, TaskPlanner},
    step::{Amendment, Step},
};
use crate::{
    api::{Credential, Stamp, stamp},
    issuer::{
        snapshot::{Read, Task},
        target,
    },
};

pub const NOT_OURS: &str = "it is not this resource's";

pub fn catch_up(p: &TaskPlanner) -> Flow {
    p.run(Task::AssignOwners, assign_owners)??;
    p.run(Task::Recover, recover)??;
    p.run(Task::ForgetForeign, forget_foreign)??;
    Ok(p.run(Task::NoticeRestores, notice_restores)??)
}

fn assign_owners(p: &TaskPlanner) -> Flow {
    let is_complete = p.status.ledger().all(|origin| origin.owner.is_some());
    if is_complete { Ok(()) } else { p.end_with(Step::Amend(Amendment::AssignOwners(p.owner.clone()))) }
}

/// The pending credential may have been published just before an attempt was cut short.
fn recover(p: &TaskPlanner) -> Flow {
    let Some(pending) = &p.status.pending else { return Ok(()) };
    p.secret(&pending.secret_name)?.map_or(Ok(()), |secret| record(p, secret))
}

/// Makes the pending credential the current one, if this Secret has it.
pub fn record(p: &TaskPlanner, secret: &Secret) -> Flow {
    let pending = p.status.pending.as_ref().zip(Stamp::of(secret));
    let Some((intent, stamp)) = pending.filter(|(intent, stamp)| intent.name == stamp.name) else { return Ok(()) };
    let mut credential = Credential::new(&stamp.id, intent, stamp.expires_at, p.now);
    if stamp.replaced || p.status.published().any(|old| old.origin.secret_name == intent.secret_name) {
        credential.replaced_content =
            Some(p.need(p.progress.cutoff.clone(), || Read::Cutoff(target::written_at(secret)))?);
    }
    p.end_with(Step::Record(credential))
}

/// A restore can bring the pending credential of another resource along.
fn forget_foreign(p: &TaskPlanner) -> Flow {
    let is_foreign = p.status.pending.as_ref().is_some_and(|pending| !p.owner.has_issued(pending));
    if is_foreign { p.end_with(Step::Forget(NOT_OURS.to_owned())) } else { Ok(()) }
}

/// A Secret that is put back to an earlier content, as by a restore, offers that credential to new pods again.
fn notice_restores(p: &TaskPlanner) -> Flow {
    let mut restored = Vec::new();
    for old in p.status.previous.iter().filter(|old| old.overwritten.is_some()) {
        if p.secret(&old.origin.secret_name)?.is_some_and(|secret| stamp::offers(secret, &old.id)) {
            restored.push(old.id.clone());
        }
    }
    if restored.is_empty() { Ok(()) } else { p.end_with(Step::Amend(Amendment::Restored(restored))) }
}

/// Has each credential that is to be revoked say what it waits for. `blocker` is `None` where that is unknown.
pub fn note_blockers(p: &TaskPlanner, blocker: impl Fn(&Credential) -> Option<Option<String>>) -> Flow {
    // Of two entries with one ID only the first counts, or each would undo the other's note for ever.
    let mut seen = BTreeSet::new();
    let changed = |it: &Credential| Some((it.id.clone(), blocker(it).filter(|blocker| *blocker != it.blocked_by)?));
    let changes = Vec::from_iter(p.snapshot.to_revoke().filter(|it| seen.insert(&it.id)).filter_map(changed));
    if changes.is_empty() { Ok(()) } else { p.step(Step::NoteBlockers(changes)) }
}

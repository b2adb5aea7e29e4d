//! Removes what a resource has left in the cluster and no longer needs.

use std::collections::BTreeSet;

use super::{
    planner::{Flow, TaskPlanner},
    step::Step,
};
use crate::{
    api::Stamp,
    cluster::NamespaceView,
    issuer::{snapshot::Task, target},
    summarize,
};

/// A leader that froze can still stage a secret after its successor has finished with that credential.
pub fn remove_strays(p: &TaskPlanner, cached: &NamespaceView) -> Flow {
    for staging in cached.secrets.iter().filter(|secret| secret.staged_for.as_deref() == Some(&*p.snapshot.key.name)) {
        p.run(Task::RemoveStray(staging.name.to_string()), |p| {
            // An intent is stored before its secret, so this read cannot be too early to show it.
            let is_needed = p.stored_pending()?.is_some_and(|intent| target::staging_name(intent) == *staging.name);
            if is_needed { Ok(()) } else { p.end_with(Step::Unstage(staging.name.to_string())) }
        })??;
    }
    Ok(())
}

/// Such a leader can also publish a credential that its successor has revoked. A Secret that we still use is left.
pub fn remove_returned(p: &TaskPlanner) -> Flow {
    let stable = (!p.spec.target.immutable).then_some(&p.spec.target.name);
    p.end_with(Step::RemoveReturned(
        p.status.ledger().map(|origin| &origin.secret_name).chain(stable).cloned().collect(),
    ))
}

/// The last steps of a deleted resource. The credentials that are still in its ledger stay in Keystone.
pub fn let_go(p: &TaskPlanner, is_uninstall: bool) -> Flow {
    if is_uninstall && p.status.published().next().is_some() {
        let ids = summarize(p.status.published().map(|credential| &credential.id));
        let note = format!("The CRD is being deleted, so these credentials stay until they expire, unrenewed: {ids}");
        p.run(Task::WarnOfUninstall, |p| p.end_with(Step::Warn(note)))??;
    }
    // A Secret with an inherited credential keeps its label and annotation, by which the owner knows it for a copy.
    let is_ours = |id: &str| p.status.published().all(|it| it.id != id || !p.owner.has_inherited(&it.origin));
    let is_issued_here = |stamp: Stamp| *stamp.owner == *p.snapshot.key.name && is_ours(&stamp.id);
    for credential in p.status.published().filter(|credential| is_ours(&credential.id)) {
        p.run(Task::Disown(credential.id.clone()), |p| match p.secret(&credential.origin.secret_name)? {
            Some(secret) if Stamp::of(secret).is_some_and(is_issued_here) => p.end_with(Step::Disown(secret.clone())),
            _ => Ok(()),
        })??;
    }
    p.run(Task::ReleaseLogins, |p| p.end_with(Step::ReleaseLogins(BTreeSet::new())))??;
    p.end_with(Step::RemoveFinalizer)
}

//! Removes what a resource has left in the cluster and no longer needs.

use std::{collections::BTreeSet, sync::Arc};

use k8s_openapi::api::core::v1::Secret;

use super::{
    planner::{Flow, TaskPlanner},
    step::Step,
};
use crate::{
    api::Stamp,
    cluster::{NamespaceView, SecretInfo},
    issuer::{
        snapshot::{Read, Task},
        target,
    },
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
    let is_in_use = |name: &String| stable == Some(name) || p.status.ledger().any(|origin| origin.secret_name == *name);
    let by_secret = p.need(p.progress.revoked.as_ref(), || Read::Revoked)?;
    for (name, revoked) in by_secret.iter().filter(|(name, _)| !is_in_use(name)) {
        p.run(Task::RemoveReturned(name.clone()), |p| match p.secret(name)? {
            Some(secret) if has_only_revoked(secret, &p.snapshot.key.name, revoked) => {
                p.end_with(Step::RemoveReturned(secret.clone()))
            }
            _ => Ok(()),
        })??;
    }
    Ok(())
}

/// Whether the Secret has nothing but one of these credentials, as this resource wrote it.
pub fn has_only_revoked(secret: &Secret, resource: &str, revoked: &[String]) -> bool {
    Stamp::of(secret)
        .is_some_and(|stamp| stamp.owner == resource && revoked.contains(&stamp.id) && stamp.is_all_ours(secret))
}

pub fn release_logins(p: &TaskPlanner, needed: &BTreeSet<&str>) -> Flow {
    let cached = p.need(p.progress.cached_secrets.as_ref(), || Read::CachedSecrets)?;
    let unneeded = unneeded_logins(cached, &p.snapshot.key.name, needed);
    if unneeded.is_empty() { Ok(()) } else { p.end_with(Step::ReleaseLogins(unneeded)) }
}

/// The Secrets that this resource holds as logins, less the `needed` ones.
pub fn unneeded_logins(secrets: &[Arc<SecretInfo>], resource: &str, needed: &BTreeSet<&str>) -> Vec<Arc<SecretInfo>> {
    let held = secrets.iter().filter(|secret| secret.holds().iter().any(|hold| hold.is_login_of(resource)));
    held.filter(|secret| !needed.contains(&*secret.name)).cloned().collect()
}

/// The last steps of a deleted resource. The credentials that are still in its ledger stay in Keystone.
pub fn finish_deletion(p: &TaskPlanner, is_uninstall: bool) -> Flow {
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
    p.run(Task::ReleaseLogins, |p| release_logins(p, &BTreeSet::new()))??;
    p.end_with(Step::RemoveFinalizer)
}

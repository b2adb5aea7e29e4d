//! The next step for one `ApplicationCredential`, and every rule by which a credential is deleted in Keystone.
//!
//! **A superseded credential is revoked when live reads show that nothing can have it, here or through a copy, and
//! Keystone's own record shows that it is this resource's.** The rules are in [`revoke_unused`], [`may_revoke`] and
//! [`revoke`]. These can have it, and [`Usage`] finds them:
//!
//! | Who | Blocks it |
//! |---|---|
//! | While it is in its Secret: a hold, pod, workload or consumer that names the Secret | even past the expiry |
//! | Once it is overwritten there: a pod of the Secret, or of its consumers, from before that | even past the expiry |
//! | The users of a copy of the Secret, and whatever cannot be read | at least until the expiry |
//!
//! - With `revoke: AtExpiry` it must also have expired. With `suspend` none is revoked.
//! - Deleting the resource revokes each unused one at once, the current one too, whatever those two say. It revokes
//!   none with `deletionPolicy: Orphan`, or when the CRD is being deleted ([`finalize`]).
//!
//! A credential that cannot log in, or that nobody can have, may go without that proof:
//! - it has expired, is in no Secret, and [`MOST_KEPT_FOR_PODS`] later ones are kept;
//! - it has expired, and Keystone refuses its user a new one with 403, as it does at the user's limit. That may be for
//!   this resource or another ([`delete_for_quota`]);
//! - it was never published, and is no longer wanted ([`cancel_pending`]) or failed its test login
//!   ([`delete_failed_pending`]).
//!
//! An expired credential that can never be revoked leaves the ledger, and stays in Keystone ([`may_leave_in_keystone`]).
//!
//! Every step that deletes is returned from this file, and `apply` does not judge it again. In a rule, `?` returns the
//! next step, and `??` also passes on a task's failure: see [`planner`].

mod cleanup;
mod issue;
mod ledger;
mod lockout;
#[cfg(test)]
mod model;
mod planner;
mod publish;
mod renewal;
mod restart;
#[cfg(test)]
mod simulation;
mod step;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use handover_common::conditions::Because;
use handover_runtime::output::causes;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;

pub use self::{
    cleanup::{has_only_revoked, unneeded_logins},
    lockout::{FirstTry, Password, Refusal},
    restart::restarts_due,
    step::{Action, Amendment, Deletion, Plan, Renewal, Revocation, Step},
};
use self::{
    issue::MustDelete,
    ledger::NOT_OURS,
    planner::{Flow, TaskPlanner},
};
use super::{
    error::{Error, Result},
    login::Login,
    snapshot::{Read, Snapshot, Task},
    usage::Usage,
};
use crate::{
    api::{Credential, DeletionPolicy, Intent, IssuerReason, RevokePolicy, Stamp, stamp},
    cluster::SecretInfo,
    keystone::{Issued, Ownership, Session},
};

/// How many superseded credentials are kept for a pod that never restarts. It is below the limit on the backlog, so
/// that credentials which have long expired do not stand in the way of a renewal on request.
const MOST_KEPT_FOR_PODS: usize = 90;

pub fn plan(snapshot: &Snapshot, now: Timestamp) -> Plan {
    let planned = match &snapshot.owner {
        Ok(owner) => TaskPlanner::new(snapshot, owner, now).run(Task::Reconcile, reconcile),
        Err(error) => Ok(Err(error.clone())),
    };
    planned.map_or_else(|next| next, Plan::Finished)
}

fn reconcile(p: &TaskPlanner) -> Flow {
    ledger::catch_up(p)?;
    let made_room = p.run(Task::MakeRoom, make_room_for_others)?;
    if p.snapshot.is_deleting() { finalize(p) } else { maintain(p) }?;
    Ok(made_room?)
}

fn maintain(p: &TaskPlanner) -> Flow {
    p.run(Task::AddFinalizer, |p| p.end_with(Step::AddFinalizer))??;
    let issued = p.run(Task::Issue, issue)?;
    // If issuing could not store the ledger, nothing more may rest on it. That is asked only until the caches are read,
    // since the tasks below change the status themselves.
    let is_stored = || p.snapshot.resource.status.as_ref().unwrap_or(&Default::default()) == p.status;
    if p.snapshot.cached.is_none() && !is_stored() {
        return Ok(issued?);
    }
    // Any other failure to issue stops none of these: revoking may be what makes room.
    let cached = p.need(p.snapshot.cached.as_ref(), || Read::Caches)?;
    let restarted = p.run(Task::Restart, |p| restart::restart(p, cached))?;
    let revoked = p.run(Task::RevokeUnused, revoke_unused)?;
    let unstaged = p.run(Task::RemoveStrays, |p| cleanup::remove_strays(p, cached))?;
    let removed = p.run(Task::RemoveAllReturned, cleanup::remove_returned)?;
    issued.and(restarted).and(revoked).and(unstaged).and(removed)?;
    let needed = || p.status.ledger().map(|origin| origin.auth_secret_ref.name.as_str()).collect();
    Ok(p.run(Task::ReleaseLogins, |p| cleanup::release_logins(p, &needed()))??)
}

/// A deleted resource creates nothing. It keeps its finalizer until its own credentials are revoked.
fn finalize(p: &TaskPlanner) -> Flow {
    let wants_revocation = p.spec.deletion_policy == DeletionPolicy::Revoke;
    // Deleting the CRD removes the product, and says nothing of who still needs a credential.
    let is_uninstall = wants_revocation && p.need(p.progress.uninstalling, || Read::Uninstalling)?;
    let revokes = wants_revocation && !is_uninstall;
    let cancelled = p.run(Task::CancelPending, cancel_pending)?;
    if revokes {
        p.run(Task::RevokeUnused, revoke_unused)??;
        if p.status.published().any(|credential| !p.owner.has_inherited(&credential.origin)) {
            return Ok(cancelled?);
        }
    }
    match cancelled {
        Err(error) if !revokes || error.reason().rules_out_login() => {
            p.run(Task::Forget, |p| p.end_with(Step::Forget(causes(&error))))??;
        }
        cancelled => cancelled?,
    }
    cleanup::finish_deletion(p, is_uninstall)
}

/// Gathers the evidence on each credential that is to be revoked, and revokes those for which it suffices.
fn revoke_unused(p: &TaskPlanner) -> Flow {
    let evidence = p.need(p.snapshot.evidence.as_ref(), || Read::CachedUsage)?;
    let decision_on = |credential: &Credential| Some(may_revoke(p, credential, evidence.usage.get(&credential.id)?));
    ledger::note_blockers(p, |credential| decision_on(credential).map(Result::err))?;
    let is_free = |credential: &&Credential| decision_on(credential).is_some_and(|it| it.is_ok());

    // The caches only say which credentials are worth live reads. While the resource is suspended none is, unless it
    // is deleted. In a namespace that is being deleted, which only a live read tells, fewer doubts block.
    let is_worth_reading = |credential: &&Credential| {
        let has_no_user = evidence.usage.get(&credential.id).is_some_and(|usage| !usage.has_users());
        (is_free(credential) && !p.spec.suspend)
            || (p.snapshot.is_deleting() && has_no_user && !p.owner.has_inherited(&credential.origin))
    };
    // Each read is made only for the credentials that all earlier ones left free, so a candidate has had every one.
    if let Some(source) = evidence.missing() {
        let candidates: Vec<Credential> = match &evidence.candidates {
            None => p.snapshot.to_revoke().filter(is_worth_reading).cloned().collect(),
            Some(so_far) => so_far.iter().filter(is_free).cloned().collect(),
        };
        return if candidates.is_empty() { Ok(()) } else { p.step(Step::Read(Read::LiveUsage(source, candidates))) };
    }

    let mut result = Ok(());
    for credential in evidence.candidates.iter().flatten() {
        let Some(usage) = evidence.usage.get(&credential.id) else { continue };
        let revoked = match p.run(Task::Revoke(credential.id.clone()), |p| revoke(p, credential, usage))? {
            Err(error) if may_leave_in_keystone(p, credential, error.reason()) => {
                p.run(Task::LeaveInKeystone(credential.id.clone()), |p| leave_in_keystone(p, credential, error))?
            }
            revoked => revoked,
        };
        result = result.and(revoked);
        // An outage would fail the others too.
        if result.as_ref().is_err_and(|error: &Error| error.reason().is_transient()) {
            break;
        }
    }
    Ok(result?)
}

/// Why a credential may be revoked, as far as the cluster tells, or else what it waits for.
fn may_revoke(p: &TaskPlanner, credential: &Credential, usage: &Usage) -> Result<Revocation, String> {
    // Another resource issued it, as before a restore, and nobody has claimed it for this one.
    if p.owner.has_inherited(&credential.origin) {
        return Err(p.owner.claim_required(&credential.origin));
    }
    let is_expired = credential.expires_at.0 <= p.now;
    // A pod that never restarts may have every credential that its Secret ever held, so renewals would fill the status
    // until none could be stored. The oldest go, once they have expired and are in no Secret; later ones name the pod.
    let is_surplus = p.status.previous.iter().rev().skip(MOST_KEPT_FOR_PODS).any(|old| old.id == credential.id);
    if is_surplus && is_expired && credential.overwritten.is_some() {
        return Ok(Revocation::Expired);
    }
    // A user here blocks for ever, and so does a doubt about a Secret that would be deleted along with the credential.
    // The users of copies, and all other doubts, block until the expiry.
    let ends_at_expiry = usage.users.is_empty() && usage.lasting_doubts.is_empty();
    match usage.describe() {
        Some(_) if is_expired && ends_at_expiry => Ok(Revocation::Expired),
        Some(users) => Err(users),
        None if p.snapshot.is_deleting() => Ok(Revocation::Deleted),
        None if p.spec.revoke == RevokePolicy::WhenUnused => Ok(Revocation::Unused),
        None if is_expired => Ok(Revocation::Expired),
        None => Err("no known consumer uses it, but revoke is AtExpiry".to_owned()),
    }
}

/// The last checks on one candidate: its own Secret, and Keystone's record. `usage` is from live reads.
fn revoke(p: &TaskPlanner, credential: &Credential, usage: &Usage) -> Flow {
    let Ok(why) = may_revoke(p, credential, usage) else { return Ok(()) };
    // This read adds the Secret's holds to `usage`, which the line above then judges again.
    let secret = p.progress.secrets.get(&credential.origin.secret_name);
    let secret = p.need(secret, || Read::OwnSecret(credential.clone()))?.as_ref();
    // It was restored during this reconcile. The next one notes that.
    if credential.overwritten.is_some() && secret.is_some_and(|secret| stamp::offers(secret, &credential.id)) {
        return Ok(());
    }
    let session = p.session_for(&credential.origin)?;
    let found = p.find_published(session, credential)?;
    match found.map(|found| confirm(p, session, credential, found, why == Revocation::Expired)).transpose() {
        Ok(deletion) => {
            let secret = own_secret(p, credential, secret);
            p.end_with(Step::Revoke { why, credential: credential.clone(), secret, deletion })
        }
        Err(amendment) => p.end_with(Step::Amend(*amendment)),
    }
}

/// The deletion that Keystone's record allows, or else how the ledger must be corrected. An expiry counts only by
/// Keystone's date and clock: ours may be ahead, or the ledger wrong.
fn confirm(
    p: &TaskPlanner,
    session: &Arc<Session>,
    credential: &Credential,
    found: &Issued,
    needs_expiry: bool,
) -> Result<Deletion, Box<Amendment>> {
    let Credential { id, origin, .. } = credential;
    Err(Box::new(match p.owner.ownership(origin, found) {
        Ownership::Own(_) if needs_expiry && found.expires_at > session.time => {
            Amendment::Expiry(id.clone(), found.expires_at)
        }
        Ownership::Own(owned) => return Ok(Deletion { session: session.clone(), origin: origin.clone(), owned }),
        Ownership::Inherited(owner) => Amendment::Owner(id.clone(), owner),
        Ownership::Foreign => Amendment::Foreign(id.clone()),
    }))
}

/// The Secret, if we put this credential in it. It is then withdrawn along with the credential.
fn own_secret(p: &TaskPlanner, credential: &Credential, secret: Option<&Secret>) -> Option<Secret> {
    let has_it = |stamp: Stamp| stamp.id == credential.id && *stamp.owner == *p.snapshot.key.name;
    secret.filter(|secret| Stamp::of(secret).is_some_and(has_it)).cloned()
}

/// Whether a credential that could not be revoked for this reason is left in Keystone. What has expired is harmless,
/// and no reason to keep a resource or its login for ever.
fn may_leave_in_keystone(p: &TaskPlanner, credential: &Credential, reason: IssuerReason) -> bool {
    use IssuerReason::{AddressRefused, InvalidCloudsYaml, LoginRefused, MultiFactorRequired, NoProject};
    // The user has to repair the present login anyway, and what is left in Keystone counts against the limit for good.
    let will_be_repaired = credential.origin.auth_secret_ref == p.spec.auth_secret_ref
        && matches!(reason, LoginRefused | MultiFactorRequired | NoProject | InvalidCloudsYaml | AddressRefused);
    let is_final = p.snapshot.is_deleting() || (!reason.is_transient() && !will_be_repaired);
    credential.expires_at.0 <= p.now && !reason.is_local() && is_final
}

fn leave_in_keystone(p: &TaskPlanner, credential: &Credential, error: Error) -> Flow {
    let secret = own_secret(p, credential, p.secret(&credential.origin.secret_name)?);
    p.end_with(Step::LeaveInKeystone { credential: credential.clone(), secret, error })
}

/// Issues a credential when one is due, and deletes what stands in the way of that.
fn issue(p: &TaskPlanner) -> Flow {
    match issue::advance(p)? {
        None => Ok(()),
        Some(MustDelete::Outdated(login)) => replace_pending(p, login),
        Some(MustDelete::NoRoom(session, refusal)) => match delete_for_quota(p, session)? {
            Some(deletion) => p.step(Step::DeleteForQuota(deletion)),
            None => p.fail_after(Step::AskForRoom(session.user_id.clone()), refusal.clone()),
        },
        Some(MustDelete::Unusable { deletion, issued, is_new }) => {
            Ok(p.run(Task::DeleteFailedPending, |p| delete_failed_pending(p, *deletion, issued, is_new))??)
        }
    }
}

/// Keystone's limit is the user's, and only its owner may delete a credential. So another resource may have asked.
fn make_room_for_others(p: &TaskPlanner) -> Flow {
    let user_id = p.need(p.progress.user_at_limit.as_ref(), || Read::UserAtLimit)?.as_ref().filter(|_| !p.spec.suspend);
    let Some(oldest) = user_id.and_then(|user_id| oldest_expired(p, user_id, p.now)) else { return Ok(()) };
    delete_for_quota(p, p.session_for(&oldest.origin)?)?
        .map_or(Ok(()), |deletion| p.end_with(Step::DeleteForQuota(deletion)))
}

/// The deletion of the oldest expired credential, whatever may still have it: it is of no use to them.
fn delete_for_quota(p: &TaskPlanner, session: &Arc<Session>) -> Flow<Option<Deletion>> {
    let Some(credential) = oldest_expired(p, &session.user_id, session.time) else { return Ok(None) };
    match p.find_published(session, credential)?.map(|found| confirm(p, session, credential, found, true)) {
        Some(Ok(deletion)) => Ok(Some(deletion)),
        Some(Err(amendment)) => p.step(Step::Amend(*amendment)),
        None => p.step(Step::Amend(Amendment::DeletedForQuota(credential.id.clone()))),
    }
}

fn oldest_expired<'a>(p: &TaskPlanner<'a>, user_id: &str, now: Timestamp) -> Option<&'a Credential> {
    p.status.published().find(|it| !p.owner.has_inherited(&it.origin) && it.wastes_quota_of(user_id, now))
}

/// Cancels the pending credential for one of this login. An earlier login that is of no use must not stop that.
fn replace_pending(p: &TaskPlanner, login: &Arc<Login>) -> Flow {
    let has_moved = p.status.pending.as_ref().is_some_and(|pending| pending.auth_url != login.endpoint.url);
    match p.run(Task::CancelPending, cancel_pending)? {
        Err(error) if error.reason().rules_out_login() || (has_moved && !error.reason().is_local()) => {
            Ok(p.run(Task::Forget, |p| p.session(login).and_then(|_| p.end_with(Step::Forget(causes(&error)))))??)
        }
        cancelled => Ok(cancelled?),
    }
}

/// Cancels the pending credential, and deletes it if Keystone got as far as making it.
fn cancel_pending(p: &TaskPlanner) -> Flow {
    let Some(intent) = &p.status.pending else { return Ok(()) };
    let session = p.session_for(intent)?;
    let Some(issued) = p.find_pending(session, intent)? else { return p.end_with(Step::CancelPending(None)) };
    let Ownership::Own(owned) = p.owner.ownership(intent, issued) else {
        return p.end_with(Step::Forget(NOT_OURS.to_owned()));
    };
    p.end_with(match may_have_been_read(p, intent, issued)? {
        Some(credential) => Step::Supersede(credential),
        None => Step::CancelPending(Some(Deletion { session: session.clone(), origin: intent.clone(), owned })),
    })
}

/// Deletes a pending credential that cannot log in. `is_new` says that this reconcile made it.
fn delete_failed_pending(p: &TaskPlanner, deletion: Deletion, issued: &Issued, is_new: bool) -> Flow {
    if !is_new && let Some(credential) = may_have_been_read(p, &deletion.origin, issued)? {
        return p.fail_after(Step::Supersede(credential), Error::Overtaken);
    }
    let why = "a new credential could not log in, and was not published";
    p.fail_after(Step::DeleteFailedPending(deletion), IssuerReason::NewCredentialRefused.because(why))
}

/// An earlier attempt may have published the pending credential, in a Secret that has since been deleted or replaced.
/// If something may have read it there, returns it as an entry that waits among the superseded ones.
fn may_have_been_read(p: &TaskPlanner, intent: &Intent, issued: &Issued) -> Flow<Option<Credential>> {
    if p.is_overtaken(intent)? {
        return Err(Error::Overtaken.into());
    }
    let secret = p.secret(&intent.secret_name)?;
    let offered = secret.and_then(Stamp::of).map(|stamp| stamp.id);
    if p.status.current.as_ref().is_some_and(|current| Some(&current.id) == offered.as_ref()) {
        return Ok(None);
    }
    let users = p.need(p.progress.users.as_ref(), || Read::Users)?;
    let credential = Credential::new(&issued.id, intent, issued.expires_at, p.now);
    let secret = secret.map(|secret| SecretInfo::new(&secret.metadata));
    Ok(Usage::of(&credential, secret.as_ref(), users).describe().map(|_| credential))
}

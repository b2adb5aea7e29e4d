//! Makes a credential: the intent, its secret, Keystone, a test login, the Secret, and last the ledger.
//!
//! Every step finds what an earlier attempt left, so all of it is safe to repeat.

use std::sync::Arc;

use handover_common::conditions::Because;
use jiff::Timestamp;

use super::{
    ledger::NOT_OURS,
    planner::{Flow, TaskPlanner},
    publish, renewal,
    step::{Deletion, Step},
};
use crate::{
    api::{DEFAULT_FINALIZER, Intent, IssuerReason, Schedule},
    issuer::{
        error::Error,
        login::Login,
        snapshot::{Read, Task},
        target,
    },
    keystone::{Issued, Ownership, Session},
};

/// What must be deleted before issuing can go on. The rules for that are with all other deletions.
pub enum MustDelete<'a> {
    /// The pending credential is not the one that the spec and this login ask for.
    Outdated(&'a Arc<Login>),
    /// Keystone has refused a create with this error, perhaps because the user is at the limit.
    NoRoom(&'a Arc<Session>, &'a Error),
    /// The pending credential cannot log in.
    Unusable { deletion: Box<Deletion>, issued: &'a Issued, is_new: bool },
}

/// Brings the current credential in line with the spec and the time.
pub fn advance<'a>(p: &TaskPlanner<'a>) -> Flow<Option<MustDelete<'a>>> {
    let schedule = Schedule::parse(p.spec)?;
    if p.spec.suspend || has_ended(p)? {
        return Ok(None);
    }
    let login = p.login(&p.spec.auth_secret_ref)?;
    if !p.progress.is_refusal_refreshed
        && p.status.refused_logins.iter().any(|it| it.auth_secret_ref == login.reference)
    {
        return p.step(Step::RefreshRefusal(login.clone()));
    }
    let spec_hash = renewal::spec_hash(p.spec, schedule, &login.cloud.identity(), login.endpoint.ca.as_deref());
    match &p.status.pending {
        Some(intent) if intent.spec_hash != spec_hash => Ok(Some(MustDelete::Outdated(login))),
        Some(intent) => fulfil(p, intent, login, schedule),
        None => begin(p, login, schedule, spec_hash).map(|()| None),
    }
}

/// Whether this reconcile is done with the pending credential. The ledger alone does not tell, once that has left it.
fn has_ended(p: &TaskPlanner) -> Flow<bool> {
    let outcome = |task| p.snapshot.outcome(&task).cloned();
    if p.status.pending.is_none() {
        outcome(Task::Forget).or(outcome(Task::CancelPending)).transpose()?;
        outcome(Task::StartOver).transpose()?;
    }
    Ok(outcome(Task::Publish).or(outcome(Task::DeleteFailedPending)).transpose()?.is_some())
}

/// Stores the intent for a new credential, if one is needed.
fn begin(p: &TaskPlanner, login: &Arc<Login>, schedule: Schedule, spec_hash: String) -> Flow {
    let Some(renewal) = renewal::due(p, login, schedule, &spec_hash)? else { return hold(p, login) };
    // Whatever can be known to fail does so before Keystone is asked for anything.
    renewal::check_backlog(p.status, renewal)?;
    p.run(Task::CheckTarget, |p| publish::check_target(p, login))??;
    if p.need(p.progress.terminating, || Read::Terminating)? {
        return Ok(());
    }
    let session = p.session(login)?.clone();
    hold(p, login)?;
    p.step(Step::StoreIntent { renewal, spec_hash, request: renewal::request(p), session })
}

/// Without a hold on the login, what we issue might never be revoked.
fn hold(p: &TaskPlanner, login: &Arc<Login>) -> Flow {
    let Login { secret, .. } = &**login;
    let is_recorded = secret.holds().iter().any(|hold| hold.is_login_of(&p.snapshot.key.name));
    if p.progress.is_login_held || (is_recorded && secret.has_finalizer(DEFAULT_FINALIZER)) {
        return Ok(());
    }
    match secret.unreadable().or((!secret.can_carry(DEFAULT_FINALIZER)).then_some("it is being deleted")) {
        Some(why) => {
            Err(IssuerReason::AuthSecretUnusable.because(format!("cannot hold Secret {}: {why}", secret.name)).into())
        }
        None => p.step(Step::HoldLogin(login.clone())),
    }
}

fn fulfil<'a>(
    p: &TaskPlanner<'a>,
    intent: &Intent,
    login: &'a Arc<Login>,
    schedule: Schedule,
) -> Flow<Option<MustDelete<'a>>> {
    let start_over = |why: &str| IssuerReason::KeystoneError.because(format!("{why}; starting again"));
    hold(p, login)?;
    let session = p.session(login)?;
    if session.user_id != intent.user_id {
        // This failure is reported once the pending credential has been given up.
        _ = p.run(Task::StartOver, |_| Err(start_over("the login has become another user's").into()))?;
        return Ok(Some(MustDelete::Outdated(login)));
    }
    // We choose the secret and store it first, so that no reply can be lost with it.
    let staging = target::staging_name(intent);
    let Some(secret) = p.secret(&staging)?.and_then(target::credential_secret) else {
        return p.step(Step::Stage(staging));
    };
    // If it was published meanwhile, this secret is not the one that it has, and the test would fail it.
    if p.is_overtaken(intent)? {
        return p.fail_after(Step::Unstage(staging), Error::Overtaken);
    }
    let (issued, is_new) = match (p.find_pending(session, intent)?, &p.progress.created) {
        (Some(issued), _) => (issued, false),
        (None, Some(Ok(issued))) => (issued, true),
        // Only Keystone's message tells the limit from another 403. Deleting what has expired is harmless for either.
        (None, Some(Err(error))) if matches!(error.reason(), IssuerReason::LimitReached | IssuerReason::Forbidden) => {
            return Ok(Some(MustDelete::NoRoom(session, error)));
        }
        (None, Some(Err(error))) => return Err(error.clone().into()),
        (None, None) => {
            let expires_at = p.now.saturating_add(schedule.lifetime).unwrap_or(Timestamp::MAX);
            return p.step(Step::Create { session: session.clone(), name: intent.name.clone(), secret, expires_at });
        }
    };
    let Ownership::Own(owned) = p.owner.ownership(intent, issued) else {
        return p.fail_after(
            Step::Forget(NOT_OURS.to_owned()),
            start_over("a credential of that name belongs to someone else"),
        );
    };
    let test = || Read::Test(session.endpoint.clone(), issued.id.clone(), secret.clone());
    if !*p.need(p.progress.tests.get(&issued.id), test)? {
        let deletion = Box::new(Deletion { session: session.clone(), origin: intent.clone(), owned });
        return Ok(Some(MustDelete::Unusable { deletion, issued, is_new }));
    }
    p.run(Task::Publish, |p| publish::publish(p, intent, login, issued, &secret))??;
    Ok(None)
}

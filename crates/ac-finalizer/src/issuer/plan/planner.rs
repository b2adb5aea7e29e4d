//! How a rule asks for evidence, and for a step.
//!
//! A rule is a function that reads from top to bottom, and is run again from the top after every step. `?` leaves it
//! with the next step, such as a read of what the snapshot still lacks, or with the failure of its task.
//!
//! [`TaskPlanner::run`] has two results in one. The first `?` leaves with the task's next step, and a second `?` makes
//! the task's failure that of its caller. Without the second, the caller goes on and decides what the failure means.

use std::sync::{Arc, LazyLock};

use handover_common::conditions::Because;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;

use super::step::{Action, Plan, Step};
use crate::{
    api::{ApplicationCredentialSpec, ApplicationCredentialStatus, AuthSecretRef, Credential, Intent, IssuerReason},
    issuer::{
        error::{Error, Result},
        login::Login,
        snapshot::{Progress, Read, Snapshot, Task},
    },
    keystone::{Issued, Owner, Session},
};

/// A value, or the plan with which the rules stop.
pub type Flow<T = ()> = Result<T, Plan>;

/// The snapshot, as one task sees it.
pub struct TaskPlanner<'a> {
    pub snapshot: &'a Snapshot,
    pub spec: &'a ApplicationCredentialSpec,
    pub status: &'a ApplicationCredentialStatus,
    pub owner: &'a Owner,
    pub now: Timestamp,
    pub progress: &'a Progress,
    task: Task,
}

impl<'a> TaskPlanner<'a> {
    /// For the reconcile as a whole.
    pub fn new(snapshot: &'a Snapshot, owner: &'a Owner, now: Timestamp) -> Self {
        let (spec, status, task) = (&snapshot.resource.spec, &snapshot.status, Task::Reconcile);
        Self { snapshot, spec, status, owner, now, progress: progress_of(snapshot, &task), task }
    }

    /// Follows the task's rules until it has ended, and from then on returns how it did.
    pub fn run(&self, task: Task, rules: impl FnOnce(&Self) -> Flow) -> Flow<Result<()>> {
        let planner = Self { progress: progress_of(self.snapshot, &task), task, ..*self };
        if let Some(outcome) = &planner.progress.outcome {
            return Ok(outcome.clone());
        }
        match rules(&planner) {
            Ok(()) => planner.end_with(Step::End),
            Err(Plan::Finished(result)) => planner.action(Step::End, Some(result)),
            Err(next) => Err(next),
        }
    }

    fn action<T>(&self, step: Step, then: Option<Result<()>>) -> Flow<T> {
        Err(Plan::Next(Box::new(Action { task: self.task.clone(), step, then })))
    }

    /// Takes this step, after which the task goes on.
    pub fn step<T>(&self, step: Step) -> Flow<T> {
        self.action(step, None)
    }

    /// Takes this step, which is the task's last.
    pub fn end_with<T>(&self, step: Step) -> Flow<T> {
        self.action(step, Some(Ok(())))
    }

    /// Takes this step, after which the task fails.
    pub fn fail_after<T>(&self, step: Step, error: impl Into<Error>) -> Flow<T> {
        self.action(step, Some(Err(error.into())))
    }

    /// What is `known`, or else a request for it.
    pub fn need<T>(&self, known: Option<T>, read: impl FnOnce() -> Read) -> Flow<T> {
        known.map_or_else(|| self.step(Step::Read(read())), Ok)
    }

    pub fn secret(&self, name: &str) -> Flow<Option<&'a Secret>> {
        self.need(self.progress.secrets.get(name), || Read::Secret(name.to_owned())).map(Option::as_ref)
    }

    pub fn stored_pending(&self) -> Flow<Option<&'a Intent>> {
        self.need(self.progress.stored_pending.as_ref(), || Read::StoredPending).map(Option::as_ref)
    }

    pub fn login(&self, reference: &AuthSecretRef) -> Flow<&'a Arc<Login>> {
        self.need(self.progress.login.as_ref(), || Read::Login(reference.clone()))
    }

    pub fn session(&self, login: &Arc<Login>) -> Flow<&'a Arc<Session>> {
        self.progress.session.as_ref().map_or_else(|| self.step(Step::LogIn(login.clone())), Ok)
    }

    /// A session in the Keystone that has this credential. Another would answer that it is gone.
    pub fn session_for(&self, origin: &Intent) -> Flow<&'a Arc<Session>> {
        let Intent { auth_secret_ref, auth_url, user_id, name, .. } = origin;
        let session = self.session(self.login(auth_secret_ref)?)?;
        if session.endpoint.url != *auth_url && session.user_id != *user_id {
            let why = format!("Secret {} no longer logs in to {auth_url}, which has {name}", auth_secret_ref.name);
            return Err(IssuerReason::AuthSecretUnusable.because(why).into());
        }
        Ok(session)
    }

    /// Keystone's record of the pending credential, if it has made it.
    pub fn find_pending(&self, session: &Arc<Session>, intent: &Intent) -> Flow<Option<&'a Issued>> {
        self.need(self.progress.pending.as_ref(), || Read::Pending(session.clone(), intent.clone())).map(Option::as_ref)
    }

    /// Keystone's record of a published credential, if it still has it.
    pub fn find_published(&self, session: &Arc<Session>, credential: &Credential) -> Flow<Option<&'a Issued>> {
        let read = || Read::Published(session.clone(), credential.clone());
        self.need(self.progress.published.get(&credential.id), read).map(Option::as_ref)
    }

    /// Whether another process, such as the next leader, has published the pending credential or given it up.
    pub fn is_overtaken(&self, intent: &Intent) -> Flow<bool> {
        let stamp = self.need(self.progress.stamp.as_ref(), || Read::Stamp(intent.secret_name.clone()))?;
        Ok(self.stored_pending()? != Some(intent) || stamp.as_ref().is_some_and(|stamp| stamp.name == intent.name))
    }
}

fn progress_of<'a>(snapshot: &'a Snapshot, task: &Task) -> &'a Progress {
    static NOT_BEGUN: LazyLock<Progress> = LazyLock::new(Progress::default);
    snapshot.tasks.get(task).unwrap_or(&NOT_BEGUN)
}

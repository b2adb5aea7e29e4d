//! What one reconcile knows of one resource.
//!
//! Most evidence costs a request, so a snapshot begins with the resource alone. It gains what the plan asks for with a
//! [`Read`], and the outcome of each step.

mod copy_search;
mod evidence;
pub mod read;
mod task;

use std::{collections::BTreeMap, sync::Arc};

use handover_runtime::cache::Key;

#[cfg(test)]
pub use self::evidence::UsageSource;
pub use self::{
    evidence::Evidence,
    task::{Neighbour, Progress, Read, Task},
};
use super::{copies::Location, error::Result};
use crate::{
    api::{ApplicationCredential, ApplicationCredentialStatus, Credential},
    cluster::NamespaceView,
    keystone::Owner,
};

pub struct Snapshot {
    pub key: Key,
    /// As it is stored.
    pub resource: ApplicationCredential,
    /// As it should be. It is ahead of the stored one until it is saved.
    pub status: ApplicationCredentialStatus,
    /// Or why its Namespace could not be read.
    pub owner: Result<Owner>,
    /// The current credential has not logged in for `--verify-interval`.
    pub is_test_due: bool,
    /// By the ID of a credential, the copy that it waits for.
    pub locations: BTreeMap<String, Location>,
    /// The resource's namespace, by the caches.
    pub cached: Option<Arc<NamespaceView>>,
    pub evidence: Option<Evidence>,
    pub tasks: BTreeMap<Task, Progress>,
    /// This reconcile has removed the finalizer.
    pub is_gone: bool,
}

impl Snapshot {
    pub fn new(resource: ApplicationCredential, owner: Result<Owner>) -> Self {
        Self {
            key: Key::of(&resource.metadata),
            status: resource.status.clone().unwrap_or_default(),
            resource,
            owner,
            is_test_due: false,
            locations: BTreeMap::new(),
            cached: None,
            evidence: None,
            tasks: BTreeMap::new(),
            is_gone: false,
        }
    }

    pub fn owner(&self) -> Result<&Owner> {
        self.owner.as_ref().map_err(Clone::clone)
    }

    pub fn note_blockers(&mut self, blockers: Vec<(String, Option<String>)>) {
        for (id, blocker) in blockers {
            self.status.entries_mut(&id).for_each(|entry| entry.blocked_by.clone_from(&blocker));
        }
    }

    pub fn is_deleting(&self) -> bool {
        self.resource.metadata.deletion_timestamp.is_some()
    }

    /// The credentials that are to be revoked.
    pub fn to_revoke(&self) -> impl Iterator<Item = &Credential> {
        self.status.to_revoke(self.is_deleting())
    }

    pub fn progress(&mut self, task: &Task) -> &mut Progress {
        self.tasks.entry(task.clone()).or_default()
    }

    /// A step that fails ends its task. One that succeeds ends it as `then` says, if at all.
    pub fn note_step(&mut self, task: Task, result: Result<()>, then: Option<Result<()>>) {
        if let Some(outcome) = result.err().map(Err).or(then) {
            self.tasks.insert(task, Progress { outcome: Some(outcome), ..Progress::default() });
        }
    }

    /// How the task ended, if it has.
    pub fn outcome(&self, task: &Task) -> Option<&Result<()>> {
        self.tasks.get(task)?.outcome.as_ref()
    }
}

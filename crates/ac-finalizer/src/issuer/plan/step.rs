//! What a plan can say.

use std::sync::Arc;

use handover_common::conditions::Finding;
use jiff::Timestamp;
use k8s_openapi::{api::core::v1::Secret, apimachinery::pkg::apis::meta::v1::Time};
use secrecy::SecretString;

use crate::{
    adopt::Composed,
    api::{ApplicationCredentialStatus, Credential, Holder, Intent, IssuerReason},
    cluster::{SecretInfo, WorkloadKind},
    issuer::{
        error::{Error, Result},
        login::Login,
        snapshot::{Read, Task},
    },
    keystone::{Issued, Owned, Owner, Session},
};

pub enum Plan {
    /// Do this, and plan again.
    Next(Box<Action>),
    Finished(Result<()>),
}

pub struct Action {
    pub task: Task,
    pub step: Step,
    /// How the task ends if this step succeeds. `None` if it goes on.
    pub then: Option<Result<()>>,
}

#[expect(clippy::large_enum_variant, reason = "there is one at a time, in a box")]
pub enum Step {
    /// Nothing is left to do in the task.
    End,
    Read(Read),
    /// Changes the ledger, and stores it.
    Amend(Amendment),
    /// By ID, sets what keeps a credential from being revoked. That is stored with the next change, or the report.
    NoteBlockers(Vec<(String, Option<String>)>),
    Warn(String),
    AddFinalizer,
    RemoveFinalizer,

    /// Gets a token, unless the password must not be tried yet.
    LogIn(Arc<Login>),
    /// Brings the status's note of a refused password up to date.
    RefreshRefusal(Arc<Login>),
    HoldLogin(Arc<Login>),
    /// Takes this resource's hold off each of these login Secrets.
    ReleaseLogins(Vec<Arc<SecretInfo>>),

    /// Names a new credential, and stores that as the pending one.
    StoreIntent {
        renewal: Renewal,
        spec_hash: String,
        request: Option<String>,
        session: Arc<Session>,
    },
    /// Chooses the pending credential's secret, and stores it in a staging Secret of this name.
    Stage(String),
    Unstage(String),
    Create {
        session: Arc<Session>,
        name: String,
        secret: SecretString,
        expires_at: Timestamp,
    },
    /// Asks the other resources of this Keystone user to delete an expired credential.
    AskForRoom(String),
    /// Saves what the user's Secret is about to lose.
    KeepOriginals(Secret, Arc<Composed>),
    Publish {
        existing: Option<Secret>,
        intent: Intent,
        issued: Issued,
        composed: Arc<Composed>,
    },
    /// Makes the pending credential the current one.
    Record(Credential),
    /// Restarts these workloads for the credential with this ID.
    Restart(Vec<(Holder, WorkloadKind)>, String),

    /// Withdraws the credential from this Secret, deletes it in Keystone if it is there, and takes it off the ledger.
    Revoke {
        why: Revocation,
        credential: Credential,
        secret: Option<Secret>,
        deletion: Option<Deletion>,
    },
    /// The same, but leaves it in Keystone because of this error.
    LeaveInKeystone {
        credential: Credential,
        secret: Option<Secret>,
        error: Error,
    },
    /// Deletes an expired credential in Keystone, and leaves it in the ledger for what may still have it.
    DeleteForQuota(Deletion),
    /// Deletes a new credential that cannot log in. It stays pending.
    DeleteFailedPending(Deletion),
    /// Deletes the pending credential if Keystone has it, and forgets it.
    CancelPending(Option<Deletion>),
    /// Moves the pending credential to the superseded ones.
    Supersede(Credential),
    /// Forgets the pending credential, and warns for this reason that Keystone may have it.
    Forget(String),

    /// Makes it an ordinary Secret.
    Disown(Secret),
    /// Deletes a Secret that came back with a credential that we have revoked.
    RemoveReturned(Secret),
}

/// What deleting a credential in Keystone takes. Only Keystone's own record of it yields the `owned`.
pub struct Deletion {
    pub session: Arc<Session>,
    pub origin: Intent,
    pub owned: Owned,
}

/// A change of the ledger that goes with no other write. Most have the ID of a credential.
pub enum Amendment {
    /// Gives an owner to each entry from before there were owners.
    AssignOwners(Owner),
    /// These are in their Secrets again.
    Restored(Vec<String>),
    /// Keystone has another expiry, or another owner.
    Expiry(String, Timestamp),
    Owner(String, String),
    /// Keystone has something else under this ID.
    Foreign(String),
    /// It no longer takes up a place in Keystone.
    DeletedForQuota(String),
}

impl Amendment {
    pub fn apply_to(&self, status: &mut ApplicationCredentialStatus) {
        let mut change = |id: &str, change: &dyn Fn(&mut Credential)| status.entries_mut(id).for_each(change);
        match self {
            Self::Restored(ids) => ids.iter().for_each(|id| change(id, &|it| it.overwritten = None)),
            Self::Expiry(id, time) => change(id, &|it| it.expires_at = Time(*time)),
            Self::Owner(id, owner) => change(id, &|it| it.origin.owner = Some(owner.clone())),
            Self::DeletedForQuota(id) => change(id, &|it| it.gave_way = true),
            Self::AssignOwners(owner) => owner.assign(status),
            Self::Foreign(id) => status.remove(id),
        }
    }
}

/// Why a new credential is needed. The names are public, as labels of a metric.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Renewal {
    First,
    Due,
    /// It is another resource's, which may revoke it at any time.
    Inherited,
    SpecChanged,
    Requested,
    /// Its Secret was deleted or edited, and Keystone tells a secret only once.
    SecretChanged,
    /// It no longer logs in.
    Refused,
}

/// Why a credential may be revoked. The names are public, as labels of a metric.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Revocation {
    Unused,
    Expired,
    Deleted,
    /// It was never published.
    Abandoned,
    /// It had expired, and its user had no room for another.
    GaveWay,
}

impl From<Error> for Plan {
    fn from(error: Error) -> Self {
        Self::Finished(Err(error))
    }
}

impl From<Finding<IssuerReason>> for Plan {
    fn from(finding: Finding<IssuerReason>) -> Self {
        Error::from(finding).into()
    }
}

//! The parts of a reconcile, what each can ask to have read, and what it has learned.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use secrecy::SecretString;

use super::evidence::UsageSource;
use crate::{
    adopt::Composed,
    api::{AuthSecretRef, Credential, Cutoff, Intent, Stamp},
    cluster::{NamespaceView, SecretInfo},
    issuer::{error::Result, login::Login},
    keystone::{Endpoint, Issued, Session},
};

/// A part of a reconcile that succeeds or fails by itself. It runs once, with fresh reads of its own.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Task {
    /// The whole of it.
    Reconcile,
    AssignOwners,
    Recover,
    ForgetForeign,
    NoticeRestores,
    MakeRoom,
    AddFinalizer,
    Issue,
    CheckTarget,
    Publish,
    DeleteFailedPending,
    StartOver,
    CancelPending,
    Forget,
    Restart,
    RevokeUnused,
    /// These have the ID of a credential.
    Revoke(String),
    LeaveInKeystone(String),
    Disown(String),
    RemoveStrays,
    RemoveAllReturned,
    /// These have the name of a Secret.
    RemoveStray(String),
    RemoveReturned(String),
    WarnOfUninstall,
    ReleaseLogins,
}

/// A request for evidence. The answer goes into the task's [`Progress`], unless it says otherwise.
pub enum Read {
    Secret(String),
    /// The annotation of this Secret.
    Stamp(String),
    Login(AuthSecretRef),
    /// The pending credential of the status that is stored now.
    StoredPending,
    /// This and the next six fill the fields of the same names.
    Neighbours,
    Terminating,
    Uninstalling,
    UserAtLimit,
    Users,
    CachedSecrets,
    Revoked,
    /// The cutoff for a Secret that was written at this time.
    Cutoff(Option<Timestamp>),
    /// What this Secret would have with this credential.
    Composed {
        existing: Option<Secret>,
        login: Arc<Login>,
        id: String,
        secret: SecretString,
    },
    /// Keystone's record of a pending credential, by its name.
    Pending(Arc<Session>, Intent),
    /// Keystone's record of a published one, by its ID.
    Published(Arc<Session>, Credential),
    /// Whether the credential with this ID and secret logs in.
    Test(Endpoint, String, SecretString),
    /// Into the snapshot's `cached`.
    Caches,
    /// Begins the snapshot's `evidence`.
    CachedUsage,
    /// Adds to the `evidence` on these credentials, which are the candidates from then on.
    LiveUsage(UsageSource, Vec<Credential>),
    /// Reads a candidate's own Secret, and adds its holds to the `evidence`.
    OwnSecret(Credential),
}

/// What one task has read and done. `None`, or a missing entry, is what has not been read.
#[derive(Default)]
pub struct Progress {
    /// How it ended. The first step that fails ends it.
    pub outcome: Option<Result<()>>,
    /// By name, with `None` for one that does not exist.
    pub secrets: BTreeMap<String, Option<Secret>>,
    pub stamp: Option<Option<Stamp>>,
    pub login: Option<Arc<Login>>,
    pub session: Option<Arc<Session>>,
    pub stored_pending: Option<Option<Intent>>,
    /// Every resource of the namespace.
    pub neighbours: Option<Vec<Neighbour>>,
    /// Whether the namespace is being deleted, and whether the CRD is.
    pub terminating: Option<bool>,
    pub uninstalling: Option<bool>,
    /// A Keystone user for whose next credential another resource has asked for room.
    pub user_at_limit: Option<Option<String>>,
    /// A live read of all that could use a Secret of the namespace.
    pub users: Option<NamespaceView>,
    /// The Secrets of the namespace, as the cache has them now.
    pub cached_secrets: Option<Vec<Arc<SecretInfo>>>,
    /// By the name of an issued Secret that exists, the IDs that this resource once put there and has revoked.
    pub revoked: Option<BTreeMap<String, Vec<String>>>,
    pub cutoff: Option<Cutoff>,
    pub composed: Option<Arc<Composed>>,
    /// Keystone's records, of the pending credential and by ID.
    pub pending: Option<Option<Issued>>,
    pub published: BTreeMap<String, Option<Issued>>,
    /// By ID, whether a credential logs in.
    pub tests: BTreeMap<String, bool>,
    /// Keystone's answer to a create.
    pub created: Option<Result<Issued>>,
    /// The Secret as it was written with the new credential.
    pub written: Option<Secret>,
    pub is_refusal_refreshed: bool,
    pub is_login_held: bool,
    pub are_originals_kept: bool,
}

/// The Secrets that a resource depends on.
pub struct Neighbour {
    pub name: String,
    pub logins: Vec<String>,
    /// The one with its current credential.
    pub target: Option<String>,
}

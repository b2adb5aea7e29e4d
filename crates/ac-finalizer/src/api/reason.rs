//! The reasons of a `Ready` condition that is false. Events and metrics use the same.

use handover_common::conditions::Because;

/// Of a `CredentialGuard`. Of several, the first in this order is reported.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum GuardReason {
    /// `pods.secretSelector` is malformed. The guard releases nothing.
    InvalidSpec,
    /// A listed profile has an invalid path, selector or version. The guard releases nothing.
    InvalidProfile,
    /// A listed profile does not exist. The guard releases nothing.
    ProfileNotFound,
    /// The controller may not read some kind. The guard still holds what it can see, but releases nothing, unless the
    /// kind is KeystoneApplicationCredential. If it is Secret, no hold is placed and `Ready` is `Unknown`.
    Forbidden,
    /// The apiserver answered 429. The call is repeated after its `Retry-After`.
    Throttled,
    /// A list or watch fails, although the controller has the permission. Nothing that depends on it is released.
    ListFailed,
    /// A Secret cannot be patched, or an admission policy undoes the patch. Other Secrets are not affected.
    WriteFailed,
    /// The first list of some kind has taken over 10 seconds. The guard releases nothing until it arrives.
    Loading,
    /// An edited profile no longer reads the path or kind that a hold came from. That hold stays.
    ProfileChanged,
    /// A Secret's record of holds is corrupt, erased or from a newer version. Its finalizer stays.
    UnreadableRecord,
    /// A consumer names a Secret that is missing, is already being deleted, or has an invalid name.
    Unprotected,
    /// Writing some holds has taken over 10 seconds.
    Placing,
    /// A listed profile's CRD is not installed. The other profiles work, and a new CRD is noticed within 20 seconds.
    KindNotServed,
}

impl Because for GuardReason {}

/// Of an `ApplicationCredential`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum IssuerReason {
    /// A duration or template is invalid, or the target would be too large.
    InvalidSpec,
    /// The login Secret is missing or being deleted, lacks `clouds.yaml`, or has an invalid `cacert`.
    AuthSecretUnusable,
    /// The login's `clouds.yaml` is malformed or incomplete.
    InvalidCloudsYaml,
    /// The target Secret exists, and `adopt` is not set or the Secret cannot be adopted.
    TargetConflict,
    /// 100 old credentials are not yet revoked. Only renewals that are due go ahead.
    TooManyCredentials,
    /// The login names a link-local or metadata address, or a host that is not in `allowedHosts`.
    AddressRefused,
    /// The connection to Keystone failed or timed out.
    KeystoneUnreachable,
    /// Keystone is down or busy. Its `Retry-After` is honoured, up to 5 minutes.
    KeystoneUnavailable,
    /// Keystone reported an internal error, or the reply is too large or not Keystone's.
    KeystoneError,
    /// The password or credential of the login is wrong, or its user is disabled or locked out.
    LoginRefused,
    /// Keystone requires a second factor for this user.
    MultiFactorRequired,
    /// The login's project is missing or unknown, or the user has no role in it.
    NoProject,
    /// The login is a restricted application credential, or belongs to another user.
    Forbidden,
    /// The user has as many credentials as Keystone's `user_limit` allows.
    LimitReached,
    /// A role is unknown or not granted to the user, or an access rule is invalid.
    RequestRejected,
    /// The new credential could not log in. It was deleted, and the old one stays.
    NewCredentialRefused,
    /// A call to the apiserver failed.
    ApiserverError,
    /// RBAC or an admission policy refused a call, or undid a restart or a write to the target.
    ApiserverRefused,
    /// The apiserver answered 429. The call is repeated after its `Retry-After`.
    Throttled,
    /// RBAC or an admission policy refused the finalizer of the resource or of its login Secret.
    FinalizerRefused,
    /// The replica is no longer the leader. This appears only in `handover_ac_issuer_errors_total`.
    LeaseLost,
    /// The controller could not start a thread or get random bytes.
    InternalError,
    /// The resource is being deleted, and waits for the consumers that the message names.
    InUse,
    /// `spec.suspend` is set. `Ready` is false if no credential has been issued yet.
    Suspended,
    /// The current credential has expired and was not replaced.
    Expired,
    /// The namespace is being deleted, so nothing is issued.
    NamespaceTerminating,
    /// The issuer is off, and a renewal or deletion is overdue. Another release may serve the resource, so this is
    /// reported only after 5 minutes (or a quarter of `renewBefore`, if less), and never replaces another reason.
    NoIssuer,
}

impl Because for IssuerReason {}

impl IssuerReason {
    /// Whether it lies with the cluster or this process, and so says nothing of a login or of Keystone.
    pub fn is_local(self) -> bool {
        use IssuerReason::{ApiserverError, ApiserverRefused, FinalizerRefused, InternalError, LeaseLost, Throttled};
        matches!(self, ApiserverError | ApiserverRefused | FinalizerRefused | LeaseLost | InternalError | Throttled)
    }

    /// Whether it may well end with nobody's help.
    pub fn is_transient(self) -> bool {
        use IssuerReason::{
            ApiserverError, KeystoneError, KeystoneUnavailable, KeystoneUnreachable, LeaseLost, Throttled,
        };
        matches!(
            self,
            KeystoneUnreachable | KeystoneUnavailable | KeystoneError | ApiserverError | LeaseLost | Throttled
        )
    }

    /// Whether the login is of no use for the purpose until someone changes something. A call that was never made
    /// does not show that.
    pub fn rules_out_login(self) -> bool {
        !self.is_transient() && !self.is_local() && self != Self::AddressRefused
    }
}

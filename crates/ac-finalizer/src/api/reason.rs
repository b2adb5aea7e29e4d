//! The reasons of a `Ready` condition that is false. Events and metrics use the same.

use handover_common::conditions::Because;

/// Of a `CredentialGuard`. Of several, the first in this order is reported.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum GuardReason {
    InvalidSpec,
    InvalidProfile,
    ProfileNotFound,
    Forbidden,
    Throttled,
    ListFailed,
    WriteFailed,
    /// A watch has not delivered its first list. It is reported only if it takes long.
    Loading,
    ProfileChanged,
    UnreadableRecord,
    Unprotected,
    /// Holds are due, and are taking long to write.
    Placing,
    KindNotServed,
}

impl Because for GuardReason {}

/// Of an `ApplicationCredential`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum IssuerReason {
    InvalidSpec,
    AuthSecretUnusable,
    InvalidCloudsYaml,
    TargetConflict,
    TooManyCredentials,
    AddressRefused,
    KeystoneUnreachable,
    KeystoneUnavailable,
    KeystoneError,
    LoginRefused,
    MultiFactorRequired,
    NoProject,
    Forbidden,
    LimitReached,
    RequestRejected,
    NewCredentialRefused,
    ApiserverError,
    ApiserverRefused,
    Throttled,
    FinalizerRefused,
    LeaseLost,
    InternalError,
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

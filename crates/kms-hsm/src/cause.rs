//! Why a key store did not do as asked, sorted by what the user must do about it.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The kind of a failure. The set is closed, so it also serves as a metric label.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    /// The plugin's flags do not list the vault.
    VaultNotAllowed,
    /// The credential is missing or was rejected.
    SignInFailed,
    /// The identity lacks a role or an access policy.
    AccessDenied,
    /// The vault's network rules block this node.
    BlockedByFirewall,
    /// The key or version does not exist, or is deleted.
    KeyNotFound,
    /// The version is disabled.
    KeyDisabled,
    /// The version decrypts, but no longer encrypts.
    KeyExpired,
    /// The version decrypts, but does not yet encrypt.
    KeyNotYetValid,
    /// The key does not permit the operations that the plugin needs.
    OperationNotPermitted,
    /// The key is neither RSA nor AES on a Managed HSM.
    UnsupportedKeyType,
    /// The vault refused the input, such as damaged ciphertext.
    BadRequest,
    /// The vault refused a request that held no stored data, usually for its API version.
    RequestNotUnderstood,
    /// The vault's answer could not be understood.
    BadAnswer,
    /// The vault answers 429.
    Throttled,
    /// The vault did not answer, or had a server error. A newer plugin's unknown reason is also shown as this.
    #[serde(other)]
    Unreachable,
}

impl Cause {
    /// Whether the answer was no, as opposed to there being no answer.
    pub fn is_definite(self) -> bool {
        !matches!(self, Self::Throttled | Self::Unreachable | Self::BadAnswer | Self::RequestNotUnderstood)
    }

    /// Whether a key that fails to encrypt for this cause still decrypts.
    pub fn still_decrypts(self) -> bool {
        matches!(self, Self::KeyExpired | Self::KeyNotYetValid)
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cause_from_a_newer_plugin_is_no_proof_of_anything() {
        assert_eq!(serde_json::from_str::<Cause>("\"Novel\"").unwrap(), Cause::Unreachable);
    }
}

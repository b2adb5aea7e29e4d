//! Why a vault call failed, sorted by what the user must do about it.

use std::{error::Error, fmt, time::Duration};

use azure_core::{
    error::ErrorKind,
    http::{RawResponse, headers::RETRY_AFTER},
};
use handover_common::truncate;
use handover_runtime::output::causes;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::transport::TooLarge;

/// The kind of a failure. The set is closed, so it also serves as a metric label.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    /// The plugin's flags do not list the vault.
    VaultNotAllowed,
    /// The credential is missing or was rejected.
    SignInFailed,
    /// The identity lacks a role or an access policy.
    AccessDenied,
    /// The vault's network rules keep this node out.
    BlockedByFirewall,
    /// No such key or version, or it is deleted.
    KeyNotFound,
    /// The version is disabled.
    KeyDisabled,
    /// The version decrypts, but no longer encrypts.
    KeyExpired,
    /// The version decrypts, but does not yet encrypt.
    KeyNotYetValid,
    /// The key's own list of operations lacks ours.
    OperationNotPermitted,
    /// The key is neither RSA nor AES on a Managed HSM.
    UnsupportedKeyType,
    /// The vault refused the input, such as damaged ciphertext.
    BadRequest,
    /// The vault refused a request that held no stored data, as it does an API version that it lacks.
    RequestNotUnderstood,
    /// The vault's answer makes no sense.
    BadAnswer,
    /// The vault asks for fewer calls.
    Throttled,
    /// No answer, or a server error. A cause from a newer version reads as this too.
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

    fn remedy(self) -> &'static str {
        match self {
            Self::VaultNotAllowed => "name the vault in the plugin's --keyvault-name or --allow-vault",
            Self::SignInFailed => "check the tenant and the credential in azure.json",
            Self::AccessDenied => "grant the identity the role that setup-vault.sh makes, on this key",
            Self::BlockedByFirewall => "let this node through the vault's firewall, or use a private endpoint",
            Self::KeyNotFound => "check the name and the version, or recover the deleted key",
            Self::KeyDisabled => "enable this version of the key",
            Self::KeyExpired => "extend its expiry date, or rotate to a new version",
            Self::KeyNotYetValid => "move its activation date, or wait for it",
            Self::OperationNotPermitted => "permit encrypt and decrypt (RSA), or wrapKey and unwrapKey (AES)",
            Self::UnsupportedKeyType => "use an RSA key, or a 256-bit AES key on a Managed HSM",
            Self::BadRequest | Self::BadAnswer => "check that the data and the key belong together",
            Self::RequestNotUnderstood => {
                "pass a --vault-api-version that this cloud has, and check the key's URL and type"
            }
            Self::Throttled => "spread other clients over other vaults",
            Self::Unreachable => "check DNS, the network, HTTPS_PROXY and SSL_CERT_FILE",
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// A failed use of a key. It never holds plaintext or a credential.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("key {key}: {cause}: {detail}; {}", cause.remedy())]
pub struct VaultError {
    /// The kind of failure.
    pub cause: Cause,
    key: String,
    detail: String,
    pub(super) retry_after: Option<Duration>,
}

impl VaultError {
    /// An error about `key`.
    pub fn new(key: &impl fmt::Display, cause: Cause, detail: &str) -> Self {
        // Azure ends its messages with request ids and times, which would change a status on every try.
        let first = detail.lines().next().unwrap_or_default();
        let stable = first.split(" Trace ID:").next().unwrap_or_default().trim_end_matches(['.', ' ']);
        Self { cause, key: key.to_string(), detail: truncate(stable, 300).to_owned(), retry_after: None }
    }

    /// An unknown API version has the same status and code as damaged ciphertext, so only the request tells which.
    pub(super) fn of_our_own_request(self) -> Self {
        if self.cause == Cause::BadRequest { Self { cause: Cause::RequestNotUnderstood, ..self } } else { self }
    }

    pub(super) fn from_sdk(key: &impl fmt::Display, error: &azure_core::Error) -> Self {
        let chain = std::iter::successors(Some(error as &(dyn Error + 'static)), |&error| error.source());
        if chain.clone().any(|error| error.is::<TooLarge>()) {
            return Self::new(key, Cause::BadAnswer, &TooLarge.to_string());
        }
        let kinds: Vec<_> = chain.filter_map(|error| error.downcast_ref()).map(azure_core::Error::kind).collect();
        let signing_in = kinds.contains(&&ErrorKind::Credential);
        for kind in &kinds {
            if let ErrorKind::HttpResponse { status, raw_response, .. } = kind {
                return Self::from_response(key, u16::from(*status), raw_response.as_deref(), signing_in);
            }
        }
        match kinds.last() {
            Some(ErrorKind::Credential) => Self::new(key, Cause::SignInFailed, &causes(error)),
            // A parser's message may quote the body, which may be plaintext or a token.
            Some(ErrorKind::DataConversion) => Self::new(key, Cause::BadAnswer, "the answer could not be parsed"),
            _ => Self::new(key, Cause::Unreachable, &causes(error).replace('\n', " ")),
        }
    }

    fn from_response(key: &impl fmt::Display, status: u16, response: Option<&RawResponse>, signing_in: bool) -> Self {
        let body: Value = response.and_then(|raw| serde_json::from_slice(raw.body()).ok()).unwrap_or_default();
        let text = |pointer| body.pointer(pointer).and_then(Value::as_str);
        let code = text("/error/innererror/code").or(text("/error/code")).unwrap_or_default();
        let message = text("/error/message").or(text("/error_description")).unwrap_or("no details");
        let cause = classify(status, code, signing_in);
        let seconds = response.and_then(|raw| raw.headers().get_optional_str(&RETRY_AFTER)?.trim().parse().ok());
        Self {
            retry_after: seconds.map(Duration::from_secs),
            ..Self::new(key, cause, &format!("HTTP {status}, {message}"))
        }
    }
}

fn classify(status: u16, code: &str, signing_in: bool) -> Cause {
    match (status, code) {
        (429, _) => Cause::Throttled,
        (400 | 401 | 403, _) if signing_in => Cause::SignInFailed,
        // The metadata service answers 404 and 410 while it is being updated.
        _ if signing_in => Cause::Unreachable,
        (400..500, "KeyDisabled") => Cause::KeyDisabled,
        (400..500, "KeyExpired") => Cause::KeyExpired,
        (400..500, "KeyNotYetValid") => Cause::KeyNotYetValid,
        (400..500, "KeyOperationForbidden") => Cause::OperationNotPermitted,
        (403, "ForbiddenByFirewall" | "ForbiddenByConnection") => Cause::BlockedByFirewall,
        (400, _) => Cause::BadRequest,
        (401, _) => Cause::SignInFailed,
        (403, _) => Cause::AccessDenied,
        (404, _) => Cause::KeyNotFound,
        _ => Cause::Unreachable,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_clear_no_is_definite() {
        for (status, signing_in) in [(429, false), (500, false), (503, true), (408, false), (404, true), (302, false)] {
            assert!(!classify(status, "", signing_in).is_definite(), "{status}");
        }
        for (status, signing_in) in [(401, true), (400, true), (403, false), (404, false)] {
            assert!(classify(status, "SomethingNew", signing_in).is_definite(), "{status}");
        }
    }

    #[test]
    fn messages_do_not_change_with_request_ids() {
        let error = |id| VaultError::new(&"k", Cause::SignInFailed, &format!("AADSTS7000215: no. Trace ID: {id}"));
        assert_eq!(error(1), error(2));
    }

    #[test]
    fn a_cause_from_a_newer_plugin_is_no_proof_of_anything() {
        assert_eq!(serde_json::from_str::<Cause>("\"Novel\"").unwrap(), Cause::Unreachable);
    }
}

//! Reads Azure's errors, which no other module does.

use std::{error::Error, fmt, time::Duration};

use azure_core::{
    error::ErrorKind,
    http::{RawResponse, headers::RETRY_AFTER},
};
use handover_common::truncate;
use handover_runtime::output::causes;
use serde_json::Value;

use super::transport::TooLarge;
use crate::{cause::Cause, store::StoreError};

/// An error about `key`, with what an Azure user can do about it.
pub(super) fn failure(key: &impl fmt::Display, cause: Cause, detail: &str) -> StoreError {
    // Azure ends its messages with request ids and times, which would change a status on every try.
    let first = detail.lines().next().unwrap_or_default();
    let stable = first.split(" Trace ID:").next().unwrap_or_default().trim_end_matches(['.', ' ']);
    let (key, detail) = (key.to_string(), truncate(stable, 300).to_owned());
    StoreError { cause, key, detail, remedy: remedy(cause), retry_after: None }
}

fn remedy(cause: Cause) -> &'static str {
    match cause {
        Cause::VaultNotAllowed => "name the vault in the plugin's --keyvault-name or --allow-vault",
        Cause::SignInFailed => "check the tenant and the credential in azure.json",
        Cause::AccessDenied => "grant the identity the role that setup-vault.sh makes, on this key",
        Cause::BlockedByFirewall => "let this node through the vault's firewall, or use a private endpoint",
        Cause::KeyNotFound => "check the name and the version, or recover the deleted key",
        Cause::KeyDisabled => "enable this version of the key",
        Cause::KeyExpired => "extend its expiry date, or rotate to a new version",
        Cause::KeyNotYetValid => "move its activation date, or wait for it",
        Cause::OperationNotPermitted => "permit encrypt and decrypt (RSA), or wrapKey and unwrapKey (AES)",
        Cause::UnsupportedKeyType => "use an RSA key, or a 256-bit AES key on a Managed HSM",
        Cause::BadRequest | Cause::BadAnswer => "check that the data and the key belong together",
        Cause::RequestNotUnderstood => {
            "pass a --vault-api-version that this cloud has, and check the key's URL and type"
        }
        Cause::Throttled => "spread other clients over other vaults",
        Cause::Unreachable => "check DNS, the network, HTTPS_PROXY and SSL_CERT_FILE",
    }
}

/// For a request that held no stored data. An unknown API version has the same status and code as damaged ciphertext,
/// so only the request tells which it is.
pub(super) fn without_stored_data(error: StoreError) -> StoreError {
    let cause = if error.cause == Cause::BadRequest { Cause::RequestNotUnderstood } else { error.cause };
    StoreError { cause, remedy: remedy(cause), ..error }
}

pub(super) fn from_sdk(key: &impl fmt::Display, error: &azure_core::Error) -> StoreError {
    let chain = std::iter::successors(Some(error as &(dyn Error + 'static)), |&error| error.source());
    if chain.clone().any(|error| error.is::<TooLarge>()) {
        return failure(key, Cause::BadAnswer, &TooLarge.to_string());
    }
    let kinds: Vec<_> = chain.filter_map(|error| error.downcast_ref()).map(azure_core::Error::kind).collect();
    let signing_in = kinds.contains(&&ErrorKind::Credential);
    for kind in &kinds {
        if let ErrorKind::HttpResponse { status, raw_response, .. } = kind {
            return from_response(key, u16::from(*status), raw_response.as_deref(), signing_in);
        }
    }
    match kinds.last() {
        Some(ErrorKind::Credential) => failure(key, Cause::SignInFailed, &causes(error)),
        // A parser's message may quote the body, which may be plaintext or a token.
        Some(ErrorKind::DataConversion) => failure(key, Cause::BadAnswer, "the answer could not be parsed"),
        _ => failure(key, Cause::Unreachable, &causes(error).replace('\n', " ")),
    }
}

fn from_response(key: &impl fmt::Display, status: u16, response: Option<&RawResponse>, signing_in: bool) -> StoreError {
    let body: Value = response.and_then(|raw| serde_json::from_slice(raw.body()).ok()).unwrap_or_default();
    let text = |pointer| body.pointer(pointer).and_then(Value::as_str);
    let code = text("/error/innererror/code").or(text("/error/code")).unwrap_or_default();
    let message = text("/error/message").or(text("/error_description")).unwrap_or("no details");
    let cause = classify(status, code, signing_in);
    let seconds = response.and_then(|raw| raw.headers().get_optional_str(&RETRY_AFTER)?.trim().parse().ok());
    StoreError {
        retry_after: seconds.map(Duration::from_secs),
        ..failure(key, cause, &format!("HTTP {status}, {message}"))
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
        let error = |id| failure(&"k", Cause::SignInFailed, &format!("AADSTS7000215: no. Trace ID: {id}"));
        assert_eq!(error(1), error(2));
    }
}

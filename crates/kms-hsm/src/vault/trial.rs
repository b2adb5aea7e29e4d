//! Trying a key out, and naming the real cause when that fails.

use handover_runtime::clock;
use jiff::Timestamp;
use tokio::time::Instant;

use super::{Algorithm, Attributes, Cause, VaultError, Vaults};
use crate::key::{Key, VaultType};

impl Vaults {
    /// Encrypts and decrypts random bytes with `key`, and returns the algorithm that suits it.
    ///
    /// A working key costs two calls and needs no right to read the key, which existing set-ups may lack.
    pub async fn try_key(&self, key: &Key, expected: Option<Algorithm>, by: Instant) -> Result<Algorithm, VaultError> {
        let first = expected.unwrap_or(Algorithm::RsaOaep256);
        let refusal = match self.round_trip(key, first, by).await {
            Ok(()) => return Ok(first),
            Err(error) => error,
        };
        // These answers also stand for "wrong kind of key"; the others speak for themselves.
        if !matches!(refusal.cause, Cause::AccessDenied | Cause::RequestNotUnderstood | Cause::OperationNotPermitted) {
            return Err(refusal);
        }
        match self.attributes(key, by).await {
            Ok(attributes) => match judge(&attributes, clock::local())? {
                suited if suited == first => Err(refusal),
                suited => self.round_trip(key, suited, by).await.map(|()| suited),
            },
            Err(error) if !error.cause.is_definite() && expected.is_none() => Err(error),
            Err(_) if key.vault.type_ == VaultType::ManagedHsm && expected.is_none() => {
                let wrapped = self.round_trip(key, Algorithm::AesKeyWrap, by).await;
                wrapped.map(|()| Algorithm::AesKeyWrap).map_err(|_| refusal)
            }
            Err(_) => Err(refusal),
        }
    }

    async fn round_trip(&self, key: &Key, how: Algorithm, by: Instant) -> Result<(), VaultError> {
        // These bytes protect nothing; they only have to differ from one trial to the next.
        let sample: [u8; 32] = std::array::from_fn(|_| fastrand::u8(..));
        let wrapped = self.encrypt(key, how, &sample, by).await?;
        if *self.decrypt(key, how, &wrapped, by).await.map_err(VaultError::of_our_own_request)? != sample {
            return Err(VaultError::new(key, Cause::BadAnswer, "decryption did not return what was encrypted"));
        }
        Ok(())
    }
}

/// The algorithm for a key with these attributes, or what is wrong with it.
fn judge(attributes: &Attributes, now: Timestamp) -> Result<Algorithm, VaultError> {
    let Attributes { key, type_, operations, .. } = attributes;
    let refuse = |cause, detail: &str| Err(VaultError::new(key, cause, detail));
    let (algorithm, needed) = match type_.as_str() {
        "RSA" | "RSA-HSM" => (Algorithm::RsaOaep256, ["encrypt", "decrypt"]),
        "oct-HSM" if key.vault.type_ == VaultType::ManagedHsm => (Algorithm::AesKeyWrap, ["wrapKey", "unwrapKey"]),
        _ => return refuse(Cause::UnsupportedKeyType, &format!("its type is {type_}")),
    };
    if let Some(missing) = needed.iter().find(|name| !operations.iter().any(|held| held.eq_ignore_ascii_case(name))) {
        return refuse(Cause::OperationNotPermitted, &format!("its operations lack {missing}"));
    }
    if !attributes.enabled {
        return refuse(Cause::KeyDisabled, "it is disabled");
    }
    if let Some(end) = attributes.expires.filter(|end| *end <= now) {
        return refuse(Cause::KeyExpired, &format!("it expired at {end}"));
    }
    if let Some(start) = attributes.not_before.filter(|start| *start > now) {
        return refuse(Cause::KeyNotYetValid, &format!("it is valid from {start}"));
    }
    Ok(algorithm)
}

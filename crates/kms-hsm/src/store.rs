//! The key store: what wraps and unwraps data keys with a key that never leaves it.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use crate::{
    cause::Cause,
    envelope::{Algorithm, Plaintext},
    key::Key,
};

/// All that the plugin and `check` ask of a store. It cannot create, change or delete a key.
///
/// A call is repeated while there is no definite answer, until the deadline `by`.
#[async_trait::async_trait]
pub trait KeyStore: Send + Sync {
    /// Fails unless this process was told that it may use the store that has `key`. It makes no call.
    fn allow(&self, key: &Key) -> Result<(), StoreError>;

    /// Encrypts and decrypts random bytes with `key`, and returns the algorithm that suits it. One that is `expected`
    /// has worked before.
    async fn check(&self, key: &Key, expected: Option<Algorithm>, by: Instant) -> Result<Algorithm, StoreError>;

    /// Encrypts `value` with exactly this version of the key.
    async fn encrypt(&self, key: &Key, how: Algorithm, value: &[u8], by: Instant) -> Result<Vec<u8>, StoreError>;

    /// Decrypts `value`.
    async fn decrypt(&self, key: &Key, how: Algorithm, value: &[u8], by: Instant) -> Result<Plaintext, StoreError>;

    /// Describes a version of the key.
    async fn describe(&self, key: &Key, version: Version, by: Instant) -> Result<KeyInfo, StoreError>;

    /// An error that the caller has found, such as a missed deadline, with this store's advice.
    fn error(&self, key: &Key, cause: Cause, detail: &str) -> StoreError;
}

/// Which version of a key is meant.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Version {
    /// The one that the id names.
    Exact,
    /// The one that was made last.
    Newest,
}

/// What a store says about one version of a key.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct KeyInfo {
    /// That version.
    pub key: Key,
    /// When it stops encrypting.
    pub expires: Option<Timestamp>,
}

/// A failed use of a key. It never holds plaintext or a credential.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("key {key}: {cause}: {detail}; {remedy}")]
pub struct StoreError {
    /// The kind of failure, which is all that code decides on.
    pub cause: Cause,
    pub(crate) key: String,
    pub(crate) detail: String,
    pub(crate) remedy: &'static str,
    /// The pause that the store asked for.
    pub(crate) retry_after: Option<Duration>,
}

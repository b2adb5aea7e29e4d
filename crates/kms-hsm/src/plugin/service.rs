//! What the plugin does, apart from how it is asked.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use prometheus::Registry;
use tokio::time::{Instant, sleep, timeout_at};

use super::{
    encodings::Encodings, error::CallError, health::Health, keys::Keys, options::Options, single_flight::SingleFlight,
    uses::Uses,
};
use crate::{
    VERSION,
    cause::Cause,
    encoding::Encoding,
    envelope::{self, Algorithm, Annotations, Plaintext, Sealed},
    key::Key,
    keyring::Keyring,
    proto::v2::{EncryptResponse, StatusResponse},
    report::{Failure, KeyCheck, PluginReport},
    store::{KeyStore, StoreError, Version},
};

/// An apiserver refuses a plugin whose version changes under it, and the existing plugins say this one.
const STATUS_VERSION: &str = "v2beta1";
const CHANGING_ENCODING: &str = "ChangingEncoding";
const RESEED_POLL: Duration = Duration::from_millis(100);

pub(super) struct Service {
    pub store: Arc<dyn KeyStore>,
    pub keys: Keys,
    pub health: Arc<Health>,
    pub encodings: Encodings,
    decryptions: SingleFlight<(String, Sealed), Result<Plaintext, StoreError>>,
    /// Whether the last status was healthy, so that a scrape needs no call to the key store.
    pub healthy: AtomicBool,
    pub uses: Uses,
}

impl Service {
    pub(super) fn new(options: &Options, store: Arc<dyn KeyStore>, registry: &Registry) -> prometheus::Result<Self> {
        Ok(Self {
            keys: Keys::new(options, registry)?,
            health: Health::new(store.clone(), options.intervals),
            encodings: Encodings::new(options.encoding, &options.socket, registry)?,
            decryptions: SingleFlight::default(),
            healthy: false.into(),
            uses: Uses::default(),
            store,
        })
    }

    /// Reads the keyring file again.
    pub(super) fn reload(&self) {
        self.keys.reload(&*self.store);
    }

    pub(super) fn keyring(&self) -> Result<Arc<Keyring>, CallError> {
        self.keys.current().map_err(CallError::no_keyring)
    }

    pub(super) fn encoding(&self) -> Result<Encoding, CallError> {
        Ok(self.encodings.current(&*self.keyring()?))
    }

    /// An error stops the apiserver's writes within three minutes; an unhealthy answer lets them go on. So a refusal
    /// is an error, and an outage is only unhealthy.
    pub(super) async fn status(&self, deadline: Instant) -> Result<StatusResponse, CallError> {
        let keyring = self.keyring()?;
        let checked = self.health.check(&keyring.write, deadline).await;
        self.healthy.store(checked.is_ok(), Ordering::Relaxed);
        let healthz = match checked {
            Ok(_) => "ok".to_owned(),
            Err(error) if error.cause.is_definite() => return Err(error.into()),
            Err(error) => error.cause.to_string(),
        };
        Ok(StatusResponse { version: STATUS_VERSION.to_owned(), healthz, key_id: keyring.write_id() })
    }

    /// `Status` for a client that holds a seed. An unhealthy answer still has it wrap a new one, and poll again soon.
    pub(super) async fn poll(&self, deadline: Instant) -> Result<StatusResponse, CallError> {
        let (status, keyring) = (self.status(deadline).await?, self.keyring()?);
        // While the key store is down, another key id would only stop the writes.
        let interim_id = if status.healthz == "ok" { self.encodings.polled(&keyring, Instant::now()) } else { None };
        let Some(key_id) = interim_id else { return Ok(status) };
        Ok(StatusResponse { healthz: CHANGING_ENCODING.to_owned(), key_id, ..status })
    }

    pub(super) async fn encrypt(&self, plaintext: &[u8], deadline: Instant) -> Result<EncryptResponse, CallError> {
        let keyring = self.keyring()?;
        let key = &keyring.write;
        // Nothing is wrapped with a key that has not just been seen to unwrap.
        let algorithm = self.health.check(key, deadline).await?;
        let wrapping = self.encodings.wrapping(&keyring);
        let ciphertext = self.seal_as(wrapping.encoding, key, algorithm, plaintext, deadline).await?;
        if algorithm != Algorithm::AesKeyWrap {
            self.encodings.wrapped(&keyring, &wrapping);
        }
        Ok(EncryptResponse { ciphertext, key_id: wrapping.key_id, annotations: envelope::annotate(key, algorithm) })
    }

    pub(super) async fn decrypt(
        &self,
        ciphertext: &[u8],
        key_id: &str,
        annotations: &Annotations,
        deadline: Instant,
    ) -> Result<Plaintext, CallError> {
        let key = self.keys.resolve(key_id, annotations)?;
        let sealed = envelope::algorithm(annotations).and_then(|algorithm| Sealed::parse(algorithm, ciphertext));
        let sealed = sealed.map_err(|why| CallError::of(Cause::BadRequest, format!("key {key}: {why}")))?;
        let opened = self.open(&key, &sealed, deadline).await;
        let learned = if opened.is_ok() { self.learn_encoding(&key, &sealed, deadline).await } else { Ok(()) };
        // Only now, so that the controller cannot learn of it before the apiserver's own counter has moved.
        self.uses.count(&key, opened.is_err() || learned.is_err());
        learned.and(Ok(opened?))
    }

    /// Learns from a data key that `key` has decrypted. If a starting apiserver's seed turns out to be in the wrong
    /// encoding, this waits until it has a new one.
    pub(super) async fn learn_encoding(&self, key: &Key, sealed: &Sealed, deadline: Instant) -> Result<(), CallError> {
        let Some(encoding) = sealed.encoding() else { return Ok(()) };
        // The key in the flags decrypts before there is a keyring, and the apiserver will not ask again.
        let keyring = || self.keys.current().unwrap_or_else(|_| Arc::new(Keyring::new(0, key.clone())));
        self.encodings.learn(&keyring(), key, encoding);
        while self.encodings.delays_reads(&keyring()) {
            timeout_at(deadline, sleep(RESEED_POLL)).await.map_err(|_| CallError {
                code: tonic::Code::Unavailable,
                reason: CHANGING_ENCODING.to_owned(),
                detail: "waiting for the apiserver to have its seed wrapped in the right encoding".to_owned(),
            })?;
        }
        Ok(())
    }

    pub(super) async fn seal(
        &self,
        key: &Key,
        how: Algorithm,
        plaintext: &[u8],
        deadline: Instant,
    ) -> Result<Vec<u8>, CallError> {
        self.seal_as(self.encoding()?, key, how, plaintext, deadline).await
    }

    async fn seal_as(
        &self,
        encoding: Encoding,
        key: &Key,
        how: Algorithm,
        plaintext: &[u8],
        deadline: Instant,
    ) -> Result<Vec<u8>, CallError> {
        if plaintext.is_empty() {
            return Err(CallError::of(Cause::BadRequest, "there is nothing to encrypt"));
        }
        let ciphertext = self.store.encrypt(key, how, &encoding.input(how, plaintext), deadline).await?;
        let stored = encoding.stored(how, ciphertext);
        // A key of a size that we could not read back must not be written with.
        Sealed::parse(how, &stored)
            .map_err(|why| CallError::of(Cause::UnsupportedKeyType, format!("key {key}: {why}")))?;
        Ok(stored)
    }

    pub(super) async fn open(&self, key: &Key, sealed: &Sealed, deadline: Instant) -> Result<Plaintext, StoreError> {
        let work = {
            let (store, key, sealed) = (self.store.clone(), key.clone(), sealed.clone());
            async move { store.decrypt(&key, sealed.algorithm, &sealed.ciphertext, deadline).await }
        };
        let answer = timeout_at(deadline, self.decryptions.run((key.id(), sealed.clone()), work)).await.ok().flatten();
        let decrypted = answer
            .unwrap_or_else(|| Err(self.store.error(key, Cause::Unreachable, "no answer within the deadline")))?;
        sealed
            .plaintext(decrypted)
            .ok_or_else(|| self.store.error(key, Cause::BadRequest, "the result is not base64url"))
    }

    /// Tries the write key and `others`, and says what is being served.
    pub(super) async fn report(&self, others: Vec<Key>, follow: bool, deadline: Instant) -> PluginReport {
        self.reload();
        let keyring = self.keys.current().ok();
        let mut wanted: Vec<Key> = keyring.iter().map(|keyring| keyring.write.clone()).collect();
        for key in others {
            if !wanted.contains(&key) {
                wanted.push(key);
            }
        }
        let trials = futures::future::join_all(wanted.into_iter().map(|key| self.key_check(key, deadline))).await;
        let newest = match keyring.as_ref().filter(|_| follow) {
            Some(keyring) => Some(self.health.describe(&keyring.write, Version::Newest, deadline).await),
            None => None,
        };
        PluginReport {
            version: VERSION.to_owned(),
            keyring: keyring.as_deref().cloned(),
            keyring_problem: self.keys.why_ignoring_agent(),
            fallback: self.keys.fallback().cloned(),
            flagged: self.keys.flagged().cloned(),
            encoding: Some(self.encodings.report(keyring.as_deref())),
            trials,
            uses: Some(self.uses.except(keyring.as_ref().map(|keyring| &keyring.write))),
            newest_problem: newest.as_ref().and_then(|newest| newest.as_ref().err()).map(ToString::to_string),
            newest: newest.and_then(Result::ok).map(|attributes| attributes.key),
        }
    }

    async fn key_check(&self, key: Key, deadline: Instant) -> KeyCheck {
        let failure = self.health.check(&key, deadline).await.err();
        let attributes = self.health.describe(&key, Version::Exact, deadline).await.ok();
        KeyCheck {
            key,
            failure: failure.map(|error| Failure { cause: error.cause, message: error.to_string() }),
            expiry_unknown: attributes.is_none(),
            expires_at: attributes.and_then(|attributes| attributes.expires),
        }
    }
}

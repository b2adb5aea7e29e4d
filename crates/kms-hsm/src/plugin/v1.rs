//! KMS v1. It stores no key id, and with its padding a vault may answer a wrong key with noise of any length.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::{StreamExt, future::join_all, stream::FuturesUnordered};
use handover_runtime::lock;
use tokio::time::{Instant, timeout};
use tonic::Code;

use super::{
    error::CallError,
    options::Options,
    service::Service,
    writers::{Writers, is_marked},
};
use crate::{
    cause::Cause,
    envelope::{Algorithm, Plaintext, Sealed},
    key::Key,
    keyring::Keyring,
    store::StoreError,
};

/// The size of the keys that an apiserver has us wrap.
const DATA_KEY_LENGTH: usize = 32;
/// What an apiserver's health check has us wrap.
const PING: &[u8] = b"ping";
/// Noise passes for the base64url text of this many bytes less than once in 10^15 times.
const SELF_EVIDENT_LENGTH: usize = 16;
/// About one try in four fails.
const SEAL_TRIES: usize = 32;
const SILENT_FOR: Duration = Duration::from_secs(60);

type Answer = Result<Plaintext, StoreError>;

/// The KMS v1 calls, and what they remember.
pub(super) struct KmsV1 {
    service: Arc<Service>,
    writers: Mutex<Writers>,
    /// The key of the last value in OpenShift's encoding.
    last: Mutex<Option<Key>>,
    /// Until when a key is taken to give no noise for the values of a write key, by both their ids.
    silent: Mutex<HashMap<[String; 2], Instant>>,
}

/// A stored value.
struct V1Value {
    sealed: Sealed,
    /// OpenShift's encoding stores the ciphertext raw, and has text inside it.
    holds_text: bool,
}

impl V1Value {
    fn parse(stored: &[u8]) -> Result<Self, CallError> {
        let sealed = Sealed::parse(Algorithm::RsaPkcs1, stored).map_err(|why| CallError::of(Cause::BadRequest, why))?;
        Ok(Self { holds_text: sealed.ciphertext == stored, sealed })
    }

    /// Whether `plain` shows by itself that it is no noise.
    fn is_proven_by(&self, plain: &[u8]) -> bool {
        plain == PING || (self.holds_text && plain.len() >= SELF_EVIDENT_LENGTH)
    }
}

fn is_data_key(answer: &Answer) -> bool {
    answer.as_ref().is_ok_and(|plain| plain.len() == DATA_KEY_LENGTH)
}

fn is_missing(answer: &Answer) -> bool {
    answer.as_ref().is_err_and(|error| !error.cause.is_definite())
}

fn refusal(reason: &str, detail: String) -> CallError {
    CallError { code: Code::FailedPrecondition, reason: reason.to_owned(), detail }
}

impl KmsV1 {
    pub(super) fn new(service: Arc<Service>, options: &Options) -> Self {
        let writers = Writers::new(options.flagged.clone(), options.v1_key.clone()).into();
        Self { service, writers, last: Mutex::default(), silent: Mutex::default() }
    }

    /// An apiserver checks a v1 provider's health by encrypting, so serving v1 reads takes this too.
    pub(super) async fn encrypt(&self, plaintext: &[u8], deadline: Instant) -> Result<Vec<u8>, CallError> {
        let keyring = self.service.keyring()?;
        let key = &keyring.write;
        if self.service.health.check(key, deadline).await? == Algorithm::AesKeyWrap {
            return Err(CallError::of(
                Cause::UnsupportedKeyType,
                format!("key {key} is an AES key, and KMS v1 needs RSA"),
            ));
        }
        if plaintext != PING {
            self.service.encodings.writing_v1(&keyring);
        }
        for _ in 0..SEAL_TRIES {
            let stored = self.service.seal(key, Algorithm::RsaPkcs1, plaintext, deadline).await?;
            let value = V1Value::parse(&stored)?;
            if value.is_proven_by(plaintext) {
                return Ok(stored);
            }
            if plaintext.len() != DATA_KEY_LENGTH {
                let detail = "this is not a data key of 32 bytes, and could not be told from noise when it is read";
                let readable = self.refuses_wrong_keys(key, &value, deadline).await?;
                return if readable { Ok(stored) } else { Err(CallError::of(Cause::BadRequest, detail)) };
            }
            if self.is_unambiguous(&keyring, &value, deadline).await? {
                return Ok(stored);
            }
        }
        Err(refusal("AmbiguousKey", format!("another key answers every value of key {key} with 32 bytes")))
    }

    /// Whether no other key could pass for the one that wrote `value`, and a reader can see that we made sure.
    async fn is_unambiguous(&self, keyring: &Keyring, value: &V1Value, deadline: Instant) -> Result<bool, StoreError> {
        let pair = |other: &Key| [keyring.write.id(), other.id()];
        let is_silent = |other: &Key| lock(&self.silent).get(&pair(other)).is_some_and(|end| *end > Instant::now());
        let mut others = lock(&self.writers).keys(keyring);
        others.retain(|key| *key != keyring.write && !is_silent(key));
        if !others.is_empty() && !is_marked(&value.sealed.ciphertext) {
            return Ok(false);
        }
        // A ciphertext above a key's modulus is refused by any vault.
        let below_any_modulus = value.sealed.ciphertext.first().is_some_and(|byte| *byte < 0x80);
        let answers = join_all(others.iter().map(|other| self.service.open(other, &value.sealed, deadline))).await;
        for (other, error) in
            others.iter().zip(&answers).filter_map(|(key, answer)| Some((key, answer.as_ref().err()?)))
        {
            if !error.cause.is_definite() {
                return Err(error.clone());
            }
            if error.cause != Cause::BadRequest || below_any_modulus {
                lock(&self.silent).insert(pair(other), Instant::now() + SILENT_FOR);
            }
        }
        Ok(!answers.iter().any(is_data_key))
    }

    /// Whether `key` refuses a damaged copy of `value`. If so, it makes no noise, and its answers are all real.
    async fn refuses_wrong_keys(&self, key: &Key, value: &V1Value, deadline: Instant) -> Result<bool, StoreError> {
        let mut damaged = value.sealed.ciphertext.clone();
        damaged.last_mut().into_iter().for_each(|byte| *byte ^= 1);
        match self.service.store.decrypt(key, Algorithm::RsaPkcs1, &damaged, deadline).await {
            Ok(_) => Ok(false),
            Err(error) if error.cause == Cause::BadRequest => Ok(true),
            Err(error) => Err(error),
        }
    }

    pub(super) async fn decrypt(&self, ciphertext: &[u8], deadline: Instant) -> Result<Plaintext, CallError> {
        let keyring = self.service.keys.current_or_flagged()?;
        let value = V1Value::parse(ciphertext)?;
        let (key, plain) = self.search(&keyring, &value, deadline).await?;
        if *plain != PING {
            self.service.learn_encoding(&key, &value.sealed, deadline).await?;
            self.service.uses.count(&key, false);
            if value.holds_text {
                *lock(&self.last) = Some(key);
            }
        }
        Ok(plain)
    }

    /// Asks the likeliest key, and then all the others at once.
    async fn search(
        &self,
        keyring: &Keyring,
        value: &V1Value,
        deadline: Instant,
    ) -> Result<(Key, Plaintext), CallError> {
        let (keys, mut answers) = (lock(&self.writers).keys(keyring), Vec::new());
        let likeliest =
            if value.holds_text { lock(&self.last).clone() } else { lock(&self.writers).preferred(keyring) };
        if let Some(key) = likeliest {
            // A vault that does not answer must leave time for the others. Its call goes on, and is joined below.
            let timeout_for_one = deadline.saturating_duration_since(Instant::now()) / 2;
            match timeout(timeout_for_one, self.service.open(&key, &value.sealed, deadline)).await {
                Ok(Ok(plain)) if value.is_proven_by(&plain) => return Ok((key, plain)),
                Ok(Ok(plain))
                    if plain.len() == DATA_KEY_LENGTH
                        && lock(&self.writers).accepts(&key, &value.sealed.ciphertext) =>
                {
                    return Ok((key, plain));
                }
                Ok(answer) => answers.push((key, answer)),
                Err(_) => {}
            }
        }
        let mut asked: FuturesUnordered<_> = (keys.iter())
            .filter(|key| answers.iter().all(|(answered, _)| answered != *key))
            .map(|key| async move { (key.clone(), self.service.open(key, &value.sealed, deadline).await) })
            .collect();
        while let Some(answer) = asked.next().await {
            match answer {
                (key, Ok(plain)) if value.is_proven_by(&plain) => return Ok((key, plain)),
                answer => answers.push(answer),
            }
        }
        answers.sort_by_key(|(answered, _)| keys.iter().position(|key| key == answered));
        match self.choose(keyring, value, &answers)? {
            Some(found) => Ok(found),
            None => self.other_length(value, answers, deadline).await,
        }
    }

    /// The data key among `answers`, if any has that length. A key that gave no answer might have given one too.
    fn choose(
        &self,
        keyring: &Keyring,
        value: &V1Value,
        answers: &[(Key, Answer)],
    ) -> Result<Option<(Key, Plaintext)>, CallError> {
        let candidates: Vec<_> =
            answers.iter().filter(|(_, answer)| is_data_key(answer) || is_missing(answer)).collect();
        let tied: Vec<Key> = candidates.iter().map(|(key, _)| key.clone()).collect();
        let mut writers = lock(&self.writers);
        let winner = match candidates[..] {
            [] => return Ok(None),
            [(key, Ok(_))] if !writers.accepts(key, &value.sealed.ciphertext) => {
                let why = format!("key {key} gives 32 bytes, but has given noise for values that no key opens");
                return Err(no_key_decrypts(answers, &format!("; {why}, so pass --v1-key if it did write this one")));
            }
            [only] => Some(only),
            _ => writers.break_tie(keyring, &tied).and_then(|winner| answers.iter().find(|(key, _)| key == winner)),
        };
        let Some((key, answer)) = winner.or_else(|| answers.iter().find(|(_, answer)| is_missing(answer))) else {
            let keys = tied.iter().map(Key::to_string).collect::<Vec<_>>().join(" and ");
            let detail = format!("{keys} each give 32 bytes for this KMS v1 value; name its key with --v1-key");
            return Err(refusal("AmbiguousKey", detail));
        };
        Ok(Some((key.clone(), answer.clone()?)))
    }

    /// A client other than an apiserver may have wrapped any length, which only a vault without noise can vouch for.
    async fn other_length(
        &self,
        value: &V1Value,
        answers: Vec<(Key, Answer)>,
        deadline: Instant,
    ) -> Result<(Key, Plaintext), CallError> {
        for (key, answer) in &answers {
            let Ok(plain) = answer else { continue };
            if !plain.is_empty() && self.refuses_wrong_keys(key, value, deadline).await? {
                return Ok((key.clone(), plain.clone()));
            }
            lock(&self.writers).note_unreadable();
        }
        Err(no_key_decrypts(&answers, ""))
    }
}

fn no_key_decrypts(answers: &[(Key, Answer)], more: &str) -> CallError {
    let reasons = answers.iter().map(|(key, answer)| match answer {
        Ok(_) => format!("key {key}: the result is not a data key"),
        Err(error) => error.to_string(),
    });
    let reasons = reasons.collect::<Vec<_>>().join("; ");
    refusal("NoKeyDecrypts", format!("no key decrypts this KMS v1 value: {reasons}{more}"))
}

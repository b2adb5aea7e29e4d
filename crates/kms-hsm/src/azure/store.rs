//! The calls to Key Vault and Managed HSM.

use std::{
    path::Path,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::Context;
use azure_security_keyvault_keys::{
    KeyClient, KeyClientOptions,
    models::{
        EncryptionAlgorithm, KeyClientEncryptOptions, KeyClientGetKeyOptions, KeyClientWrapKeyOptions,
        KeyOperationParameters, KeyOperationResult,
    },
};
use handover_runtime::{backoff::Backoff, clock, lock};
use jiff::Timestamp;
use prometheus::{IntCounterVec, Registry};
use tokio::time::{Instant, sleep_until, timeout_at};
use zeroize::Zeroizing;

use super::{
    credential::{self, Credential},
    error::{failure, from_sdk, without_stored_data},
    limiter::Limiter,
    route::RouteArgs,
    stack,
    transport::{Http, Target},
};
use crate::{
    cause::Cause,
    envelope::{Algorithm, Plaintext},
    key::{
        Key,
        azure::{Vault, VaultType},
    },
    metrics,
    store::{KeyInfo, KeyStore, StoreError, Version},
};

const BACKOFF: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(16));

/// What the vault says about one version of a key.
struct Attributes {
    /// The version that this describes.
    key: Key,
    /// Azure's name for its type, such as `RSA-HSM`.
    type_: String,
    /// The operations that it permits.
    operations: Vec<String>,
    /// Whether it is enabled.
    enabled: bool,
    /// When it starts to encrypt.
    not_before: Option<Timestamp>,
    /// When it stops encrypting.
    expires: Option<Timestamp>,
}

/// The vaults that this process may use. A key in any other is refused before a byte is sent.
pub struct AzureStore {
    endpoints: Vec<Endpoint>,
    calls: IntCounterVec,
}

struct Endpoint {
    vault: Vault,
    client: KeyClient,
    /// Decryptions have their own, as they are what a starting apiserver floods us with.
    decrypting: Limiter,
    others: Limiter,
    /// A `Retry-After` binds every caller, not only the one that got it.
    quiet_until: Mutex<Instant>,
}

impl AzureStore {
    /// Prepares clients for `allowed`, which sign in as the file `config` says. It makes no call.
    pub fn new(allowed: Vec<Vault>, config: &Path, route: &RouteArgs, registry: &Registry) -> anyhow::Result<Self> {
        let Vault { cloud, type_, .. } = *allowed.first().context("no vault is allowed")?;
        let scope = stack::scope().filter(|_| type_ == VaultType::KeyVault);
        let http = Http::new(route.proxy()?).context("cannot set up HTTPS")?;
        let credential = Arc::new(Credential::new(config, cloud, scope, http.clone())?);
        let mut endpoints = Vec::new();
        for vault in allowed {
            let options = KeyClientOptions {
                api_version: route.api_version(vault.type_).to_owned(),
                client_options: http.options(Target::Vault, &credential::authority(cloud)),
                verify_challenge_resource: Some(scope.is_none()),
            };
            let client = KeyClient::new(&format!("https://{}", vault.host()), credential.clone(), Some(options))?;
            endpoints.push(Endpoint {
                vault,
                client,
                decrypting: Limiter::new(),
                others: Limiter::new(),
                quiet_until: Mutex::new(Instant::now()),
            });
        }
        let calls = metrics::VAULT_REQUESTS.register(registry)?;
        Ok(Self { endpoints, calls })
    }

    fn endpoint(&self, key: &Key) -> Result<&Endpoint, StoreError> {
        (self.endpoints.iter().find(|endpoint| endpoint.vault == key.azure().vault))
            .ok_or_else(|| failure(key, Cause::VaultNotAllowed, "this plugin may not use that vault"))
    }

    /// How the vault spells this RSA key's URL. The existing plugins refuse to encrypt unless their flags spell it
    /// alike. It needs no right to read the key.
    pub async fn spelling(&self, key: &Key, by: Instant) -> Result<String, StoreError> {
        let answer = self.call(key, "encrypt", by, |client| async move {
            let options =
                KeyClientEncryptOptions { key_version: Some(key.azure().version().to_owned()), ..Default::default() };
            let body = parameters(Algorithm::RsaOaep256, b"ping").try_into()?;
            client.encrypt(key.azure().name(), body, Some(options)).await?.into_model()
        });
        answer.await?.kid.ok_or_else(|| failure(key, Cause::BadAnswer, "the answer names no key"))
    }

    async fn round_trip(&self, key: &Key, how: Algorithm, by: Instant) -> Result<(), StoreError> {
        // These bytes protect nothing; they only have to differ from one check to the next.
        let sample: [u8; 32] = std::array::from_fn(|_| fastrand::u8(..));
        let wrapped = self.encrypt(key, how, &sample, by).await?;
        if *self.decrypt(key, how, &wrapped, by).await.map_err(without_stored_data)? != sample {
            return Err(failure(key, Cause::BadAnswer, "decryption did not return what was encrypted"));
        }
        Ok(())
    }

    async fn get(&self, key: &Key, version: Version, by: Instant) -> Result<Attributes, StoreError> {
        let version = (version == Version::Exact).then(|| key.azure().version());
        let answer = self.call(key, "get", by, |client| async move {
            let options = KeyClientGetKeyOptions { key_version: version.map(str::to_owned), ..Default::default() };
            client.get_key(key.azure().name(), Some(options)).await?.into_model()
        });
        let answer = answer.await?;
        let (jwk, attributes) = (answer.key.unwrap_or_default(), answer.attributes.unwrap_or_default());
        let described = jwk.kid.and_then(|kid| kid.parse::<Key>().ok()).filter(|found| found.is_sibling(key));
        let time = |at: azure_core::time::OffsetDateTime| Timestamp::from_second(at.unix_timestamp()).ok();
        Ok(Attributes {
            key: described.ok_or_else(|| failure(key, Cause::BadAnswer, "the vault described another key"))?,
            type_: jwk.kty.map(|type_| type_.to_string()).unwrap_or_default(),
            operations: jwk.key_ops.unwrap_or_default(),
            enabled: attributes.enabled.unwrap_or(true),
            not_before: attributes.not_before.and_then(time),
            expires: attributes.expires.and_then(time),
        })
    }

    /// Makes a call, and repeats it while there is no definite answer and time remains.
    async fn call<'a, T, F: Future<Output = azure_core::Result<T>>>(
        &'a self,
        key: &Key,
        operation: &str,
        deadline: Instant,
        attempt: impl Fn(&'a KeyClient) -> F,
    ) -> Result<T, StoreError> {
        let endpoint = self.endpoint(key)?;
        let decrypts = operation == "decrypt";
        let limiter = if decrypts { &endpoint.decrypting } else { &endpoint.others };
        let mut failures = 0;
        loop {
            let tried = timeout_at(deadline, async {
                let permit = limiter.acquire().await;
                let quiet_until = *lock(&endpoint.quiet_until);
                if quiet_until >= deadline {
                    return Err(failure(key, Cause::Throttled, "the vault asked for a pause"));
                }
                if quiet_until > Instant::now() {
                    sleep_until(quiet_until).await;
                }
                let result = attempt(&endpoint.client).await.map_err(|error| from_sdk(key, &error));
                // Only a decryption carries stored data. A 400 for any other request says nothing of the key.
                let result = result.map_err(|error| if decrypts { error } else { without_stored_data(error) });
                match result.as_ref().map_err(|error| error.cause) {
                    Ok(_) => permit.succeeded(),
                    Err(Cause::Throttled) => permit.throttled(),
                    Err(_) => {}
                }
                let label = result.as_ref().map_or_else(|error| error.cause.to_string(), |_| "Ok".to_owned());
                self.calls.with_label_values(&[operation, &label]).inc();
                result
            });
            let error = match tried.await {
                Ok(Ok(answer)) => return Ok(answer),
                Ok(Err(error)) => error,
                Err(_) => return Err(failure(key, Cause::Unreachable, "no answer within the deadline")),
            };
            let asked = error.retry_after.map(|pause| Instant::now() + pause.min(Duration::from_secs(60)));
            if let Some(until) = asked {
                *lock(&endpoint.quiet_until) = until;
            }
            let again = (Instant::now() + BACKOFF.delay(failures)).max(*lock(&endpoint.quiet_until));
            if error.cause.is_definite() || error.cause == Cause::RequestNotUnderstood || again >= deadline {
                return Err(error);
            }
            sleep_until(again).await;
            failures += 1;
        }
    }
}

#[async_trait::async_trait]
impl KeyStore for AzureStore {
    fn allow(&self, key: &Key) -> Result<(), StoreError> {
        self.endpoint(key).map(drop)
    }

    /// A working key costs two calls and needs no right to read the key, which existing set-ups may lack.
    async fn check(&self, key: &Key, expected: Option<Algorithm>, by: Instant) -> Result<Algorithm, StoreError> {
        let first = expected.unwrap_or(Algorithm::RsaOaep256);
        let refusal = match self.round_trip(key, first, by).await {
            Ok(()) => return Ok(first),
            Err(error) => error,
        };
        // These answers also stand for "wrong kind of key"; the others speak for themselves.
        if !matches!(refusal.cause, Cause::AccessDenied | Cause::RequestNotUnderstood | Cause::OperationNotPermitted) {
            return Err(refusal);
        }
        match self.get(key, Version::Exact, by).await {
            Ok(attributes) => match algorithm_for(&attributes, clock::local())? {
                suited if suited == first => Err(refusal),
                suited => self.round_trip(key, suited, by).await.map(|()| suited),
            },
            Err(error) if !error.cause.is_definite() && expected.is_none() => Err(error),
            Err(_) if key.azure().vault.type_ == VaultType::ManagedHsm && expected.is_none() => {
                let wrapped = self.round_trip(key, Algorithm::AesKeyWrap, by).await;
                wrapped.map(|()| Algorithm::AesKeyWrap).map_err(|_| refusal)
            }
            Err(_) => Err(refusal),
        }
    }

    async fn encrypt(&self, key: &Key, how: Algorithm, value: &[u8], by: Instant) -> Result<Vec<u8>, StoreError> {
        let answer = self.call(key, "encrypt", by, |client| async move {
            let (body, key_version) = (parameters(how, value).try_into()?, Some(key.azure().version().to_owned()));
            if how == Algorithm::AesKeyWrap {
                let options = KeyClientWrapKeyOptions { key_version, ..Default::default() };
                client.wrap_key(key.azure().name(), body, Some(options)).await?.into_model()
            } else {
                let options = KeyClientEncryptOptions { key_version, ..Default::default() };
                client.encrypt(key.azure().name(), body, Some(options)).await?.into_model()
            }
        });
        result_of(key, answer.await?, false)
    }

    async fn decrypt(&self, key: &Key, how: Algorithm, value: &[u8], by: Instant) -> Result<Plaintext, StoreError> {
        let answer = self.call(key, "decrypt", by, |client| async move {
            let body = parameters(how, value).try_into()?;
            if how == Algorithm::AesKeyWrap {
                client.unwrap_key(key.azure().name(), key.azure().version(), body, None).await?.into_model()
            } else {
                client.decrypt(key.azure().name(), key.azure().version(), body, None).await?.into_model()
            }
        });
        // With this padding a wrong key may yield noise, and that may be empty.
        result_of(key, answer.await?, how == Algorithm::RsaPkcs1).map(Zeroizing::new)
    }

    async fn describe(&self, key: &Key, version: Version, by: Instant) -> Result<KeyInfo, StoreError> {
        self.get(key, version, by).await.map(|Attributes { key, expires, .. }| KeyInfo { key, expires })
    }

    fn error(&self, key: &Key, cause: Cause, detail: &str) -> StoreError {
        failure(key, cause, detail)
    }
}

fn parameters(how: Algorithm, value: &[u8]) -> KeyOperationParameters {
    let algorithm = match how {
        Algorithm::RsaOaep256 => EncryptionAlgorithm::RsaOaep256,
        Algorithm::RsaPkcs1 => EncryptionAlgorithm::Rsa1_5,
        Algorithm::AesKeyWrap => EncryptionAlgorithm::A256Kw,
    };
    KeyOperationParameters { algorithm: Some(algorithm), value: Some(value.to_vec()), ..Default::default() }
}

/// The algorithm for a key with these attributes, or what is wrong with it.
fn algorithm_for(attributes: &Attributes, now: Timestamp) -> Result<Algorithm, StoreError> {
    let Attributes { key, type_, operations, .. } = attributes;
    let refuse = |cause, detail: &str| Err(failure(key, cause, detail));
    let (algorithm, needed) = match type_.as_str() {
        "RSA" | "RSA-HSM" => (Algorithm::RsaOaep256, ["encrypt", "decrypt"]),
        "oct-HSM" if key.azure().vault.type_ == VaultType::ManagedHsm => {
            (Algorithm::AesKeyWrap, ["wrapKey", "unwrapKey"])
        }
        _ => return refuse(Cause::UnsupportedKeyType, &format!("its type is {type_}")),
    };
    if let Some(missing) = needed.iter().find(|name| !operations.iter().any(|listed| listed.eq_ignore_ascii_case(name)))
    {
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

/// Data wrapped by another version than the one on its label could never be read again.
fn result_of(key: &Key, answer: KeyOperationResult, may_be_empty: bool) -> Result<Vec<u8>, StoreError> {
    if answer.kid.and_then(|kid| kid.parse::<Key>().ok()).as_ref() != Some(key) {
        return Err(failure(key, Cause::BadAnswer, "the vault answered for another key"));
    }
    let value = Some(answer.result.unwrap_or_default()).filter(|value| may_be_empty || !value.is_empty());
    value.ok_or_else(|| failure(key, Cause::BadAnswer, "the answer holds no value"))
}

//! Calls to Key Vault and Managed HSM through Azure's SDK. Nothing here can create, change or delete a key.

mod certificate;
mod config;
mod credential;
mod dataplane;
mod error;
mod route;
mod spelling;
mod stack;
mod transport;
mod trial;
mod window;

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
use handover_runtime::{lock, process::register};
use jiff::Timestamp;
use prometheus::{IntCounterVec, Opts, Registry};
use tokio::time::{Instant, sleep_until, timeout_at};
use zeroize::Zeroizing;

pub use self::{
    config::{AzureConfig, Login},
    error::{Cause, VaultError},
    route::RouteArgs,
};
use self::{
    transport::{Http, Target},
    window::Window,
};
use crate::key::{Key, Vault, VaultType};

const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const LONGEST_BACKOFF: Duration = Duration::from_secs(16);

/// Key material in the clear, wiped when dropped.
pub type Plaintext = Zeroizing<Vec<u8>>;

/// How the vault encrypts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Algorithm {
    /// For RSA keys.
    RsaOaep256,
    /// For RSA keys under KMS v1 only.
    RsaPkcs1,
    /// For AES keys.
    AesKeyWrap,
}

impl Algorithm {
    /// Azure's name for it.
    pub fn name(self) -> &'static str {
        match self {
            Self::RsaOaep256 => "RSA-OAEP-256",
            Self::RsaPkcs1 => "RSA1_5",
            Self::AesKeyWrap => "A256KW",
        }
    }

    fn parameters(self, value: &[u8]) -> KeyOperationParameters {
        let algorithm = match self {
            Self::RsaOaep256 => EncryptionAlgorithm::RsaOaep256,
            Self::RsaPkcs1 => EncryptionAlgorithm::Rsa1_5,
            Self::AesKeyWrap => EncryptionAlgorithm::A256Kw,
        };
        KeyOperationParameters { algorithm: Some(algorithm), value: Some(value.to_vec()), ..Default::default() }
    }
}

/// What the vault says about one version of a key.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Attributes {
    /// The version that this describes.
    pub key: Key,
    /// Azure's name for its type, such as `RSA-HSM`.
    pub type_: String,
    /// The operations that it permits.
    pub operations: Vec<String>,
    /// Whether it is enabled.
    pub enabled: bool,
    /// When it starts to encrypt.
    pub not_before: Option<Timestamp>,
    /// When it stops encrypting.
    pub expires: Option<Timestamp>,
}

/// The vaults that this process may use. A key in any other is refused before a byte is sent.
pub struct Vaults {
    endpoints: Vec<Endpoint>,
    calls: IntCounterVec,
}

struct Endpoint {
    vault: Vault,
    client: KeyClient,
    /// Decryptions have their own, as they are what a starting apiserver floods us with.
    decrypting: Window,
    others: Window,
    /// A `Retry-After` binds every caller, not only the one that got it.
    quiet_until: Mutex<Instant>,
}

impl Vaults {
    /// Prepares clients for `allowed`, which sign in as the file `config` says. It makes no call.
    pub fn new(allowed: Vec<Vault>, config: &Path, route: &RouteArgs, registry: &Registry) -> anyhow::Result<Self> {
        let Vault { cloud, type_, .. } = *allowed.first().context("no vault is allowed")?;
        let scope = stack::scope().filter(|_| type_ == VaultType::KeyVault);
        let http = Http::new(route.proxy()?).context("cannot set up HTTPS")?;
        let credential = Arc::new(credential::Credential::new(config, cloud, scope, http.clone())?);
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
                decrypting: Window::new(),
                others: Window::new(),
                quiet_until: Mutex::new(Instant::now()),
            });
        }
        let calls = Opts::new("handover_kms_vault_requests_total", "Calls to the vault, each retry included.");
        let calls = register(registry, IntCounterVec::new(calls, &["operation", "result"]))?;
        Ok(Self { endpoints, calls })
    }

    /// Fails unless `key` is in an allowed vault.
    pub fn allow(&self, key: &Key) -> Result<(), VaultError> {
        self.endpoint(key).map(drop)
    }

    fn endpoint(&self, key: &Key) -> Result<&Endpoint, VaultError> {
        (self.endpoints.iter().find(|endpoint| endpoint.vault == key.vault))
            .ok_or_else(|| VaultError::new(key, Cause::VaultNotAllowed, "this plugin may not use that vault"))
    }

    /// Encrypts `value` with exactly this version of the key.
    pub async fn encrypt(&self, key: &Key, how: Algorithm, value: &[u8], by: Instant) -> Result<Vec<u8>, VaultError> {
        let answer = self.call(key, "encrypt", by, |client| async move {
            let (body, key_version) = (how.parameters(value).try_into()?, Some(key.version().to_owned()));
            if how == Algorithm::AesKeyWrap {
                let options = KeyClientWrapKeyOptions { key_version, ..Default::default() };
                client.wrap_key(key.name(), body, Some(options)).await?.into_model()
            } else {
                let options = KeyClientEncryptOptions { key_version, ..Default::default() };
                client.encrypt(key.name(), body, Some(options)).await?.into_model()
            }
        });
        result_of(key, answer.await?, false)
    }

    /// Decrypts `value`.
    pub async fn decrypt(&self, key: &Key, how: Algorithm, value: &[u8], by: Instant) -> Result<Plaintext, VaultError> {
        let answer = self.call(key, "decrypt", by, |client| async move {
            let body = how.parameters(value).try_into()?;
            if how == Algorithm::AesKeyWrap {
                client.unwrap_key(key.name(), key.version(), body, None).await?.into_model()
            } else {
                client.decrypt(key.name(), key.version(), body, None).await?.into_model()
            }
        });
        // With this padding a wrong key may yield noise, and that may be empty.
        result_of(key, answer.await?, how == Algorithm::RsaPkcs1).map(Zeroizing::new)
    }

    /// Describes this version of the key.
    pub async fn attributes(&self, key: &Key, by: Instant) -> Result<Attributes, VaultError> {
        self.get(key, Some(key.version()), by).await
    }

    /// Describes the newest version of the key.
    pub async fn newest(&self, key: &Key, by: Instant) -> Result<Attributes, VaultError> {
        self.get(key, None, by).await
    }

    async fn get(&self, key: &Key, version: Option<&str>, by: Instant) -> Result<Attributes, VaultError> {
        let answer = self.call(key, "get", by, |client| async move {
            let options = KeyClientGetKeyOptions { key_version: version.map(str::to_owned), ..Default::default() };
            client.get_key(key.name(), Some(options)).await?.into_model()
        });
        let answer = answer.await?;
        let (jwk, attributes) = (answer.key.unwrap_or_default(), answer.attributes.unwrap_or_default());
        let described = jwk.kid.and_then(|kid| kid.parse::<Key>().ok()).filter(|found| found.is_sibling(key));
        let time = |at: azure_core::time::OffsetDateTime| Timestamp::from_second(at.unix_timestamp()).ok();
        Ok(Attributes {
            key: described.ok_or_else(|| VaultError::new(key, Cause::BadAnswer, "the vault described another key"))?,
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
    ) -> Result<T, VaultError> {
        let endpoint = self.endpoint(key)?;
        let decrypts = operation == "decrypt";
        let window = if decrypts { &endpoint.decrypting } else { &endpoint.others };
        let mut backoff = FIRST_BACKOFF;
        loop {
            let tried = timeout_at(deadline, async {
                let turn = window.enter().await;
                let quiet_until = *lock(&endpoint.quiet_until);
                if quiet_until >= deadline {
                    return Err(VaultError::new(key, Cause::Throttled, "the vault asked for a pause"));
                }
                if quiet_until > Instant::now() {
                    sleep_until(quiet_until).await;
                }
                let result = attempt(&endpoint.client).await.map_err(|error| VaultError::from_sdk(key, &error));
                // Only a decryption carries stored data. A 400 for any other request says nothing of the key.
                let result = result.map_err(|error| if decrypts { error } else { error.of_our_own_request() });
                match result.as_ref().map_err(|error| error.cause) {
                    Ok(_) => turn.succeeded(),
                    Err(Cause::Throttled) => turn.throttled(),
                    Err(_) => {}
                }
                let label = result.as_ref().map_or_else(|error| error.cause.to_string(), |_| "Ok".to_owned());
                self.calls.with_label_values(&[operation, &label]).inc();
                result
            });
            let error = match tried.await {
                Ok(Ok(answer)) => return Ok(answer),
                Ok(Err(error)) => error,
                Err(_) => return Err(VaultError::new(key, Cause::Unreachable, "no answer within the deadline")),
            };
            let asked = error.retry_after.map(|pause| Instant::now() + pause.min(Duration::from_secs(60)));
            if let Some(until) = asked {
                *lock(&endpoint.quiet_until) = until;
            }
            let jittered = Instant::now() + backoff.mul_f64(0.5 + fastrand::f64() / 2.0);
            let again = jittered.max(*lock(&endpoint.quiet_until));
            if error.cause.is_definite() || error.cause == Cause::RequestNotUnderstood || again >= deadline {
                return Err(error);
            }
            sleep_until(again).await;
            backoff = (backoff * 2).min(LONGEST_BACKOFF);
        }
    }
}

/// Data wrapped by another version than the one on its label could never be read again.
fn result_of(key: &Key, answer: KeyOperationResult, may_be_empty: bool) -> Result<Vec<u8>, VaultError> {
    if answer.kid.and_then(|kid| kid.parse::<Key>().ok()).as_ref() != Some(key) {
        return Err(VaultError::new(key, Cause::BadAnswer, "the vault answered for another key"));
    }
    let value = Some(answer.result.unwrap_or_default()).filter(|value| may_be_empty || !value.is_empty());
    value.ok_or_else(|| VaultError::new(key, Cause::BadAnswer, "the answer holds no value"))
}

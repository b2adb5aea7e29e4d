//! The Secret that contains the key of the keyed digests. We make it when it is first needed.

use std::sync::atomic::{AtomicBool, Ordering};

use handover_runtime::{cache::Key, calls::is_refusal, lock};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{
    Api, Client, ResourceExt,
    api::{ObjectMeta, PostParams},
};
use tokio::sync::Mutex;
use tracing::info;

use super::ReadError;
use crate::{NAME, material::Digest, source::DigestKey};

const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
const MOST_FORMER_KEYS: usize = 4;

pub struct KeyStore {
    api: Api<Secret>,
    pub secret: Key,
    key: Mutex<Option<DigestKey>>,
    outdated: AtomicBool,
    /// Keys that were ours or another release's, the latest first.
    former: std::sync::Mutex<Vec<DigestKey>>,
}

impl KeyStore {
    /// `name` is in the client's default namespace, which in a pod is the pod's own.
    pub fn new(client: Client, name: &str) -> Self {
        let secret = Key::new(client.default_namespace(), name);
        let (key, outdated, former) = Default::default();
        Self { api: Api::default_namespaced(client), secret, key, outdated, former }
    }

    /// Says that the Secret has changed or gone.
    pub fn invalidate(&self) {
        self.outdated.store(true, Ordering::Relaxed);
    }

    pub async fn get(&self) -> Result<DigestKey, ReadError> {
        let mut cached = self.key.lock().await;
        if let Some(key) = cached.take_if(|_| self.outdated.swap(false, Ordering::Relaxed)) {
            self.remember(key);
        }
        if let Some(key) = &*cached {
            return Ok(key.clone());
        }
        let failed = |cause| ReadError::Key(self.secret.clone(), cause);
        let secret = match self.api.get_opt(&self.secret.name).await.map_err(failed)? {
            Some(secret) => secret,
            None => {
                info!(secret = %self.secret, "making a new key for the digests of values that could be guessed");
                self.api.create(&PostParams::default(), &self.new_secret()?).await.map_err(failed)?
            }
        };
        let key = DigestKey::from_secret(&secret).ok_or_else(|| ReadError::BadKey(self.secret.clone()))?;
        Ok(cached.insert(key).clone())
    }

    /// The key with this ID, if we have had it or it is still in `secret`.
    pub async fn former(&self, id: Digest, secret: Option<&Key>) -> Result<Option<DigestKey>, ReadError> {
        let known = lock(&self.former).iter().find(|key| key.id == id).cloned();
        let Some(secret) = secret.filter(|secret| known.is_none() && **secret != self.secret) else { return Ok(known) };
        let api = Api::<Secret>::namespaced(self.api.clone().into_client(), &secret.namespace);
        let found = match api.get_opt(&secret.name).await {
            Err(error) if is_refusal(&error) => None,
            found => found.map_err(|cause| ReadError::Key(secret.clone(), cause))?,
        };
        // Whoever can annotate a workload chooses that name, and must not get to test guesses at any Secret.
        let found = found.filter(|secret| secret.labels().get(MANAGED_BY).is_some_and(|manager| manager == NAME));
        let key = found.as_ref().and_then(DigestKey::from_secret).filter(|key| key.id == id);
        Ok(key.inspect(|key| self.remember(key.clone())))
    }

    fn remember(&self, key: DigestKey) {
        let mut former = lock(&self.former);
        former.retain(|known| known.id != key.id);
        former.insert(0, key);
        former.truncate(MOST_FORMER_KEYS);
    }

    fn new_secret(&self) -> Result<Secret, ReadError> {
        let mut bytes = vec![0; DigestKey::LENGTH];
        aws_lc_rs::rand::fill(&mut bytes).map_err(|_| ReadError::NoRandomness)?;
        let labels = [(MANAGED_BY.to_owned(), NAME.to_owned())];
        Ok(Secret {
            metadata: ObjectMeta {
                name: Some(self.secret.name.to_string()),
                labels: Some(labels.into()),
                ..ObjectMeta::default()
            },
            data: Some([(DigestKey::FIELD.to_owned(), ByteString(bytes))].into()),
            immutable: Some(true),
            ..Secret::default()
        })
    }
}

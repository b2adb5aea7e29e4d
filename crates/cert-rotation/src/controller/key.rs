//! The Secret that holds the key of the keyed digests. We make it when it is first needed.

use std::sync::atomic::{AtomicBool, Ordering};

use handover_common::cache::Key;
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{
    Api, Client,
    api::{ObjectMeta, PostParams},
};
use tokio::sync::Mutex;
use tracing::info;

use super::Error;
use crate::{NAME, source::DigestKey};

pub struct KeyStore {
    api: Api<Secret>,
    pub secret: Key,
    key: Mutex<Option<DigestKey>>,
    outdated: AtomicBool,
}

impl KeyStore {
    /// `name` is in the client's default namespace, which in a pod is the pod's own.
    pub fn new(client: Client, name: &str) -> Self {
        let secret = Key::new(client.default_namespace(), name);
        Self { api: Api::default_namespaced(client), secret, key: Mutex::default(), outdated: AtomicBool::new(false) }
    }

    /// Says that the Secret has changed or gone.
    pub fn invalidate(&self) {
        self.outdated.store(true, Ordering::Relaxed);
    }

    pub async fn get(&self) -> Result<DigestKey, Error> {
        let mut slot = self.key.lock().await;
        slot.take_if(|_| self.outdated.swap(false, Ordering::Relaxed));
        if let Some(key) = &*slot {
            return Ok(key.clone());
        }
        let failed = |cause| Error::Key(self.secret.clone(), cause);
        let secret = match self.api.get_opt(&self.secret.name).await.map_err(failed)? {
            Some(secret) => secret,
            None => {
                info!(secret = %self.secret, "making a new key for the digests of values that could be guessed");
                self.api.create(&PostParams::default(), &self.new_secret()?).await.map_err(failed)?
            }
        };
        let key = DigestKey::from_secret(&secret).ok_or_else(|| Error::BadKey(self.secret.clone()))?;
        Ok(slot.insert(key).clone())
    }

    fn new_secret(&self) -> Result<Secret, Error> {
        let mut bytes = vec![0; DigestKey::LENGTH];
        aws_lc_rs::rand::fill(&mut bytes).map_err(|_| Error::NoRandomness)?;
        let labels = [("app.kubernetes.io/managed-by".to_owned(), NAME.to_owned())];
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

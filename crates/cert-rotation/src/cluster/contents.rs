//! Reads each followed source once for each change, however many workloads follow it.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use handover_runtime::{cache::Key, clock, lock};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{Api, Client};

use super::ReadError;
use crate::source::{Content, DigestKey, Object, SourceId, SourceKind};

/// Reads a source from the apiserver. `None` if it does not exist.
pub async fn read(client: Client, namespace: &str, id: &SourceId) -> Result<Option<Object>, ReadError> {
    let name = &id.name;
    let object = match id.kind {
        SourceKind::Secret => Api::<Secret>::namespaced(client, namespace).get_opt(name).await.map(into_object),
        SourceKind::ConfigMap => Api::<ConfigMap>::namespaced(client, namespace).get_opt(name).await.map(into_object),
    };
    object.map_err(|cause| ReadError::Source(id.clone(), cause))
}

fn into_object(found: Option<impl Into<Object>>) -> Option<Object> {
    found.map(Into::into)
}

struct Reading {
    /// The resourceVersion that the watch showed when we read, and the one that we got, which may be later.
    versions: [Box<str>; 2],
    content: Arc<Content>,
}

/// Locked during a read, so that those who want the same source wait for it.
type SharedReading = Arc<tokio::sync::Mutex<Option<Reading>>>;

#[derive(Default)]
pub struct Contents(Mutex<BTreeMap<(SourceKind, Key), SharedReading>>);

/// What a reading must satisfy to be used again.
#[derive(Clone, Copy)]
pub struct Freshness<'a> {
    pub version: &'a str,
    pub key: Option<&'a DigestKey>,
    /// A roll is about to rest on it.
    pub recent: bool,
}

impl Contents {
    /// The content of a source that the watch has shown. `None` if it has gone since.
    pub async fn get(
        &self,
        client: Client,
        workload: &Key,
        id: &SourceId,
        freshness: Freshness<'_>,
    ) -> Result<Option<Arc<Content>>, ReadError> {
        let key = Key { namespace: workload.namespace.clone(), name: id.name.clone() };
        let cached = lock(&self.0).entry((id.kind, key)).or_default().clone();
        let mut cached = cached.lock().await;
        if let Some(reading) = cached.as_ref().filter(|reading| reading.satisfies(freshness)) {
            return Ok(Some(reading.content.clone()));
        }
        let object = read(client, &workload.namespace, id).await?;
        let Some(object) = object else { return Ok(None) };
        let before = cached.as_ref().map(|reading| &*reading.content);
        let mut content = Content::read(&object, freshness.key, before, clock::latest());
        let version = object.meta.resource_version.unwrap_or_default();
        if cached.as_ref().is_some_and(|reading| *reading.versions[1] == version) {
            // A reader without the key must not cost the others their digests.
            content.keyed = content.keyed.or(before.and_then(|before| before.keyed));
        }
        let versions = [freshness.version.into(), version.into()];
        Ok(Some(cached.insert(Reading { versions, content: Arc::new(content) }).content.clone()))
    }

    pub fn forget(&self, kind: SourceKind, key: Key) {
        lock(&self.0).remove(&(kind, key));
    }
}

impl Reading {
    fn satisfies(&self, freshness: Freshness<'_>) -> bool {
        self.versions.iter().any(|version| **version == *freshness.version)
            && freshness.key.is_none_or(|key| self.content.keyed.is_some_and(|keyed| keyed.key_id == key.id))
            && (!freshness.recent || self.content.is_recent(clock::now()))
    }
}

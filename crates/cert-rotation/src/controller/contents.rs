//! Reads each followed source once for each change, however many workloads follow it.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use handover_runtime::{cache::Key, clock, lock};
use jiff::SignedDuration;
use kube::Client;

use super::Error;
use crate::source::{Content, DigestKey, Object, SourceId, SourceKind};

/// A watch can fall silent without failing, so no roll rests on a reading older than this.
const TRUSTED_FOR: SignedDuration = SignedDuration::from_secs(30);

pub fn is_recent(content: &Content) -> bool {
    clock::now().duration_since(content.read_at) < TRUSTED_FOR
}

struct Reading {
    /// The resourceVersion that the watch showed when we read, and the one that we got, which may be later.
    versions: [Box<str>; 2],
    content: Arc<Content>,
}

/// Locked during a read, so that those who want the same source wait for it.
type Slot = Arc<tokio::sync::Mutex<Option<Reading>>>;

#[derive(Default)]
pub struct Contents(Mutex<BTreeMap<(SourceKind, Key), Slot>>);

/// What a reading must satisfy to be used again.
#[derive(Clone, Copy)]
pub struct Need<'a> {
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
        near: &Key,
        id: &SourceId,
        need: Need<'_>,
    ) -> Result<Option<Arc<Content>>, Error> {
        let key = Key { namespace: near.namespace.clone(), name: id.name.clone() };
        let slot = lock(&self.0).entry((id.kind, key)).or_default().clone();
        let mut slot = slot.lock().await;
        if let Some(reading) = slot.as_ref().filter(|reading| reading.satisfies(need)) {
            return Ok(Some(reading.content.clone()));
        }
        let object = Object::get(client, &near.namespace, id).await.map_err(|cause| Error::Read(id.clone(), cause))?;
        let Some(object) = object else { return Ok(None) };
        let before = slot.as_ref().map(|reading| &*reading.content);
        let mut content = Content::read(&object, need.key, before, clock::latest());
        let version = object.meta.resource_version.unwrap_or_default();
        if slot.as_ref().is_some_and(|reading| *reading.versions[1] == version) {
            // A reader without the key must not cost the others their digests.
            content.keyed = content.keyed.or(before.and_then(|before| before.keyed));
        }
        let versions = [need.version.into(), version.into()];
        Ok(Some(slot.insert(Reading { versions, content: Arc::new(content) }).content.clone()))
    }

    pub fn forget(&self, kind: SourceKind, key: Key) {
        lock(&self.0).remove(&(kind, key));
    }
}

impl Reading {
    fn satisfies(&self, need: Need<'_>) -> bool {
        self.versions.iter().any(|version| **version == *need.version)
            && need.key.is_none_or(|key| self.content.keyed.is_some_and(|keyed| keyed.key_id == key.id))
            && (!need.recent || is_recent(&self.content))
    }
}

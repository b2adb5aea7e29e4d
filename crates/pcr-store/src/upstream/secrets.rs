//! The Secrets of upstream's keys, which decide what it trusts.
//!
//! A right to list or watch Secrets would show all of them, so each is read by its name: when its key has changed, and
//! a few at a time in between.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use futures::StreamExt;
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, ResourceExt, api::DynamicObject};

use super::is_true;
use crate::api::KEY_LABEL;

const PARALLEL_READS: usize = 16;
/// How many are read again in one refresh, and as many of those that are awaited.
const PER_REFRESH: usize = 100;

/// The Secret that has a key's name.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct KeySecret {
    /// The key that upstream sends to Trustee for it, if any.
    pub public_key: Option<String>,
    /// Whether an AttestationKey owns it.
    pub is_owned: bool,
    /// Whether `import` has labelled it.
    pub is_labelled: bool,
}

impl From<Secret> for KeySecret {
    fn from(secret: Secret) -> Self {
        let is_owned = secret.owner_references().iter().any(|owner| owner.kind == "AttestationKey");
        let is_labelled = secret.labels().contains_key(KEY_LABEL);
        let data = secret.data.filter(|_| is_owned && secret.metadata.deletion_timestamp.is_none());
        let public_key = data.and_then(|mut data| String::from_utf8(data.remove("public_key")?.0).ok());
        Self { public_key, is_owned, is_labelled }
    }
}

/// What was last read of the Secrets in one namespace.
#[derive(Default)]
pub struct KeySecrets {
    by_name: BTreeMap<String, CachedSecret>,
    /// None while reads fail, which is left to the retries of a reconcile.
    last_refresh: Option<Instant>,
}

struct CachedSecret {
    secret: Option<KeySecret>,
    at: Instant,
    /// The resourceVersion of its key then.
    key_version: Option<String>,
    /// Upstream makes the Secret only after it has approved the key.
    is_approved: bool,
}

impl KeySecrets {
    /// Reads those of the `keys` that have changed, and forgets those of any other key.
    pub(super) async fn update(&mut self, api: &Api<Secret>, keys: &[&DynamicObject]) -> kube::Result<()> {
        let (mut earlier, last_refresh) = (std::mem::take(&mut self.by_name), self.last_refresh.take());
        let mut changed = Vec::new();
        for key in keys {
            match earlier.remove_entry(&key.name_any()) {
                Some((name, read)) if read.key_version == key.metadata.resource_version => {
                    self.by_name.insert(name, read);
                }
                _ => changed.push(key),
            }
        }
        let mut reads =
            read_all(api, changed.iter().map(|key| key.name_any()).collect()).zip(futures::stream::iter(changed));
        while let Some(((name, secret), key)) = reads.next().await {
            let (key_version, is_approved) = (key.resource_version(), is_true(key, "Approved"));
            self.by_name.insert(name, CachedSecret { secret: secret?, at: Instant::now(), key_version, is_approved });
        }
        self.last_refresh = last_refresh.or(Some(Instant::now()));
        Ok(())
    }

    pub(super) fn get(&self, name: &str) -> Option<&KeySecret> {
        self.by_name.get(name)?.secret.as_ref()
    }

    /// Reads those again that are awaited, and the oldest of those over `age`, unless the last refresh was within
    /// `pause`. Returns whether one has changed, or could not be read.
    pub async fn refresh(&mut self, api: &Api<Secret>, pause: Duration, age: Duration) -> bool {
        if self.last_refresh.is_none_or(|last| last.elapsed() < pause) {
            return false;
        }
        self.last_refresh = Some(Instant::now());
        let mut all = Vec::from_iter(&self.by_name);
        all.sort_by_key(|(_, read)| read.at);
        let (awaited, mut others): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|(_, read)| read.is_approved && read.secret.is_none());
        others.retain(|(_, read)| read.at.elapsed() >= age);
        let due = awaited.into_iter().take(PER_REFRESH).chain(others.into_iter().take(PER_REFRESH));
        let (mut reads, mut has_changed) = (read_all(api, due.map(|(name, _)| name.clone()).collect()), false);
        while let Some((name, secret)) = reads.next().await {
            let (Ok(secret), Some(read)) = (secret, self.by_name.get_mut(&name)) else {
                self.by_name.remove(&name);
                return true;
            };
            has_changed |= read.secret != secret;
            (read.secret, read.at) = (secret, Instant::now());
        }
        has_changed
    }
}

fn read_all(
    api: &Api<Secret>,
    names: Vec<String>,
) -> impl futures::Stream<Item = (String, kube::Result<Option<KeySecret>>)> {
    let read = move |name: String| async move {
        let secret = api.get_opt(&name).await;
        (name, secret.map(|secret| secret.map(KeySecret::from)))
    };
    futures::stream::iter(names).map(read).buffered(PARALLEL_READS)
}

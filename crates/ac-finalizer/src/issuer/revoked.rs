//! The latest revocations, by which we know a Secret that comes back with a dead credential.
//!
//! A create has no precondition, so a leader that froze can publish after its successor has revoked. That no resource
//! claims a Secret proves nothing, since a restore may bring the resource later. Our own revocation does.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::{Arc, Mutex},
};

use handover_runtime::{cache::Key, lock};

use crate::api::Intent;

const REMEMBERED: usize = 1024;

struct RevokedCredential {
    resource: Key,
    secret: Key,
    id: String,
}

#[derive(Default)]
pub struct Revoked(Mutex<VecDeque<RevokedCredential>>);

impl Revoked {
    pub fn note(&self, resource: &Key, origin: &Intent, id: &str) {
        let entry = RevokedCredential {
            resource: resource.clone(),
            secret: resource.sibling(&origin.secret_name),
            id: id.into(),
        };
        let mut entries = lock(&self.0);
        entries.push_front(entry);
        entries.truncate(REMEMBERED);
    }

    /// By the name of their Secret, the IDs of this resource's.
    pub fn by_secret(&self, resource: &Key) -> BTreeMap<Arc<str>, Vec<String>> {
        let mut found = BTreeMap::<_, Vec<_>>::new();
        for entry in lock(&self.0).iter().filter(|entry| entry.resource == *resource) {
            found.entry(entry.secret.name.clone()).or_default().push(entry.id.clone());
        }
        found
    }

    /// The resources that had a credential for this Secret.
    pub fn owners_of(&self, secret: &Key) -> BTreeSet<Key> {
        lock(&self.0).iter().filter(|entry| entry.secret == *secret).map(|entry| entry.resource.clone()).collect()
    }
}

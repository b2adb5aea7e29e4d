//! The latest revocations, by which we know a Secret that comes back with a dead credential.
//!
//! A create has no precondition, so a leader that froze can publish after its successor has revoked. That no resource
//! claims a Secret proves nothing, since a restore may bring the resource later. Our own revocation does.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Mutex,
};

use handover_runtime::{cache::Key, lock};
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client};
use tracing::info;

use super::{
    error::Result,
    target::{self, Stamp},
};
use crate::{api::Intent, cluster::Index};

const REMEMBERED: usize = 1024;

#[derive(Clone)]
struct Entry {
    resource: Key,
    secret: Key,
    id: String,
}

#[derive(Default)]
pub struct Revoked(Mutex<VecDeque<Entry>>);

impl Revoked {
    pub fn note(&self, resource: &Key, origin: &Intent, id: &str) {
        let entry = Entry { resource: resource.clone(), secret: resource.sibling(&origin.secret_name), id: id.into() };
        let mut entries = lock(&self.0);
        entries.push_front(entry);
        entries.truncate(REMEMBERED);
    }

    /// The resources that had a credential for this Secret.
    pub fn owners_of(&self, secret: &Key) -> BTreeSet<Key> {
        lock(&self.0).iter().filter(|entry| entry.secret == *secret).map(|entry| entry.resource.clone()).collect()
    }

    /// Deletes each Secret that has nothing but a revoked credential of this resource's, unless its name is `claimed`.
    pub async fn withdraw(
        &self,
        client: &Client,
        index: &Index,
        resource: &Key,
        claimed: &BTreeSet<&str>,
    ) -> Result<()> {
        let is_unclaimed = |entry: &&Entry| entry.resource == *resource && !claimed.contains(&*entry.secret.name);
        let entries: Vec<Entry> = lock(&self.0).iter().filter(is_unclaimed).cloned().collect();
        let api = Api::<Secret>::namespaced(client.clone(), &resource.namespace);
        for seen in index.secrets(&resource.namespace).iter().filter(|seen| seen.is_issued() && seen.deleted.is_none())
        {
            let ids: Vec<&String> =
                entries.iter().filter(|entry| *entry.secret.name == *seen.name).map(|entry| &entry.id).collect();
            if !ids.is_empty()
                && let Some(secret) = api.get_opt(&seen.name).await?
                && let Some(stamp) = Stamp::of(&secret).filter(|stamp| *stamp.owner == *resource.name)
                && ids.contains(&&stamp.id)
                && stamp.is_all_ours(&secret)
            {
                target::withdraw(&api, secret).await?;
                info!(secret = &*seen.name, "deleted a Secret that came back with a revoked credential");
            }
        }
        Ok(())
    }
}

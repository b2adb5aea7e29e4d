//! What the guard knows of one namespace, from the caches or from live reads.

pub mod expiry;
pub mod poll;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kube::Client;

use crate::{
    api::{CredentialGuard, GuardReason},
    cluster::{Failure, Index, Known, Listing, Lookup, NamespaceView, SecretInfo, live},
};

#[derive(Debug, Clone)]
pub struct Snapshot {
    /// With the profiles that the guard needs, and with whichever kinds of workload could be read.
    pub view: NamespaceView,
    pub guards: Vec<Arc<CredentialGuard>>,
    /// Whether a guard with holds has gone, and so has the CRD of guards. Only a live read tells.
    pub guards_undefined: bool,
    /// A guard went only a moment ago, so another may be about to take its place.
    pub awaits_successor: bool,
    /// The answers to an earlier plan's lookups.
    pub listings: BTreeMap<Lookup, Known<Listing>>,
}

impl Snapshot {
    fn new(view: NamespaceView, guards: Vec<Arc<CredentialGuard>>) -> Self {
        Self { view, guards, guards_undefined: false, awaits_successor: false, listings: BTreeMap::new() }
    }

    /// The namespace as the caches have it, with these guards.
    pub fn cached(index: &Index, namespace: &str, guards: Vec<Arc<CredentialGuard>>) -> Self {
        let secrets = index.secrets(namespace);
        let profiles = index.consumers(namespace, wanted_profiles(&guards, &secrets));
        let workloads = index.workloads(namespace);
        // A pod whose Job is about to be listed would get a hold of its own, only to lose it.
        let loading = workloads.failures().find(|failure| failure.reason == GuardReason::Loading).cloned();
        let workloads = loading.map_or(Ok(workloads), Err);
        Self::new(NamespaceView { terminating: false, secrets, workloads, profiles }, guards)
    }

    /// Reads the namespace. Its `secrets` may come from a cache, since each write to one names the version seen.
    pub async fn live(client: &Client, namespace: &str, secrets: Vec<Arc<SecretInfo>>) -> kube::Result<Self> {
        let guards = live::guards(client, namespace).await?;
        // What makes pods is read before the pods, and the namespace after the guards that its deletion takes away.
        let profiles = live::consumers(client, namespace, wanted_profiles(&guards, &secrets)).await;
        let workloads = Ok(live::workloads(client, namespace).await);
        let terminating = live::is_terminating(client, namespace).await?;
        let mut wanted_by = secrets.iter().flat_map(|secret| secret.holds()).filter_map(|hold| hold.guard.as_ref());
        let is_guard_gone = wanted_by.any(|name| guards.iter().all(|guard| guard.metadata.name.as_ref() != Some(name)))
            || (guards.is_empty() && secrets.iter().any(|secret| secret.is_marked() && secret.holds().is_empty()));
        let guards_undefined = is_guard_gone && live::is_being_removed::<CredentialGuard>(client).await?;
        Ok(Self { guards_undefined, ..Self::new(NamespaceView { terminating, secrets, workloads, profiles }, guards) })
    }

    /// Why each thing that could not be read was not.
    pub fn failures(&self) -> impl Iterator<Item = &Failure> {
        self.view.failures().chain(self.listings.values().filter_map(|listing| listing.as_ref().err()))
    }
}

/// Which profiles the guard needs in a namespace. An issued Secret is guarded through all of them.
fn wanted_profiles<'a>(
    guards: &'a [Arc<CredentialGuard>],
    secrets: &'a [Arc<SecretInfo>],
) -> impl Fn(&str) -> bool + 'a {
    let all = secrets.iter().any(|secret| secret.is_issued());
    let held = secrets.iter().flat_map(|secret| secret.holds()).filter_map(|hold| hold.profile());
    let listed = guards.iter().flat_map(|guard| &guard.spec.profiles).map(String::as_str);
    let names: BTreeSet<&str> = listed.chain(held).collect();
    move |name| all || names.contains(name)
}

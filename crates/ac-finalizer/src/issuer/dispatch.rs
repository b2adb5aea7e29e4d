//! Routes changes in the cluster to the resources that they concern, and keeps what one reconcile leaves for the next.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use handover_common::{conditions, hash::sha256_fields};
use handover_runtime::{
    CLAIM,
    cache::{Cache, Change, Key, Update},
    clock, lock,
    process::Queue,
};
use kube::ResourceExt;
use serde_json::json;

use super::{cached::LastSeen, rate_limit::RateLimiter, revoked::Revoked};
use crate::{
    api::{ApplicationCredential, Basis, CONSUMERS_CURRENT, RENEW_ANNOTATION, RefusedLogin},
    cluster::Trigger,
    metrics::CredentialGauges,
};

/// Lets a burst of changes to pods end in one reconcile.
pub const DEBOUNCE: Duration = Duration::from_millis(250);

/// What decides whether a change concerns a resource.
#[derive(PartialEq)]
struct Interest {
    version: [u8; 32],
    login: String,
    secrets: BTreeSet<String>,
    waits_for_consumers: bool,
    refused_logins: Vec<RefusedLogin>,
    gauges: CredentialGauges,
}

impl Interest {
    fn of(resource: ApplicationCredential) -> Option<Self> {
        let version = version(&resource);
        let (spec, status) = (resource.spec, resource.status.unwrap_or_default());
        let of_ledger =
            status.ledger().flat_map(|origin| [origin.secret_name.clone(), origin.auth_secret_ref.name.clone()]);
        let is_behind =
            conditions::find(&status.conditions, CONSUMERS_CURRENT).is_some_and(|found| found.status != "True");
        Some(Self {
            version,
            login: spec.auth_secret_ref.name.clone(),
            secrets: of_ledger.chain([spec.target.name, spec.auth_secret_ref.name]).collect(),
            waits_for_consumers: is_behind
                || !status.previous.is_empty()
                || resource.metadata.deletion_timestamp.is_some(),
            gauges: CredentialGauges::of(&status),
            refused_logins: status.refused_logins,
        })
    }
}

/// A digest of what asks for a reconcile at once: an edit, a request, a claim, or a ledger that was written by another.
pub fn version(resource: &ApplicationCredential) -> [u8; 32] {
    let ledger = Vec::from_iter(resource.status.iter().flat_map(|status| status.ledger()));
    let annotations = [RENEW_ANNOTATION, CLAIM].map(|key| resource.annotations().get(key));
    sha256_fields([json!([resource.uid(), resource.metadata.generation, annotations, ledger]).to_string()])
}

/// What this process knows of a resource. Losing it costs only requests.
#[derive(Default)]
pub struct ResourceMemory {
    pub rate_limiter: RateLimiter,
    pub last_seen: Arc<LastSeen>,
    /// When its current credential last logged in.
    pub tested: Option<Instant>,
    /// Its UID, and that of its Namespace.
    pub namespace_uid: Option<(Option<String>, String)>,
    /// A Keystone user for whose next credential another resource needs room.
    pub user_at_limit: Option<String>,
}

#[derive(Default)]
pub struct Dispatcher {
    pub(super) queue: Queue<Key>,
    pub(super) revoked: Revoked,
    interests: Mutex<Cache<Interest>>,
    memories: Mutex<BTreeMap<Key, ResourceMemory>>,
    /// The copies that resources wait for.
    copies: Mutex<BTreeMap<Key, BTreeSet<Key>>>,
}

impl Dispatcher {
    pub fn trigger(&self, trigger: &Trigger) {
        let (interests, copies) = (lock(&self.interests), lock(&self.copies));
        match trigger {
            Trigger::Namespace(namespace) => {
                let here = interests.in_namespace(namespace).filter(|(_, interest)| interest.waits_for_consumers);
                let elsewhere = copies.iter().filter(|(_, of)| of.iter().any(|copy| copy.namespace == **namespace));
                for key in here.map(|(key, _)| key).chain(elsewhere.map(|(key, _)| key)) {
                    self.queue.add_after(key.clone(), DEBOUNCE);
                }
            }
            Trigger::Secret(secret, info) => {
                let concerned =
                    interests.in_namespace(&secret.namespace).filter(|(_, of)| of.secrets.contains(&*secret.name));
                let copied = copies.iter().filter(|(_, of)| of.contains(secret)).map(|(key, _)| key);
                // A hold also names a resource that is gone, whose login must then be released.
                let logins = info.iter().flat_map(|info| info.holds()).filter(|hold| hold.basis == Basis::Login);
                let named =
                    logins.map(|hold| &*hold.holder.name).chain(info.and_then(|info| info.staged_for.as_deref()));
                let former = info.filter(|info| info.is_issued()).map(|_| self.revoked.owners_of(secret));
                let keys = concerned.map(|(key, _)| key).chain(copied).cloned();
                for key in keys.chain(named.map(|name| secret.sibling(name))).chain(former.unwrap_or_default()) {
                    self.remember(&key, |memory| memory.rate_limiter.has_secret_event = true);
                    self.queue.add_after(key, DEBOUNCE);
                }
            }
        }
    }

    pub(super) fn absorb(&self, update: Update<ApplicationCredential>) {
        let mut interests = lock(&self.interests);
        for Change { key, old } in interests.absorb(update, Interest::of) {
            // The gauges follow from our own writes, and ask for no reconcile.
            if old.zip(interests.get(&key)).is_none_or(|(old, new)| Interest { gauges: new.gauges, ..old } != *new) {
                self.queue.add(key);
            }
        }
    }

    /// The resource's version and the name of its login, unless the watch shows that it is gone.
    pub(super) fn seen(&self, key: &Key) -> Option<([u8; 32], String)> {
        lock(&self.interests).get(key).map(|interest| (interest.version, interest.login.clone()))
    }

    /// What the watch last showed of the resource.
    pub(super) fn gauges(&self, key: &Key) -> Option<CredentialGauges> {
        lock(&self.interests).get(key).map(|interest| interest.gauges)
    }

    /// Each refusal that a status notes, with its namespace.
    pub(super) fn refused_logins(&self) -> Vec<(Arc<str>, RefusedLogin)> {
        let mut all = Vec::new();
        for (key, interest) in lock(&self.interests).iter() {
            all.extend(interest.refused_logins.iter().map(|noted| (key.namespace.clone(), noted.clone())));
        }
        all.dedup();
        all
    }

    pub(super) fn remember<T>(&self, key: &Key, with: impl FnOnce(&mut ResourceMemory) -> T) -> T {
        with(lock(&self.memories).entry(key.clone()).or_default())
    }

    pub(super) fn watch(&self, key: &Key, last_seen: LastSeen) {
        let copies: BTreeSet<Key> = last_seen.locations.values().map(|location| location.secret.clone()).collect();
        if copies.is_empty() {
            lock(&self.copies).remove(key);
        } else if lock(&self.copies).insert(key.clone(), copies.clone()) != Some(copies) {
            // Changes there did not yet concern this resource while the reconcile ran.
            self.queue.add_after(key.clone(), DEBOUNCE);
        }
        self.remember(key, |memory| memory.last_seen = Arc::new(last_seen));
    }

    pub(super) fn forget(&self, key: &Key) {
        lock(&self.copies).remove(key);
        lock(&self.memories).remove(key);
    }

    /// Keystone's limit is the user's, and only its owner may delete a credential. So the others are asked to.
    pub(super) fn ask_for_room(&self, asker: &Key, user_id: &str) {
        for (key, memory) in lock(&self.memories).iter_mut().filter(|(key, _)| *key != asker) {
            if memory.last_seen.status.published().any(|old| old.wastes_quota_of(user_id, clock::now())) {
                (memory.user_at_limit, memory.rate_limiter.has_secret_event) = (Some(user_id.to_owned()), true);
                self.queue.add(key.clone());
            }
        }
    }
}

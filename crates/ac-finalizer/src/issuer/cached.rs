//! What the watches say of a resource's consumers. That is reported and starts work, and justifies no revocation.

use std::{collections::BTreeMap, sync::Arc};

use handover_common::hash::sha256_fields;

use super::{copies::Location, plan, rate_limit::UsageDigest, usage::Usage};
use crate::{
    api::{ApplicationCredentialStatus, Credential},
    cluster::{Index, NamespaceView},
};

/// A resource as its last reconcile left it.
#[derive(Default)]
pub struct LastSeen {
    pub status: ApplicationCredentialStatus,
    pub is_deleting: bool,
    /// By the ID of a credential, the copy that it was last seen to wait for.
    pub locations: BTreeMap<String, Location>,
}

/// Reads each namespace once, so that all that follows rests on the same view.
pub struct CachedViews<'a> {
    index: &'a Index,
    home: Arc<str>,
    taken: BTreeMap<Arc<str>, Arc<NamespaceView>>,
}

impl<'a> CachedViews<'a> {
    pub fn new(index: &'a Index, home: &Arc<str>) -> Self {
        Self { index, home: home.clone(), taken: BTreeMap::new() }
    }

    pub fn of(&mut self, namespace: &Arc<str>) -> Arc<NamespaceView> {
        self.taken.entry(namespace.clone()).or_insert_with(|| Arc::new(self.index.view(namespace))).clone()
    }

    pub fn home(&mut self) -> Arc<NamespaceView> {
        self.of(&self.home.clone())
    }

    /// Who may have a credential, here or through a copy.
    pub fn usage(&mut self, credential: &Credential, location: Option<&Location>) -> Usage {
        let home = self.home();
        let mut usage = Usage::of(credential, home.secret(&credential.origin.secret_name).map(AsRef::as_ref), &home);
        if let Some(location) = location {
            let there = self.of(&location.secret.namespace);
            usage.add(location.usage(there.secret(&location.secret.name).map(AsRef::as_ref), &there));
        }
        usage
    }

    /// What may still have the content that the Secret had before the current credential.
    pub fn behind(&mut self, status: &ApplicationCredentialStatus) -> Option<String> {
        let current = status.current.as_ref()?;
        let (name, cutoff) = (&current.origin.secret_name, current.replaced_content.as_ref()?);
        Usage { users: Usage::at(name, Some(cutoff), None, &self.home()).users, ..Usage::default() }.describe()
    }

    pub fn digest(&mut self, last_seen: &LastSeen) -> UsageDigest {
        let (mut digest, behind) = (UsageDigest::default(), self.behind(&last_seen.status));
        digest.is_behind = behind.is_some();
        let mut details = vec![behind.unwrap_or_default()];
        for credential in last_seen.status.to_revoke(last_seen.is_deleting) {
            let usage = self.usage(credential, last_seen.locations.get(&credential.id));
            let described = usage.describe();
            digest.unused.extend((!usage.has_users()).then(|| (credential.id.clone(), described.is_some())));
            details.push(described.unwrap_or_default());
        }
        details.extend(plan::restarts_due(&last_seen.status, &self.home()).keys().map(ToString::to_string));
        UsageDigest { detail: sha256_fields(details), ..digest }
    }
}

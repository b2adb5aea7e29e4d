//! What the watches say of a resource's consumers. That is reported and starts work, and justifies no revocation.

use std::{collections::BTreeMap, sync::Arc};

use handover_common::hash::sha256_fields;

use super::{copies::Place, pace::Outlook, plan, restart, usage::Usage};
use crate::{
    api::{ApplicationCredentialStatus, Credential},
    cluster::{Index, Snapshot},
};

/// A resource as its last pass left it.
#[derive(Default)]
pub struct Watched {
    pub status: ApplicationCredentialStatus,
    pub is_deleting: bool,
    /// By the ID of a credential, the copy that it was last seen to wait for.
    pub places: BTreeMap<String, Place>,
}

/// Looks at each namespace once, so that all that follows rests on the same view.
pub struct Caches<'a> {
    index: &'a Index,
    home: Arc<str>,
    taken: BTreeMap<Arc<str>, Arc<Snapshot>>,
}

impl<'a> Caches<'a> {
    pub fn new(index: &'a Index, home: &Arc<str>) -> Self {
        Self { index, home: home.clone(), taken: BTreeMap::new() }
    }

    pub fn of(&mut self, namespace: &Arc<str>) -> Arc<Snapshot> {
        self.taken.entry(namespace.clone()).or_insert_with(|| Arc::new(self.index.snapshot(namespace))).clone()
    }

    pub fn home(&mut self) -> Arc<Snapshot> {
        self.of(&self.home.clone())
    }

    /// Who may have a credential, here or through a copy.
    pub fn usage(&mut self, credential: &Credential, place: Option<&Place>) -> Usage {
        let home = self.home();
        let mut usage = Usage::of(credential, home.secret(&credential.origin.secret_name).map(AsRef::as_ref), &home);
        if let Some(place) = place {
            usage.add(self.usage_of_copy(place));
        }
        usage
    }

    pub fn usage_of_copy(&mut self, place: &Place) -> Usage {
        let there = self.of(&place.secret.namespace);
        place.usage(there.secret(&place.secret.name).map(AsRef::as_ref), &there)
    }

    /// What may still have the content that the Secret had before the current credential.
    pub fn behind(&mut self, status: &ApplicationCredentialStatus) -> Option<String> {
        let current = status.current.as_ref()?;
        let (name, cutoff) = (&current.origin.secret_name, current.replaced_content.as_ref()?);
        Usage { users: Usage::at(name, Some(cutoff), None, &self.home()).users, ..Usage::default() }.describe()
    }

    pub fn outlook(&mut self, watched: &Watched) -> Outlook {
        let (mut outlook, behind) = (Outlook::default(), self.behind(&watched.status));
        outlook.is_behind = behind.is_some();
        let mut details = vec![behind.unwrap_or_default()];
        for credential in plan::retiring(&watched.status, watched.is_deleting) {
            let usage = self.usage(credential, watched.places.get(&credential.id));
            let described = usage.describe();
            outlook.unused.extend((!usage.has_users()).then(|| (credential.id.clone(), described.is_some())));
            details.push(described.unwrap_or_default());
        }
        details.extend(restart::due(&watched.status, &self.home()).keys().map(ToString::to_string));
        Outlook { detail: sha256_fields(details), ..outlook }
    }
}

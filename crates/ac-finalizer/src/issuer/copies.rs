//! Whether a copy of an issued Secret has or had a credential, and who may have read it there. No I/O.

use std::collections::BTreeSet;

use handover_runtime::cache::Key;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::usage::Usage;
use crate::{
    api::{ApplicationCredentialStatus, Credential, Cutoff},
    cluster::{NamespaceView, SecretInfo},
    keystone::Owner,
};

/// Something other than a resource's own Secrets that tells of its credentials.
#[derive(Debug, Clone)]
pub enum FoundCopy {
    /// A Secret that has one of them now, or another of the same series.
    Secret { key: Key, id: String, series: String, written: Timestamp },
    /// Another resource that has some in its ledger, as after a restore. It knows when it overwrote them.
    Ledger { key: Key, credentials: Vec<Credential> },
}

/// Where to read a copy again.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum CopySource {
    Secret(Key),
    Ledger(Key),
}

/// A Secret from which one credential can have been read.
#[derive(Debug, Clone)]
pub struct Location {
    pub source: CopySource,
    pub secret: Key,
    overwritten: Option<Cutoff>,
}

impl FoundCopy {
    /// A Secret that has the credential `id`. `stamped` is the [`series_of`] the credential that its annotation names.
    pub fn of_secret(
        key: Key,
        id: String,
        stamped: Option<&str>,
        written: Timestamp,
        ledger: &ApplicationCredentialStatus,
    ) -> Option<Self> {
        let listed = ledger.published().find(|entry| entry.id == id).map(|entry| series(&entry.origin.name));
        Some(Self::Secret { key, series: listed.or(stamped)?.to_owned(), id, written })
    }

    /// Another resource, with this status.
    pub fn of_ledger(
        key: Key,
        status: &ApplicationCredentialStatus,
        ledger: &ApplicationCredentialStatus,
    ) -> Option<Self> {
        let shared = status.published().filter(|theirs| ledger.published().any(|ours| ours.id == theirs.id));
        let credentials: Vec<Credential> = shared.cloned().collect();
        (!credentials.is_empty()).then_some(Self::Ledger { key, credentials })
    }

    pub fn key(&self) -> &Key {
        let (Self::Secret { key, .. } | Self::Ledger { key, .. }) = self;
        key
    }

    pub fn location(&self, credential: &Credential, ledger: &ApplicationCredentialStatus) -> Option<Location> {
        match self {
            Self::Ledger { key, credentials } => {
                let entry = credentials.iter().find(|entry| entry.id == credential.id)?;
                let (secret, overwritten) = (key.sibling(&entry.origin.secret_name), entry.overwritten.clone());
                Some(Location { source: CopySource::Ledger(key.clone()), secret, overwritten })
            }
            Self::Secret { series: of, .. } if of != series(&credential.origin.name) => None,
            Self::Secret { key, id, written, .. } => {
                // A copy that is kept in step had this credential before its present one, unless it never got that far.
                let mut earlier = ledger.published().take_while(|entry| entry.id != credential.id);
                let is_older = earlier.any(|entry| entry.id == *id) || ledger.published().all(|entry| entry.id != *id);
                if is_older && *written < credential.issued_at.0 {
                    return None;
                }
                let overwritten = (*id != credential.id).then(|| cutoff(*written));
                Some(Location { source: CopySource::Secret(key.clone()), secret: key.clone(), overwritten })
            }
        }
    }
}

impl Location {
    /// `view` is of the copy's namespace. Nothing that is found there outlasts the credential.
    pub fn usage(&self, secret: Option<&SecretInfo>, view: &NamespaceView) -> Usage {
        let at = |cutoff: Option<&Cutoff>| Usage::at(&self.secret.name, cutoff, secret, view);
        let mut usage = at(self.overwritten.as_ref());
        // Nobody noted which pods of that very second came first.
        if let (CopySource::Secret(_), Some(Cutoff { time: Time(time), .. })) = (&self.source, &self.overwritten) {
            let later = cutoff(time.saturating_add(SignedDuration::from_secs(1)).unwrap_or(*time));
            usage.doubts.extend(at(Some(&later)).users.difference(&usage.users).cloned());
        }
        let tell = |all: BTreeSet<String>| all.iter().map(|why| format!("the copy {}: {why}", self.secret)).collect();
        Usage { users_of_copies: tell(usage.users), doubts: tell(usage.doubts), ..Usage::default() }
    }
}

/// What the names of one resource's credentials have in common.
fn series(name: &str) -> &str {
    name.rsplit_once('.').map_or(name, |(series, _)| series)
}

/// The series in the ledger that a credential is of. A name can be guessed, so it counts only for an inherited series,
/// whose later credentials the ledger cannot list.
pub fn series_of<'a>(id: &str, name: &str, owner: &Owner, ledger: &'a ApplicationCredentialStatus) -> Option<&'a str> {
    let is_of_series = |entry: &&Credential| {
        entry.id == id || (!owner.has_issued(&entry.origin) && series(&entry.origin.name) == series(name))
    };
    ledger.published().find(is_of_series).map(|entry| series(&entry.origin.name))
}

fn cutoff(time: Timestamp) -> Cutoff {
    Cutoff { time: Time(time), tied_pods: Vec::new() }
}

/// A namespace that cannot be read may have a copy in use.
pub fn unreadable(namespace: &str, why: &str) -> Usage {
    let doubt = format!(
        "namespace {namespace} may have a copy and cannot be read, so this waits for the expiry, or until that \
         namespace is readable, deleted or taken out of --namespaces: {why}"
    );
    Usage { doubts: [doubt].into(), ..Usage::default() }
}

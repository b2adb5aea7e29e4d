//! Who may have each credential that is to be revoked, as far as has been read.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    api::Credential,
    cluster::NamespaceView,
    issuer::{copies::FoundCopy, usage::Usage},
};

/// The live reads that a revocation needs, in their order: the cheapest comes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum UsageSource {
    /// The other namespaces whose watches fail, and which may therefore hide a copy.
    Unwatched,
    /// The pods, workloads and consumers of the resource's namespace.
    Home,
    /// The search for copies in every namespace.
    CopySearch,
    /// The users of the copy with this index.
    Copy(usize),
}

#[derive(Default)]
pub struct Evidence {
    /// By ID. It is from the caches, until the first live read replaces that of each candidate.
    pub usage: BTreeMap<String, Usage>,
    /// The credentials that every live read so far was made for. `None` before the first.
    pub candidates: Option<Vec<Credential>>,
    /// The IDs of those that the first was made for.
    pub attempted: Vec<String>,
    last: Option<UsageSource>,
    /// Sorted by namespace.
    pub copies: Vec<FoundCopy>,
    /// The live read of the resource's namespace, and that of the last copy's.
    pub home: Option<Arc<NamespaceView>>,
    pub elsewhere: Option<(Arc<str>, Arc<NamespaceView>)>,
}

impl Evidence {
    pub fn from_caches(usage: BTreeMap<String, Usage>) -> Self {
        Self { usage, ..Self::default() }
    }

    /// What has yet to be read, if anything.
    pub fn missing(&self) -> Option<UsageSource> {
        let copy = |index| (index < self.copies.len()).then_some(UsageSource::Copy(index));
        match self.last {
            None => Some(UsageSource::Unwatched),
            Some(UsageSource::Unwatched) => Some(UsageSource::Home),
            Some(UsageSource::Home) => Some(UsageSource::CopySearch),
            Some(UsageSource::CopySearch) => copy(0),
            Some(UsageSource::Copy(index)) => copy(index + 1),
        }
    }

    /// Adds what a source has shown of each candidate.
    pub fn add(&mut self, source: UsageSource, candidates: Vec<Credential>, mut of: impl FnMut(&Credential) -> Usage) {
        for credential in &candidates {
            let usage = self.usage.entry(credential.id.clone()).or_default();
            if self.last.is_none() {
                *usage = Usage::default();
                self.attempted.push(credential.id.clone());
            }
            usage.add(of(credential));
        }
        (self.last, self.candidates) = (Some(source), Some(candidates));
    }
}

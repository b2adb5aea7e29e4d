//! What a workload's annotations ask for, and which sources that comes to.

use std::collections::BTreeMap;

use super::{
    Policy,
    reloader_rules::{Patterns, SourceFlags, Trigger},
};
use crate::{
    api::record::{History, Record},
    source::{Scope, SourceId, SourceKind},
    workload::Reference,
};

/// More than any workload uses, and few enough that the record fits in an annotation.
pub const MOST_SOURCES: usize = 100;
const MOST_WARNINGS: usize = 8;

/// What a workload asks of us.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct OptIn {
    /// The sources that it may follow, by name.
    pub(super) named: Vec<(SourceId, Selection)>,
    /// Reloader's patterns, which also match sources that nothing names.
    pub(super) patterns: Vec<Patterns>,
    pub policy: Policy,
    /// What is wrong with its annotations.
    pub warnings: Vec<String>,
    /// A CSI driver that may hand it certificates which we cannot see.
    pub csi_driver: Option<Box<str>>,
}

/// The reasons to follow one source.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Selection {
    /// By our annotations or Wave's.
    pub(super) scope: Option<Scope>,
    /// By Reloader's, which the source's own annotations can override.
    pub(super) reloader: Option<Trigger>,
    pub(super) reference: Option<Reference>,
    /// By our `exclude`, which overrides all of them.
    pub(super) excluded: bool,
    /// By our `unchecked`.
    pub(super) unchecked: bool,
}

/// A source that a workload follows.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Follow {
    pub id: SourceId,
    pub scope: Scope,
    /// How its pods use it, if they refer to it at all.
    pub reference: Option<Reference>,
}

/// The sources of one namespace, as far as Reloader's rules need them.
pub trait SourceLookup {
    /// `None` if there is no such source.
    fn flags(&self, id: &SourceId) -> Option<SourceFlags>;
    fn names(&self, kind: SourceKind) -> impl Iterator<Item = &str>;
}

/// A namespace of which nothing is known.
impl SourceLookup for () {
    fn flags(&self, _: &SourceId) -> Option<SourceFlags> {
        None
    }

    fn names(&self, _: SourceKind) -> impl Iterator<Item = &str> {
        std::iter::empty()
    }
}

impl OptIn {
    pub fn warn(&mut self, warning: String) {
        if self.warnings.len() < MOST_WARNINGS && !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }

    /// The sources whose changes concern it by name.
    pub fn names(&self) -> impl Iterator<Item = &SourceId> {
        self.named.iter().map(|(id, _)| id)
    }

    /// The sources that it followed by its record, but for those that it now excludes.
    pub fn recorded(&self, record: &Record) -> impl Iterator<Item = Follow> {
        record.sources.iter().filter_map(|History { source, scope, .. }| {
            let selection = self
                .named
                .iter()
                .find(|(named, _)| named == source)
                .map(|(_, selection)| *selection)
                .unwrap_or_default();
            (!selection.excluded).then(|| Follow { id: source.clone(), scope: *scope, reference: selection.reference })
        })
    }

    pub fn has_patterns(&self) -> bool {
        !self.patterns.is_empty()
    }

    /// Whether it may follow a source of this kind.
    pub fn may_follow(&self, kind: SourceKind) -> bool {
        self.patterns.iter().any(|patterns| patterns.kind == kind) || self.names().any(|source| source.kind == kind)
    }

    /// Whether one of its patterns matches this source.
    pub fn matches(&self, id: &SourceId) -> bool {
        self.patterns.iter().any(|patterns| patterns.matches(id))
    }

    /// The sources that it follows, given those that exist. Whether there are too many is for the caller to check.
    pub fn resolve(&self, lookup: &impl SourceLookup) -> Vec<Follow> {
        let mut selections: BTreeMap<SourceId, Selection> = self.named.iter().cloned().collect();
        for patterns in &self.patterns {
            let ids = lookup.names(patterns.kind).map(|name| SourceId::new(patterns.kind, name));
            for id in ids.chain(self.names().cloned()).filter(|id| patterns.matches(id)) {
                selections.entry(id).or_default().reloader = Some(Trigger::Always);
            }
        }
        let follow = |(id, selection): (SourceId, Selection)| {
            let triggered =
                selection.reloader.filter(|trigger| trigger.applies(lookup.flags(&id))).map(|_| Scope::Everything);
            let scope = selection.scope.max(triggered).filter(|_| !selection.excluded)?;
            Some(Follow {
                id,
                scope: if selection.unchecked { Scope::Unchecked } else { scope },
                reference: selection.reference,
            })
        };
        selections.into_iter().filter_map(follow).collect()
    }
}

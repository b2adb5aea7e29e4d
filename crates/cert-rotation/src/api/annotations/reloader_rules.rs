//! How Reloader chooses the sources of a workload.

use regex_lite::Regex;

use crate::source::{SourceId, SourceKind};

/// Reloader's annotations `ignore` and `match` on a source.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct SourceFlags {
    pub ignored: bool,
    pub matched: bool,
}

/// When a change of a source rolls the workload.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Trigger {
    /// By `search`.
    IfMatched,
    Always,
}

impl Trigger {
    /// A source that is gone is still followed, so that its return with new content rolls.
    pub(super) fn applies(self, flags: Option<SourceFlags>) -> bool {
        flags.is_none_or(|flags| !flags.ignored && (self == Self::Always || flags.matched))
    }
}

/// The regular expressions of one `reload` annotation.
#[derive(Debug, Clone)]
pub(super) struct Patterns {
    pub kind: SourceKind,
    pub(super) expressions: Vec<Regex>,
    pub(super) excluded: Vec<String>,
}

impl Patterns {
    pub(super) fn matches(&self, id: &SourceId) -> bool {
        id.kind == self.kind
            && !self.excluded.iter().any(|name| **name == *id.name)
            && self.expressions.iter().any(|expression| expression.is_match(&id.name))
    }
}

impl PartialEq for Patterns {
    fn eq(&self, other: &Self) -> bool {
        (self.kind, &self.excluded) == (other.kind, &other.excluded)
            && self.expressions.iter().map(Regex::as_str).eq(other.expressions.iter().map(Regex::as_str))
    }
}

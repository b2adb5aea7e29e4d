//! What the readers of our annotations, Reloader's and Wave's share.

use std::collections::BTreeMap;

use handover_runtime::workload::Template;

use super::opt_in::{MOST_SOURCES, OptIn, Selection};
use crate::{
    parse::is_name,
    source::{SourceId, SourceKind},
    workload::Kind,
};

pub type Annotations = BTreeMap<String, String>;

/// A workload, as far as opting in is concerned.
pub struct Input<'a> {
    pub namespace: &'a str,
    pub kind: Kind,
    pub annotations: &'a Annotations,
    pub template: &'a Template,
    /// It is a Rollout whose template lives in another object.
    pub borrows_template: bool,
}

/// An [`OptIn`] while its annotations are read.
pub(super) struct Builder<'a> {
    pub(super) input: &'a Input<'a>,
    pub(super) selections: BTreeMap<SourceId, Selection>,
    pub(super) opt_in: OptIn,
}

impl Builder<'_> {
    pub(super) fn select(&mut self, id: SourceId) -> &mut Selection {
        self.selections.entry(id).or_default()
    }

    pub(super) fn referenced(&mut self, kind: SourceKind) -> impl Iterator<Item = (&SourceId, &mut Selection)> {
        self.selections.iter_mut().filter(move |(id, selection)| id.kind == kind && selection.reference.is_some())
    }

    /// The first items of a list, with one too many if it has more.
    pub(super) fn first<'t>(&mut self, key: &str, items: impl Iterator<Item = &'t str>) -> Vec<&'t str> {
        let items = Vec::from_iter(items.take(MOST_SOURCES + 1));
        if items.len() > MOST_SOURCES {
            self.opt_in.warn(format!("{key} has over {MOST_SOURCES} entries, and the rest are not read"));
        }
        items
    }

    /// The sources in a list of names. A name that cannot be one gets a warning.
    pub(super) fn names<'t>(
        &mut self,
        key: &str,
        kind: SourceKind,
        names: impl Iterator<Item = &'t str>,
    ) -> Vec<SourceId> {
        let mut ids = Vec::new();
        for name in self.first(key, names) {
            if is_name(name) {
                ids.push(SourceId::new(kind, &name.to_ascii_lowercase()));
            } else {
                self.opt_in.warn(format!(
                    "{key}: {} is not the name of a {} in this namespace",
                    quote(name),
                    kind.singular()
                ));
            }
        }
        ids
    }
}

/// The items of a list that people typed, with commas or line breaks between them.
pub(super) fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split([',', '\n']).map(str::trim).filter(|item| !item.is_empty())
}

pub(super) fn quote(value: &str) -> String {
    format!("{:?}", handover_common::truncate(value, 64))
}

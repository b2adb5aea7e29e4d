//! Reads a workload's annotations: which sources it follows, and on what terms it rolls.

mod ours;
mod policy;
mod reloader;
#[cfg(test)]
mod tests;
mod wave;

use std::collections::BTreeMap;

pub use self::{
    ours::KEYS,
    policy::{Policy, Wire},
    reloader::{Marks, ReloaderArgs},
};
use crate::{
    annotation,
    record::{History, Record},
    source::{Scope, SourceId, SourceKind},
    workload::{Annotations, Kind, Reference, references},
};
use handover_runtime::workload::Template;

/// More than any workload uses, and few enough that the record fits in an annotation.
pub const MOST_SOURCES: usize = 100;
const MOST_COMPLAINTS: usize = 8;

/// The flags that say which annotations count.
#[derive(Debug, Clone, Default, clap::Args)]
pub struct Rules {
    /// Leave these namespaces alone.
    #[arg(long, env = "HANDOVER_IGNORE_NAMESPACES", value_delimiter = ',', value_name = "A,B")]
    pub ignore_namespaces: Vec<String>,
    #[command(flatten)]
    pub reloader: ReloaderArgs,
}

/// A workload, as far as opting in is concerned.
pub struct Subject<'a> {
    pub namespace: &'a str,
    pub kind: Kind,
    pub annotations: &'a Annotations,
    pub template: &'a Template,
    /// It is a Rollout whose template lives in another object.
    pub borrows_template: bool,
}

/// What a workload asks of us.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct OptIn {
    /// The sources that it may follow, by name.
    named: Vec<(SourceId, Want)>,
    /// Reloader's patterns, which also match sources that nothing names.
    patterns: Vec<reloader::Patterns>,
    pub policy: Policy,
    /// What is wrong with its annotations.
    pub complaints: Vec<String>,
    /// A CSI driver that may hand it certificates which we cannot see.
    pub csi_driver: Option<Box<str>>,
}

/// The reasons to follow one source.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
struct Want {
    /// By our annotations or Wave's.
    scope: Option<Scope>,
    /// By Reloader's, in which the source has a say.
    reloader: Option<reloader::Claim>,
    reference: Option<Reference>,
    /// By our `exclude`, which overrides all of them.
    excluded: bool,
    /// By our `unchecked`.
    unchecked: bool,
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
pub trait Catalogue {
    /// `None` if there is no such source.
    fn marks(&self, id: &SourceId) -> Option<Marks>;
    fn names(&self, kind: SourceKind) -> impl Iterator<Item = &str>;
}

/// A namespace of which nothing is known.
impl Catalogue for () {
    fn marks(&self, _: &SourceId) -> Option<Marks> {
        None
    }

    fn names(&self, _: SourceKind) -> impl Iterator<Item = &str> {
        std::iter::empty()
    }
}

/// An [`OptIn`] in the making.
struct Draft<'a> {
    subject: &'a Subject<'a>,
    wants: BTreeMap<SourceId, Want>,
    opt_in: OptIn,
}

impl Draft<'_> {
    fn want(&mut self, id: SourceId) -> &mut Want {
        self.wants.entry(id).or_default()
    }

    fn referenced(&mut self, kind: SourceKind) -> impl Iterator<Item = (&SourceId, &mut Want)> {
        self.wants.iter_mut().filter(move |(id, want)| id.kind == kind && want.reference.is_some())
    }

    /// The first items of a list, with one too many if it has more.
    fn first<'t>(&mut self, key: &str, items: impl Iterator<Item = &'t str>) -> Vec<&'t str> {
        let items = Vec::from_iter(items.take(MOST_SOURCES + 1));
        if items.len() > MOST_SOURCES {
            self.opt_in.complain(format!("{key} has over {MOST_SOURCES} entries, and the rest are not read"));
        }
        items
    }

    /// The sources in a list of names. A name that cannot be one is complained of.
    fn names<'t>(&mut self, key: &str, kind: SourceKind, names: impl Iterator<Item = &'t str>) -> Vec<SourceId> {
        let mut ids = Vec::new();
        for name in self.first(key, names) {
            if is_name(name) {
                ids.push(SourceId::new(kind, &name.to_ascii_lowercase()));
            } else {
                self.opt_in.complain(format!(
                    "{key}: {} is not the name of a {} in this namespace",
                    quote(name),
                    kind.singular()
                ));
            }
        }
        ids
    }
}

impl Rules {
    /// A quick test that spares most workloads the decoding of their spec.
    pub fn may_apply(&self, namespace: &str, annotations: &Annotations) -> bool {
        !self.ignore_namespaces.iter().any(|ignored| ignored.trim() == namespace)
            && (self.reloader.reloader_annotations || annotations.keys().any(|key| key.starts_with(annotation::PREFIX)))
    }

    /// `None` if the workload asks nothing of us.
    pub fn read(&self, subject: &Subject<'_>) -> Option<OptIn> {
        let wants = references(&subject.template.spec).into_iter();
        let wants = wants.map(|(id, reference)| (id, Want { reference: Some(reference), ..Want::default() })).collect();
        let mut draft = Draft { subject, wants, opt_in: OptIn::default() };
        let mut asked = false;
        if self.reloader.reloader_annotations {
            asked |= reloader::read(&mut draft, &self.reloader) | wave::read(&mut draft);
        }
        asked |= ours::read(&mut draft);
        let Draft { mut wants, mut opt_in, .. } = draft;
        if opt_in.patterns.is_empty() && opt_in.complaints.is_empty() {
            wants.retain(|_, want| want.scope.is_some() || want.reloader.is_some());
        }
        opt_in.named = wants.into_iter().collect();
        (asked || !opt_in.complaints.is_empty()).then_some(opt_in)
    }
}

impl OptIn {
    pub fn complain(&mut self, complaint: String) {
        if self.complaints.len() < MOST_COMPLAINTS && !self.complaints.contains(&complaint) {
            self.complaints.push(complaint);
        }
    }

    /// The sources whose changes concern it by name.
    pub fn names(&self) -> impl Iterator<Item = &SourceId> {
        self.named.iter().map(|(id, _)| id)
    }

    /// The sources that it followed by its record, but for those that it now excludes.
    pub fn recorded(&self, record: &Record) -> impl Iterator<Item = Follow> {
        record.sources.iter().filter_map(|History { source, scope, .. }| {
            let want = self.named.iter().find(|(named, _)| named == source).map(|(_, want)| *want).unwrap_or_default();
            (!want.excluded).then(|| Follow { id: source.clone(), scope: *scope, reference: want.reference })
        })
    }

    pub fn has_patterns(&self) -> bool {
        !self.patterns.is_empty()
    }

    /// Whether it has patterns for this kind of source.
    pub fn searches(&self, kind: SourceKind) -> bool {
        self.patterns.iter().any(|patterns| patterns.kind == kind)
    }

    /// Whether one of its patterns matches this source.
    pub fn matches(&self, id: &SourceId) -> bool {
        self.patterns.iter().any(|patterns| patterns.matches(id))
    }

    /// The sources that it follows, given those that exist. Whether there are too many is the caller's to tell.
    pub fn resolve(&self, catalogue: &impl Catalogue) -> Vec<Follow> {
        let mut wants: BTreeMap<SourceId, Want> = self.named.iter().cloned().collect();
        for patterns in &self.patterns {
            let ids = catalogue.names(patterns.kind).map(|name| SourceId::new(patterns.kind, name));
            for id in ids.chain(self.names().cloned()).filter(|id| patterns.matches(id)) {
                wants.entry(id).or_default().reloader = Some(reloader::Claim::Always);
            }
        }
        let follow = |(id, want): (SourceId, Want)| {
            let claimed = want.reloader.filter(|claim| claim.holds(catalogue.marks(&id))).map(|_| Scope::Everything);
            let scope = want.scope.max(claimed).filter(|_| !want.excluded)?;
            Some(Follow { id, scope: if want.unchecked { Scope::Unchecked } else { scope }, reference: want.reference })
        };
        wants.into_iter().filter_map(follow).collect()
    }
}

/// The items of a list that people typed, with commas or line breaks between them.
fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split([',', '\n']).map(str::trim).filter(|item| !item.is_empty())
}

/// Whether an object could have this name, letter case aside.
pub fn is_name(text: &str) -> bool {
    (1..=253).contains(&text.len())
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '.')
}

fn quote(value: &str) -> String {
    format!("{:?}", handover_common::truncate(value, 64))
}

//! What the watches have shown, and which workloads each change concerns.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use handover_runtime::{
    cache::{Cache, Key, Update},
    clock,
    workload::{MetadataOnly, RawManifest},
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::{Resource, runtime::watcher::Event};

use crate::{
    api::{
        Workload,
        annotations::{Follow, MOST_SOURCES, OptIn, Rules, SourceFlags, SourceLookup},
        record::Record,
    },
    source::{SourceId, SourceKind},
    workload::{Kind, Pod, WorkloadId},
};

/// What the metadata of a Secret or ConfigMap shows.
#[derive(PartialEq)]
struct SourceMetadata {
    version: Box<str>,
    flags: SourceFlags,
}

/// Every method that takes in an update returns the workloads to reconcile.
#[derive(Default)]
pub struct Index {
    workloads: [Cache<Arc<Workload>>; 4],
    pods: Cache<(WorkloadId, Pod)>,
    sources: [Cache<SourceMetadata>; 2],
    /// The sources that `--resource-label-selector` selects, if it is given.
    selected_sources: Option<[Cache<()>; 2]>,
    /// The namespaces that `--namespace-selector` selects, if it is given.
    selected_namespaces: Option<Cache<()>>,

    /// The names of each workload's pods.
    owned: BTreeSet<(WorkloadId, Arc<str>)>,
    /// The workloads that name each source.
    users: BTreeSet<(SourceId, WorkloadId)>,
    /// The workloads with patterns, which any source of their namespace may match.
    with_patterns: BTreeSet<WorkloadId>,
    active_at: BTreeMap<WorkloadId, Timestamp>,
}

impl Index {
    pub fn new(selects_sources: bool, selects_namespaces: bool) -> Self {
        let (selected_sources, selected_namespaces) =
            (selects_sources.then(Default::default), selects_namespaces.then(Cache::default));
        Self { selected_sources, selected_namespaces, ..Self::default() }
    }

    pub fn absorb_workload(
        &mut self,
        kind: Kind,
        update: Update<RawManifest>,
        parse: impl FnOnce(&RawManifest) -> Option<Workload>,
    ) -> Vec<WorkloadId> {
        let changes = self.workloads[kind as usize].absorb(update, |object| parse(&object).map(Arc::new));
        let mut concerned = Vec::new();
        for change in changes {
            let id = WorkloadId { key: change.key, kind };
            for source in change.old.iter().flat_map(|old| &old.opt_in).flat_map(OptIn::names) {
                self.users.remove(&(source.clone(), id.clone()));
            }
            self.with_patterns.remove(&id);
            self.active_at.remove(&id);
            if let Some(opt_in) =
                self.workloads[kind as usize].get(&id.key).and_then(|workload| workload.opt_in.as_ref())
            {
                self.users.extend(opt_in.names().map(|source| (source.clone(), id.clone())));
                self.with_patterns.extend(opt_in.has_patterns().then(|| id.clone()));
                self.active_at.insert(id.clone(), clock::now());
            }
            concerned.push(id);
        }
        concerned
    }

    pub fn absorb_pod(&mut self, update: Update<RawManifest>) -> Vec<WorkloadId> {
        let known = |object: &RawManifest| {
            self.pods.get(&Key::of(object.meta())).map(|(_, pod)| (pod.uid_prefix, pod.created_version))
        };
        let (earlier, version) = match &update.event {
            // A list shows a pod as it is now, but the first event about a pod is its creation.
            Event::Apply(object) => {
                (known(object), object.meta().resource_version.as_ref().and_then(|v| v.parse().ok()))
            }
            Event::InitApply(object) => (known(object), None),
            _ => (None, None),
        };
        let changes = self.pods.absorb(update, |object| {
            let (owner, pod) = Pod::parse(&object)?;
            let created_version = earlier
                .filter(|(uid_prefix, _)| *uid_prefix == pod.uid_prefix)
                .map_or(version, |(_, created_version)| created_version);
            Some((owner, Pod { created_version, ..pod }))
        });
        let mut concerned = Vec::new();
        for change in changes {
            if let Some((owner, _)) = change.old {
                self.owned.remove(&(owner.clone(), change.key.name.clone()));
                concerned.push(owner);
            }
            if let Some((owner, _)) = self.pods.get(&change.key) {
                self.owned.insert((owner.clone(), change.key.name));
                concerned.push(owner.clone());
            }
        }
        concerned.dedup();
        concerned.retain(|id| self.active_at.get_mut(id).map(|at| *at = clock::now()).is_some());
        concerned
    }

    /// Also returns the sources that are gone.
    pub fn absorb_source(
        &mut self,
        kind: SourceKind,
        update: Update<MetadataOnly>,
        rules: &Rules,
    ) -> (Vec<WorkloadId>, Vec<Key>) {
        let changes = self.sources[kind as usize].absorb(update, |source| {
            let metadata = source.meta();
            let flags = rules.reloader.flags(metadata.annotations.as_ref());
            Some(SourceMetadata { version: metadata.resource_version.as_deref()?.into(), flags })
        });
        let concerned = changes.iter().flat_map(|change| self.followers(kind, &change.key)).collect();
        let keys = changes.into_iter().map(|change| change.key);
        (concerned, keys.filter(|key| self.sources[kind as usize].get(key).is_none()).collect())
    }

    pub fn absorb_selected_source(&mut self, kind: SourceKind, update: Update<MetadataOnly>) -> Vec<WorkloadId> {
        let changes =
            self.selected_sources.as_mut().map(|selected| selected[kind as usize].absorb(update, |_| Some(())));
        changes.iter().flatten().flat_map(|change| self.followers(kind, &change.key)).collect()
    }

    pub fn absorb_selected_namespace(&mut self, update: Update<MetadataOnly>) -> Vec<WorkloadId> {
        let changes = self.selected_namespaces.as_mut().map(|selected| selected.absorb(update, |_| Some(())));
        changes
            .iter()
            .flatten()
            .flat_map(|change| self.ids().filter(|id| id.key.namespace == change.key.name))
            .collect()
    }

    fn followers(&self, kind: SourceKind, key: &Key) -> Vec<WorkloadId> {
        let source = SourceId { kind, name: key.name.clone() };
        let first = WorkloadId { key: key.sibling(""), kind: Kind::Deployment };
        let is_here = |id: &&WorkloadId| id.key.namespace == key.namespace;
        let by_name = self.users.range((source.clone(), first.clone())..).take_while(|(other, _)| *other == source);
        let matches = |id: &&WorkloadId| {
            self.workload(id)
                .is_some_and(|workload| workload.opt_in.as_ref().is_some_and(|opt_in| opt_in.matches(&source)))
        };
        let by_pattern = self.with_patterns.range(first..).take_while(is_here).filter(matches);
        by_name.map(|(_, id)| id).take_while(is_here).chain(by_pattern).cloned().collect()
    }

    /// Every workload that is followed or carries a record.
    pub fn ids(&self) -> impl Iterator<Item = WorkloadId> {
        (Kind::ALL.into_iter().zip(&self.workloads))
            .flat_map(|(kind, cache)| cache.iter().map(move |(key, _)| WorkloadId { key: key.clone(), kind }))
    }

    /// The workload, unless its namespace is not ours to work in.
    pub fn workload(&self, id: &WorkloadId) -> Option<&Arc<Workload>> {
        let is_ours = |selected: &Cache<()>| selected.get(&Key::new("", &id.key.namespace)).is_some();
        self.workloads[id.kind as usize].get(&id.key).filter(|_| self.selected_namespaces.as_ref().is_none_or(is_ours))
    }

    /// A workload of this namespace that we work on, if there is one.
    pub fn any_in(&self, namespace: &str) -> Option<(WorkloadId, ObjectReference)> {
        let first = |(kind, cache): (Kind, &Cache<Arc<Workload>>)| {
            cache.in_namespace(namespace).next().map(|(key, _)| WorkloadId { key: key.clone(), kind })
        };
        let id = Kind::ALL.into_iter().zip(&self.workloads).find_map(first)?;
        let reference = self.workload(&id)?.reference(&id);
        Some((id, reference))
    }

    pub fn pods(&self, id: &WorkloadId) -> Vec<Pod> {
        (self.owned.range((id.clone(), Arc::from(""))..))
            .take_while(|(owner, _)| owner == id)
            .filter_map(|(_, name)| self.pods.get(&Key { namespace: id.key.namespace.clone(), name: name.clone() }))
            .map(|(_, pod)| pod.clone())
            .collect()
    }

    /// When the workload or one of its pods last changed.
    pub fn active_at(&self, id: &WorkloadId) -> Timestamp {
        self.active_at.get(id).copied().unwrap_or(Timestamp::UNIX_EPOCH)
    }

    /// The sources that a workload follows, each with its resourceVersion if it exists.
    pub fn follows(&self, id: &WorkloadId, opt_in: &OptIn, record: Option<&Record>) -> Vec<(Follow, Option<Box<str>>)> {
        let view = NamespaceView { index: self, of: &id.key, record };
        let with_version = |follow: Follow| {
            let version = view.listed(&follow.id).map(|listed| listed.version.clone());
            (follow, version)
        };
        let mut follows = opt_in.resolve(&view);
        // A typo in an annotation must not wipe out what we know, and a roll that is owed with it.
        if let Some(record) = record.filter(|_| !opt_in.warnings.is_empty()) {
            let dropped: Vec<Follow> =
                opt_in.recorded(record).filter(|old| follows.iter().all(|new| new.id != old.id)).collect();
            follows.extend(dropped);
            follows.sort_by(|a, b| a.id.cmp(&b.id));
        }
        follows.into_iter().map(with_version).collect()
    }
}

struct NamespaceView<'a> {
    index: &'a Index,
    of: &'a Key,
    record: Option<&'a Record>,
}

impl NamespaceView<'_> {
    fn listed(&self, id: &SourceId) -> Option<&SourceMetadata> {
        self.index.sources[id.kind as usize].get(&self.of.sibling(&id.name))
    }
}

impl SourceLookup for NamespaceView<'_> {
    fn flags(&self, id: &SourceId) -> Option<SourceFlags> {
        let is_left_out =
            |selected: &[Cache<()>; 2]| selected[id.kind as usize].get(&self.of.sibling(&id.name)).is_none();
        let flags = self.listed(id)?.flags;
        Some(SourceFlags {
            ignored: flags.ignored || self.index.selected_sources.as_ref().is_some_and(is_left_out),
            ..flags
        })
    }

    /// A source that was deleted is remembered while there is room, so that its return with new content rolls.
    fn names(&self, kind: SourceKind) -> impl Iterator<Item = &str> {
        let histories = self.record.map(|record| &record.sources).filter(|all| all.len() <= MOST_SOURCES / 2);
        let remembered =
            histories.into_iter().flatten().map(|history| &history.source).filter(move |id| id.kind == kind);
        let present = self.index.sources[kind as usize].in_namespace(&self.of.namespace).map(|(key, _)| &*key.name);
        present.chain(remembered.map(|id| &*id.name))
    }
}

//! Whether the watches show all that a decision about a workload rests on.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use handover_runtime::{
    lock,
    process::{Manager, Watch, WatchHealth},
};

use crate::{
    api::Reason,
    workload::{Kind, WorkloadId},
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Watched {
    /// Every workload needs these, and only some need the others.
    PodsAndSecrets,
    Workloads(Kind),
    ConfigMaps,
}

/// Clones share their state.
#[derive(Clone)]
pub struct Coverage {
    manager: Manager,
    kinds: Arc<Mutex<BTreeMap<Watched, Vec<WatchHealth>>>>,
}

impl Coverage {
    pub fn new(manager: Manager) -> Self {
        Self { manager, kinds: Arc::default() }
    }

    /// From now on, a failure of this watch stops only the workloads that need its kind.
    pub fn track<K>(&self, kind: Watched, watch: Watch<K>) -> Watch<K> {
        lock(&self.kinds).entry(kind).or_default().push(watch.health.clone());
        if kind == Watched::PodsAndSecrets { watch } else { watch.separable() }
    }

    /// For a kind that is no longer installed.
    pub fn forget(&self, kind: Watched) {
        lock(&self.kinds).remove(&kind);
    }

    /// With a watch down we could take an old pod for gone, or a broken Secret for a good one. This is the
    /// reason to report then.
    pub fn gap(&self, id: &WorkloadId, needs_config_maps: bool) -> Option<Reason> {
        let (namespace, kinds) = (&id.key.namespace, lock(&self.kinds));
        let needed = [
            Some(Watched::PodsAndSecrets),
            Some(Watched::Workloads(id.kind)),
            needs_config_maps.then_some(Watched::ConfigMaps),
        ];
        let watches = needed.iter().flatten().filter_map(|kind| kinds.get(kind)).flatten();
        let down: Vec<_> =
            watches.map(|health| health.in_namespace(namespace)).filter(|health| !health.is_live()).collect();
        if down.iter().any(WatchHealth::is_throttled) {
            return Some(Reason::Throttled);
        }
        (!down.is_empty() || self.manager.unseen(namespace).is_some()).then_some(Reason::NotWatched)
    }
}

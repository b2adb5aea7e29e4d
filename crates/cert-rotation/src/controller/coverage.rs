//! Whether the watches show all that a decision about a workload rests on.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use handover_common::{
    lock,
    process::{Shell, Watch, WatchHealth},
};

use crate::{
    optin::OptIn,
    source::SourceKind,
    workload::{Kind, WorkloadId},
};

/// A kind that only some workloads need. Every workload needs pods and Secrets.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Watched {
    Workloads(Kind),
    ConfigMaps,
}

/// Clones share their state.
#[derive(Clone)]
pub struct Coverage {
    shell: Shell,
    kinds: Arc<Mutex<BTreeMap<Watched, Vec<WatchHealth>>>>,
}

impl Coverage {
    pub fn new(shell: Shell) -> Self {
        Self { shell, kinds: Arc::default() }
    }

    /// From now on, a failure of this watch stops only the workloads that need its kind.
    pub fn track<K>(&self, kind: Watched, watch: Watch<K>) -> Watch<K> {
        lock(&self.kinds).entry(kind).or_default().push(watch.health.clone());
        watch.separable()
    }

    /// For a kind that is no longer installed.
    pub fn forget(&self, kind: Watched) {
        lock(&self.kinds).remove(&kind);
    }

    /// With a watch down we could take an old pod for gone, or a broken Secret for a good one.
    pub fn shows(&self, id: &WorkloadId, needs_config_maps: bool) -> bool {
        let (namespace, kinds) = (&id.key.namespace, lock(&self.kinds));
        let needed = [Some(Watched::Workloads(id.kind)), needs_config_maps.then_some(Watched::ConfigMaps)];
        let mut watches = needed.iter().flatten().filter_map(|kind| kinds.get(kind)).flatten();
        watches.all(|health| health.in_namespace(namespace).is_live()) && self.shell.unseen(namespace).is_none()
    }
}

pub fn needs_config_maps(opt_in: &OptIn) -> bool {
    opt_in.searches(SourceKind::ConfigMap) || opt_in.names().any(|source| source.kind == SourceKind::ConfigMap)
}

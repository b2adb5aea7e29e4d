//! The clusters for the runs: one that they share concurrently, and those that a scenario starts for itself, which take
//! one run at a time.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicUsize, Ordering},
};

use anyhow::Result;
use handover_lab::{Cluster, Scenario};
use handover_runtime::lock;
use tokio::{runtime::Handle, sync::Semaphore};

use crate::run::{Record, Run};

/// After this many runs the shared cluster is replaced: namespaces are not deleted, and each run reads the whole audit
/// log.
const RUNS_ON_A_CLUSTER: usize = 120;

pub struct ClusterPool {
    /// One for each run that the shared cluster takes at a time.
    pub slots: Semaphore,
    /// One for each cluster that scenarios may start for themselves.
    pub own_slots: Semaphore,
    shared: tokio::sync::Mutex<Option<(Arc<Cluster>, usize)>>,
    /// Clusters that a passed run has left, by its scenario.
    idle: Mutex<Vec<(&'static str, Arc<Cluster>)>>,
    runs: AtomicUsize,
}

impl ClusterPool {
    pub fn new(slots: usize, own_slots: usize) -> Self {
        let (slots, own_slots) = (Semaphore::new(slots), Semaphore::new(own_slots));
        Self { slots, own_slots, shared: Default::default(), idle: Mutex::default(), runs: AtomicUsize::new(0) }
    }

    /// The cluster for the next `runs` runs.
    pub async fn cluster(&self, scenario: &Scenario, runs: usize) -> Result<Arc<Cluster>> {
        if scenario.is_alone() {
            let idle = lock(&self.idle).extract_if(.., |(name, _)| *name == scenario.name).next();
            return match idle {
                Some((_, cluster)) => Ok(cluster),
                None => scenario.start_cluster().await.map(Arc::new),
            };
        }
        let mut shared = self.shared.lock().await;
        let (cluster, used) = match shared.take().filter(|(_, used)| *used < RUNS_ON_A_CLUSTER) {
            Some(current) => current,
            None => (Arc::new(Cluster::start().await?), 0),
        };
        *shared = Some((cluster.clone(), used + runs));
        Ok(cluster)
    }

    pub async fn run(&self, run: Run, cluster: Arc<Cluster>) -> Result<Record> {
        // All of one length, so that none is a part of another.
        let namespace = format!("run-{:06}", self.runs.fetch_add(1, Ordering::Relaxed));
        let (scenario, runtime, for_run) = (run.case.scenario.clone(), Handle::current(), cluster.clone());
        // A script cannot move between threads, so each has its own.
        let record = tokio::task::spawn_blocking(move || runtime.block_on(run.execute(for_run, &namespace))).await??;
        lock(&self.idle).extend(scenario.is_alone().then_some((scenario.name, cluster)));
        Ok(record)
    }
}

//! Where runs play: side by side on one cluster, or one after another on a cluster that their scenario founds.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicUsize, Ordering},
};

use anyhow::Result;
use handover_lab::{Cluster, Scenario};
use handover_runtime::lock;
use tokio::{runtime::Handle, sync::Semaphore};

use crate::run::{Record, Run};

/// Namespaces are not deleted, and each run reads the whole audit log.
const RUNS_ON_A_CLUSTER: usize = 120;

pub struct Venue {
    /// One for each run that the shared cluster takes at a time.
    pub seats: Semaphore,
    /// One for each cluster that scenarios may found.
    pub own_seats: Semaphore,
    shared: tokio::sync::Mutex<Option<(Arc<Cluster>, usize)>>,
    /// Clusters that a passed run has left, by its scenario.
    idle: Mutex<Vec<(&'static str, Arc<Cluster>)>>,
    runs: AtomicUsize,
}

impl Venue {
    pub fn new(seats: usize, own_seats: usize) -> Self {
        let (seats, own_seats) = (Semaphore::new(seats), Semaphore::new(own_seats));
        Self { seats, own_seats, shared: Default::default(), idle: Mutex::default(), runs: AtomicUsize::new(0) }
    }

    /// The cluster for the next `runs` runs.
    pub async fn cluster(&self, scenario: &Scenario, runs: usize) -> Result<Arc<Cluster>> {
        if scenario.is_alone() {
            let idle = lock(&self.idle).extract_if(.., |(name, _)| *name == scenario.name).next();
            return match idle {
                Some((_, cluster)) => Ok(cluster),
                None => scenario.found().await.map(Arc::new),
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

    pub async fn play(&self, run: Run, cluster: Arc<Cluster>) -> Result<Record> {
        // All of one length, so that none is a part of another.
        let namespace = format!("run-{:06}", self.runs.fetch_add(1, Ordering::Relaxed));
        let (scenario, runtime, stage) = (run.subject.scenario.clone(), Handle::current(), cluster.clone());
        // A script cannot move between threads, so each has its own.
        let record = tokio::task::spawn_blocking(move || runtime.block_on(run.play(stage, &namespace))).await??;
        lock(&self.idle).extend(scenario.is_alone().then_some((scenario.name, cluster)));
        Ok(record)
    }
}

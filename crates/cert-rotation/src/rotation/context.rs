//! What the steps share.

use std::{collections::BTreeMap, sync::Mutex};

use handover_runtime::{clock, lock, process::Queue};

use super::{Settings, memory::Memory};
use crate::{cluster::Cluster, limiter::RolloutLimiter, metrics::Metrics, workload::WorkloadId};

pub struct Context<'a> {
    pub(super) cluster: &'a Cluster,
    pub(super) settings: &'a Settings,
    pub(super) queue: Queue<WorkloadId>,
    pub(super) memories: Mutex<BTreeMap<WorkloadId, Memory>>,
    pub(super) metrics: Metrics,
    limiter: Mutex<RolloutLimiter>,
}

impl<'a> Context<'a> {
    pub fn new(cluster: &'a Cluster, settings: &'a Settings) -> prometheus::Result<Self> {
        Ok(Self {
            cluster,
            settings,
            queue: Queue::shared_fairly(|id| id.key.namespace.clone()),
            memories: Mutex::default(),
            metrics: Metrics::new(cluster.manager.registry(), cluster.coverage.clone())?,
            limiter: Mutex::new(RolloutLimiter::new(settings.limits)),
        })
    }

    /// Tells the limiter which workloads exist at the start, and which of them may be rolling.
    pub(super) fn expect_workloads(&self) {
        let (mut limiter, index, now) = (lock(&self.limiter), lock(&self.cluster.index), clock::now());
        limiter.expect(index.ids().map(|id| {
            let record = index.workload(&id).and_then(|workload| workload.record.as_ref());
            (id, record.is_some_and(|record| record.may_have_a_slot(now)))
        }));
    }

    /// Changes the limiter, and queues the workloads that `change` returns.
    pub(super) fn update_limiter(&self, change: impl FnOnce(&mut RolloutLimiter) -> Vec<WorkloadId>) {
        let mut limiter = lock(&self.limiter);
        change(&mut limiter).into_iter().for_each(|id| self.queue.add(id));
        self.metrics.in_progress.set(limiter.in_progress().try_into().unwrap_or(i64::MAX));
    }
}

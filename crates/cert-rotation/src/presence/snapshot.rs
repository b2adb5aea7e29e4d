//! What the watches show of one Lease and its namespace.

use std::time::Duration;

use handover_runtime::{cache::Key, lock};
use k8s_openapi::api::core::v1::ObjectReference;

use super::Context;

pub struct Snapshot {
    /// The Lease has a question to this release.
    pub is_asked: bool,
    /// A workload of the namespace that we work on.
    pub workload: Option<ObjectReference>,
    /// The watches that this workload needs are up.
    pub is_watched: bool,
    pub takeover_after: Duration,
}

impl Snapshot {
    pub fn take(Context { cluster, questions, .. }: &Context<'_>, lease: &Key) -> Self {
        let (id, workload) = lock(&cluster.index).any_in(&lease.namespace).unzip();
        Self {
            is_asked: lock(questions).get(lease).is_some(),
            workload,
            is_watched: id.is_some_and(|id| cluster.coverage.gap(&id, false).is_none()),
            takeover_after: cluster.releases.takeover_after,
        }
    }
}

//! Rolls a workload when its sources change, and reports whether its pods have their present content.
//!
//! It watches workloads, their pods, and the metadata of Secrets and ConfigMaps: see `watches`.

mod apply;
mod context;
mod error;
mod memory;
#[cfg(any(test, feature = "fuzz"))]
pub mod model;
mod older_release;
mod plan;
mod settings;
mod snapshot;
mod source;
mod status;
mod watches;

use handover_runtime::{clock, lock, process::Next};

use self::{apply::Applied, error::Error};
pub use self::{
    context::Context,
    plan::{Plan, plan},
    settings::{Intervals, Settings},
    snapshot::Snapshot,
    source::Source,
    watches::watch,
};
use crate::{NAME, workload::WorkloadId};

const RECONCILES_AT_ONCE: usize = 16;

/// Reconciles until the process is told to stop.
pub async fn run(context: &Context<'_>) {
    let manager = &context.cluster.manager;
    if manager.wait_until_leading().await {
        context.expect_workloads();
        context.queue.run(manager, NAME, RECONCILES_AT_ONCE, |id| reconcile(context, id)).await;
    }
}

async fn reconcile(context: &Context<'_>, id: WorkloadId) -> Result<Next, Error> {
    let mut snapshot = Snapshot::take(context, id);
    let (plan, result) = loop {
        let plan = plan(&snapshot, clock::now());
        let result = match plan {
            Plan::Gather(evidence) => snapshot.gather(context, evidence).await.map(|()| Applied::Replan),
            _ => apply::apply(context, &mut snapshot, &plan).await,
        };
        match &result {
            Ok(Applied::Replan) => snapshot.read_clocks(),
            Ok(_) => break (plan, result),
            Err(error) => {
                apply::back_off(context, &mut snapshot, &plan, error);
                break (plan, result);
            }
        }
    };
    let next = status::report(context, &mut snapshot, plan, result).await;
    // Of a workload that has opted out or gone, we remember only the back-off of erasing its record.
    if snapshot.followed().is_some() || !matches!(next, Ok(Next::OnChange)) {
        lock(&context.memories).insert(snapshot.id, snapshot.memory);
    }
    next
}

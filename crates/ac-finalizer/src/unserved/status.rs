//! The metrics and Events of a resource while the issuer is off.

use handover_runtime::{cache::Key, process::Manager};
use kube::Resource;

use super::{plan::Plan, snapshot::Snapshot};
use crate::{
    events,
    metrics::{CredentialGauges, Metrics},
};

/// The gauges follow the plan, also where the conditions are not ours to write.
pub async fn report(
    manager: &Manager,
    metrics: &Metrics,
    key: &Key,
    snapshot: &Snapshot,
    plan: &Plan,
    is_written: bool,
) {
    metrics.observe_credential(key, Some(CredentialGauges::of(&plan.status)));
    if is_written {
        let regarding = snapshot.resource.object_ref(&());
        events::publish_changes(manager, regarding, snapshot.conditions(), &plan.status.conditions).await;
    }
}

//! Restarts workloads.

use handover_common::{conditions::Because, hash::sha256_hex};
use handover_runtime::calls::patched_by;
use kube::{
    Api,
    api::{DynamicObject, ListParams, Patch},
};
use serde_json::json;

use super::resource::announce;
use crate::{
    NAME,
    api::{Holder, IssuerReason, RESTART_PREFIX},
    cluster::WorkloadKind,
    issuer::{context::Clients, error::Result, snapshot::Snapshot},
};

/// Tries each, whatever happens to the others. `id` is that of the current credential.
pub async fn restart_all(
    clients: &Clients<'_>,
    snapshot: &Snapshot,
    due: &[(Holder, WorkloadKind)],
    id: &str,
) -> Result<()> {
    let mut result = Ok(());
    for (workload, kind) in due {
        result = result.and(restart(clients, snapshot, workload, *kind, id).await);
    }
    result
}

/// The patch names a version, so that one which arrives late cannot put an older credential's ID back.
async fn restart(
    clients: &Clients<'_>,
    snapshot: &Snapshot,
    workload: &Holder,
    kind: WorkloadKind,
    id: &str,
) -> Result<()> {
    let api = Api::<DynamicObject>::namespaced_with(clients.kube.clone(), &clients.key.namespace, &kind.resource());
    // A list, because we have no right to get workloads.
    let named = ListParams::default().fields(&format!("metadata.name={}", workload.name));
    let Some(seen) = api.list_metadata(&named).await?.items.pop() else { return Ok(()) };
    let annotation = format!("{RESTART_PREFIX}{}", &sha256_hex(&*clients.key.name)[..8]);
    let patch = json!({
        "metadata": {"resourceVersion": seen.metadata.resource_version},
        "spec": {"template": {"metadata": {"annotations": {&annotation: id}}}},
    });
    let stored = api.patch(&workload.name, &patched_by(NAME), &Patch::Merge(&patch)).await?;
    if stored.data["spec"]["template"]["metadata"]["annotations"][&annotation] != id {
        let why = format!("cannot restart {workload}: admission removes the annotation {annotation} from its pods");
        return Err(IssuerReason::ApiserverRefused.because(why).into());
    }
    clients.context.metrics.restarts.inc();
    announce(clients, snapshot, "Restarted", &format!("Restarted {workload} for credential {id}")).await;
    Ok(())
}

//! Writes the conditions of a resource that no issuer serves.

use handover_runtime::{cache::Key, calls::patched_by};
use kube::{Api, Client, api::Patch};
use serde_json::json;

use super::{plan::Plan, snapshot::Snapshot};
use crate::{NAME, api::ApplicationCredential};

/// Returns whether it wrote. The patch has only the conditions, as the ledger is the issuer's, and names the version.
pub async fn apply(client: Client, key: &Key, snapshot: &Snapshot, plan: &Plan) -> kube::Result<bool> {
    if !plan.is_unserved || plan.status.conditions == snapshot.conditions() {
        return Ok(false);
    }
    let version = json!({"resourceVersion": snapshot.resource.metadata.resource_version});
    let patch = Patch::Merge(json!({"metadata": version, "status": {"conditions": plan.status.conditions}}));
    let api = Api::<ApplicationCredential>::namespaced(client, &key.namespace);
    api.patch_status(&key.name, &patched_by(NAME), &patch).await.map(|_| true)
}

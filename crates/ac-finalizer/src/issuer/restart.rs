//! Moves consumers off old credentials.

use std::collections::BTreeMap;

use handover_common::hash::sha256_hex;
use handover_runtime::calls::patched_by;
use kube::{
    Api,
    api::{DynamicObject, ListParams, Patch},
};
use serde_json::json;

use super::{
    error::{Cause, Result},
    pass::Pass,
    usage,
};
use crate::{
    NAME,
    api::{ApplicationCredentialStatus, RESTART_PREFIX},
    cluster::{Holder, Snapshot, WorkloadKind},
};

/// The workloads whose pods are from before the current credential, and that have not been restarted for it.
pub fn due<'a>(status: &'a ApplicationCredentialStatus, cached: &'a Snapshot) -> BTreeMap<&'a Holder, WorkloadKind> {
    let (Some(current), Ok(runtime)) = (&status.current, &cached.runtime) else { return BTreeMap::new() };
    let (Some(cutoff), secret) = (&current.replaced_content, &current.origin.secret_name) else {
        return BTreeMap::new();
    };
    usage::stragglers(secret, cutoff, runtime)
        .filter_map(|pod| runtime.maker(pod))
        .filter(|maker| maker.kind.rolls() && !maker.terminating)
        .filter(|maker| maker.secrets.iter().any(|name| **name == *secret))
        .filter(|maker| maker.restarted_for.iter().all(|id| **id != current.id))
        .map(|maker| (&maker.id, maker.kind))
        .collect()
}

impl Pass<'_> {
    pub(super) async fn restart_consumers(&self, cached: &Snapshot) -> Result<()> {
        let Some(current) = &self.status.current else { return Ok(()) };
        let mut outcome = Ok(());
        for (workload, kind) in due(&self.status, cached) {
            outcome = outcome.and(self.restart(workload, kind, &current.id).await);
        }
        outcome
    }

    /// The patch names a version, so that one which arrives late cannot put an older credential's ID back.
    async fn restart(&self, workload: &Holder, kind: WorkloadKind, id: &str) -> Result<()> {
        let api = Api::<DynamicObject>::namespaced_with(self.client.clone(), &self.key.namespace, &kind.resource());
        // A list, because we have no right to get workloads.
        let named = ListParams::default().fields(&format!("metadata.name={}", workload.name));
        let Some(seen) = api.list_metadata(&named).await?.items.pop() else { return Ok(()) };
        let annotation = format!("{RESTART_PREFIX}{}", &sha256_hex(&*self.key.name)[..8]);
        let patch = json!({
            "metadata": {"resourceVersion": seen.metadata.resource_version},
            "spec": {"template": {"metadata": {"annotations": {&annotation: id}}}},
        });
        let stored = api.patch(&workload.name, &patched_by(NAME), &Patch::Merge(&patch)).await?;
        if stored.data["spec"]["template"]["metadata"]["annotations"][&annotation] != id {
            let why = format!("cannot restart {workload}: admission removes the annotation {annotation} from its pods");
            return Err(Cause::ApiserverRefused.because(why));
        }
        self.issuer.metrics.restarts.inc();
        self.announce("Restarted", &format!("Restarted {workload} for credential {id}")).await;
        Ok(())
    }
}

//! Writes the Lease, under the resourceVersion that was read.

use std::{sync::Arc, time::Duration};

use handover_runtime::{calls::written_by, clock};
use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime};
use kube::{Api, ResourceExt};

use super::{
    Context, LEASE,
    plan::{self, Step},
    snapshot::{Snapshot, WANTED_BY},
};

/// Carries out the step, and returns when to reconcile again.
pub async fn apply(
    context: &Context,
    api: &Api<Lease>,
    namespace: &Arc<str>,
    snapshot: &Snapshot,
    step: Step,
) -> kube::Result<Duration> {
    let Context { release, intervals, .. } = context;
    let (mut lease, params) = (snapshot.lease.clone(), written_by(crate::NAME));
    match step {
        Step::Wait(left) => return Ok(left),
        Step::Mark => {
            lease.annotations_mut().insert(WANTED_BY.to_owned(), release.clone());
            context.note(namespace, false, api.replace(LEASE, &params, &lease).await?.resource_version());
            return Ok(intervals.outage());
        }
        Step::Acquire => {
            lease.metadata.name = Some(LEASE.to_owned());
            lease.annotations_mut().remove(WANTED_BY);
            let spec = lease.spec.get_or_insert_default();
            (spec.holder_identity, spec.renew_time) = (Some(release.clone()), Some(MicroTime(clock::now())));
            spec.lease_duration_seconds = intervals.outage().as_secs().max(3).try_into().ok();
            let written = match lease.resource_version() {
                Some(_) => api.replace(LEASE, &params, &lease).await,
                None => api.create(&params, &lease).await,
            };
            if written.as_ref().is_err_and(|error| plan::serves_without_lease(snapshot, release, error)) {
                context.note(namespace, true, None);
            }
            lease = written?;
        }
        Step::Keep => {}
    }
    context.note(namespace, true, lease.resource_version());
    Ok(intervals.resync())
}

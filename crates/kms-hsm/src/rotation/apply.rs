//! The writes of a plan, but for its status: a step of the pass over the data, and the deletion of expired reports.

use std::time::Duration;

use anyhow::Context;
use handover_common::truncate;
use handover_runtime::{calls::throttled_for, output::causes, process::lost_lease};
use kube::Client;
use tokio::time::Instant;

use super::{
    plan::{Plan, Step},
    snapshot::Snapshot,
};
use crate::{
    api::{Progress, Refusal},
    cluster::{
        Cluster,
        objects::{Collection, Name, Page},
    },
};

const PAGE_SIZE: u32 = 500;
/// After this long the reconcile ends and stores the progress. The next one checks the members, and goes on.
const STEP: Duration = Duration::from_secs(2);
const NAMED_REFUSALS: usize = 20;

/// Does the plan's step. How far it got, and what failed, is noted in the plan's progress.
pub(super) async fn apply(cluster: &Cluster<'_>, snapshot: &Snapshot, plan: &mut Plan) -> Result<(), Throttled> {
    for (name, unchanged) in &snapshot.membership.report_versions {
        if plan.expired_reports.contains(name) {
            // The next reconcile tries again, and a report that stays does no harm.
            cluster.delete_report(name, unchanged.clone()).await.ok();
        }
    }
    match (plan.step, &mut plan.status.progress) {
        (Step::Rewrite, Some(progress)) => {
            rewrite(&cluster.client, progress, snapshot.spec.rewrites_per_second.unsigned_abs()).await
        }
        (Step::Retry, Some(progress)) => retry(&cluster.client, progress).await,
        _ => Ok(()),
    }
}

/// A step that the apiserver answered with 429. It says nothing of the data, and is repeated.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Throttled(pub String);

/// Goes on with the pass for a moment. `per_second` limits the patches, unless it is 0.
pub async fn rewrite(client: &Client, progress: &mut Progress, per_second: u32) -> Result<(), Throttled> {
    let Some(resource) = progress.pending.first().cloned() else { return Ok(()) };
    let result = rewrite_pages(client, &resource, progress, per_second).await;
    progress.error = problem(result)?;
    Ok(())
}

/// What to report of a failed step. A lost Lease is no fault of the data's, and the next leader repeats the step.
fn problem(result: anyhow::Result<()>) -> Result<Option<String>, Throttled> {
    let Some(error) = result.err().filter(|error| !lost_lease(error.as_ref())) else { return Ok(None) };
    let message = truncate(&causes(error.as_ref()), 1000).to_owned();
    if throttled_for(error.as_ref()).is_some() { Err(Throttled(message)) } else { Ok(Some(message)) }
}

async fn rewrite_pages(
    client: &Client,
    resource: &str,
    progress: &mut Progress,
    per_second: u32,
) -> anyhow::Result<()> {
    let collection = &Collection::find(client, resource).await?;
    let limit = if per_second == 0 { PAGE_SIZE } else { per_second.saturating_mul(2).min(PAGE_SIZE) };
    let spacing = Duration::from_secs(1).checked_div(per_second).unwrap_or_default();
    let began = Instant::now();
    while began.elapsed() < STEP {
        let page = collection.page(progress.cursor.clone(), limit).await;
        let Page { metadata, items } = page.with_context(|| format!("cannot list {resource}"))?;
        let objects = items.into_iter().flatten().map(|item| item.metadata).collect();
        for outcome in
            collection.settle_all(objects, spacing).await.with_context(|| format!("cannot rewrite {resource}"))?
        {
            count(progress, outcome);
        }
        progress.remaining = metadata.remaining_item_count;
        progress.cursor = metadata.r#continue.filter(|cursor| !cursor.is_empty());
        if progress.cursor.is_none() {
            progress.pending.retain(|pending| pending != resource);
            break;
        }
    }
    Ok(())
}

fn count(progress: &mut Progress, outcome: Option<Refusal>) {
    let Some(refusal) = outcome else { return progress.settled = progress.settled.saturating_add(1) };
    progress.refused = progress.refused.saturating_add(1);
    if progress.refusals.len() < NAMED_REFUSALS {
        progress.refusals.push(refusal);
    }
}

/// Patches the named refusals again and drops them, up to the first that is still refused: one is enough to wait for.
/// The count stays, so a whole new pass follows.
async fn retry(client: &Client, progress: &mut Progress) -> Result<(), Throttled> {
    progress.error = problem(settle_in_order(client, &mut progress.refusals).await)?;
    Ok(())
}

async fn settle_in_order(client: &Client, refusals: &mut Vec<Refusal>) -> anyhow::Result<()> {
    let mut found: Option<Collection> = None;
    while let Some(first) = refusals.first_mut() {
        let collection = match found.take().filter(|collection| collection.name == first.resource) {
            Some(collection) => collection,
            None => Collection::find(client, &first.resource).await?,
        };
        let object = Name { namespace: first.namespace.clone(), name: first.name.clone() };
        if let Some(again) = collection.settle(&object).await? {
            *first = again;
            break;
        }
        refusals.remove(0);
        found = Some(collection);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use handover_runtime::process::NotLeading;

    use super::*;

    #[test]
    fn neither_throttling_nor_a_lost_lease_is_a_problem_of_the_data() {
        let busy = kube::Error::Api(kube::core::Status::failure("", "").with_code(429).into());
        assert!(problem(Err(busy.into())).is_err());
        assert_eq!(problem(Err(kube::Error::Service(NotLeading.into()).into())), Ok(None));
    }
}

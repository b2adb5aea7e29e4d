//! The agent's status, which is the node's `KeyringReport`.

use kube::{
    Api,
    api::{Patch, PatchParams},
};
use tracing::warn;

use super::{
    context::{Context, NodeMemory},
    error::Error,
};
use crate::api::{KeyringReport, MANAGER, ReportSpec};

/// Stores `report`, if the plan has one.
pub(super) async fn publish(
    context: &Context,
    memory: &mut NodeMemory,
    report: Option<Box<ReportSpec>>,
) -> Result<(), Error> {
    let Some(report) = report.map(|report| *report) else { return Ok(()) };
    if report.problem.is_some() && memory.sent.as_ref().is_none_or(|sent| sent.problem != report.problem) {
        warn!(problem = report.problem, "this node has a problem");
    }
    let (name, reports) = (&context.node.name, Api::<KeyringReport>::all(context.manager.client()));
    let object = Patch::Apply(KeyringReport::new(name, report.clone()));
    reports.patch(name, &PatchParams::apply(MANAGER).force(), &object).await.map_err(Error::Report)?;
    memory.sent = Some(report);
    Ok(())
}

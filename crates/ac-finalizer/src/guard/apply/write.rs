//! The one write of the guard: the holds of a Secret, on the version that was planned for.

use std::borrow::Cow;

use tracing::info;

use crate::{
    api::{GuardReason, Hold},
    cluster::{Failure, holds},
    guard::{
        context::Context,
        error::Error,
        plan::{Origin, SecretPlan},
    },
    metrics::Metrics,
};

pub const WRITES_AT_ONCE: usize = 8;

/// What a write does with a Secret's plan.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Write {
    Place,
    Release,
    /// A dry run of the release.
    DryRun,
}

pub async fn write(context: &Context<'_>, namespace: &str, planned: &SecretPlan, what: Write) -> Result<(), Error> {
    let secret = &planned.secret;
    let after = if what == Write::Place { planned.all() } else { planned.kept() };
    let after: Vec<&Hold> = after.iter().map(Cow::as_ref).collect();
    let action = format!("cannot {} Secret {}", if what == Write::Place { "hold" } else { "release" }, secret.name);
    match holds::send(&context.manager.client(), namespace, secret, &after, what == Write::DryRun).await {
        Ok(true) if what == Write::DryRun => {}
        Ok(true) => count(context.metrics, planned, &after, what),
        Ok(false) => {
            return Err(Error::Refused(Failure::new(GuardReason::WriteFailed, format!("{action}: {}", holds::UNDONE))));
        }
        Err(error) => return Err(Error::of(&action, &error)),
    }
    Ok(())
}

fn count(metrics: &Metrics, planned: &SecretPlan, after: &[&Hold], what: Write) {
    let secret = &*planned.secret.name;
    let placed = planned.entries().filter(|entry| entry.origin == Origin::New);
    let placed = placed.inspect(|entry| info!(secret, holder = %entry.hold.holder, "placed a hold")).count();
    metrics.placed.inc_by(placed as u64);
    if what == Write::Release {
        for entry in planned.entries().filter(|entry| entry.decision.is_released()) {
            let which = if entry.hold.summary().is_some() { "members of a summary" } else { "a hold" };
            info!(secret, holder = %entry.hold.holder, "released {which}");
        }
        let size = |hold: &Hold| hold.summary().map_or(1, |summary| summary.members.count());
        let before = planned.secret.holds().iter().map(size).sum::<usize>() + placed;
        metrics.released.inc_by(before.saturating_sub(after.iter().copied().map(size).sum()) as u64);
    }
}

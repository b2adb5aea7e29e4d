//! Reports a reconcile, once: metrics and Events. A workload has no status of ours.

mod events;

use std::time::Duration;

use handover_runtime::{clock, lock, process::Next};
use jiff::Timestamp;

use self::events::Event;
use super::{
    Context, Plan, Snapshot,
    apply::Applied,
    error::Error,
    memory::{Step, Unrecorded},
    plan::Update,
};
use crate::api::{Reason, Report, State};

/// Returns when to reconcile again.
pub async fn report(
    context: &Context<'_>,
    snapshot: &mut Snapshot<'_>,
    plan: Plan,
    result: Result<Applied, Error>,
) -> Result<Next, Error> {
    let applied = match result {
        Ok(applied) => applied,
        Err(error) => {
            report_failure(context, snapshot, plan, &error).await;
            return Err(error);
        }
    };
    Ok(match plan {
        Plan::Update(update) => report_update(context, snapshot, update, applied == Applied::Rolled).await,
        Plan::Suspend { reason, report, next } => {
            overrule(context, snapshot, report, reason);
            next
        }
        Plan::StandBy { reason, next } => {
            context.metrics.forget(&snapshot.id);
            overrule(context, snapshot, None, reason);
            let event = events::stand_by(reason, snapshot);
            publish(context, snapshot, event).await;
            next
        }
        Plan::Requeue(next) | Plan::Forget { next, .. } => next,
        Plan::Gather(_) | Plan::RequestSlot(_) => Next::After(Duration::ZERO),
    })
}

async fn report_failure(context: &Context<'_>, snapshot: &mut Snapshot<'_>, plan: Plan, error: &Error) {
    let Some(reason) = error.reason() else { return };
    match plan {
        Plan::Forget { .. } => {}
        // What it says of pods and expiries is true all the same.
        Plan::Update(update) => overrule(context, snapshot, Some(update.report), reason),
        _ => overrule(context, snapshot, None, reason),
    }
    let event = events::failure(reason, &error.note(), &mut snapshot.memory);
    publish(context, snapshot, event).await;
}

async fn report_update(context: &Context<'_>, snapshot: &mut Snapshot<'_>, update: Update, has_rolled: bool) -> Next {
    let Update { roll, mut report, wake, .. } = update;
    snapshot.read_clocks();
    let events = events::update(&report, roll.filter(|_| has_rolled), snapshot);
    if has_rolled {
        context.metrics.rolls.with_label_values(&[snapshot.id.kind.name()]).inc();
    }
    let reason = &mut report.finding.reason;
    if let Some(Unrecorded::Failed(failure, _)) = snapshot.memory.unrecorded
        && reason.state() != State::Stale
        && *reason != Reason::Rejected
    {
        *reason = reason.overruled_by(failure);
    }
    context.metrics.report(&snapshot.id, report);
    publish(context, snapshot, events).await;
    next_reconcile(snapshot, wake)
}

/// At the time that the plan names, or sooner to try for the record again.
fn next_reconcile(Snapshot { memory, instant, .. }: &Snapshot<'_>, wake: Option<Timestamp>) -> Next {
    let wake = wake.map(|wake| Duration::try_from(wake.duration_since(clock::now())).unwrap_or_default());
    let retry = || memory.backs_off(Step::Record, *instant).map_or(Duration::ZERO, |(wait, _)| wait);
    let waits = [wake, memory.unrecorded.is_some().then(retry), memory.restores_paused_for(*instant)];
    waits.into_iter().flatten().min().map_or(Next::OnChange, Next::After)
}

/// A workload that we cannot see, read for or write to must not go on passing for current.
fn overrule(context: &Context<'_>, Snapshot { id, record, .. }: &Snapshot<'_>, report: Option<Report>, reason: Reason) {
    if let Some(report) = report {
        context.metrics.report(id, report);
    }
    let recorded = record.as_ref().map(|record| record.expiries(&lock(&context.cluster.index).pods(id)));
    context.metrics.overrule(id, reason, recorded.unwrap_or_default());
}

async fn publish(context: &Context<'_>, snapshot: &Snapshot<'_>, events: impl IntoIterator<Item = Event>) {
    let Some(workload) = &snapshot.workload else { return };
    for Event { type_, reason, note } in events {
        context.cluster.manager.event(workload.reference(&snapshot.id), type_, &format!("{reason:?}"), &note).await;
    }
}

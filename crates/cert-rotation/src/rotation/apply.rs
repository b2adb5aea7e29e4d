//! Carries a plan out: the one patch of the workload, and what its memory and the limiter must learn.

use std::time::Instant;

use handover_runtime::{
    calls::{patched_by, throttled_for},
    clock,
    output::causes,
};
use kube::{
    Api,
    api::{DynamicObject, Patch},
};
use serde_json::{Value, json};

use super::{
    Context, Snapshot,
    error::Error,
    memory::{Step, Unrecorded},
    plan::{Method, Plan, RecordWrite, Update},
};
use crate::{
    NAME,
    api::{
        Reason, Workload,
        annotations::{RECORD, RESTARTED_AT},
    },
    limiter::{Admission, SlotStatus},
    workload::WorkloadId,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Applied {
    /// The snapshot has learnt something, so the plan is made again.
    Replan,
    Done,
    /// Done, and the workload that came back shows the roll.
    Rolled,
}

pub async fn apply(context: &Context<'_>, snapshot: &mut Snapshot<'_>, plan: &Plan) -> Result<Applied, Error> {
    match (plan, snapshot.workload.clone()) {
        (Plan::RequestSlot(request), _) => {
            context.update_limiter(|limiter| {
                snapshot.admission = Some(limiter.admit(&snapshot.id, request));
                limiter.due()
            });
            return Ok(Applied::Replan);
        }
        (Plan::Update(update), Some(workload)) => return apply_update(context, snapshot, &workload, update).await,
        (Plan::Suspend { .. }, _) => suspend(context, snapshot),
        (Plan::StandBy { .. }, _) => {
            [Step::Read, Step::Record, Step::Roll].into_iter().for_each(|step| snapshot.memory.forget_failure(step));
            context.update_limiter(|limiter| limiter.report(&snapshot.id, SlotStatus::default()));
        }
        (Plan::Forget { erase_record, .. }, workload) => {
            // First, so that its series never outlive its record.
            context.metrics.forget(&snapshot.id);
            context.update_limiter(|limiter| limiter.report(&snapshot.id, SlotStatus::default()));
            if let Some(workload) = workload.filter(|_| *erase_record) {
                patch(context, &snapshot.id, &workload, json!({RECORD: null}), None).await?;
            }
        }
        (Plan::Gather(_) | Plan::Requeue(_), _) | (Plan::Update(_), None) => {}
    }
    Ok(Applied::Done)
}

/// After `plan` has failed: delays the next try of its step, and takes the workload out of the limiter's queue.
pub fn back_off(context: &Context<'_>, snapshot: &mut Snapshot<'_>, plan: &Plan, error: &Error) {
    let Some(reason) = error.reason() else { return };
    let step = match plan {
        Plan::Gather(_) => Step::Read,
        Plan::Update(Update { roll: Some(_), .. }) => Step::Roll,
        _ => Step::Record,
    };
    note_failure(context, snapshot, step, reason, error);
    if step != Step::Record {
        suspend(context, snapshot);
    }
}

fn note_failure(context: &Context<'_>, snapshot: &mut Snapshot<'_>, step: Step, reason: Reason, error: &Error) {
    let wait = snapshot.memory.note_failure(step, reason, error.is_lasting(), throttled_for(error), Instant::now());
    context.queue.add_after(snapshot.id.clone(), wait);
}

fn suspend(context: &Context<'_>, snapshot: &Snapshot<'_>) {
    let is_rolling = snapshot.record.as_ref().is_some_and(|record| record.is_rolling(clock::now()));
    context.update_limiter(|limiter| limiter.suspend(&snapshot.id, is_rolling));
}

async fn apply_update(
    context: &Context<'_>,
    snapshot: &mut Snapshot<'_>,
    workload: &Workload,
    update: &Update,
) -> Result<Applied, Error> {
    let report_slot = |id: &WorkloadId| context.update_limiter(|limiter| limiter.report(id, update.slot.clone()));
    if snapshot.admission.as_ref().is_some_and(|admission| *admission != Admission::Granted) {
        // Before anything is awaited, so that it cannot miss the wake-up when a slot comes free.
        report_slot(&snapshot.id);
    }
    let mut applied = Applied::Done;
    match update.write {
        RecordWrite::Skip => snapshot.memory.forget_failure(Step::Record),
        RecordWrite::Postpone => {}
        RecordWrite::Send | RecordWrite::LeaveOut => match write(context, snapshot, workload, update).await {
            Ok(written) => applied = written,
            Err(error) if update.roll.is_none() => note_unrecorded(context, snapshot, error)?,
            Err(error) if error.is_lasting() && update.write == RecordWrite::Send => {
                snapshot.refusal = Some(format!("{RECORD} is refused ({})", causes(&error)));
                return Ok(Applied::Replan);
            }
            Err(error) => return Err(error),
        },
    }
    snapshot.memory.record.clone_from(&update.record);
    if update.record.as_ref().is_none_or(|record| record.pending.is_none()) {
        snapshot.memory.forget_failure(Step::Roll);
    }
    report_slot(&snapshot.id);
    Ok(applied)
}

/// A record that cannot be written is kept in memory, or a roll would never come due. Only a lost race is an error.
fn note_unrecorded(context: &Context<'_>, snapshot: &mut Snapshot<'_>, error: Error) -> Result<(), Error> {
    let Some(reason) = error.reason() else { return Err(error) };
    note_failure(context, snapshot, Step::Record, reason, &error);
    match snapshot.memory.unrecorded {
        Some(Unrecorded::Dropped(_)) if error.is_lasting() => {}
        // An answer that differs each time is no news.
        Some(Unrecorded::Failed(known, _)) if known == reason => {}
        _ => snapshot.memory.unrecorded = Some(Unrecorded::Failed(reason, causes(&error).into())),
    }
    Ok(())
}

/// Patches the record and the roll, and notes what admission has let through.
async fn write(
    context: &Context<'_>,
    Snapshot { id, memory, refusal, .. }: &mut Snapshot<'_>,
    workload: &Workload,
    update: &Update,
) -> Result<Applied, Error> {
    let record = json!(update.record).to_string();
    let (annotations, refusal) = match update.write {
        RecordWrite::LeaveOut => (json!({}), refusal.clone()),
        _ => (json!({RECORD: record}), None),
    };
    let spec = update.roll.as_ref().map(|roll| spec(&roll.method, &context.settings.hash_annotation));
    let written = patch(context, id, workload, annotations, spec.as_ref()).await?;

    // A write that admission has undone changes nothing, so the watch will never show it.
    let has_changed = written.metadata.resource_version.as_deref() != Some(&workload.version);
    memory.superseded = has_changed.then(|| workload.version.clone());
    if memory.is_erased_from(workload) && memory.unrecorded.is_none() {
        memory.count_restore(Instant::now());
    }
    let is_stripped = written.metadata.annotations.as_ref().and_then(|all| all.get(RECORD)) != Some(&record);
    match refusal.or_else(|| is_stripped.then(|| format!("an admission webhook or policy removes {RECORD}"))) {
        Some(cause) => {
            memory.note_failure(Step::Record, Reason::WriteRefused, true, None, Instant::now());
            memory.unrecorded = Some(Unrecorded::Dropped(cause.into()));
        }
        None => memory.forget_failure(Step::Record),
    }
    match spec {
        Some(spec) if includes(&written.data["spec"], &spec) => return Ok(Applied::Rolled),
        // The next plan finds the stamp missing.
        Some(_) => context.queue.add(id.clone()),
        None => {}
    }
    Ok(Applied::Done)
}

/// A new resourceVersion does not show that admission let a change through: `managedFields` alone can raise it.
fn includes(whole: &Value, part: &Value) -> bool {
    part.as_object().map_or(whole == part, |fields| fields.iter().all(|(key, part)| includes(&whole[key], part)))
}

/// The part of the spec that makes this roll.
fn spec(method: &Method, hash_annotation: &str) -> Value {
    let on_template = |key: &str, value: Value| json!({"template": {"metadata": {"annotations": {key: value}}}});
    match method {
        Method::Stamp(hash) => on_template(hash_annotation, json!(hash)),
        Method::Touch(time) => on_template(RESTARTED_AT, json!(time)),
        Method::Restart(time) => json!({"restartAt": time}),
    }
}

/// It fails unless the workload is still as it was `seen`.
async fn patch(
    context: &Context<'_>,
    id: &WorkloadId,
    seen: &Workload,
    annotations: Value,
    spec: Option<&Value>,
) -> Result<DynamicObject, Error> {
    let mut patch = json!({"metadata": {"resourceVersion": seen.version, "annotations": annotations}});
    if let Some(spec) = spec {
        patch["spec"] = spec.clone();
    }
    let api = Api::namespaced_with(context.cluster.manager.client(), &id.key.namespace, &id.kind.resource());
    api.patch(&id.key.name, &patched_by(NAME), &Patch::Merge(patch)).await.map_err(Error::Write)
}

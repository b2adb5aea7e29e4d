//! The one write of a reconcile: the record, and the roll with it.

use std::sync::Arc;

use handover_runtime::{calls::patched_by, output::causes};
use kube::{
    Api,
    api::{DynamicObject, Patch},
};
use serde_json::{Value, json};

use super::{
    Controller, Error,
    memory::{Memory, Step, Unrecorded},
};
use crate::{
    NAME, annotation,
    plan::{Method, Plan, Reason},
    workload::{Workload, WorkloadId},
};

/// Whether the plan needs a write. If it does not, `memory` has its record afterwards.
pub fn prepare(workload: &Workload, plan: &mut Plan, memory: &mut Memory) -> bool {
    if !workload.annotated && plan.record.sources.is_empty() {
        memory.record = None;
        return false;
    }
    if let Some(stored) = workload.record.as_ref().filter(|stored| !plan.record.supersedes(stored)) {
        memory.record = Some(if **stored == plan.record { stored.clone() } else { Arc::new(plan.record.clone()) });
        return false;
    }
    plan.record.serial = plan.record.serial.saturating_add(1);
    let must_write = plan.roll.is_some() || !(is_erased(workload, memory) && memory.is_fought());
    if !must_write {
        memory.record = Some(Arc::new(plan.record.clone()));
    }
    must_write
}

/// Whether the workload lacks a record that we have made.
fn is_erased(workload: &Workload, memory: &Memory) -> bool {
    memory.record.as_ref().is_some_and(|kept| workload.record.as_ref().is_none_or(|stored| stored.serial < kept.serial))
}

/// A new resourceVersion does not show that admission let a change through: `managedFields` alone can raise it.
fn includes(whole: &Value, part: &Value) -> bool {
    part.as_object().map_or(whole == part, |fields| fields.iter().all(|(key, part)| includes(&whole[key], part)))
}

impl Controller {
    pub(super) async fn store(
        &self,
        id: &WorkloadId,
        workload: &Workload,
        plan: &mut Plan,
        memory: &mut Memory,
    ) -> Result<(), Error> {
        let (record, spec) = (json!(plan.record).to_string(), plan.roll.as_ref().map(|roll| self.spec(&roll.method)));
        let roll = spec.as_ref();
        let mut unrecorded = None;
        let written = match self.patch(id, workload, json!({annotation::RECORD: record}), roll).await {
            // A policy may forbid the annotation, or the others may leave it no room. The roll matters more.
            Err(error) if error.is_lasting() && roll.is_some() => {
                unrecorded = Some(format!("{} is refused ({})", annotation::RECORD, causes(&error)));
                self.patch(id, workload, json!({}), roll).await?
            }
            written => written?,
        };
        // A write that admission has undone changes nothing, so the watch will never show it.
        let has_changed = written.metadata.resource_version.as_deref() != Some(&workload.version);
        memory.superseded = has_changed.then(|| workload.version.clone());
        if written.metadata.annotations.as_ref().and_then(|all| all.get(annotation::RECORD)) != Some(&record) {
            unrecorded.get_or_insert_with(|| format!("an admission webhook or policy removes {}", annotation::RECORD));
        }
        if is_erased(workload, memory) && memory.unrecorded.is_none() {
            memory.count_restore();
        }
        if let Some(cause) = unrecorded {
            memory.note_failure(Step::Record, Reason::WriteRefused, true);
            memory.unrecorded = Some(Unrecorded::Dropped(cause.into()));
        } else {
            memory.forget_failure(Step::Record);
        }
        memory.record = Some(Arc::new(plan.record.clone()));
        if roll.is_some_and(|spec| includes(&written.data["spec"], spec)) {
            self.metrics.rolls.with_label_values(&[id.kind.name()]).inc();
        } else if plan.roll.take().is_some() {
            // The next plan finds the stamp missing.
            self.queue.add(id.clone());
        }
        Ok(())
    }

    pub(super) async fn erase_record(&self, id: &WorkloadId, workload: &Workload) -> Result<(), Error> {
        self.patch(id, workload, json!({annotation::RECORD: null}), None).await.map(drop)
    }

    /// The part of the spec that makes this roll.
    fn spec(&self, method: &Method) -> Value {
        let on_template = |key: &str, value: Value| json!({"template": {"metadata": {"annotations": {key: value}}}});
        match method {
            Method::Stamp(hash) => on_template(&self.args.hash_annotation, json!(hash)),
            Method::Touch(time) => on_template(annotation::RESTARTED_AT, json!(time)),
            Method::Restart(time) => json!({"restartAt": time}),
        }
    }

    async fn patch(
        &self,
        id: &WorkloadId,
        seen: &Workload,
        annotations: Value,
        spec: Option<&Value>,
    ) -> Result<DynamicObject, Error> {
        let mut patch = json!({"metadata": {"resourceVersion": seen.version, "annotations": annotations}});
        if let Some(spec) = spec {
            patch["spec"] = spec.clone();
        }
        let api = Api::namespaced_with(self.manager.client(), &id.key.namespace, &id.kind.resource());
        api.patch(&id.key.name, &patched_by(NAME), &Patch::Merge(patch)).await.map_err(Error::Write)
    }
}

//! One reconcile: gather a snapshot, plan, write once with a precondition, and report.

use std::{sync::Arc, time::Duration};

use handover_common::{calls::patched_by, lock, output::causes, process::Next};
use jiff::Timestamp;
use kube::{Api, api::Patch};
use serde_json::{Value, json};

use super::{
    Controller, Error,
    announce::{self, Circumstances},
    contents::{self, Need},
    memory::Memory,
    probes,
};
use crate::{
    NAME, annotation,
    gate::{Admission, Seat},
    optin::{Follow, MOST_SOURCES, OptIn},
    plan::{Method, Plan, Snapshot, Source, plan},
    record::Record,
    source::Scope,
    workload::{Metadata, Workload, WorkloadId},
};

const SOON: Next = Next::After(Duration::from_secs(1));

impl Controller {
    pub(super) async fn reconcile(&self, id: WorkloadId) -> Result<Next, Error> {
        // With a watch down we could take an old pod for gone, or a broken Secret for a good one.
        if !self.shell.is_ready() {
            return Ok(SOON);
        }
        let workload = lock(&self.index).workload(&id).cloned();
        let Some((workload, opt_in)) =
            workload.as_ref().and_then(|workload| Some((workload, workload.opt_in.as_ref()?)))
        else {
            return self.release(&id, workload.as_deref()).await;
        };
        let remembered = lock(&self.memories).remove(&id).filter(|memory| memory.uid == workload.uid);
        let mut memory = remembered.unwrap_or_else(|| Memory::of(workload));
        let result = if memory.superseded.as_ref() == Some(&workload.version) {
            // The cache has yet to show our own last write, and will call us when it does.
            Ok(Next::OnChange)
        } else {
            self.follow(&id, workload, opt_in, &mut memory).await
        };
        if let Err(error) = &result {
            self.report_failure(&id, workload, error, &mut memory).await;
        }
        lock(&self.memories).insert(id, memory);
        result
    }

    /// A workload that we cannot read for or write to must not go on passing for current, or block the queue.
    async fn report_failure(&self, id: &WorkloadId, workload: &Workload, error: &Error, memory: &mut Memory) {
        let Some(reason) = error.reason() else { return };
        self.metrics.overrule(id, reason);
        let is_rolling = memory
            .record
            .as_ref()
            .and_then(|record| record.roll.as_ref())
            .is_some_and(|roll| !roll.landed && Timestamp::now().duration_since(roll.at) < roll.timeout);
        self.at_gate(|gate| gate.stand_aside(id, is_rolling));
        if let Some(event) = announce::failure(reason, &causes(error), memory) {
            self.shell.event(workload.reference(id), event.type_, event.reason, &event.note).await;
        }
    }

    /// Forgets a workload. One that opted out loses its record, or opting in again would roll it for old changes. Its
    /// stamp stays: taking that off would roll it.
    async fn release(&self, id: &WorkloadId, workload: Option<&Workload>) -> Result<Next, Error> {
        lock(&self.memories).remove(id);
        self.metrics.forget(id);
        self.at_gate(|gate| gate.report(id, Seat::default()));
        if let Some(workload) = workload {
            self.patch(id, workload, None, None).await?;
        }
        Ok(Next::OnChange)
    }

    async fn follow(
        &self,
        id: &WorkloadId,
        workload: &Workload,
        opt_in: &OptIn,
        memory: &mut Memory,
    ) -> Result<Next, Error> {
        let (record, undone) = memory.latest_record(workload);
        let mut follows = lock(&self.index).follows(id, opt_in, record.as_deref());
        let circumstances =
            Circumstances { opt_in, is_new: record.is_none(), too_many_sources: follows.len() > MOST_SOURCES };
        follows.truncate(MOST_SOURCES);
        let reread = std::mem::take(&mut memory.must_reread);
        let sources = self.read(id, follows, reread).await?;
        let mut unasked_remain = false;
        if let Some(wire) = &opt_in.policy.wire {
            let pods = lock(&self.index).pods(id);
            unasked_remain = probes::refresh(memory, wire, &sources, &pods).await;
        }

        let (pods, active_at) = {
            let index = lock(&self.index);
            (index.pods(id), index.active_at(id))
        };
        let key_secret = self.keys.secret.to_string();
        let snapshot = Snapshot {
            pace: &self.args.pace,
            policy: &opt_in.policy,
            record: record.as_deref(),
            undone,
            stamp: workload.stamp.as_deref(),
            progress: workload.progress,
            sources: &sources,
            pods: &pods,
            active_at,
            served: Some(&memory.served),
            admission: Admission::Granted,
            key_secret: &key_secret,
        };
        let hoped = plan(&snapshot, Timestamp::now());
        let is_recent = |source: &Source| source.content.as_deref().is_none_or(contents::is_recent);
        if hoped.roll.is_some() && !reread && !sources.iter().all(is_recent) {
            memory.must_reread = true;
            return Ok(Next::After(Duration::ZERO));
        }
        let mut plan = self.admit(id, hoped, snapshot);
        if let Err(error) = self.store(id, workload, &mut plan, memory).await {
            // What it says of pods and expiries is true all the same.
            error.reason().inspect(|_| self.metrics.report(id, plan.report));
            return Err(error);
        }

        let events = announce::events(&plan, &circumstances, memory);
        self.metrics.report(id, plan.report);
        self.at_gate(|gate| gate.report(id, plan.seat));
        for event in events {
            self.shell.event(workload.reference(id), event.type_, event.reason, &event.note).await;
        }
        let wait = |wake: Timestamp| Duration::try_from(wake.duration_since(Timestamp::now())).unwrap_or_default();
        Ok(if unasked_remain { SOON } else { plan.wake.map_or(Next::OnChange, |wake| Next::After(wait(wake))) })
    }

    async fn read(
        &self,
        id: &WorkloadId,
        follows: Vec<(Follow, Option<Box<str>>)>,
        recent: bool,
    ) -> Result<Vec<Source>, Error> {
        let mut sources = Vec::with_capacity(follows.len());
        for (follow, version) in follows {
            let mut content = None;
            if let Some(version) = version {
                let key = if follow.scope == Scope::Material { None } else { Some(self.keys.get().await?) };
                let need = Need { version: &version, key: key.as_ref(), recent };
                content = self.contents.get(self.shell.client(), &id.key, &follow.id, need).await?;
            }
            sources.push(Source { follow, content });
        }
        Ok(sources)
    }

    /// Takes a plan that was made as if the gate were open. If it rolls and the gate says no, plans with that answer.
    fn admit(&self, id: &WorkloadId, hoped: Plan, snapshot: Snapshot<'_>) -> Plan {
        let admission = hoped.roll.as_ref().map(|action| lock(&self.gate).admit(id, &action.ticket));
        let Some(admission) = admission.filter(|admission| *admission != Admission::Granted) else { return hoped };
        let refused = plan(&Snapshot { admission, ..snapshot }, Timestamp::now());
        // Seated before anything is awaited, so that it cannot miss the call when a place comes free.
        self.at_gate(|gate| gate.report(id, refused.seat.clone()));
        refused
    }

    /// Writes the record and the roll, if there is anything to write.
    async fn store(
        &self,
        id: &WorkloadId,
        workload: &Workload,
        plan: &mut Plan,
        memory: &mut Memory,
    ) -> Result<(), Error> {
        if !workload.annotated && plan.record.sources.is_empty() {
            memory.record = None;
            return Ok(());
        }
        if let Some(stored) = workload.record.as_ref().filter(|stored| !plan.record.supersedes(stored)) {
            memory.record = Some(if **stored == plan.record { stored.clone() } else { Arc::new(plan.record.clone()) });
            return Ok(());
        }
        let was_erased =
            memory.record.as_ref().is_some_and(|kept| workload.record.as_ref().is_none_or(|r| r.serial < kept.serial));
        plan.record.serial = plan.record.serial.saturating_add(1);
        if plan.roll.is_some() || !(was_erased && memory.is_fought()) {
            self.patch(id, workload, Some(&plan.record), plan.roll.as_ref().map(|action| &action.method)).await?;
            memory.superseded = Some(workload.version.clone());
            if was_erased {
                memory.count_restore();
            }
        }
        if plan.roll.is_some() {
            self.metrics.rolls.with_label_values(&[id.kind.name()]).inc();
        }
        memory.record = Some(Arc::new(plan.record.clone()));
        Ok(())
    }

    async fn patch(
        &self,
        id: &WorkloadId,
        seen: &Workload,
        record: Option<&Record>,
        roll: Option<&Method>,
    ) -> Result<(), Error> {
        let record = record.map(|record| json!(record).to_string());
        let mut patch =
            json!({"metadata": {"resourceVersion": seen.version, "annotations": {annotation::RECORD: record}}});
        let on_template = |key: &str, value: Value| json!({"template": {"metadata": {"annotations": {key: value}}}});
        match roll {
            Some(Method::Stamp(hash)) => patch["spec"] = on_template(&self.args.hash_annotation, json!(hash)),
            Some(Method::Touch(time)) => patch["spec"] = on_template(annotation::RESTARTED_AT, json!(time)),
            Some(Method::Restart(time)) => patch["spec"] = json!({"restartAt": time}),
            None => {}
        }
        let api = Api::<Metadata>::namespaced_with(self.shell.client(), &id.key.namespace, &id.kind.resource());
        let params = patched_by(NAME);
        api.patch(&id.key.name, &params, &Patch::Merge(patch)).await.map(drop).map_err(Error::Write)
    }
}

//! One reconcile: gather a snapshot, plan, write once with a precondition, and report.

use std::{sync::Arc, time::Duration};

use handover_runtime::{calls::throttled_for, clock, lock, output::causes, process::Next};

use super::{
    Controller, Error,
    announce::{self, Circumstances},
    contents::{self, Need},
    coverage::needs_config_maps,
    memory::{Memory, Step, Unrecorded},
    probes, store,
};
use crate::{
    gate::{Admission, Seat},
    optin::{Follow, MOST_SOURCES, OptIn},
    plan::{Plan, Reason, Snapshot, Source, SourceReport, State, plan},
    record::Record,
    source::Scope,
    workload::{Workload, WorkloadId},
};

const SOON: Duration = Duration::from_secs(1);
/// A watch that comes back calls for no reconcile, so the workloads that need it look this often at the least.
const UNWATCHED: Next = Next::Waiting(Duration::from_secs(15));

impl Controller {
    pub(super) async fn reconcile(&self, id: WorkloadId) -> Result<Next, Error> {
        let workload = lock(&self.index).workload(&id).cloned();
        let opt_in = workload.as_ref().and_then(|workload| workload.opt_in.as_ref());
        let gap = self.coverage.gap(&id, opt_in.is_some_and(needs_config_maps));
        let Some((workload, opt_in)) = workload.as_ref().zip(opt_in) else {
            return self.release(&id, workload.as_deref(), gap.is_none()).await;
        };
        let remembered = lock(&self.memories).remove(&id).filter(|memory| memory.uid == workload.uid);
        let mut memory = remembered.unwrap_or_else(|| Memory::of(workload));
        let result = if let Some(gap) = gap {
            self.set_aside(&id, workload, gap, &memory);
            Ok(UNWATCHED)
        } else if memory.superseded.as_ref() == Some(&workload.version) {
            // The cache has yet to show our own last write, and will call us when it does.
            Ok(Next::OnChange)
        } else if let Some((wait, reason)) = memory.backs_off(Step::Read) {
            self.set_aside(&id, workload, reason, &memory);
            Ok(Next::After(wait))
        } else if let Some(standby) = self.defer(&id, workload, opt_in, &mut memory).await {
            Ok(self.stand_by(&id, workload, standby, &mut memory).await)
        } else {
            self.follow(&id, workload, opt_in, &mut memory).await
        };
        if let Err(error) = &result
            && let Some(reason) = error.reason()
        {
            self.set_aside(&id, workload, reason, &memory);
            self.announce_failure(&id, workload, error, &mut memory).await;
        }
        lock(&self.memories).insert(id, memory);
        result
    }

    /// A workload that we cannot see, read for or write to must not go on passing for current, or block the gate.
    fn set_aside(&self, id: &WorkloadId, workload: &Workload, reason: Reason, memory: &Memory) {
        let (record, _) = memory.latest_record(workload);
        self.metrics.overrule(id, reason, self.recorded_expiries(id, record.as_deref()));
        let roll = record.as_ref().and_then(|record| record.roll.as_ref());
        let is_rolling = roll.is_some_and(|roll| !roll.landed && clock::now().duration_since(roll.at) < roll.timeout);
        self.at_gate(|gate| gate.stand_aside(id, is_rolling));
    }

    pub(super) fn recorded_expiries(&self, id: &WorkloadId, record: Option<&Record>) -> Vec<SourceReport> {
        record.map(|record| record.expiries(&lock(&self.index).pods(id))).unwrap_or_default()
    }

    /// Forgets a workload. One that opted out loses its record, or opting in again would roll it for old changes. Its
    /// stamp stays: taking that off would roll it.
    async fn release(&self, id: &WorkloadId, workload: Option<&Workload>, is_shown: bool) -> Result<Next, Error> {
        let remembered = lock(&self.memories).remove(id).filter(|memory| memory.record.is_none());
        self.metrics.forget(id);
        self.at_gate(|gate| gate.report(id, Seat::default()));
        // Another release may follow it under other flags.
        let workload = workload.filter(|workload| !self.is_anothers(workload.record.as_deref()));
        let Some(workload) = workload else { return Ok(Next::OnChange) };
        let mut memory = remembered.unwrap_or_else(|| Memory::of(workload));
        let result = match memory.backs_off(Step::Record) {
            _ if !is_shown => Ok(UNWATCHED),
            Some((wait, _)) => Ok(Next::After(wait)),
            None => self.erase_record(id, workload).await.map(|()| Next::OnChange),
        };
        if let Err(error) = &result {
            self.back_off(id, Step::Record, error, &mut memory);
            self.announce_failure(id, workload, error, &mut memory).await;
        }
        if !matches!(result, Ok(Next::OnChange)) {
            lock(&self.memories).insert(id.clone(), memory);
        }
        result
    }

    fn back_off(&self, id: &WorkloadId, step: Step, error: &Error, memory: &mut Memory) {
        if let Some(reason) = error.reason() {
            let wait = match throttled_for(error) {
                Some(pause) => memory.note_throttling(step, pause),
                None => memory.note_failure(step, reason, error.is_lasting()),
            };
            self.queue.add_after(id.clone(), wait);
        }
    }

    async fn announce_failure(&self, id: &WorkloadId, workload: &Workload, error: &Error, memory: &mut Memory) {
        if let Some(event) = error.reason().and_then(|reason| announce::failure(reason, &error.note(), memory)) {
            self.manager.event(workload.reference(id), event.type_, event.reason, &event.note).await;
        }
    }

    async fn follow(
        &self,
        id: &WorkloadId,
        workload: &Workload,
        opt_in: &OptIn,
        memory: &mut Memory,
    ) -> Result<Next, Error> {
        let (mut record, undone) = memory.latest_record(workload);
        let mut follows = lock(&self.index).follows(id, opt_in, record.as_deref());
        let circumstances = Circumstances {
            opt_in,
            is_new: record.is_none(),
            is_taken_over: self.is_anothers(record.as_deref()),
            too_many_sources: follows.len() > MOST_SOURCES,
        };
        follows.truncate(MOST_SOURCES);
        let reread = std::mem::take(&mut memory.must_reread);
        let sources = async {
            let sources = self.read(id, follows, reread).await?;
            self.rekey(id, &mut record, &sources).await.map(|()| sources)
        };
        let sources = sources.await;
        let sources = sources.inspect_err(|error| self.back_off(id, Step::Read, error, memory))?;
        memory.forget_failure(Step::Read);
        if let Some(wire) = &opt_in.policy.wire {
            let pods = lock(&self.index).pods(id);
            if probes::refresh(memory, wire, &sources, &pods).await {
                self.queue.add_after(id.clone(), SOON);
            }
        }

        let (pods, active_at) = {
            let index = lock(&self.index);
            (index.pods(id), index.active_at(id))
        };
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
            key_secret: &self.presence.release,
        };
        let hoped = plan(&snapshot, clock::now());
        if hoped.roll.is_some() {
            if let Some((wait, reason)) = memory.backs_off(Step::Roll) {
                self.metrics.report(id, hoped.report);
                self.set_aside(id, workload, reason, memory);
                return Ok(Next::After(wait));
            }
            let is_recent = |source: &Source| source.content.as_deref().is_none_or(contents::is_recent);
            if !reread && !sources.iter().all(is_recent) {
                memory.must_reread = true;
                return Ok(Next::After(Duration::ZERO));
            }
            // We date some changes ourselves, up to a second late. The new pods must not be older than that.
            let changed_at = hoped.record.sources.iter().filter_map(|history| Some(history.eras.last()?.since)).max();
            if let Some(wait) = changed_at.and_then(|at| at.duration_since(clock::earliest()).try_into().ok()) {
                return Ok(Next::After(wait));
            }
        }
        let plan = self.admit(id, hoped, snapshot);
        self.carry_out(id, workload, plan, &circumstances, memory).await
    }

    /// Writes what the plan says, and reports it.
    async fn carry_out(
        &self,
        id: &WorkloadId,
        workload: &Workload,
        mut plan: Plan,
        circumstances: &Circumstances<'_>,
        memory: &mut Memory,
    ) -> Result<Next, Error> {
        if !store::prepare(workload, &mut plan, memory) {
            memory.forget_failure(Step::Record);
        } else if plan.roll.is_none() {
            self.keep_record(id, workload, &mut plan, memory).await?;
        } else if let Err(error) = self.store(id, workload, &mut plan, memory).await {
            self.back_off(id, Step::Roll, &error, memory);
            // What it says of pods and expiries is true all the same.
            error.reason().inspect(|_| self.metrics.report(id, plan.report));
            return Err(error);
        }
        if plan.record.pending.is_none() {
            memory.forget_failure(Step::Roll);
        } else if let Some(reason) = memory.failure(Step::Roll).filter(|_| plan.report.reason == Reason::Queued) {
            // It queues only to try again.
            (plan.report.reason, plan.report.occasion) = (reason, None);
        }
        let events = announce::events(&plan, circumstances, memory);
        if let Some(Unrecorded::Failed(reason, _)) = memory.unrecorded
            && plan.report.reason.state() != State::Stale
            && plan.report.reason != Reason::Rejected
        {
            plan.report.reason = plan.report.reason.overruled_by(reason);
        }
        self.metrics.report(id, plan.report);
        self.at_gate(|gate| gate.report(id, plan.seat));
        for event in events {
            self.manager.event(workload.reference(id), event.type_, event.reason, &event.note).await;
        }
        let wake = plan.wake.map(|wake| Duration::try_from(wake.duration_since(clock::now())).unwrap_or_default());
        let retry = || memory.backs_off(Step::Record).map_or(Duration::ZERO, |(wait, _)| wait);
        let waits = [wake, memory.unrecorded.is_some().then(retry), memory.next_restore()];
        Ok(waits.into_iter().flatten().min().map_or(Next::OnChange, Next::After))
    }

    /// Writes a record that has no roll with it. If that fails we go on from memory, or a roll would never come due.
    async fn keep_record(
        &self,
        id: &WorkloadId,
        workload: &Workload,
        plan: &mut Plan,
        memory: &mut Memory,
    ) -> Result<(), Error> {
        if memory.backs_off(Step::Record).is_none()
            && let Err(error) = self.store(id, workload, plan, memory).await
        {
            let Some(reason) = error.reason() else { return Err(error) };
            self.back_off(id, Step::Record, &error, memory);
            match memory.unrecorded {
                Some(Unrecorded::Dropped(_)) if error.is_lasting() => {}
                // An answer that differs each time is no news.
                Some(Unrecorded::Failed(known, _)) if known == reason => {}
                _ => memory.unrecorded = Some(Unrecorded::Failed(reason, causes(&error).into())),
            }
        }
        memory.record = Some(Arc::new(plan.record.clone()));
        Ok(())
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
                content = self.contents.get(self.manager.client(), &id.key, &follow.id, need).await?;
            }
            sources.push(Source { follow, content });
        }
        Ok(sources)
    }

    /// Takes a plan that was made as if the gate were open. If it rolls and the gate says no, plans with that answer.
    fn admit(&self, id: &WorkloadId, hoped: Plan, snapshot: Snapshot<'_>) -> Plan {
        let Some(ticket) = hoped.roll.as_ref().and_then(|action| action.ticket.as_ref()) else { return hoped };
        let admission = lock(&self.gate).admit(id, ticket);
        self.at_gate(|gate| gate.due());
        if admission == Admission::Granted {
            return hoped;
        }
        let refused = plan(&Snapshot { admission, ..snapshot }, clock::now());
        // Seated before anything is awaited, so that it cannot miss the call when a place comes free.
        self.at_gate(|gate| gate.report(id, refused.seat.clone()));
        refused
    }
}

//! Everything that one decision rests on, and how it is gathered.
//!
//! What the caches show is taken at once. What costs a request is `None` until the plan asks for it as [`Evidence`].

mod probes;
mod rekey;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use handover_runtime::{clock, lock};
use jiff::Timestamp;

use super::{
    Context, Intervals, Source,
    error::Error,
    memory::{Memory, Served, Step},
    older_release::OlderRelease,
};
use crate::{
    api::{
        Reason, Workload,
        annotations::{MOST_SOURCES, OptIn},
        record::Record,
    },
    cluster::{contents::Freshness, releases::Liveness},
    limiter::Admission,
    material::Digest,
    source::{Scope, SourceKind},
    workload::{Pod, WorkloadId},
};

/// How soon we come back for the pods that one reconcile had no time to probe.
const NEXT_PROBES: Duration = Duration::from_secs(1);

pub struct Snapshot<'a> {
    pub intervals: &'a Intervals,
    /// This release. Its name is where it keeps the key of the keyed digests.
    pub release: &'a str,
    pub id: WorkloadId,
    /// `None` if it is gone, or has neither an opt-in nor a record.
    pub workload: Option<Arc<Workload>>,
    /// Why the caches cannot be trusted for this workload, if a watch is down.
    pub watch_gap: Option<Reason>,
    pub memory: Memory,
    /// The later of the workload's record and the one in `memory`.
    pub record: Option<Arc<Record>>,
    /// Someone brought an older record back along with an older template: they undid a rollout on purpose.
    pub undone: bool,
    /// The monotonic clock, which back-offs go by.
    pub instant: Instant,
    /// The earliest that the apiserver's clock can show now.
    pub earliest_now: Timestamp,

    /// From [`Evidence::OtherRelease`].
    pub other_release: Option<OtherRelease>,
    /// From [`Evidence::Sources`], as is all down to `active_at`.
    pub sources: Option<Vec<Source>>,
    /// They came from [`Evidence::RecentSources`].
    pub is_reread: bool,
    pub has_too_many_sources: bool,
    pub pods: Vec<Pod>,
    pub can_probe: bool,
    /// When the workload or one of its pods last changed.
    pub active_at: Timestamp,

    /// The limiter's answer, once a slot was requested.
    pub admission: Option<Admission>,
    /// Why a roll was refused together with its record, once that has happened.
    pub refusal: Option<String>,
}

/// What the plan may ask for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Evidence {
    /// Whether the release that wrote the record still runs.
    OtherRelease,
    /// The followed sources, the pods, and what those serve.
    Sources,
    /// The same, with every reading that is not recent made anew.
    RecentSources,
}

/// The writer of a record that is not ours.
#[derive(Debug, Clone)]
pub enum OtherRelease {
    /// The record names nobody, and nobody has written over ours.
    Absent,
    /// It cannot be asked, and has written over our record. We try again at this time.
    Older(Instant),
    /// What asking has shown, and when to ask again.
    Named(Liveness, Instant),
}

impl<'a> Snapshot<'a> {
    /// The workload's memory is in the snapshot until the reconcile puts it back.
    pub(super) fn take(context: &'a Context<'_>, id: WorkloadId) -> Self {
        let cluster = context.cluster;
        let workload = lock(&cluster.index).workload(&id).cloned();
        let opt_in = workload.as_ref().and_then(|workload| workload.opt_in.as_ref());
        let watch_gap = cluster.coverage.gap(&id, opt_in.is_some_and(|it| it.may_follow(SourceKind::ConfigMap)));
        let memory = match (lock(&context.memories).remove(&id), &workload) {
            (Some(kept), Some(it)) if kept.uid == it.uid && (opt_in.is_some() || kept.record.is_none()) => kept,
            _ => workload.as_deref().map(Memory::of).unwrap_or_default(),
        };
        Self { watch_gap, ..Self::new(&context.settings.intervals, &cluster.releases.ours, id, workload, memory) }
    }

    /// One that needs no further evidence, for a plan that is only shown and not carried out.
    pub fn offline(
        intervals: &'a Intervals,
        id: WorkloadId,
        workload: Workload,
        sources: Vec<Source>,
        pods: Vec<Pod>,
    ) -> Self {
        Self {
            earliest_now: Timestamp::MAX,
            other_release: Some(OtherRelease::Absent),
            sources: Some(sources),
            is_reread: true,
            pods,
            ..Self::new(intervals, "", id, Some(Arc::new(workload)), Memory::default())
        }
    }

    fn new(
        intervals: &'a Intervals,
        release: &'a str,
        id: WorkloadId,
        workload: Option<Arc<Workload>>,
        memory: Memory,
    ) -> Self {
        let (record, undone) = workload.as_ref().map(|workload| memory.latest_record(workload)).unwrap_or_default();
        Self {
            intervals,
            release,
            id,
            workload,
            watch_gap: None,
            memory,
            record,
            undone,
            instant: Instant::now(),
            earliest_now: clock::earliest(),
            other_release: None,
            sources: None,
            is_reread: false,
            has_too_many_sources: false,
            pods: Vec::new(),
            can_probe: false,
            active_at: Timestamp::UNIX_EPOCH,
            admission: None,
            refusal: None,
        }
    }

    /// The workload, if it opts in.
    pub fn followed(&self) -> Option<(&Workload, &OptIn)> {
        self.workload.as_deref().and_then(|workload| Some((workload, workload.opt_in.as_ref()?)))
    }

    /// What the pods serve. `None` where they cannot be reached, so that the record's finding stands.
    pub fn served(&self) -> Option<&Served> {
        self.can_probe.then_some(&self.memory.served)
    }

    /// Whether the record names another release.
    pub fn is_anothers(&self) -> bool {
        self.record.as_deref().and_then(Record::release).is_some_and(|named| named != self.release)
    }

    pub(super) fn read_clocks(&mut self) {
        (self.instant, self.earliest_now) = (Instant::now(), clock::earliest());
    }

    pub(super) async fn gather(&mut self, context: &Context<'_>, evidence: Evidence) -> Result<(), Error> {
        let workload = self.workload.clone();
        let no_opt_in = OptIn::default();
        let opt_in = workload.as_ref().and_then(|workload| workload.opt_in.as_ref()).unwrap_or(&no_opt_in);
        match evidence {
            Evidence::OtherRelease => self.other_release = Some(self.find_other_release(context, opt_in).await),
            Evidence::Sources => self.read_sources(context, opt_in, false).await?,
            Evidence::RecentSources => self.read_sources(context, opt_in, true).await?,
        }
        Ok(())
    }

    async fn find_other_release(&mut self, context: &Context<'_>, opt_in: &OptIn) -> OtherRelease {
        let Some(record) = self.record.as_deref() else { return OtherRelease::Absent };
        let (releases, namespace, memory) = (&context.cluster.releases, &self.id.key.namespace, &mut self.memory);
        // What we remember would otherwise pass for the latest record, should the other's be erased.
        let was_ours = memory.record.take().is_some();
        if let Some(release) = record.served_by.as_deref() {
            if was_ours {
                releases.note_write(namespace, release).await;
            }
        } else {
            let follows = lock(&context.cluster.index).follows(&self.id, opt_in, Some(record));
            let versions = follows.iter().map(|(_, version)| version).chain([&opt_in.policy.request]);
            let inputs = Digest::of(versions.map(|version| version.as_deref().unwrap_or_default()));
            let (seen, now) = ((record.serial, inputs), self.instant);
            if was_ours {
                memory.older_release = Some(OlderRelease::overwrote(memory.older_release.as_deref(), seen, now).into());
            }
            if let Some(older) = &mut memory.older_release {
                return OtherRelease::Older(older.observe(seen, releases.takeover_after, now));
            }
        }
        let Some(release) = record.release() else { return OtherRelease::Absent };
        let (liveness, until) = releases.liveness(namespace, release).await;
        OtherRelease::Named(liveness, until)
    }

    async fn read_sources(&mut self, context: &Context<'_>, opt_in: &OptIn, recent: bool) -> Result<(), Error> {
        let (cluster, id) = (context.cluster, &self.id);
        let follows = lock(&cluster.index).follows(id, opt_in, self.record.as_deref());
        self.has_too_many_sources = follows.len() > MOST_SOURCES;
        let mut sources = Vec::with_capacity(follows.len().min(MOST_SOURCES));
        for (follow, version) in follows.into_iter().take(MOST_SOURCES) {
            let mut content = None;
            if let Some(version) = version {
                let key = if follow.scope == Scope::Material { None } else { Some(cluster.keys.get().await?) };
                let freshness = Freshness { version: &version, key: key.as_ref(), recent };
                content = cluster.contents.get(cluster.manager.client(), &id.key, &follow.id, freshness).await?;
            }
            sources.push(Source { follow, content });
        }
        if let Some(record) = &mut self.record {
            rekey::rekey(cluster, id, record, &sources).await?;
        }
        self.memory.forget_failure(Step::Read);
        if let Some(probe) = &opt_in.policy.probe {
            let pods = lock(&cluster.index).pods(id);
            if probes::refresh(&mut self.memory, probe, &sources, &pods).await {
                context.queue.add_after(id.clone(), NEXT_PROBES);
            }
        }
        let index = lock(&cluster.index);
        (self.pods, self.active_at, self.can_probe) = (index.pods(id), index.active_at(id), true);
        // An answer that the limiter gave before these reads may no longer stand.
        (self.sources, self.is_reread, self.admission) = (Some(sources), recent, None);
        Ok(())
    }
}

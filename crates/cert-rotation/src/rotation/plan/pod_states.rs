//! Which pods have which content.

use jiff::Timestamp;

use crate::{
    api::{
        SourceReport,
        record::{History, Revision},
    },
    material::{Cause, Verdict},
    rotation::Source,
    source::{Scope, SourceId},
    workload::Pod,
};

/// What is known of a pod, from best to worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum PodState {
    /// It started with the present content of every source.
    Current,
    /// It is older than a source's last write, which we did not see.
    Unproven,
    /// That, and it started before the certificate was valid.
    Predates,
    /// It is of an earlier template, which did not use the source.
    Lacking,
    /// It started with a content that we saw change.
    Old,
}

/// One source, its history, and the pods.
#[derive(Clone, Copy)]
pub struct SourceState<'a> {
    pub source: &'a Source,
    pub history: &'a History,
    pub pods: &'a [Pod],
}

impl<'a> SourceState<'a> {
    pub fn id(self) -> &'a SourceId {
        &self.source.follow.id
    }

    pub fn pod_state(self, pod: &Pod) -> PodState {
        if self.source.digest().is_none() {
            PodState::Current
        } else if self.is_lacking_in(pod) {
            PodState::Lacking
        } else if self.history.is_outdated(pod) {
            PodState::Old
        } else if self.history.revision_of(pod).is_some() {
            PodState::Current
        } else if self.source.is_newer_than(pod) {
            PodState::Predates
        } else {
            PodState::Unproven
        }
    }

    fn is_lacking_in(self, pod: &Pod) -> bool {
        self.source.follow.reference.is_some() && pod.lacks(self.id())
    }

    fn users(self) -> impl Iterator<Item = &'a Pod> {
        self.pods.iter().filter(move |pod| !self.is_lacking_in(pod))
    }

    /// The pods that are to stay and started with an earlier content.
    pub fn old_pods(self) -> impl Iterator<Item = &'a Pod> {
        self.pods.iter().filter(move |pod| pod.deleted.is_none() && self.pod_state(pod) == PodState::Old)
    }

    /// The revisions that the pods started with.
    fn in_use(self) -> impl Iterator<Item = &'a Revision> {
        self.users().filter_map(move |pod| self.history.started_with(pod))
    }

    /// No pod's certificate is valid for longer than this.
    pub fn earliest_expiry(self) -> Option<Timestamp> {
        self.in_use().filter_map(|revision| Some(revision.leaf?.expires)).min()
    }

    /// Whether new pods would lack a source that they need, or that the present ones had.
    pub fn is_missing(self) -> bool {
        let was_used =
            self.source.follow.reference.is_some() && self.in_use().any(|revision| revision.digest.is_some());
        self.source.content.is_none() && (self.source.is_required() || was_used)
    }

    /// The material's own verdict, unless it is less than the pods have.
    pub fn verdict(self, now: Timestamp) -> Verdict {
        let material = self.source.material();
        let verdict = material.map_or(Verdict::Good, |material| material.verdict(now));
        let is_judged = self.source.content.is_some() && self.source.follow.scope != Scope::Unchecked;
        if !is_judged || matches!(verdict, Verdict::Rejected(..)) {
            verdict
        } else if self.source.digest().is_none() && self.in_use().any(|revision| revision.digest.is_some()) {
            Verdict::Rejected(Cause::BadCertificate, "it no longer holds certificate material".to_owned())
        } else if !material.is_some_and(|material| material.is_pair())
            && self.in_use().any(|revision| revision.leaf.is_some())
        {
            Verdict::Rejected(Cause::BadKey, "it no longer holds both a certificate and its key".to_owned())
        } else {
            verdict
        }
    }

    /// `None` for a Secret that `auto` follows only in case it gains certificate material.
    pub fn report(self, now: Timestamp) -> Option<SourceReport> {
        let rejected = if let Verdict::Rejected(cause, _) = self.verdict(now) { Some(cause) } else { None };
        let known = self.users().filter_map(|pod| self.history.revisions.get(self.history.revision_of(pod)?));
        (self.source.digest().is_some() || self.source.content.is_none() || rejected.is_some()).then(|| SourceReport {
            source: self.id().clone(),
            stored_expiry: self.source.leaf().map(|leaf| leaf.expires),
            in_use_expiry: known.filter_map(|revision| Some(revision.leaf?.expires)).min(),
            rejected,
        })
    }
}

/// All sources and all pods of a workload.
pub struct PodStates<'a> {
    pub sources: Vec<SourceState<'a>>,
    pub pods: Vec<(&'a Pod, PodState)>,
}

impl<'a> PodStates<'a> {
    pub fn new(sources: &'a [Source], histories: &'a [History], pods: &'a [Pod]) -> Self {
        let sources: Vec<_> =
            sources.iter().zip(histories).map(|(source, history)| SourceState { source, history, pods }).collect();
        let worst = |pod| sources.iter().map(|source| source.pod_state(pod)).max().unwrap_or(PodState::Current);
        Self { pods: pods.iter().map(|pod| (pod, worst(pod))).collect(), sources }
    }

    /// The pods that are not terminating.
    pub fn staying(&self) -> impl Iterator<Item = (&'a Pod, PodState)> {
        self.pods.iter().copied().filter(|(pod, _)| pod.deleted.is_none())
    }

    /// The states of those. Within one second, a pod of a later revision is the newer.
    pub fn newest_first(&self) -> impl Iterator<Item = PodState> {
        let revisions =
            |pod: &Pod| self.sources.iter().filter_map(|source| source.history.revision_of(pod)).sum::<usize>();
        let mut pods: Vec<_> = self.staying().collect();
        pods.sort_by_cached_key(|(pod, _)| std::cmp::Reverse((pod.created, revisions(pod))));
        pods.into_iter().map(|(_, state)| state)
    }

    /// The sources that have something to follow.
    pub fn with_content(&self) -> impl Iterator<Item = SourceState<'a>> {
        self.sources.iter().copied().filter(|state| state.source.digest().is_some())
    }

    /// The sources that some pod must be replaced for.
    pub fn changed(&self) -> impl Iterator<Item = SourceState<'a>> {
        self.with_content().filter(|source| source.old_pods().next().is_some())
    }

    /// When the first certificate in use of those sources expires.
    pub fn earliest_old_expiry(&self) -> Option<Timestamp> {
        self.changed().filter_map(SourceState::earliest_expiry).min()
    }

    /// The hash for the pod template. For one TLS Secret it is the canary hash.
    pub fn stamp(&self) -> String {
        let parts: Vec<_> = self.with_content().map(|state| (state.id(), state.source)).collect();
        if let [(_, only)] = parts[..]
            && let Some(canary) = only.canary()
        {
            return canary.to_owned();
        }
        let fields = parts.into_iter().flat_map(|(id, source)| {
            let digest = || source.digest().as_ref().map(hex::encode).unwrap_or_default();
            [id.to_string(), source.canary().map_or_else(digest, str::to_owned)]
        });
        hex::encode(handover_common::hash::sha256_fields(fields))
    }
}

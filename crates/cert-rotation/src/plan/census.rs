//! Which pods have which content.

use jiff::Timestamp;

use super::{Source, report::SourceReport};
use crate::{
    material::{Cause, Verdict},
    record::{Era, History},
    source::{Scope, SourceId},
    workload::Pod,
};

/// What is known of a pod, from best to worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Standing {
    /// It started with the present content of every source.
    Fresh,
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
pub(super) struct Tracked<'a> {
    pub source: &'a Source,
    pub history: &'a History,
    pub pods: &'a [Pod],
}

impl<'a> Tracked<'a> {
    pub fn id(self) -> &'a SourceId {
        &self.source.follow.id
    }

    pub fn standing(self, pod: &Pod) -> Standing {
        if self.source.digest().is_none() {
            Standing::Fresh
        } else if self.is_lacking_in(pod) {
            Standing::Lacking
        } else if self.history.is_outdated(pod) {
            Standing::Old
        } else if self.history.era_of(pod).is_some() {
            Standing::Fresh
        } else if self.source.is_newer_than(pod) {
            Standing::Predates
        } else {
            Standing::Unproven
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
        self.pods.iter().filter(move |pod| pod.deleted.is_none() && self.standing(pod) == Standing::Old)
    }

    fn held(self) -> impl Iterator<Item = &'a Era> {
        self.users().filter_map(move |pod| self.history.held_by(pod))
    }

    /// No pod's certificate is valid for longer than this.
    pub fn earliest_expiry(self) -> Option<Timestamp> {
        self.held().filter_map(|era| Some(era.leaf?.expires)).min()
    }

    /// Whether new pods would lack a source that they need, or that the present ones had.
    pub fn is_missed(self) -> bool {
        let was_used = self.source.follow.reference.is_some() && self.held().any(|era| era.digest.is_some());
        self.source.content.is_none() && (self.source.is_required() || was_used)
    }

    /// The material's own verdict, unless it is less than the pods have.
    pub fn verdict(self, now: Timestamp) -> Verdict {
        let material = self.source.material();
        let verdict = material.map_or(Verdict::Good, |material| material.verdict(now));
        let is_judged = self.source.content.is_some() && self.source.follow.scope != Scope::Unchecked;
        if !is_judged || matches!(verdict, Verdict::Rejected(..)) {
            verdict
        } else if self.source.digest().is_none() && self.held().any(|era| era.digest.is_some()) {
            Verdict::Rejected(Cause::BadCertificate, "it no longer holds certificate material".to_owned())
        } else if !material.is_some_and(|material| material.is_pair()) && self.held().any(|era| era.leaf.is_some()) {
            Verdict::Rejected(Cause::BadKey, "it no longer holds both a certificate and its key".to_owned())
        } else {
            verdict
        }
    }

    /// `None` for a Secret that `auto` merely keeps an eye on, in case it gains certificate material.
    pub fn report(self, now: Timestamp) -> Option<SourceReport> {
        let rejected = if let Verdict::Rejected(cause, _) = self.verdict(now) { Some(cause) } else { None };
        let known = self.users().filter_map(|pod| self.history.eras.get(self.history.era_of(pod)?));
        (self.source.digest().is_some() || self.source.content.is_none() || rejected.is_some()).then(|| SourceReport {
            source: self.id().clone(),
            stored_expiry: self.source.leaf().map(|leaf| leaf.expires),
            in_use_expiry: known.filter_map(|era| Some(era.leaf?.expires)).min(),
            rejected,
        })
    }
}

/// All sources and all pods of a workload.
pub(super) struct Census<'a> {
    pub sources: Vec<Tracked<'a>>,
    pub pods: Vec<(&'a Pod, Standing)>,
}

impl<'a> Census<'a> {
    pub fn take(sources: &'a [Source], histories: &'a [History], pods: &'a [Pod]) -> Self {
        let sources: Vec<_> =
            sources.iter().zip(histories).map(|(source, history)| Tracked { source, history, pods }).collect();
        let worst = |pod| sources.iter().map(|tracked| tracked.standing(pod)).max().unwrap_or(Standing::Fresh);
        Self { pods: pods.iter().map(|pod| (pod, worst(pod))).collect(), sources }
    }

    /// The pods that are not terminating.
    pub fn staying(&self) -> impl Iterator<Item = (&'a Pod, Standing)> {
        self.pods.iter().copied().filter(|(pod, _)| pod.deleted.is_none())
    }

    /// The standings of those. Within one second, a pod of a later era is the newer.
    pub fn newest_first(&self) -> impl Iterator<Item = Standing> {
        let eras = |pod: &Pod| self.sources.iter().filter_map(|tracked| tracked.history.era_of(pod)).sum::<usize>();
        let mut pods: Vec<_> = self.staying().collect();
        pods.sort_by_cached_key(|(pod, _)| std::cmp::Reverse((pod.created, eras(pod))));
        pods.into_iter().map(|(_, standing)| standing)
    }

    /// The sources that have something to follow.
    pub fn with_content(&self) -> impl Iterator<Item = Tracked<'a>> {
        self.sources.iter().copied().filter(|tracked| tracked.source.digest().is_some())
    }

    /// The sources that some pod must be replaced for.
    pub fn changed(&self) -> impl Iterator<Item = Tracked<'a>> {
        self.with_content().filter(|tracked| tracked.old_pods().next().is_some())
    }

    /// The hash for the pod template. For one TLS Secret it is the canary hash.
    pub fn stamp(&self) -> String {
        let parts: Vec<_> = self.with_content().map(|tracked| (tracked.id(), tracked.source)).collect();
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

//! One namespace at one moment. Whatever could not be read is a [`Failure`], and never an empty list.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    consumer::{Consumer, Profile},
    failure::{Failure, Known},
    secret::SecretInfo,
    workload::{Pod, Workload, WorkloadKind},
};
use crate::api::{Claim, GuardReason, Holder};

#[derive(Debug, Clone)]
pub struct NamespaceView {
    /// Whether the namespace is being deleted. Only a live read tells.
    pub terminating: bool,
    /// Sorted by name.
    pub secrets: Vec<Arc<SecretInfo>>,
    pub workloads: Known<Workloads>,
    /// By the name of the profile.
    pub profiles: Known<BTreeMap<String, Known<Consumers>>>,
}

/// The consumers of one profile.
#[derive(Debug, Clone)]
pub struct Consumers {
    pub profile: Arc<Profile>,
    /// The plural name of the kind.
    pub resource: String,
    /// Sorted by name.
    pub items: Vec<Arc<Consumer>>,
}

/// The pods and workloads.
#[derive(Debug, Clone, Default)]
pub struct Workloads {
    pub pods: Vec<Arc<Pod>>,
    /// Sorted by kind and name.
    workloads: Vec<Arc<Workload>>,
    /// The kinds that could not be read, where `None` is pods. Only the guard works with any.
    failures: Vec<(Option<WorkloadKind>, Failure)>,
}

impl NamespaceView {
    pub fn secret(&self, name: &str) -> Option<&Arc<SecretInfo>> {
        self.secrets.get(self.secrets.binary_search_by(|secret| (*secret.name).cmp(name)).ok()?)
    }

    pub fn consumers(&self, profile: &str) -> Known<&Consumers> {
        match self.profiles.as_ref().map_err(Clone::clone)?.get(profile) {
            Some(consumers) => consumers.as_ref().map_err(Clone::clone),
            None => Err(Failure::new(GuardReason::ProfileNotFound, format!("there is no ConsumerProfile {profile}"))),
        }
    }

    /// Why each thing that could not be read was not.
    pub fn failures(&self) -> impl Iterator<Item = &Failure> {
        let consumers = self.profiles.iter().flatten().filter_map(|(_, consumers)| consumers.as_ref().err());
        let workloads = self.workloads.iter().flat_map(Workloads::failures).chain(self.workloads.as_ref().err());
        consumers.chain(self.profiles.as_ref().err()).chain(workloads)
    }

    /// Whether some watch has yet to deliver its first list.
    pub fn is_loading(&self) -> bool {
        self.failures().any(|failure| failure.reason == GuardReason::Loading)
    }

    /// The consumers of each profile that could be read.
    pub fn readable_consumers(&self) -> impl Iterator<Item = &Consumers> {
        self.profiles.iter().flatten().filter_map(|(_, consumers)| consumers.as_ref().ok())
    }
}

impl Consumers {
    pub fn get(&self, name: &str) -> Option<&Consumer> {
        Some(self.items.get(self.items.binary_search_by(|consumer| consumer.name.as_str().cmp(name)).ok()?)?)
    }

    /// Whether the claim's holder would be among these consumers.
    pub fn has_kind_of(&self, claim: &Claim) -> bool {
        self.profile.spec.group == claim.group && self.resource == claim.resource
    }

    /// Why these consumers may name more than we read.
    pub fn unreadable(&self) -> Option<Failure> {
        let (consumer, why) = self.items.iter().find_map(|item| Some((&item.name, item.unreadable.as_ref()?)))?;
        let Profile { name, spec, .. } = &*self.profile;
        Some(Failure::new(
            GuardReason::InvalidProfile,
            format!("ConsumerProfile {name}: in {}/{consumer}, {why}", spec.kind),
        ))
    }
}

impl Workloads {
    pub fn new(pods: Vec<Arc<Pod>>, mut workloads: Vec<Arc<Workload>>) -> Self {
        workloads.sort_by(|a, b| a.id.cmp(&b.id));
        Self { pods, workloads, failures: Vec::new() }
    }

    /// Whatever could be read. A kind that could not is noted, and hides no other.
    pub fn partial(
        pods: Known<Vec<Arc<Pod>>>,
        kinds: impl IntoIterator<Item = (WorkloadKind, Known<Vec<Arc<Workload>>>)>,
    ) -> Self {
        let (mut workloads, mut failures) = (Vec::new(), Vec::new());
        let pods = pods.map_err(|failure| failures.push((None, failure))).unwrap_or_default();
        for (kind, listed) in kinds {
            workloads.extend(listed.map_err(|failure| failures.push((Some(kind), failure))).unwrap_or_default());
        }
        Self { failures, ..Self::new(pods, workloads) }
    }

    /// All of it, or nothing.
    pub fn complete(self) -> Known<Self> {
        let failure = self.failures().next().cloned();
        failure.map_or(Ok(self), Err)
    }

    pub fn failures(&self) -> impl Iterator<Item = &Failure> {
        self.failures.iter().map(|(_, failure)| failure)
    }

    /// Why the pods are unknown, if they are.
    pub fn pods_failure(&self) -> Option<&Failure> {
        self.failures.iter().find(|(kind, _)| kind.is_none()).map(|(_, failure)| failure)
    }

    pub fn all(&self) -> &[Arc<Workload>] {
        &self.workloads
    }

    pub fn get(&self, id: &Holder) -> Option<&Workload> {
        Some(self.workloads.get(self.workloads.binary_search_by(|workload| workload.id.cmp(id)).ok()?)?)
    }

    /// The workload that made this pod.
    pub fn workload_of(&self, pod: &Pod) -> Option<&Workload> {
        self.get(pod.owner.as_ref()?)
    }

    /// The holder for a pod: its outermost workload, so that pods can come and go without a write to the Secret.
    pub fn holder_of_pod(&self, pod: &Pod) -> Holder {
        match self.workload_of(pod) {
            Some(workload) => self.holder_of_workload(workload).clone(),
            None => pod.owner.clone().unwrap_or_else(|| Holder::new("Pod", &pod.name)),
        }
    }

    pub fn holder_of_workload<'a>(&'a self, workload: &'a Workload) -> &'a Holder {
        let is_unread = |owner: &Holder| {
            self.failures.iter().filter_map(|(kind, _)| *kind).any(|kind| kind.resource().kind == *owner.kind)
        };
        let owner = workload.owner.as_ref().filter(|owner| self.get(owner).is_some() || is_unread(owner));
        owner.unwrap_or(&workload.id)
    }
}

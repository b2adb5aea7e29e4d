//! One namespace at one moment, with a gap wherever something could not be read.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use handover_runtime::{calls::throttled_for, output::causes};
use kube::api::ApiResource;

use super::{Consumer, Holder, Pod, Profile, SecretInfo, Workload, WorkloadKind};
use crate::api::CredentialGuard;

/// Something that was read, or why it was not.
pub type Known<T> = Result<T, Failure>;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub reason: Reason,
    pub message: String,
    /// The kind whose list failed, so that one request can tell whether it still does.
    pub unlisted: Option<Arc<ApiResource>>,
    /// How long the apiserver has asked us to wait.
    pub retry_after: Option<Duration>,
}

/// The reasons of a guard's `Ready` condition when it is false.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    InvalidSpec,
    InvalidProfile,
    ProfileNotFound,
    Forbidden,
    Throttled,
    ListFailed,
    WriteFailed,
    /// A watch has not delivered its first list. This passes, and is reported only if it takes long.
    Loading,
    ProfileChanged,
    UnreadableRecord,
    Unprotected,
    /// Holds are due, and are taking long to write.
    Placing,
    KindNotServed,
}

impl Failure {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), unlisted: None, retry_after: None }
    }

    /// A failed call, which has this reason unless it was throttled. `what` says what could not be done.
    pub fn of_call(reason: Reason, what: &str, error: &(dyn std::error::Error + 'static)) -> Self {
        let retry_after = throttled_for(error);
        let reason = if retry_after.is_some() { Reason::Throttled } else { reason };
        Self { retry_after, ..Self::new(reason, format!("{what}: {}", causes(error))) }
    }

    /// A failed read of `what`.
    pub fn reading(what: &str, error: &kube::Error) -> Self {
        let forbidden = matches!(error, kube::Error::Api(status) if status.is_forbidden());
        let reason = if forbidden { Reason::Forbidden } else { Reason::ListFailed };
        Self::of_call(reason, &format!("cannot read {what}"), error)
    }

    /// A failed list of a namespaced kind.
    pub fn listing(resource: &ApiResource, error: &kube::Error) -> Self {
        Self { unlisted: Some(Arc::new(resource.clone())), ..Self::reading(&resource.plural, error) }
    }

    /// Whether there may be consumers that we do not see. A kind that is not served has none.
    pub fn hides_consumers(&self) -> bool {
        self.reason != Reason::KindNotServed
    }
}

#[derive(Debug, Clone)]
pub struct Snapshot {
    /// Whether the namespace is being deleted. Only a live read tells.
    pub terminating: bool,
    /// Whether a guard with holds has gone, and so has the CRD of guards. Only a live read tells.
    pub guards_undefined: bool,
    pub guards: Vec<Arc<CredentialGuard>>,
    /// Sorted by name.
    pub secrets: Vec<Arc<SecretInfo>>,
    pub runtime: Known<Runtime>,
    /// By the name of the profile.
    pub profiles: Known<BTreeMap<String, Known<Consumers>>>,
    /// Answers to an earlier plan's inquiries.
    pub presence: BTreeMap<Inquiry, Known<Roster>>,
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
pub struct Runtime {
    pub pods: Vec<Arc<Pod>>,
    /// Sorted by kind and name.
    workloads: Vec<Arc<Workload>>,
    /// The kinds that could not be read, where `None` is pods. Only the guard's snapshots have any.
    gaps: Vec<(Option<WorkloadKind>, Failure)>,
}

/// Asks after what no watch of the guard shows.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Inquiry {
    /// The objects of a kind that no profile reads.
    Holders { group: String, resource: String, kind: Box<str> },
    /// The Secrets that `ApplicationCredential`s log in with.
    Logins,
}

/// The objects of one kind, by name.
pub type Roster = BTreeMap<Box<str>, Presence>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Presence {
    Gone,
    Present,
    Terminating,
}

impl Snapshot {
    pub fn secret(&self, name: &str) -> Option<&Arc<SecretInfo>> {
        self.secrets.get(self.secrets.binary_search_by(|secret| (*secret.name).cmp(name)).ok()?)
    }

    pub fn consumers(&self, profile: &str) -> Known<&Consumers> {
        match self.profiles.as_ref().map_err(Clone::clone)?.get(profile) {
            Some(consumers) => consumers.as_ref().map_err(Clone::clone),
            None => Err(Failure::new(Reason::ProfileNotFound, format!("there is no ConsumerProfile {profile}"))),
        }
    }

    /// Why each thing that could not be read was not.
    pub fn gaps(&self) -> impl Iterator<Item = &Failure> {
        let consumers = self.profiles.iter().flatten().filter_map(|(_, consumers)| consumers.as_ref().err());
        let runtime = self.runtime.iter().flat_map(Runtime::gaps).chain(self.runtime.as_ref().err());
        let rosters = self.presence.values().filter_map(|roster| roster.as_ref().err());
        consumers.chain(self.profiles.as_ref().err()).chain(runtime).chain(rosters)
    }

    /// Whether some watch has yet to deliver its first list.
    pub fn is_loading(&self) -> bool {
        self.gaps().any(|failure| failure.reason == Reason::Loading)
    }
}

impl Consumers {
    pub fn get(&self, name: &str) -> Option<&Consumer> {
        Some(self.items.get(self.items.binary_search_by(|consumer| consumer.name.as_str().cmp(name)).ok()?)?)
    }

    /// Why these consumers may name more than we read.
    pub fn unreadable(&self) -> Option<Failure> {
        let (consumer, why) = self.items.iter().find_map(|item| Some((&item.name, item.unreadable.as_ref()?)))?;
        let Profile { name, spec, .. } = &*self.profile;
        Some(Failure::new(
            Reason::InvalidProfile,
            format!("ConsumerProfile {name}: in {}/{consumer}, {why}", spec.kind),
        ))
    }
}

impl Runtime {
    pub fn new(pods: Vec<Arc<Pod>>, mut workloads: Vec<Arc<Workload>>) -> Self {
        workloads.sort_by(|a, b| a.id.cmp(&b.id));
        Self { pods, workloads, gaps: Vec::new() }
    }

    /// Whatever could be read. A kind that could not leaves a gap, and hides no other.
    pub fn partial(
        pods: Known<Vec<Arc<Pod>>>,
        kinds: impl IntoIterator<Item = (WorkloadKind, Known<Vec<Arc<Workload>>>)>,
    ) -> Self {
        let (mut workloads, mut gaps) = (Vec::new(), Vec::new());
        let pods = pods.map_err(|failure| gaps.push((None, failure))).unwrap_or_default();
        for (kind, listed) in kinds {
            workloads.extend(listed.map_err(|failure| gaps.push((Some(kind), failure))).unwrap_or_default());
        }
        Self { gaps, ..Self::new(pods, workloads) }
    }

    /// All of it, or nothing.
    pub(super) fn whole(self) -> Known<Self> {
        let gap = self.gaps().next().cloned();
        gap.map_or(Ok(self), Err)
    }

    pub fn gaps(&self) -> impl Iterator<Item = &Failure> {
        self.gaps.iter().map(|(_, failure)| failure)
    }

    /// Why the pods are unknown, if they are.
    pub fn gap_in_pods(&self) -> Option<&Failure> {
        self.gaps.iter().find(|(kind, _)| kind.is_none()).map(|(_, failure)| failure)
    }

    pub fn workloads(&self) -> &[Arc<Workload>] {
        &self.workloads
    }

    pub fn workload(&self, id: &Holder) -> Option<&Workload> {
        Some(self.workloads.get(self.workloads.binary_search_by(|workload| workload.id.cmp(id)).ok()?)?)
    }

    /// The workload that made this pod.
    pub fn maker(&self, pod: &Pod) -> Option<&Workload> {
        self.workload(pod.owner.as_ref()?)
    }

    /// Who answers for a pod: its outermost workload, so that pods can come and go without a write to the Secret.
    pub fn holder_of_pod(&self, pod: &Pod) -> Holder {
        match self.maker(pod) {
            Some(maker) => self.holder_of_workload(maker).clone(),
            None => pod.owner.clone().unwrap_or_else(|| Holder::new("Pod", &pod.name)),
        }
    }

    pub fn holder_of_workload<'a>(&'a self, workload: &'a Workload) -> &'a Holder {
        let is_unread = |owner: &Holder| {
            self.gaps.iter().filter_map(|(kind, _)| *kind).any(|kind| kind.resource().kind == *owner.kind)
        };
        let owner = workload.owner.as_ref().filter(|owner| self.workload(owner).is_some() || is_unread(owner));
        owner.unwrap_or(&workload.id)
    }
}

/// Which profiles the guard needs in a namespace. An issued Secret is guarded through all of them.
pub(super) fn wanted_profiles<'a>(
    guards: &'a [Arc<CredentialGuard>],
    secrets: &'a [Arc<SecretInfo>],
) -> impl Fn(&str) -> bool + 'a {
    let all = secrets.iter().any(|secret| secret.is_issued());
    let held = secrets.iter().flat_map(|secret| secret.holds()).filter_map(|hold| hold.profile());
    let listed = guards.iter().flat_map(|guard| &guard.spec.profiles).map(String::as_str);
    let names: BTreeSet<&str> = listed.chain(held).collect();
    move |name| all || names.contains(name)
}

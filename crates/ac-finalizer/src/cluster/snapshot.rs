//! One namespace at one moment, with a gap wherever something could not be read.

use std::{collections::BTreeMap, sync::Arc};

use handover_common::output::causes;

use super::{Consumer, Holder, Pod, Profile, SecretInfo, Workload};
use crate::api::CredentialGuard;

/// Something that was read, or why it was not.
pub type Known<T> = Result<T, Failure>;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub reason: Reason,
    pub message: String,
}

/// The reasons of a guard's `Ready` condition when it is false.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    InvalidSpec,
    InvalidProfile,
    ProfileNotFound,
    Forbidden,
    ListFailed,
    WriteFailed,
    /// A watch has not delivered its first list. This passes, and is never reported.
    Loading,
    ProfileChanged,
    UnreadableRecord,
    Unprotected,
    KindNotServed,
}

impl Failure {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }

    /// A failed read of `what`.
    pub fn reading(what: &str, error: &kube::Error) -> Self {
        let forbidden = matches!(error, kube::Error::Api(status) if status.is_forbidden());
        let reason = if forbidden { Reason::Forbidden } else { Reason::ListFailed };
        Self::new(reason, format!("cannot read {what}: {}", causes(error)))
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
    pub guards: Vec<Arc<CredentialGuard>>,
    /// Sorted by name.
    pub secrets: Vec<Arc<SecretInfo>>,
    pub runtime: Known<Runtime>,
    /// By the name of the profile.
    pub profiles: Known<BTreeMap<String, Known<Consumers>>>,
    /// Answers to an earlier plan's inquiries.
    pub presence: BTreeMap<Inquiry, Known<Presence>>,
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
}

/// Asks after a holder that no profile shows.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Inquiry {
    pub group: String,
    pub resource: String,
    pub holder: Holder,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Presence {
    Present,
    Terminating,
    Gone,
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

    /// Whether some watch has yet to deliver its first list.
    pub fn is_loading(&self) -> bool {
        let consumers = self.profiles.iter().flatten().filter_map(|(_, consumers)| consumers.as_ref().err());
        (consumers.chain(self.profiles.as_ref().err()).chain(self.runtime.as_ref().err()))
            .any(|failure| failure.reason == Reason::Loading)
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
        Self { pods, workloads }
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
        let owner = workload.owner.as_ref().and_then(|owner| self.workload(owner));
        &owner.unwrap_or(workload).id
    }
}

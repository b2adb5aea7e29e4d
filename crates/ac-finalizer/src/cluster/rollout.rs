//! What pods and workloads show about a rollout.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    consumer::Profile,
    view::Workloads,
    workload::{Pod, Workload},
};
use crate::api::{Cutoff, Holder};

/// The pods and workloads that a profile finds for one consumer.
#[derive(Debug, Default)]
pub struct Group<'a> {
    pub pods: Vec<&'a Arc<Pod>>,
    workloads: Vec<&'a Workload>,
    rolling: Option<&'a Workload>,
    terminating: Option<&'a Pod>,
}

/// The groups of one profile.
#[derive(Debug, Default)]
pub struct Groups<'a> {
    by_name: BTreeMap<&'a str, Group<'a>>,
    empty: Group<'a>,
}

impl<'a> Groups<'a> {
    pub fn new(profile: &Profile, workloads: &'a Workloads) -> Self {
        let mut by_name = BTreeMap::<&str, Group>::new();
        for pod in &workloads.pods {
            let Some(name) = profile.group_of_pod(&pod.labels) else { continue };
            let group = by_name.entry(name).or_default();
            group.pods.push(pod);
            group.terminating = group.terminating.or(pod.terminating.then_some(pod));
        }
        for workload in workloads.all() {
            let Some(name) = profile.group_of_pod(&workload.labels) else { continue };
            let group = by_name.entry(name).or_default();
            group.workloads.push(workload);
            group.rolling = group.rolling.or(workload.rolling.then_some(workload));
        }
        Self { by_name, empty: Group::default() }
    }

    /// The names of the consumers that have pods or workloads, if the profile tells them apart.
    pub fn names(&self) -> impl Iterator<Item = &'a str> {
        self.by_name.keys().copied().filter(|name| !name.is_empty())
    }

    pub fn of(&self, profile: &Profile, consumer: &str) -> &Group<'a> {
        self.by_name.get(profile.group_of_consumer(consumer)).unwrap_or(&self.empty)
    }
}

impl Group<'_> {
    /// Why a pod of an earlier template may be left, whenever it was created.
    pub fn unfinished(&self) -> Option<String> {
        let rolling = self.rolling.map(|workload| format!("the rollout of {} is not finished", workload.id));
        rolling.or_else(|| Some(format!("Pod/{} is still terminating", self.terminating?.name)))
    }

    /// A pod or a template that refers to the Secret by name, which outweighs whatever the times say.
    pub fn referrer(&self, secret: &str) -> Option<String> {
        let refers = |secrets: &[Box<str>]| secrets.iter().any(|name| &**name == secret);
        let pod = self.pods.iter().find(|pod| refers(&pod.secrets)).map(|pod| format!("Pod/{}", pod.name));
        pod.or_else(|| Some(self.workloads.iter().find(|workload| refers(&workload.secrets))?.id.to_string()))
    }

    /// A pod that a deleted consumer is about to take with it. Orphans never go, and so are not waited for.
    pub fn departing(&self, workloads: &Workloads, shared: bool) -> Option<&Pod> {
        let goes_with_owner = |pod: &Pod| match workloads.workload_of(pod) {
            Some(workload) => workload.terminating || workload.owner.is_some(),
            None => pod.owner.is_some(),
        };
        self.terminating
            .or_else(|| self.pods.iter().find(|pod| !shared && goes_with_owner(pod)).map(|pod| pod.as_ref()))
    }
}

/// Whether the pod was made from what its consumer said before the cutoff.
///
/// A pod of the cutoff's own second is not, if its workload was edited since: [`Group::unfinished`] then covers it.
pub fn predates(pod: &Pod, cutoff: &Cutoff, workloads: &Workloads) -> bool {
    let edited = || {
        workloads.workload_of(pod).is_some_and(|workload| workload.edited && workload.written >= Some(cutoff.time.0))
    };
    pod.created < cutoff.time.0 || (cutoff.follows(pod) && !edited())
}

/// Whether the workload may still make its pods from what its consumer said before the cutoff, however young they are.
pub fn is_unrolled(workload: &Workload, cutoff: &Cutoff) -> bool {
    workload.kind.rolls() && workload.written.is_none_or(|at| at < cutoff.time.0)
}

/// How one workload, or one bare pod, refers to one Secret.
#[derive(Debug, Default, Clone, Copy)]
pub struct SecretUse<'a> {
    /// Its own spec refers to it, and not only something that it made earlier.
    pub current: bool,
    /// It is being deleted, or has been and left pods behind.
    pub leaving: bool,
    pub pod: Option<&'a Pod>,
}

impl SecretUse<'_> {
    /// What is left of a workload that has moved on.
    pub fn leftover(&self) -> Option<String> {
        let user = || self.pod.map_or("an earlier revision".to_owned(), |pod| format!("Pod/{}", pod.name));
        (!self.current).then(|| format!("{} still refers to it", user()))
    }
}

/// Who refers to the Secrets that `wanted` picks.
pub fn uses(workloads: &Workloads, wanted: impl Fn(&str) -> bool) -> BTreeMap<(&str, Holder), SecretUse<'_>> {
    let mut uses = BTreeMap::<(&str, Holder), SecretUse>::new();
    for workload in workloads.all() {
        for secret in workload.secrets.iter().filter(|secret| wanted(secret)) {
            let holder = workloads.holder_of_workload(workload);
            let found = uses.entry((secret, holder.clone())).or_default();
            found.current |= *holder == workload.id;
            found.leaving |= workload.terminating;
        }
    }
    for pod in &workloads.pods {
        for secret in pod.secrets.iter().filter(|secret| wanted(secret)) {
            let found = uses.entry((secret, workloads.holder_of_pod(pod))).or_default();
            found.pod.get_or_insert(pod);
            match workloads.workload_of(pod) {
                Some(workload) => found.leaving |= workload.terminating,
                None => (found.current, found.leaving) = (true, found.leaving || pod.terminating),
            }
        }
    }
    uses
}

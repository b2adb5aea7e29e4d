//! Who may still have a credential. No I/O.

use std::collections::BTreeSet;

use handover_common::{one_line, truncate};

use crate::{
    api::{Credential, Cutoff, Hold},
    cluster::{Consumer, Consumers, Failure, Groups, NamespaceView, Pod, SecretInfo, Workloads, rollout},
    summarize,
};

const LONGEST_DESCRIPTION: usize = 1024;

#[derive(Debug, Clone, Default)]
pub struct Usage {
    /// What can have it.
    pub users: BTreeSet<String>,
    /// What can have it through a copy. That may be another tenant's, and blocks nothing past the expiry.
    pub users_of_copies: BTreeSet<String>,
    /// What we cannot tell. This stops mattering once the credential has expired.
    pub doubts: BTreeSet<String>,
    /// What we cannot tell of a Secret that would be deleted with the credential. This never stops mattering.
    pub lasting_doubts: BTreeSet<String>,
}

impl Usage {
    /// `secret` is the credential's Secret, if that still exists.
    pub fn of(credential: &Credential, secret: Option<&SecretInfo>, view: &NamespaceView) -> Self {
        let mut usage = Self::at(&credential.origin.secret_name, credential.overwritten.as_ref(), secret, view);
        if credential.overwritten.is_none() {
            usage.lasting_doubts.append(&mut usage.doubts);
        }
        usage
    }

    /// Who may have what a Secret has now, or had until it was `overwritten`.
    pub fn at(name: &str, overwritten: Option<&Cutoff>, secret: Option<&SecretInfo>, view: &NamespaceView) -> Self {
        let mut usage = match overwritten {
            Some(cutoff) => Self::of_earlier_content(name, cutoff, secret, view),
            None => Self::of_secret(name, secret, view),
        };
        usage.doubts.extend(failures(view).map(|failure| failure.finding.message));
        usage.doubts.extend(secret.into_iter().flat_map(foreign_marks));
        usage
    }

    pub fn add(&mut self, mut more: Self) {
        self.users.append(&mut more.users);
        self.users_of_copies.append(&mut more.users_of_copies);
        self.doubts.append(&mut more.doubts);
        self.lasting_doubts.append(&mut more.lasting_doubts);
    }

    /// The credential is still in its Secret, so whatever refers to that Secret counts.
    fn of_secret(name: &str, secret: Option<&SecretInfo>, view: &NamespaceView) -> Self {
        let mut holders: BTreeSet<String> = holds(secret).map(|hold| hold.holder.to_string()).collect();
        if let Ok(workloads) = &view.workloads {
            holders.extend(rollout::uses(workloads, |used| used == name).keys().map(|(_, holder)| holder.to_string()));
        }
        for source in view.readable_consumers() {
            let naming = source.items.iter().filter(|consumer| consumer.names(name));
            holders.extend(naming.map(|consumer| format!("{}/{}", source.profile.spec.kind, consumer.name)));
        }
        Self { users: holders.iter().map(|holder| format!("{holder} uses Secret {name}")).collect(), ..Self::default() }
    }

    /// New content is not adoption: whatever ran before the cutoff may keep what it read then.
    fn of_earlier_content(name: &str, cutoff: &Cutoff, secret: Option<&SecretInfo>, view: &NamespaceView) -> Self {
        let mut usage = Self::default();
        let Ok(workloads) = &view.workloads else { return usage };
        usage.users.extend(stale_pods(name, cutoff, workloads).map(|pod| describe_stale(pod, workloads)));
        for source in view.readable_consumers().filter(|source| !source.profile.spec.rereads_secret) {
            let is_held = |consumer: &Consumer| {
                holds(secret)
                    .any(|hold| hold.profile() == Some(&source.profile.name) && hold.stands_for(&consumer.name))
            };
            for consumer in source.items.iter().filter(|consumer| consumer.names(name) || is_held(consumer)) {
                usage.add_consumer(source, consumer, cutoff, workloads);
            }
        }
        for hold in holds(secret) {
            let Some(profile) = hold.profile() else { continue };
            let shows_holder = |source: &Consumers| hold.summary().is_some() || source.get(&hold.holder.name).is_some();
            if !view.consumers(profile).is_ok_and(shows_holder) {
                usage.doubts.insert(format!("{} holds the Secret and cannot be read", hold.holder));
            }
        }
        usage
    }

    fn add_consumer(&mut self, source: &Consumers, consumer: &Consumer, cutoff: &Cutoff, workloads: &Workloads) {
        let groups = Groups::new(&source.profile, workloads);
        let group = groups.of(&source.profile, &consumer.name);
        self.users
            .extend(group.pods.iter().filter(|pod| cutoff.follows(pod)).map(|pod| describe_stale(pod, workloads)));
        // Its operator may copy the credential, and a young pod may then have been made from the old copy.
        let mut owners = group.pods.iter().filter_map(|pod| workloads.workload_of(pod));
        let stale = owners.find(|workload| rollout::is_unrolled(workload, cutoff));
        let doubt = (!source.profile.finds_pods()).then(|| "its profile finds no pods".to_owned());
        let doubt = (doubt.or_else(|| consumer.unready.clone()).or_else(|| group.unfinished()))
            .or_else(|| Some(format!("{} has not been rolled since", stale?.id)));
        self.doubts.extend(
            doubt.map(|why| format!("{}/{} may still have it: {why}", source.profile.spec.kind, consumer.name)),
        );
    }

    pub fn describe(&self) -> Option<String> {
        let all = [&self.users, &self.users_of_copies, &self.lasting_doubts, &self.doubts];
        let text = one_line(&summarize(all.into_iter().flatten()));
        Some(truncate(&text, LONGEST_DESCRIPTION).to_owned()).filter(|text| !text.is_empty())
    }

    pub fn has_users(&self) -> bool {
        !self.users.is_empty() || !self.users_of_copies.is_empty()
    }
}

/// The pods that refer to the Secret and are from before the cutoff.
pub fn stale_pods<'a>(secret: &'a str, cutoff: &'a Cutoff, workloads: &'a Workloads) -> impl Iterator<Item = &'a Pod> {
    let refers = move |pod: &&Pod| pod.secrets.iter().any(|name| &**name == secret);
    workloads.pods.iter().map(AsRef::as_ref).filter(refers).filter(|pod| cutoff.follows(pod))
}

fn describe_stale(pod: &Pod, workloads: &Workloads) -> String {
    let owner = pod.owner.as_ref().map(|_| format!(" of {}", workloads.holder_of_pod(pod))).unwrap_or_default();
    format!("Pod/{}{owner} started before the Secret changed", pod.name)
}

fn holds(secret: Option<&SecretInfo>) -> impl Iterator<Item = &Hold> {
    secret.into_iter().flat_map(SecretInfo::holds)
}

/// What could hide a user. A namespace that is being deleted takes no new consumer, and the holds name the others.
fn failures(view: &NamespaceView) -> impl Iterator<Item = Failure> {
    let of_kinds = (view.profiles.iter().flatten())
        .filter_map(|(_, source)| source.as_ref().map_or_else(|failure| Some(failure.clone()), Consumers::unreadable));
    let of_consumers = of_kinds.chain(view.profiles.as_ref().err().cloned()).filter(|_| !view.terminating);
    of_consumers.chain(view.workloads.as_ref().err().cloned()).filter(Failure::hides_consumers)
}

/// Signs of holders that the record does not name, such as the finalizers of the OpenStack service operators.
fn foreign_marks(secret: &SecretInfo) -> impl Iterator<Item = String> {
    let is_foreign =
        |name: &&String| name.ends_with("-ac-consumer") && secret.holds().iter().all(|hold| hold.finalizer != **name);
    let finalizers = secret.finalizers.iter().filter(is_foreign).map(|name| format!("it has the finalizer {name}"));
    finalizers.chain(secret.unreadable().map(str::to_owned)).map(|why| format!("Secret {}: {why}", secret.name))
}

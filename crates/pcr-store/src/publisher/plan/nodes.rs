//! Which of upstream's Machines and keys have or need our finalizer, and whether a removed one is still admitted.

use std::{
    cell::OnceCell,
    collections::{BTreeMap, BTreeSet},
};

use handover_common::{conditions::Because, finalizer};
use kube::{ResourceExt, api::ObjectMeta};

use super::{Desired, copies};
use crate::{
    api::{AttestationKey, FINALIZER, Finding, Reason},
    publisher::snapshot::Approved,
    trustee::values::{self, ACCESS, Access},
    upstream::{UpstreamKey, UpstreamMachine, UpstreamNodes, is_copy},
};

/// What becomes of our finalizers on them.
pub enum NodeRemovals<'a> {
    /// These lose it, the keys first, unless they come with a blocker.
    Each(Vec<(NodeObject<'a>, Option<Finding>)>),
    /// All lose it, though they could not be read whole.
    AllUnread,
}

/// One of upstream's objects.
#[derive(Debug, Clone, Copy)]
pub enum NodeObject<'a> {
    Key(&'a UpstreamKey),
    Machine(&'a UpstreamMachine),
}

impl<'a> NodeObject<'a> {
    /// Its kind.
    pub fn kind(self) -> &'static str {
        match self {
            Self::Key(_) => "AttestationKey",
            Self::Machine(_) => "Machine",
        }
    }

    /// Its metadata.
    pub fn meta(self) -> &'a ObjectMeta {
        match self {
            Self::Key(key) => &key.meta,
            Self::Machine(machine) => &machine.meta,
        }
    }

    /// The name of the Machine that it is, or belongs to.
    pub fn machine(self) -> Option<&'a String> {
        match self {
            Self::Key(key) => key.machine.as_ref(),
            Self::Machine(machine) => Some(&machine.name),
        }
    }

    pub fn is_removed(self) -> bool {
        match self {
            Self::Key(key) => key.is_removed,
            Self::Machine(machine) => machine.is_removed,
        }
    }

    fn is_protected(self) -> bool {
        finalizer::has(self.meta(), FINALIZER)
    }
}

/// The objects that have our finalizer, the keys first.
pub fn protected(nodes: &UpstreamNodes) -> impl Iterator<Item = NodeObject<'_>> {
    let all = nodes.keys.iter().map(NodeObject::Key).chain(nodes.machines.iter().map(NodeObject::Machine));
    all.filter(|object| object.is_protected())
}

/// The keys that are trusted, by themselves or through a copy, and their Machines, if they lack our finalizer.
pub fn unprotected<'a>(nodes: &'a UpstreamNodes, approved: &Approved) -> Vec<NodeObject<'a>> {
    let copied = trusted_keys(approved).filter_map(|copy| Some(&copies::original(copy, &nodes.keys)?.uid));
    let copied = BTreeSet::from_iter(copied);
    let keys = nodes.keys.iter().filter(|key| key.trusted || (!key.is_removed && copied.contains(&key.uid)));
    let names = BTreeSet::from_iter(keys.clone().filter_map(|key| key.machine.as_ref()));
    let machines = nodes.machines.iter().filter(|machine| names.contains(&machine.name));
    machines.map(NodeObject::Machine).chain(keys.map(NodeObject::Key)).filter(|object| !object.is_protected()).collect()
}

/// The names of the removed Machines whose TrustedExecutionCluster is going too.
pub fn going_with_cluster(nodes: &UpstreamNodes) -> BTreeSet<&String> {
    let goes =
        |it: &&UpstreamMachine| it.is_removed && it.cluster.as_ref().is_some_and(|uid| !nodes.clusters.contains(uid));
    nodes.machines.iter().filter(goes).map(|machine| &machine.name).collect()
}

/// Tells whether a removed node is still admitted through another object.
pub struct NodeTrust<'a> {
    nodes: &'a UpstreamNodes,
    approved: &'a Approved,
    access: Access,
    ours: BTreeMap<String, &'a AttestationKey>,
    keys_by_machine: BTreeMap<&'a String, Vec<&'a UpstreamKey>>,
    sources: OnceCell<BTreeMap<String, String>>,
}

impl<'a> NodeTrust<'a> {
    pub fn new(nodes: &'a UpstreamNodes, approved: &'a Approved, desired: &Desired) -> Self {
        let mut keys_by_machine = BTreeMap::<_, Vec<_>>::new();
        for key in &nodes.keys {
            key.machine.iter().for_each(|machine| keys_by_machine.entry(machine).or_default().push(key));
        }
        let access = values::parse(&desired.values, ACCESS).unwrap_or_default();
        let ours = approved.keys.iter().map(|key| (key.name_any(), key)).collect();
        Self { nodes, approved, access, ours, keys_by_machine, sources: OnceCell::new() }
    }

    /// Why the object's deletion has to wait although Trustee has what is desired, if so.
    pub fn blocker(&self, object: NodeObject) -> Option<Finding> {
        match object {
            NodeObject::Key(key) => self.key_blocker(key),
            NodeObject::Machine(machine) => {
                self.keys_by_machine.get(&machine.name)?.iter().find_map(|key| self.key_blocker(key))
            }
        }
    }

    fn key_blocker(&self, key: &UpstreamKey) -> Option<Finding> {
        let Self { nodes, approved, access, ours, .. } = self;
        let copy = ours.get(&key.name).filter(|copy| copy.metadata.deletion_timestamp.is_none());
        let is_superseded = copy.is_some_and(|copy| copies::is_superseded(copy, approved));
        // A detached copy may hold the key that its original had before.
        let copied = copy.filter(|copy| is_copy(copy) && !is_superseded).and_then(|copy| copy.ak());
        if let Some(claim) = [key.ak()].into_iter().chain(copied).find(|claim| access.keys.contains_key(claim)) {
            let source = self.sources.get_or_init(|| sources(nodes, approved)).get(&claim);
            return Some(Reason::StillTrusted.because(format!(
                "upstream's key {} is removed, and {} has the same key: delete that too",
                key.name,
                source.map_or("another AttestationKey", String::as_str)
            )));
        }
        // Once the original has gone, only its status keeps a copy that has lost its owner from being trusted again.
        let is_noted = copy?.status.as_ref().is_some_and(|status| status.superseded);
        (is_superseded && !is_noted)
            .then(|| Reason::Publishing.because("the status of its imported copy does not say so yet"))
    }
}

/// Our keys that are to be trusted.
fn trusted_keys(approved: &Approved) -> impl Iterator<Item = &AttestationKey> {
    (approved.keys.iter()).filter(|it| it.metadata.deletion_timestamp.is_none() && !copies::is_superseded(it, approved))
}

/// By claim, an object that keeps it trusted.
fn sources(nodes: &UpstreamNodes, approved: &Approved) -> BTreeMap<String, String> {
    let theirs = nodes.keys.iter().filter(|key| key.trusted);
    let theirs = theirs.map(|key| (key.ak(), format!("upstream's AttestationKey {}", key.name)));
    let ours = trusted_keys(approved)
        .filter_map(|key| Some((key.ak()?, format!("pcr-store's AttestationKey {}", key.name_any()))));
    theirs.chain(ours).collect()
}

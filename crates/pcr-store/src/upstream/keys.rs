//! Upstream's AttestationKeys, and which of them stand for a node that it admits. No I/O happens here.

use std::collections::BTreeMap;

use handover_common::finalizer;
use kube::{
    ResourceExt,
    api::{DynamicObject, ObjectMeta},
};

use super::{KeySecret, UpstreamMachine, essentials, owner};
use crate::{
    api::{AttestationKey, IMPORTED, WITHDRAWN},
    rsa_key,
};

/// The UID of its AttestationKey that owns `key`. Kubernetes deletes such a copy when the original goes.
pub fn original_of(key: &AttestationKey) -> Option<&str> {
    owner(&key.metadata, "AttestationKey").map(|owner| owner.uid.as_str())
}

/// Whether `import` has made it. It may have been detached since.
pub fn is_copy(key: &AttestationKey) -> bool {
    key.annotations().contains_key(IMPORTED) || original_of(key).is_some()
}

/// One of its AttestationKeys, with what its Secret and its Machine say.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct UpstreamKey {
    /// Its name.
    pub name: String,
    /// Its UID.
    pub uid: String,
    /// The key that upstream sends to Trustee, which is that of its Secret. Empty if it sends none.
    pub public_key: String,
    /// Its `spec.publicKey`. Upstream reads it only to make a Secret that is missing.
    pub registered_key: String,
    /// Whether upstream sends it, its node still has its Machine, and nobody has removed it.
    pub trusted: bool,
    /// Whether it or its Machine is being deleted, or it was withdrawn here.
    pub is_removed: bool,
    /// Whether it is being deleted with the policy `Orphan`, which takes its copy's owner reference away.
    pub is_orphaning: bool,
    /// Whether it has a Secret that no AttestationKey owns. Upstream neither sends that nor makes it again.
    pub is_disowned: bool,
    /// Whether its Secret has the label of `import`.
    pub was_imported: bool,
    /// The name of the Machine that owns it, or else of the one that `spec.uuid` names.
    pub machine: Option<String>,
    /// The id of that Machine, if it exists and is the one that `spec.uuid` names.
    pub machine_id: Option<String>,
    /// What a change of its finalizers needs.
    pub meta: ObjectMeta,
}

impl UpstreamKey {
    /// Joins keys with their Secrets and Machines. The result is in the order of the names.
    pub fn join<'a>(
        keys: impl IntoIterator<Item = (&'a DynamicObject, Option<&'a KeySecret>)>,
        machines: &[UpstreamMachine],
    ) -> Vec<Self> {
        let by_name = BTreeMap::from_iter(machines.iter().map(|machine| (machine.name.as_str(), machine)));
        let by_id = BTreeMap::from_iter(machines.iter().map(|machine| (machine.id.as_str(), machine)));
        let join = |(object, secret): (&DynamicObject, Option<&KeySecret>)| {
            let (meta, spec) = (&object.metadata, &object.data["spec"]);
            let (uuid, owner) = (spec["uuid"].as_str(), owner(meta, "Machine").map(|owner| owner.name.as_str()));
            let machine = match owner {
                Some(name) => by_name.get(name),
                None => uuid.and_then(|uuid| by_id.get(uuid)),
            };
            let machine_id = machine.filter(|machine| Some(&*machine.id) == uuid).map(|machine| machine.id.clone());
            // Upstream deletes the disk key with the Machine, also where the key outlives it.
            let lacks_machine = machine_id.is_none() && (uuid.is_some() || owner.is_some());
            let is_deleted = meta.deletion_timestamp.is_some();
            let is_removed =
                is_deleted || machine.is_some_and(|it| it.is_removed) || object.annotations().contains_key(WITHDRAWN);
            let is_disowned = secret.is_some_and(|secret| !secret.is_owned);
            let public_key = secret.and_then(|secret| secret.public_key.clone()).unwrap_or_default();
            Self {
                name: object.name_any(),
                uid: object.uid().unwrap_or_default(),
                trusted: !public_key.is_empty() && !is_removed && !lacks_machine,
                public_key,
                registered_key: spec["publicKey"].as_str().unwrap_or_default().to_owned(),
                is_removed,
                // Kubernetes removes that finalizer once it has changed every dependent, the Secret among them.
                is_orphaning: is_deleted && (finalizer::has(meta, "orphan") || is_disowned),
                is_disowned,
                was_imported: secret.is_some_and(|secret| secret.is_labelled),
                machine: owner.or(machine.map(|machine| machine.name.as_str())).map(str::to_owned),
                machine_id,
                meta: essentials(meta),
            }
        };
        let mut keys = Vec::from_iter(keys.into_iter().map(join));
        keys.sort_by(|a, b| a.name.cmp(&b.name));
        keys
    }

    /// Its AK, if a node can pass with it under upstream's policy.
    pub fn valid_ak(&self) -> Option<String> {
        Some(self.ak()).filter(|ak| !self.public_key.is_empty() && rsa_key::is_valid_ak(ak))
    }

    /// The key as upstream spells it in Trustee. Without a Secret, that of the spec, which the Secret was made of.
    pub fn ak(&self) -> String {
        let text = if self.public_key.is_empty() { &self.registered_key } else { &self.public_key };
        text.lines().filter(|line| !line.starts_with("-----")).collect()
    }
}

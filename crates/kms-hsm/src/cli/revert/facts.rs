//! What `check-revert` knows of the cluster and the peer.

use super::{obstacle::list, resources::StoredResources};
use crate::{
    api::EncryptionStatus,
    encoding::Encoding,
    encryption_config::{
        providers::Provider,
        readers::{Readers, full_name},
    },
    inventory::{KMS_V1, KMS_V2, Row},
    key::Key,
    keyring::Keyring,
    peer::Peer,
};

/// All that the result depends on, but for the vault's answers.
pub(super) struct Facts<'a> {
    pub peer: &'a Peer,
    /// The peer's key, as its flags will spell it.
    pub key: &'a Key,
    /// The plugins' keyrings, as the resource and `--keyring` have them. Empty if neither says.
    pub keyrings: &'a [Keyring],
    /// Whether the key in the plugins' flags is `key` or in `keyrings`. A keyring file alone may lack it.
    pub knows_flags: bool,
    /// What our plugin writes by its arguments alone, if those are known.
    pub flagged_encoding: Option<Encoding>,
    /// The live values.
    pub rows: &'a [Row],
    pub stored: &'a StoredResources,
    pub readers: &'a Readers,
    /// The path of that file.
    pub file: &'a str,
    /// The provider that calls the plugin which is to be replaced.
    pub provider: &'a Provider,
}

impl Facts<'_> {
    pub(super) fn writes_v1(&self) -> bool {
        self.readers.of("secrets").first().is_some_and(|writer| writer.name.starts_with(KMS_V1))
    }

    pub(super) fn status(&self) -> Option<&EncryptionStatus> {
        self.stored.resource.as_ref()?.status.as_ref()
    }

    /// Whether the peer will be asked for these values. Those of another socket or cluster are none of its concern.
    pub(super) fn concerns(&self, row: &Row) -> bool {
        let provider = &row.storage.provider;
        let is_kms = provider.starts_with(KMS_V1) || provider.starts_with(KMS_V2);
        let known = self.readers.all().find(|known| known.name == *provider);
        let is_our_key = |key: &Key| key == self.key || self.keyrings.iter().any(|keyring| keyring.contains(key));
        match known {
            Some(known) => is_kms && (self.peer.is_hypershift() || known.endpoint == self.provider.endpoint),
            None => is_kms && (!row.is_outside() || row.key.as_ref().is_some_and(is_our_key)),
        }
    }

    /// The KMS version that HyperShift will use. From 4.19 it keeps that of the provider that writes.
    pub(super) fn hypershift_version(&self) -> &'static str {
        if self.peer.writes_only_kms_v1() || self.writes_v1() { "v1" } else { "v2" }
    }

    pub(super) fn hypershift_name(&self, key: &Key) -> String {
        format!("kms:{}:{}", self.hypershift_version(), key.azure().provider_name())
    }

    /// A former key that HyperShift can read with as its `backupKey`, because values lie under that key's own name.
    pub(super) fn backup(&self) -> Option<&Key> {
        let is_read = self.peer.is_hypershift() && !self.peer.rotates_by_itself();
        let keys = self.keyrings.iter().flat_map(Keyring::keys).chain(self.rows.iter().flat_map(|row| &row.key));
        // After a rotation of ours, the former key's name has the new key's values.
        let has_values = |key: &Key| {
            let mut rows = self.rows.iter().filter(|row| row.storage.provider == self.hypershift_name(key)).peekable();
            rows.peek().is_some() && rows.all(|row| row.key.as_ref() == Some(key))
        };
        keys.filter(|key| is_read && *key != self.key && key.azure().vault == self.key.azure().vault)
            .find(|key| has_values(key))
    }

    /// What must come before the controller rewrites these values, as the beginning of a step.
    pub(super) fn declaration(&self, rows: &[&Row]) -> String {
        let (outside, inside): (Vec<&Row>, Vec<&Row>) = rows.iter().partition(|row| row.is_outside());
        let mut first = String::new();
        if !outside.is_empty() {
            let prefixes = list(outside.iter().map(|row| &row.resource));
            first +=
                &format!("rewrite {prefixes} through the apiserver that stores it, once the plugins write rightly; ");
        }
        let Some(resource) = &self.stored.resource else { return first + "once there is an EtcdEncryption, " };
        let names = inside.iter().map(|row| full_name(&row.resource));
        let undeclared = list(names.filter(|name| !resource.spec.resources.contains(name)));
        if undeclared.is_empty() { first } else { format!("{first}add {undeclared} to spec.resources; ") }
    }
}

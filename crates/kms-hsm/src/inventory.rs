//! Counts etcd's raw values by resource, by how they are stored and by where they lie. It keeps nothing of a value
//! but the names of its provider and its key.

use std::collections::{BTreeMap, BTreeSet};

use handover_common::truncate;
use prost::Message;
use serde::Serialize;

use crate::{
    encoding::Encoding,
    envelope::{self, Algorithm, Annotations, Sealed, named_key},
    key::Key,
    keyring::Keyring,
};

const ENCRYPTED: &[u8] = b"k8s:enc:";
const IDENTITY: &str = "identity";
const DAMAGED: &str = "damaged";
pub(crate) const KMS_V1: &str = "kms:v1:";
pub(crate) const KMS_V2: &str = "kms:v2:";
/// How a Secret begins, in each of the apiserver's storage formats.
const SECRET: [&[u8]; 2] = [b"k8s\0\n\x0c\n\x02v1\x12\x06Secret", br#"{"kind":"Secret","apiVersion":"v1""#];
/// The longest name of a resource, a provider or a key. It is the apiserver's limit for a key id.
const NAME_LIMIT: usize = 1024;
const ROW_LIMIT: usize = 50_000;

/// Where in a backup a value lies.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Place {
    /// The present value of its key.
    Live,
    /// An older revision, which a compaction would remove.
    History,
    /// A copy in a freed page. No restore reads it, and it stays until `defrag`.
    Freed,
}

/// A value as etcd stores it.
pub(crate) struct Value<'a> {
    pub path: &'a [u8],
    pub bytes: &'a [u8],
    pub place: Place,
    /// False if only its beginning is left.
    pub whole: bool,
}

/// The counts so far.
pub(crate) struct Inventory {
    /// The prefix, with a slash at each end.
    folder: String,
    /// The resources that should hold no plaintext.
    protected: BTreeSet<String>,
    names: BTreeMap<String, Key>,
    counts: BTreeMap<(String, Storage, Place), u64>,
    has_values: bool,
    tells_wrappings: bool,
}

/// The fields of a KMS v2 value that are stored in the clear.
#[derive(Message)]
struct EncryptedObject {
    #[prost(string, tag = "2")]
    key_id: String,
    #[prost(bytes, tag = "3")]
    wrapped_key: Vec<u8>,
    #[prost(btree_map = "string, bytes", tag = "4")]
    annotations: Annotations,
}

/// How some values are stored.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Storage {
    /// `identity`, or the kind, version and name of a provider.
    pub provider: String,
    pub key_id: Option<String>,
    /// Only for a whole KMS value, in an inventory that tells wrappings apart.
    #[serde(skip)]
    pub wrapping: Option<Wrapping>,
}

/// How a value's data key is wrapped, which decides the plugins that can read it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Wrapping {
    Rsa(Encoding),
    Aes,
}

#[derive(Serialize)]
pub(crate) struct Row {
    pub resource: String,
    #[serde(flatten)]
    pub storage: Storage,
    pub key: Option<Key>,
    /// Only a backup has places.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub place: Option<Place>,
    pub count: u64,
    /// Whether its resource should hold no plaintext.
    #[serde(skip)]
    pub is_protected: bool,
}

impl Storage {
    pub(crate) fn is_plaintext(&self) -> bool {
        self.provider == IDENTITY
    }

    /// Whether it is under the id of `key` that a change of encoding passes through.
    pub(crate) fn is_interim(&self, key: &Key) -> bool {
        Encoding::ALL.into_iter().any(|encoding| self.key_id == Some(key.interim_id(encoding)))
    }

    /// Whether its provider or its key id could not be made out.
    pub(crate) fn is_damaged(&self) -> bool {
        self.provider == DAMAGED || (self.provider.starts_with(KMS_V2) && self.key_id.is_none())
    }
}

impl Row {
    /// Whether it lies outside the prefix, and so is another apiserver's.
    pub(crate) fn is_outside(&self) -> bool {
        self.resource.starts_with('/')
    }
}

impl Wrapping {
    fn of(algorithm: Algorithm, stored: &[u8]) -> Option<Self> {
        Some(Sealed::parse(algorithm, stored).ok()?.encoding().map_or(Self::Aes, Self::Rsa))
    }

    /// A KMS v1 value begins with the length of its wrapped key, and that key.
    fn of_v1(body: &[u8]) -> Option<Self> {
        let (length, rest) = body.split_first_chunk()?;
        Self::of(Algorithm::RsaPkcs1, rest.get(..usize::from(u16::from_be_bytes(*length)))?)
    }
}

impl Inventory {
    /// Counts under `prefix`. A `keyring` names the keys of values that carry only an id.
    pub(crate) fn new(prefix: &str, keyring: Option<&Keyring>) -> Self {
        let parts = prefix.split('/').filter(|part| !part.is_empty());
        let keys = keyring.into_iter().flat_map(Keyring::keys);
        Self {
            folder: parts.fold("/".to_owned(), |folder, part| folder + part + "/"),
            protected: ["secrets".to_owned()].into(),
            names: keys.flat_map(|key| key.every_id().map(|id| (id, key.clone()))).collect(),
            counts: BTreeMap::new(),
            has_values: false,
            tells_wrappings: false,
        }
    }

    /// Counts values apart that differ only in their wrapping.
    pub(crate) fn by_wrapping(self) -> Self {
        Self { tells_wrappings: true, ..self }
    }

    pub(crate) fn folder(&self) -> &str {
        &self.folder
    }

    pub(crate) fn add(&mut self, value: &Value) -> anyhow::Result<()> {
        let Some((mut storage, annotations)) = classify(value.bytes, value.whole) else { return Ok(()) };
        storage.wrapping.take_if(|_| !self.tells_wrappings);
        // A Secret is known by its content too, so that no wrong prefix hides it.
        let protects = !storage.is_plaintext() || SECRET.iter().any(|start| value.bytes.starts_with(start));
        let path = String::from_utf8_lossy(value.path);
        let resource = match path.strip_prefix(&self.folder) {
            Some(path) => {
                self.has_values = true;
                resource_of(path)
            }
            // A backup also needs the keys of another apiserver's values.
            None if protects => format!("/{}/*", path.split('/').find(|part| !part.is_empty()).unwrap_or_default()),
            None => return Ok(()),
        };
        let resource = truncate(&resource, NAME_LIMIT).to_owned();
        if let Some(id) = storage.key_id.as_ref().filter(|id| !self.names.contains_key(*id)) {
            self.names.extend(named_key(id, &annotations).map(|key| (id.clone(), key)));
        }
        if protects && !self.protected.contains(&resource) {
            self.protected.insert(resource.clone());
        }
        *self.counts.entry((resource, storage, value.place)).or_default() += 1;
        anyhow::ensure!(self.counts.len() <= ROW_LIMIT, "there are over {ROW_LIMIT} pairs of a resource and a key");
        Ok(())
    }

    /// Says that `resource` should hold no plaintext, and returns whether it has any value.
    pub(crate) fn protect(&mut self, resource: &str) -> bool {
        let resource = resource.trim().to_lowercase();
        // A built-in resource, such as `deployments.apps`, is stored without its group.
        let names = [resource.as_str(), resource.split('.').next().unwrap_or_default()];
        let found = names.into_iter().find(|name| self.counts.keys().any(|(stored, ..)| stored == name));
        self.protected.extend(found.map(str::to_owned));
        found.is_some()
    }

    pub(crate) fn rows(self) -> anyhow::Result<Vec<Row>> {
        // An empty table would read as "no value needs the old key".
        anyhow::ensure!(self.has_values, "etcd holds nothing under {}; check --prefix", self.folder);
        let row = |((resource, storage, place), count): ((String, Storage, Place), u64)| {
            let key = storage.key_id.as_ref().and_then(|id| self.names.get(id)).cloned();
            Row { is_protected: self.protected.contains(&resource), resource, storage, key, place: Some(place), count }
        };
        Ok(self.counts.into_iter().map(row).collect())
    }
}

/// Built-in resources lie under their name or a former one, and custom ones under their group and then their name.
fn resource_of(path: &str) -> String {
    match path.splitn(3, '/').collect::<Vec<_>>()[..] {
        [group, name, _] if group.contains('.') => format!("{name}.{group}"),
        ["services", "endpoints", _] => "endpoints".to_owned(),
        ["oauth", "accesstokens", _] => "oauthaccesstokens".to_owned(),
        ["oauth", "authorizetokens", _] => "oauthauthorizetokens".to_owned(),
        ["minions", ..] => "nodes".to_owned(),
        ["ingress", ..] => "ingresses".to_owned(),
        ["controllers", ..] => "replicationcontrollers".to_owned(),
        [name, ..] => name.to_owned(),
        [] => String::new(),
    }
}

/// How a value is stored. It is `None` if the value is cut off before that shows, and so before any content.
fn classify(value: &[u8], whole: bool) -> Option<(Storage, Annotations)> {
    let wrapped = |provider: &str, wrapping| {
        Some((Storage { provider: provider.to_owned(), key_id: None, wrapping }, Annotations::new()))
    };
    let stored = |provider: &str| wrapped(provider, None);
    let Some(rest) = value.strip_prefix(ENCRYPTED) else {
        return stored(IDENTITY).filter(|_| whole || !ENCRYPTED.starts_with(value));
    };
    let [kind, version, name, body] = rest.splitn(4, |byte| *byte == b':').collect::<Vec<_>>()[..] else {
        return stored(DAMAGED).filter(|_| whole);
    };
    // Where a colon is lost, what stands in the provider's place is a part of the value, and must not be printed.
    let provider = String::from_utf8([kind, version, name].join(&b':')).ok();
    let Some(provider) = provider.filter(|name| name.len() <= NAME_LIMIT && !name.contains(char::is_control)) else {
        return stored(DAMAGED);
    };
    if provider.starts_with(KMS_V1) {
        return wrapped(&provider, Wrapping::of_v1(body));
    }
    if !provider.starts_with(KMS_V2) {
        return stored(&provider);
    }
    match EncryptedObject::decode(body) {
        Ok(EncryptedObject { key_id, wrapped_key, annotations }) if (1..=NAME_LIMIT).contains(&key_id.len()) => {
            let wrapping = envelope::algorithm(&annotations).ok().and_then(|how| Wrapping::of(how, &wrapped_key));
            Some((Storage { provider, key_id: Some(key_id), wrapping }, annotations))
        }
        _ => stored(&format!("{provider} ({})", if whole { "damaged" } else { "cut off" })),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn provider(value: &[u8], whole: bool) -> Option<String> {
        classify(value, whole).map(|(storage, _)| storage.provider)
    }

    #[test]
    fn every_value_is_counted_as_something() {
        for (value, expected) in [
            (&b"k8s\0plain"[..], "identity"),
            (b"k8s:enc:aescbc:v1:key1:\xff:\xfe", "aescbc:v1:key1"),
            (b"k8s:enc:aescbc:v1:key1\xff\x01:\xfe", "damaged"),
            (b"k8s:enc:kms:v1:azure:\0\x01", "kms:v1:azure"),
            (b"k8s:enc:kms:v2:azure:\xff", "kms:v2:azure (damaged)"),
            (b"k8s:enc:kms", "damaged"),
        ] {
            assert_eq!(provider(value, true).as_deref(), Some(expected));
        }
        assert_eq!(classify(b"k8s:enc:kms:v2:azure:\x12\x02id", true).unwrap().0.key_id.as_deref(), Some("id"));
    }

    #[test]
    fn ciphertext_is_never_plaintext_wherever_it_is_cut_off() {
        let value = b"k8s:enc:kms:v2:azure:\x0a\x03abc\x12\x02id";
        for length in 0..value.len() {
            let found = provider(&value[..length], false);
            assert!(matches!(found.as_deref(), None | Some("kms:v2:azure (cut off)")), "{length}: {found:?}");
        }
        assert_eq!(provider(b"k8s\0", false).as_deref(), Some("identity"));
    }

    #[test]
    fn resources_are_named_as_in_the_spec() {
        assert_eq!(resource_of("secrets/default/a.b"), "secrets");
        assert_eq!(resource_of("example.com/widgets/default/a"), "widgets.example.com");
        assert_eq!(resource_of("services/specs/default/a"), "services");
        assert_eq!(resource_of("services/endpoints/default/a"), "endpoints");
    }
}

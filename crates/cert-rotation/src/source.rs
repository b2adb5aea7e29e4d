//! Secrets and ConfigMaps, reduced to what a decision needs. No value outlives [`Content::read`].

use std::{fmt, str::FromStr, sync::Arc};

use aws_lc_rs::hmac;
use handover_common::hash;
use handover_runtime::{CLOCK_SLACK, whole_second};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::api::ObjectMeta;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::material::{Digest, Material, Values};

/// A watch can fall silent without failing, so no roll rests on a reading older than this.
const TRUSTED_FOR: SignedDuration = SignedDuration::from_secs(30);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, clap::ValueEnum)]
pub enum SourceKind {
    #[value(name = "secrets")]
    Secret,
    #[value(name = "configmaps")]
    ConfigMap,
}

impl SourceKind {
    pub const ALL: [Self; 2] = [Self::Secret, Self::ConfigMap];

    /// As in `kubectl get secret/NAME`.
    pub fn singular(self) -> &'static str {
        match self {
            Self::Secret => "secret",
            Self::ConfigMap => "configmap",
        }
    }
}

/// A source in the workload's own namespace.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SourceId {
    pub kind: SourceKind,
    pub name: Arc<str>,
}

impl SourceId {
    pub fn new(kind: SourceKind, name: &str) -> Self {
        Self { kind, name: name.into() }
    }
}

impl fmt::Display for SourceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.kind.singular(), self.name)
    }
}

impl FromStr for SourceId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = |kind: SourceKind| Some(Self::new(kind, text.strip_prefix(kind.singular())?.strip_prefix('/')?));
        SourceKind::ALL.into_iter().find_map(parse).ok_or("expected secret/NAME or configmap/NAME")
    }
}

impl Serialize for SourceId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for SourceId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

/// How much of a source a workload follows. A later variant overrides an earlier one.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Scope {
    /// Its certificate material, if it has any.
    #[default]
    Material,
    /// That, and every other value.
    Everything,
    /// Every value as it is, without a verdict.
    Unchecked,
}

/// The controller's own random key, which keeps readers of a stamp from testing guesses at a password.
#[derive(Clone)]
pub struct DigestKey {
    key: hmac::Key,
    /// Tells digests under this key from those under an earlier one.
    pub id: Digest,
}

impl DigestKey {
    /// The value of the key's Secret that contains it.
    pub const FIELD: &str = "key";
    pub const LENGTH: usize = 32;

    pub fn new(bytes: &[u8]) -> Self {
        Self { key: hmac::Key::new(hmac::HMAC_SHA256, bytes), id: Digest::of([b"id", bytes]) }
    }

    /// The key in its Secret, unless it is missing or too short to be one.
    pub fn from_secret(secret: &Secret) -> Option<Self> {
        let bytes = &secret.data.as_ref()?.get(Self::FIELD)?.0;
        (bytes.len() >= Self::LENGTH).then(|| Self::new(bytes))
    }

    /// The digest is bound to its object, or a tenant could have us digest guesses in a Secret of their own.
    fn digest<'a>(&self, object: &'a str, values: impl Iterator<Item = (&'a String, &'a Vec<u8>)>) -> Digest {
        let fields = values.flat_map(|(key, value)| [key.as_bytes(), value]);
        Digest::of([hmac::sign(&self.key, &hash::sha256_fields([object.as_bytes()].into_iter().chain(fields)))])
    }
}

/// A Secret or ConfigMap as it was read.
pub struct Object {
    pub kind: SourceKind,
    pub meta: ObjectMeta,
    pub immutable: bool,
    pub values: Values,
}

impl From<Secret> for Object {
    fn from(secret: Secret) -> Self {
        let binary = secret.data.into_iter().flatten().map(|(key, value)| (key, value.0));
        // Only manifests have `stringData`. It wins, as it does in the apiserver.
        let text = secret.string_data.into_iter().flatten().map(|(key, value)| (key, value.into_bytes()));
        let immutable = secret.immutable == Some(true);
        Self { kind: SourceKind::Secret, meta: secret.metadata, immutable, values: binary.chain(text).collect() }
    }
}

impl From<ConfigMap> for Object {
    fn from(map: ConfigMap) -> Self {
        let binary = map.binary_data.into_iter().flatten().map(|(key, value)| (key, value.0));
        let text = map.data.into_iter().flatten().map(|(key, value)| (key, value.into_bytes()));
        let immutable = map.immutable == Some(true);
        Self { kind: SourceKind::ConfigMap, meta: map.metadata, immutable, values: binary.chain(text).collect() }
    }
}

/// The digests that need the [`DigestKey`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Keyed {
    pub key_id: Digest,
    /// Of the values that are not part of a pair, if there are any.
    pub rest: Option<Digest>,
    /// Of all values.
    pub all: Digest,
}

/// A write to a source, by the apiserver's clock and counter.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LastWrite {
    /// In whole seconds. `None` if the object does not say.
    pub at: Option<Timestamp>,
    /// A resourceVersion that the write was no later than.
    pub version: Option<u64>,
    /// It was the object's creation.
    pub first: bool,
    /// How many of the values in question it left that are not empty.
    pub values: u16,
}

/// What is kept of a source.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Content {
    pub material: Option<Material>,
    pub keyed: Option<Keyed>,
    pub immutable: bool,
    /// By the apiserver's clock, and not before the last write.
    pub read_at: Timestamp,
    /// The last write that may have changed the material.
    pub material_write: LastWrite,
    /// The last write that may have changed any value.
    pub any_write: LastWrite,
}

impl Content {
    /// Whether a roll may rest on this reading.
    pub fn is_recent(&self, now: Timestamp) -> bool {
        now.duration_since(self.read_at) < TRUSTED_FOR
    }

    /// Reduces an object. `before` is the last reading of that name, and `now` the time of this one.
    pub fn read(object: &Object, key: Option<&DigestKey>, before: Option<&Self>, now: Timestamp) -> Self {
        // A ConfigMap's files are configuration, whatever certificates they quote.
        let material = (object.kind == SourceKind::Secret).then(|| Material::find(&object.values)).flatten();
        let covered = |key: &str| material.as_ref().is_some_and(|material| material.covers(key));
        let keyed = key.map(|key| {
            let name = format!("{}/{}", object.kind.singular(), handover_runtime::cache::Key::of(&object.meta));
            let rest = || object.values.iter().filter(|(key, _)| !covered(key));
            let all = key.digest(&name, object.values.iter());
            Keyed { key_id: key.id, rest: rest().next().map(|_| key.digest(&name, rest())), all }
        });
        let is_pair = material.as_ref().is_some_and(Material::is_pair);
        let mut content = Self {
            material_write: last_write(object, now, |key| !is_pair || covered(key)),
            any_write: last_write(object, now, |_| true),
            immutable: object.immutable,
            read_at: now,
            material,
            keyed,
        };
        if let Some(before) = before {
            let digest = |content: &Self| content.material.as_ref().map(|material| material.digest);
            let same_material = digest(&content) == digest(before);
            content.material_write = refine(content.material_write, before.material_write, same_material, now);
            if let (Some(new), Some(old)) = (content.keyed, before.keyed)
                && new.key_id == old.key_id
            {
                content.any_write = refine(content.any_write, before.any_write, new.all == old.all, now);
            }
        }
        content
    }
}

/// The time in `managedFields` also moves with labels, and stands still when a key is removed. An earlier reading
/// corrects both.
fn refine(reported: LastWrite, before: LastWrite, unchanged: bool, now: Timestamp) -> LastWrite {
    if unchanged {
        before
    } else if reported.at <= before.at || reported.values < before.values {
        LastWrite { at: Some(whole_second(now)).max(before.at), first: false, ..reported }
    } else {
        reported
    }
}

/// The last write by a manager that owns one of the values that matter.
fn last_write(Object { meta, values, .. }: &Object, now: Timestamp, matters: impl Fn(&str) -> bool) -> LastWrite {
    let owns_values = |fields: &serde_json::Value| {
        (["f:data", "f:stringData", "f:binaryData"].iter().filter_map(|map| fields[map].as_object()))
            .any(|map| map.keys().filter_map(|field| field.strip_prefix("f:")).any(&matters))
    };
    let created = meta.creation_timestamp.as_ref().map(|time| time.0);
    let entries = meta.managed_fields.as_deref().unwrap_or_default();
    let written = (entries.iter())
        .filter(|entry| entry.fields_v1.as_ref().is_some_and(|fields| owns_values(&fields.0)))
        .filter_map(|entry| entry.time.as_ref().map(|time| time.0))
        .max();
    let at = if entries.is_empty() && written.is_none() { None } else { written.max(created) };
    // A restore may bring the dates of a clock that was ahead. They tell nothing.
    let at = at.filter(|at| at.duration_since(now) <= CLOCK_SLACK);
    let version = meta.resource_version.as_ref().and_then(|version| version.parse().ok());
    let values = values.iter().filter(|(key, value)| matters(key) && !value.is_empty()).count();
    LastWrite { at, version, first: at.is_some() && at == created, values: values.try_into().unwrap_or(u16::MAX) }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const CERTIFICATE: &str = include_str!("../tests/forms/loads/sec1.crt");
    const KEY: &str = include_str!("../tests/forms/loads/sec1.key");

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    /// A Secret whose keys were last written, each by its own manager, at the given seconds.
    fn secret(namespace: &str, values: &[(&str, &str, i64)]) -> Object {
        let fields: Vec<Value> = (values.iter())
            .map(|(key, _, second)| json!({"time": at(*second), "fieldsV1": {"f:data": {format!("f:{key}"): {}}}}))
            .collect();
        let metadata =
            json!({"name": "s", "namespace": namespace, "creationTimestamp": at(1), "managedFields": fields});
        let values: serde_json::Map<_, _> =
            values.iter().map(|(key, value, _)| ((*key).to_owned(), json!(value))).collect();
        serde_json::from_value::<Secret>(json!({"metadata": metadata, "stringData": values})).unwrap().into()
    }

    fn keyed(namespace: &str, key: &str, values: &[(&str, &str, i64)]) -> Keyed {
        Content::read(&secret(namespace, values), Some(&DigestKey::new(key.as_bytes())), None, at(0)).keyed.unwrap()
    }

    #[test]
    fn a_passwords_digest_depends_on_the_key_and_on_where_it_is_kept() {
        let password = [("password", "hunter2", 1)];
        assert_eq!(keyed("a", "k", &password), keyed("a", "k", &password));
        assert_ne!(keyed("a", "k", &password).rest, keyed("a", "other", &password).rest);
        assert_ne!(keyed("a", "k", &password).rest, keyed("b", "k", &password).rest);
    }

    #[test]
    fn keystores_beside_a_pair_are_not_followed_but_other_values_are() {
        let rest = |key| keyed("a", "k", &[("tls.crt", CERTIFICATE, 1), ("tls.key", KEY, 1), (key, "x", 1)]).rest;
        assert_eq!(rest("keystore.p12"), None);
        assert!(rest("password").is_some());
        assert!(rest("truststore.jks").is_some(), "without ca.crt it cannot have been made from that");
        assert!(keyed("a", "k", &[("keystore.p12", "x", 1)]).rest.is_some());
    }

    #[test]
    fn a_later_write_to_another_key_does_not_date_the_pair() {
        let object = secret("a", &[("tls.crt", CERTIFICATE, 5), ("tls.key", KEY, 5), ("note", "x", 9)]);
        let content = Content::read(&object, None, None, at(20));
        assert_eq!((content.material_write.at, content.any_write.at), (Some(at(5)), Some(at(9))));
    }

    #[test]
    fn an_earlier_reading_corrects_what_managed_fields_tell() {
        let pair = |second| vec![("tls.crt", CERTIFICATE, second), ("tls.key", KEY, second)];
        let with_authority = |second| secret("a", &[pair(second), vec![("ca.crt", CERTIFICATE, second)]].concat());
        let first = Content::read(&with_authority(5), None, None, at(6));
        let relabelled = Content::read(&with_authority(9), None, Some(&first), at(10));
        assert_eq!(relabelled.material_write.at, Some(at(5)));
        let key_removed = Content::read(&secret("a", &pair(9)), None, Some(&relabelled), at(30));
        assert_eq!(key_removed.material_write.at, Some(at(30)));
    }
}

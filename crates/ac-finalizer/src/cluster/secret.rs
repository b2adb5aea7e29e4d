//! What we keep of a Secret: some of its metadata, and never its data.
//!
//! The metadata that arrives can still contain the data, in kubectl's last-applied annotation. That is not kept.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{Resource, api::ObjectMeta};

use crate::{
    api::{ApplicationCredential, DEFAULT_FINALIZER, HOLDS_ANNOTATION, Hold, ISSUED, Record, STAGING_PREFIX, record},
    labels::Labels,
};

#[derive(Debug, Clone, PartialEq)]
pub struct SecretInfo {
    pub name: Box<str>,
    pub uid: Box<str>,
    resource_version: Box<str>,
    pub labels: Labels,
    pub created: Timestamp,
    pub deleted: Option<Timestamp>,
    pub finalizers: Box<[String]>,
    /// The `KeystoneApplicationCredential` that made it.
    pub keystone_owner: Option<Box<str>>,
    /// The `ApplicationCredential` for whose pending credential it was made.
    pub staged_for: Option<Box<str>>,
    /// How many bytes its own annotations leave for the record of its holds.
    pub room: usize,
    record: Option<Box<Record>>,
}

impl SecretInfo {
    pub fn new(meta: &ObjectMeta) -> Self {
        let text = |field: &Option<String>| field.as_deref().unwrap_or_default().into();
        let mut owners = meta.owner_references.iter().flatten();
        Self {
            name: text(&meta.name),
            uid: text(&meta.uid),
            resource_version: text(&meta.resource_version),
            labels: Labels::new(meta.labels.as_ref()),
            created: meta.creation_timestamp.as_ref().map_or(Timestamp::UNIX_EPOCH, |time| time.0),
            deleted: meta.deletion_timestamp.as_ref().map(|time| time.0),
            finalizers: meta.finalizers.clone().unwrap_or_default().into(),
            keystone_owner: (owners.find(|owner| owner.kind == "KeystoneApplicationCredential"))
                .map(|owner| owner.name.as_str().into()),
            staged_for: staged_for(meta),
            room: record::room(meta),
            record: Record::read(meta).map(Box::new),
        }
    }

    /// The recorded holds. None if the record is unreadable.
    pub fn holds(&self) -> &[Hold] {
        self.record.as_deref().and_then(|record| record.holds.as_deref().ok()).unwrap_or_default()
    }

    /// Why the record cannot be read.
    pub fn unreadable(&self) -> Option<&str> {
        self.record.as_deref()?.holds.as_ref().err().map(String::as_str)
    }

    /// How many bytes the record has.
    pub fn record_size(&self) -> usize {
        self.record.as_deref().map_or(0, |record| record.size)
    }

    /// Tells this version of the Secret from every other.
    pub fn version(&self) -> &str {
        &self.resource_version
    }

    pub fn has_finalizer(&self, name: &str) -> bool {
        self.finalizers.iter().any(|finalizer| finalizer == name)
    }

    /// The apiserver takes no new finalizer on an object that is being deleted.
    pub fn can_carry(&self, finalizer: &str) -> bool {
        self.deleted.is_none() || self.has_finalizer(finalizer)
    }

    pub fn is_issued(&self) -> bool {
        self.labels.get(ISSUED).is_some()
    }

    /// Whether it bears any trace of a hold.
    pub fn is_marked(&self) -> bool {
        self.record.is_some() || self.has_finalizer(DEFAULT_FINALIZER)
    }

    /// Whether the two differ in anything that a plan looks at.
    pub fn differs_from(&self, other: &Self) -> bool {
        *self != Self { resource_version: self.resource_version.clone(), room: self.room, ..other.clone() }
    }

    /// Enough metadata to write against exactly this version.
    pub fn precondition(&self) -> ObjectMeta {
        ObjectMeta {
            name: Some(self.name.to_string()),
            uid: Some(self.uid.to_string()),
            resource_version: Some(self.resource_version.to_string()),
            deletion_timestamp: self.deleted.map(Time),
            finalizers: Some(self.finalizers.to_vec()),
            // The text is not kept. An empty one equals no record that we write, so the annotation is always sent.
            annotations: self.record.as_ref().map(|_| [(HOLDS_ANNOTATION.to_owned(), String::new())].into()),
            ..ObjectMeta::default()
        }
    }
}

fn staged_for(meta: &ObjectMeta) -> Option<Box<str>> {
    meta.name.as_ref().filter(|name| name.starts_with(STAGING_PREFIX))?;
    let (version, kind) = (ApplicationCredential::api_version(&()), ApplicationCredential::kind(&()));
    let owner = meta.owner_references.iter().flatten().find(|owner| owner.api_version == version && owner.kind == kind);
    Some(owner?.name.as_str().into())
}

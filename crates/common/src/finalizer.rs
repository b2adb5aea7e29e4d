//! Adds and removes finalizers on the very object that the caller looked at.
//!
//! kube's own helper releases only on deletion, and does not test the UID, so a stale view can strip an object that
//! was re-created under its name. Here every write carries the UID and resourceVersion, and fails with a conflict
//! when either has moved.

use std::fmt::Debug;

use kube::{
    Api,
    api::{ObjectMeta, Patch, PatchParams},
};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

/// Why a finalizer was not added or removed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The apiserver takes no new finalizer on an object that is being deleted.
    #[error("{0} is being deleted and can take no new finalizer")]
    Terminating(String),
    /// Without these there would be no precondition.
    #[error("the object has no name, UID or resourceVersion")]
    Unidentified,
    /// The apiserver accepted the write, and the object that it returned does not show it.
    #[error("an admission webhook or policy undid the change to the finalizers or annotations of {0}")]
    Undone(String),
    /// The write failed, or a read that led to it. A conflict means: read again, and decide again.
    #[error("the call to the apiserver failed")]
    Kube(#[from] kube::Error),
}

/// A change to an object's finalizers, with the annotations that must change in the same write.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[must_use]
pub struct Edit {
    add: Vec<String>,
    remove: Vec<String>,
    annotations: Vec<(String, Option<String>)>,
}

impl Edit {
    /// Adds a finalizer.
    pub fn with(mut self, finalizer: &str) -> Self {
        self.add.push(finalizer.to_owned());
        self
    }

    /// Removes a finalizer, and no other.
    pub fn without(mut self, finalizer: &str) -> Self {
        self.remove.push(finalizer.to_owned());
        self
    }

    /// Sets an annotation or, given `None`, removes it.
    pub fn annotate(mut self, key: &str, value: Option<String>) -> Self {
        self.annotations.push((key.to_owned(), value));
        self
    }

    /// The merge patch for the object as `seen`, or `None` if it needs none.
    pub fn patch(&self, seen: &ObjectMeta) -> Result<Option<Value>, Error> {
        let (Some(name), Some(uid), Some(version)) = (&seen.name, &seen.uid, &seen.resource_version) else {
            return Err(Error::Unidentified);
        };
        let before = seen.finalizers.as_deref().unwrap_or_default();
        let mut after: Vec<&String> =
            before.iter().filter(|f| self.add.contains(f) || !self.remove.contains(f)).collect();
        for finalizer in &self.add {
            if !after.contains(&finalizer) {
                if seen.deletion_timestamp.is_some() {
                    return Err(Error::Terminating(name.clone()));
                }
                after.push(finalizer);
            }
        }
        let annotations: Map<String, Value> =
            self.annotations_missing_in(seen).map(|(key, value)| (key.clone(), json!(value))).collect();
        if annotations.is_empty() && after.iter().copied().eq(before) {
            return Ok(None);
        }
        let metadata = json!({"uid": uid, "resourceVersion": version, "finalizers": after, "annotations": annotations});
        Ok(Some(json!({"metadata": metadata})))
    }

    fn annotations_missing_in(&self, meta: &ObjectMeta) -> impl Iterator<Item = &(String, Option<String>)> {
        let found = |key: &str| meta.annotations.as_ref().and_then(|all| all.get(key));
        self.annotations.iter().filter(move |(key, value)| found(key) != value.as_ref())
    }

    fn shows_in(&self, meta: &ObjectMeta) -> bool {
        self.add.iter().chain(&self.remove).all(|finalizer| has(meta, finalizer) == self.add.contains(finalizer))
            && self.annotations_missing_in(meta).next().is_none()
    }

    /// Writes the change. Returns the new object, or `None` if there was nothing to write.
    pub async fn apply<K>(&self, api: &Api<K>, seen: &ObjectMeta, field_manager: &str) -> Result<Option<K>, Error>
    where
        K: kube::Resource + Clone + DeserializeOwned + Debug,
    {
        let (Some(patch), Some(name)) = (self.patch(seen)?, &seen.name) else { return Ok(None) };
        let params = PatchParams { field_manager: Some(field_manager.to_owned()), ..PatchParams::default() };
        match api.patch(name, &params, &Patch::Merge(patch)).await {
            Ok(object) if self.shows_in(object.meta()) => Ok(Some(object)),
            Ok(_) => Err(Error::Undone(name.clone())),
            // An object that is gone has been released.
            Err(kube::Error::Api(status)) if status.is_not_found() && self.add.is_empty() => Ok(None),
            Err(error) => Err(error.into()),
        }
    }
}

/// Whether the object carries this finalizer.
pub fn has(meta: &ObjectMeta, finalizer: &str) -> bool {
    meta.finalizers.iter().flatten().any(|present| present == finalizer)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn meta(extra: Value) -> ObjectMeta {
        let mut meta = json!({"name": "s", "uid": "u", "resourceVersion": "7", "finalizers": ["other/a", "ours/b"]});
        meta.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
        serde_json::from_value(meta).unwrap()
    }

    #[test]
    fn a_removal_keeps_the_others_and_carries_both_preconditions() {
        let seen = meta(json!({"annotations": {"holds": "x"}}));
        let patch = Edit::default().without("ours/b").annotate("holds", None).patch(&seen).unwrap();
        let wanted =
            json!({"uid": "u", "resourceVersion": "7", "finalizers": ["other/a"], "annotations": {"holds": null}});
        assert_eq!(patch, Some(json!({"metadata": wanted})));
    }

    #[test]
    fn nothing_is_written_when_nothing_changes() {
        let edit = Edit::default().with("ours/b").without("ours/c").annotate("holds", None);
        assert_eq!(edit.patch(&meta(json!({}))).unwrap(), None);
    }

    #[test]
    fn an_annotation_that_the_reply_lacks_was_not_written() {
        let (edit, without) = (Edit::default().annotate("holds", Some("x".to_owned())), meta(json!({})));
        let with = meta(json!({"annotations": {"holds": "x"}}));
        assert!(edit.shows_in(&with) && !edit.shows_in(&without));
        assert!(!Edit::default().annotate("holds", None).shows_in(&with));
    }

    #[test]
    fn a_terminating_object_is_released_but_not_held() {
        let seen = meta(json!({"deletionTimestamp": "2026-01-01T00:00:00Z"}));
        assert!(matches!(Edit::default().with("ours/c").patch(&seen), Err(Error::Terminating(_))));
        assert!(Edit::default().without("ours/b").patch(&seen).unwrap().is_some());
    }

    #[test]
    fn no_write_goes_out_without_preconditions() {
        let seen = meta(json!({"uid": null}));
        assert!(matches!(Edit::default().without("ours/b").patch(&seen), Err(Error::Unidentified)));
    }
}

//! A source as one workload sees it: its content, narrowed to what the workload follows.

use std::sync::Arc;

use crate::{
    api::annotations::Follow,
    material::{Digest, Leaf, Material},
    source::{Content, LastWrite, Scope},
    workload::Pod,
};

/// A followed source, as it is now.
#[derive(Debug, Clone)]
pub struct Source {
    pub follow: Follow,
    /// `None` if it does not exist.
    pub content: Option<Arc<Content>>,
}

impl Source {
    /// Its certificate material, unless that is not to be judged.
    pub fn material(&self) -> Option<&Material> {
        self.content.as_ref()?.material.as_ref().filter(|_| self.follow.scope != Scope::Unchecked)
    }

    pub fn leaf(&self) -> Option<Leaf> {
        self.material()?.leaf.map(|(leaf, _)| leaf)
    }

    /// The digest of what is followed of it. `None` if that is absent or broken.
    pub fn digest(&self) -> Option<Digest> {
        let keyed = || self.content.as_ref()?.keyed;
        match (self.follow.scope, self.material()) {
            (Scope::Material, material) => material?.digest,
            (Scope::Everything, Some(material)) => {
                Some(Digest::of([material.digest?].into_iter().chain(keyed()?.rest)))
            }
            (Scope::Everything | Scope::Unchecked, _) => Some(keyed()?.all),
        }
    }

    /// The key that [`Source::digest`] depends on, if any.
    pub fn key(&self) -> Option<Digest> {
        self.content.as_ref()?.keyed.filter(|_| self.follow.scope != Scope::Material).map(|keyed| keyed.key_id)
    }

    /// The canary hash, if that says all that is followed of it.
    pub fn canary(&self) -> Option<&str> {
        let has_more = self.key().and(self.content.as_ref()?.keyed).is_some_and(|keyed| keyed.rest.is_some());
        self.material()?.canary.as_deref().filter(|_| !has_more)
    }

    /// The last write to what is followed of it.
    pub fn write(&self) -> Option<LastWrite> {
        let content = self.content.as_ref()?;
        Some(if self.follow.scope == Scope::Material { content.material_write } else { content.any_write })
    }

    /// Whether the pod started before its certificate was valid.
    pub fn is_newer_than(&self, pod: &Pod) -> bool {
        let valid_from = self.material().and_then(|material| material.leaf).map(|(_, begins)| begins);
        pod.started.zip(valid_from).is_some_and(|(started, valid_from)| started < valid_from)
    }

    /// No pod starts without it.
    pub fn is_required(&self) -> bool {
        self.follow.reference.is_some_and(|reference| reference.required)
    }
}

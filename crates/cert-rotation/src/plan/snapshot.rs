//! Everything that one decision rests on.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use handover_common::duration;
use jiff::Timestamp;

use crate::{
    gate::Admission,
    material::{Digest, Leaf, Material},
    optin::{Follow, Policy},
    record::Record,
    source::{Content, Scope, Write},
    workload::{Pod, Progress},
};

/// The flags that pace a roll.
#[derive(Debug, Clone, clap::Args)]
pub struct Pace {
    /// How long a workload's sources must be still before it rolls.
    #[arg(long, env = "HANDOVER_SETTLE", default_value = "2s", value_name = "DURATION", value_parser = duration::parse)]
    pub settle: Duration,
    /// The longest that further changes can put a roll off. Never less than --settle.
    #[arg(long, env = "HANDOVER_SETTLE_MAX", default_value = "30s", value_name = "DURATION")]
    #[arg(value_parser = duration::parse)]
    pub settle_max: Duration,
    /// A rollout that makes no progress for this long has failed, and gives up its place.
    #[arg(long, env = "HANDOVER_ROLLOUT_TIMEOUT", default_value = "10m", value_name = "DURATION")]
    #[arg(value_parser = crate::cli::seconds_or_more)]
    pub rollout_timeout: Duration,
}

impl Default for Pace {
    fn default() -> Self {
        let seconds = Duration::from_secs;
        Self { settle: seconds(2), settle_max: seconds(30), rollout_timeout: seconds(600) }
    }
}

/// What each pod served on its TLS port, by tag: the digest of a certificate, or why there was none.
pub type Served = BTreeMap<u32, Result<Digest, String>>;

#[derive(Clone)]
pub struct Snapshot<'a> {
    pub pace: &'a Pace,
    pub policy: &'a Policy,
    pub record: Option<&'a Record>,
    /// Someone brought an older record back along with an older template: they undid a rollout on purpose.
    pub undone: bool,
    /// The hash on the template now.
    pub stamp: Option<&'a str>,
    pub progress: Progress,
    pub sources: &'a [Source],
    pub pods: &'a [Pod],
    /// When the workload or one of its pods last changed.
    pub active_at: Timestamp,
    /// `None` where pods cannot be reached, so that the record's finding stands.
    pub served: Option<&'a Served>,
    /// The gate's answer, should a roll be due.
    pub admission: Admission,
    /// Where the key of the keyed digests is kept. It also tells this release from others.
    pub key_secret: &'a str,
}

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
    pub fn write(&self) -> Option<Write> {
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

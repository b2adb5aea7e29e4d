//! Collects keys and their paths, as far as they fit Trustee's limits.

use std::collections::BTreeMap;

use super::copies;
use crate::{
    api::{AttestationKey, ResourcePattern},
    trustee::{
        policy::MAX_RESERVED_BYTES,
        values::{ACCESS, Access, needed_bytes, to_json},
    },
    upstream::UpstreamKey,
};

/// A key, and the paths that it reserves.
pub struct KeyCandidate {
    /// None if it is not trusted. It reserves its paths all the same, or they would be every node's.
    pub ak: Option<String>,
    pub named: Vec<ResourcePattern>,
    pub priority: Priority,
}

/// The order in which candidates are given room.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    Published,
    /// With its position among ours, and its name.
    NewOfOurs(usize, String),
    NewUpstream,
}

/// What upstream's keys name and reserve. The `resources` of a copy stand in place of its Machine's paths.
pub fn upstream_candidates(
    upstream: &[UpstreamKey],
    ours: &[AttestationKey],
    earlier: &Access,
    may_lack_copies: bool,
) -> Vec<KeyCandidate> {
    let chosen = |copy: &AttestationKey| Some((&copies::original(copy, upstream)?.uid, copy.spec.resources.clone()?));
    let mut chosen = BTreeMap::from_iter(ours.iter().filter_map(chosen));
    let mut candidates = Vec::new();
    for key in upstream {
        let own = Vec::from_iter(key.machine_id.as_deref().and_then(ResourcePattern::of_machine));
        let ak = key.valid_ak().filter(|_| key.trusted);
        let is_published = ak.as_ref().is_some_and(|ak| earlier.keys.contains_key(ak))
            || own.iter().any(|path| earlier.reserved.contains(path));
        let priority = || if is_published { Priority::Published } else { Priority::NewUpstream };
        let as_before = || Some(Vec::from_iter(earlier.keys.get(ak.as_ref()?).filter(|_| may_lack_copies)?.clone()));
        let named = chosen.remove(&key.uid).or_else(as_before).unwrap_or_else(|| own.clone());
        candidates.push(KeyCandidate { ak: None, named: own, priority: priority() });
        candidates.extend(ak.map(|ak| KeyCandidate { ak: Some(ak), named, priority: priority() }));
    }
    candidates
}

/// An [`Access`], and upper bounds on the bytes that all that was added to it would take.
pub struct AccessList {
    pub access: Access,
    pub length: usize,
    pub reserved_length: usize,
}

impl AccessList {
    pub fn new(access: Access) -> Self {
        Self { length: to_json(&access).len(), reserved_length: bytes(&access.reserved), access }
    }

    /// Returns whether they fit.
    pub fn add(&mut self, ak: Option<String>, patterns: Vec<ResourcePattern>, limit: usize) -> bool {
        let reserving = bytes(patterns.iter().filter(|pattern| !self.access.reserved.contains(pattern)));
        let naming = ak.as_ref().map_or(0, |ak| {
            bytes(&patterns) + if self.access.keys.contains_key(ak) { 0 } else { ak.len() + r#""":[],"#.len() }
        });
        self.length += reserving + naming;
        self.reserved_length += reserving;
        let fits = reserving + naming == 0
            || (needed_bytes(ACCESS, self.length) <= limit && self.reserved_length <= MAX_RESERVED_BYTES);
        if fits {
            self.access.reserved.extend(patterns.iter().cloned());
            ak.into_iter().for_each(|ak| self.access.keys.entry(ak).or_default().extend(patterns.clone()));
        }
        fits
    }

    /// Reserves a path for now, unless it is reserved for good. Returns whether it fits.
    pub fn await_key(&mut self, path: ResourcePattern, limit: usize) -> bool {
        if self.access.reserved.contains(&path) {
            return true;
        }
        self.length += bytes([&path]) + if self.access.awaited.is_empty() { r#""awaited":[],"#.len() } else { 0 };
        self.add(None, vec![path.clone()], limit) && self.access.awaited.insert(path)
    }
}

/// What they take in a JSON list.
fn bytes<'a>(patterns: impl IntoIterator<Item = &'a ResourcePattern>) -> usize {
    patterns.into_iter().map(|pattern| pattern.0.len() + r#""","#.len()).sum()
}

//! What a namespace approves, and how far that is known.

use std::collections::BTreeSet;

use crate::{
    api::{ApprovedImage, AttestationKey, Finding, Trustee},
    upstream::{self, UpstreamKey, operator::Operator},
};

/// All that a namespace approves, from live lists.
pub struct Approved {
    /// Its images.
    pub images: Vec<ApprovedImage>,
    /// The names of its BootPlatforms.
    pub platforms: BTreeSet<String>,
    /// Why those two cannot be relied on, if one was not listed.
    pub images_unknown: Option<Finding>,
    /// Its keys.
    pub keys: Vec<AttestationKey>,
    /// Why there are none, if they were not listed.
    pub keys_unknown: Option<Finding>,
    /// Why some keys are missing from that list, if so.
    pub keys_incomplete: Option<Finding>,
    /// Upstream's keys in the order of their names, or why they could not be listed. They are there also with
    /// `ignoreUpstreamKeys`, for their copies.
    pub upstream_keys: Result<Vec<UpstreamKey>, Finding>,
    /// Whether that is a list of a kind that is installed.
    pub sees_upstream: bool,
    /// The ids of upstream's Machines.
    pub machine_ids: BTreeSet<String>,
    /// The lists that may lack objects which nobody has withdrawn.
    pub lost: Lost,
    /// Whether upstream's operator writes to the same Trustee.
    pub operator: Operator,
}

/// The kinds of which objects may have gone with their CRD. What Trustee holds for those stays.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Lost {
    pub images: bool,
    pub keys: bool,
    pub platforms: bool,
    pub upstream: bool,
}

impl Default for Approved {
    fn default() -> Self {
        Self {
            images: Vec::new(),
            platforms: BTreeSet::new(),
            images_unknown: None,
            keys: Vec::new(),
            keys_unknown: None,
            keys_incomplete: None,
            upstream_keys: Ok(Vec::new()),
            sees_upstream: false,
            machine_ids: BTreeSet::new(),
            lost: Lost::default(),
            operator: Operator::Absent,
        }
    }
}

impl Approved {
    /// Upstream's keys, if `trustee` follows them and they were listed.
    pub fn followed_keys(&self, trustee: &Trustee) -> &[UpstreamKey] {
        self.upstream_keys.as_deref().ok().filter(|_| !trustee.spec.ignore_upstream_keys).unwrap_or_default()
    }

    /// Whether this is an imported key whose original may have gone with upstream's CRD. Kubernetes deletes it then,
    /// which is no withdrawal.
    pub fn has_lost_original(&self, key: &AttestationKey) -> bool {
        let is_listed = |uid: &str| self.upstream_keys.iter().flatten().any(|it| it.uid == uid);
        self.lost.upstream && upstream::original_of(key).is_some_and(|uid| !is_listed(uid))
    }
}

//! The record in Trustee: whose the values are, and what was written.

use std::collections::BTreeMap;

use handover_common::{conditions::Because, one_line};
use serde::{Deserialize, Serialize};

use super::client::Stored;
use crate::{
    api::{CLAIM, Finding, Ownership, Reason, Trustee},
    boot::event::Digest,
};

/// Its name. It lives and is lost together with the values themselves.
pub const RECORD: &str = "handover_pcr_store";
const VERSION: u32 = 2;
/// Stands for the owner in a record that cannot be read.
const UNKNOWN: &str = "unknown";

/// The content of [`RECORD`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    version: u32,
    /// An [`Owner::id`]. In version 1, the UID of the Trustee resource.
    owner: String,
    /// What the attestation policy compares.
    #[serde(default)]
    owner_digest: Digest,
    /// For each name, the digests of what we wrote or were about to, the latest last.
    pub values: BTreeMap<String, Vec<Digest>>,
}

impl Record {
    /// A record of `owner`'s.
    pub fn new(owner: &Owner, values: BTreeMap<String, Vec<Digest>>) -> Self {
        Self { version: VERSION, owner: owner.id.clone(), owner_digest: owner.digest(), values }
    }

    /// The record, if it is there and can be read.
    pub fn of(stored: &Stored) -> Option<Self> {
        serde_json::from_str(stored.text()?).ok()
    }

    /// The digests of one name.
    pub fn digests(&self, name: &str) -> &[Digest] {
        self.values.get(name).map_or(&[], Vec::as_slice)
    }
}

/// A Trustee resource, as the owner of what it writes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Owner {
    /// The UID of its Namespace and its name, so that it stays the owner when it is created again in place.
    pub id: String,
    namespace_uid: String,
    resource_uid: String,
    url: String,
    /// Whether it has the annotation that claims the values.
    claims: bool,
    last_seen: Option<Ownership>,
    takes_over: bool,
    has_taken_over: bool,
}

impl Owner {
    /// `trustee`, which writes to `url`.
    pub fn new(trustee: &Trustee, namespace_uid: &str, url: &str) -> Self {
        let metadata = &trustee.metadata;
        let claim = metadata.annotations.as_ref().and_then(|annotations| annotations.get(CLAIM));
        Self {
            id: format!("{namespace_uid}/{}", metadata.name.as_deref().unwrap_or_default()),
            namespace_uid: namespace_uid.to_owned(),
            resource_uid: metadata.uid.clone().unwrap_or_default(),
            url: url.trim_end_matches('/').to_owned(),
            claims: claim.is_some_and(|claim| claim.trim().eq_ignore_ascii_case(namespace_uid)),
            last_seen: trustee.status.as_ref().and_then(|status| status.ownership.clone()),
            takes_over: trustee.is_ours_alone(),
            has_taken_over: trustee.has_taken_over(),
        }
    }

    /// What the test quote names it by.
    pub fn digest(&self) -> Digest {
        Digest::of(&self.id)
    }

    /// Whether its claim has yet to take effect. If a claim counted for ever, two claimants would never stop.
    pub fn is_claiming(&self) -> bool {
        self.claims && self.last_seen.as_ref().is_none_or(|seen| seen.claimed.as_ref() != Some(&self.namespace_uid))
    }

    /// The other owner, if `stored` or the resource's status shows one and there is no claim.
    pub fn rival(&self, stored: &Stored) -> Option<String> {
        let remembered = self.last_seen.as_ref().filter(|seen| seen.url == self.url).map(|seen| seen.owner.clone());
        let owner = match (Record::of(stored), stored) {
            (Some(record), _) if record.version == 1 && record.owner == self.resource_uid => return None,
            (Some(record), _) => record.owner,
            // A drill must not win the race to refill production's Trustee.
            (None, Stored::Absent) => remembered?,
            (None, _) => remembered.unwrap_or_else(|| UNKNOWN.to_owned()),
        };
        (owner != self.id && !self.is_claiming()).then_some(owner)
    }

    /// Why nothing is written while `rival` owns the values.
    pub fn claim_required(&self, rival: &str) -> Finding {
        Reason::ClaimRequired.because(format!(
            "the values in {} belong to another Trustee resource ({rival:.330}), so nothing is written or withdrawn. If \
             this one is to replace it, {}",
            self.url,
            self.how_to_claim()
        ))
    }

    /// The end of a sentence about this resource.
    pub fn how_to_claim(&self) -> String {
        let again =
            if self.claims { "remove the annotation, wait for status.ownership.claimed to go, and " } else { "" };
        format!("{again}annotate this one with {CLAIM}={}", self.namespace_uid)
    }

    /// For the status. `seen` is the owner that this reconcile found, if it got that far, and `is_in_force` whether it
    /// found our policies there.
    pub fn ownership(&self, seen: Option<&str>, is_in_force: bool) -> Option<Ownership> {
        // The last release noted a takeover only in a condition, which an outage ends.
        let inherited = (self.has_taken_over && self.last_seen.is_none()).then_some(self.id.as_str());
        let mut ownership = match seen.or(inherited) {
            Some(owner) => Ownership {
                url: self.url.clone(),
                owner: one_line(&format!("{owner:.330}")),
                claimed: None,
                taken_over: owner == self.id && (is_in_force || self.has_taken_over),
            },
            None => self.last_seen.clone()?,
        };
        ownership.taken_over &= self.takes_over;
        let spent = self.claims && (seen == Some(&self.id) || !self.is_claiming());
        ownership.claimed = spent.then(|| self.namespace_uid.clone());
        Some(ownership)
    }
}

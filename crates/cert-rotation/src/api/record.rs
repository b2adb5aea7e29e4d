//! What we keep on a workload, in the annotation `record`. Every later release must read what this one writes.

use handover_runtime::CLOCK_SLACK;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{Reason, SourceReport};
use crate::{
    material::{Digest, Leaf},
    source::{Scope, SourceId},
    workload::Pod,
};

const VERSION: u32 = 1;
/// However much it seems to progress, a rollout keeps its slot for no more than this many timeouts.
const MOST_TIMEOUTS_IN_A_SLOT: u32 = 6;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    v: u32,
    /// Counts our writes, which tells when `kubectl rollout undo` has brought an old record back.
    #[serde(default)]
    pub serial: u64,
    /// Counts the changes of content that we have seen.
    #[serde(default)]
    pub changes: u64,
    pub sources: Vec<History>,
    /// Where the key of the keyed digests is kept, as `NAMESPACE/NAME`.
    #[serde(default, skip_serializing_if = "Option::is_none", rename = "keySecret")]
    pub key_secret: Option<Box<str>>,
    /// The release that serves the workload, by its `key_secret`. Older versions neither write nor keep this.
    #[serde(default, skip_serializing_if = "Option::is_none", rename = "servedBy")]
    pub served_by: Option<Box<str>>,
    /// A roll that is owed and not yet made.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pending: Option<Pending>,
    /// Our last roll.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub roll: Option<Roll>,
    /// When a blocker to the rollout, such as a pause, last ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resumed: Option<Timestamp>,
    /// The last value of the annotation `roll` that was handled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request: Option<Box<str>>,
    /// What only the controller can find out, for `cert-rotation status` to show.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub finding: Option<Reason>,
}

/// The contents that one source has had, as far as pods may still have them.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    pub source: SourceId,
    /// With `key`, what the digests are of. Digests on different bases cannot be compared.
    #[serde(default, skip_serializing_if = "is_default")]
    pub scope: Scope,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<Digest>,
    /// Oldest first.
    #[serde(rename = "eras")]
    pub revisions: Vec<Revision>,
}

/// A time during which a source had one content. The pods created in it started with that content.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revision {
    /// `None` while the source was absent or broken.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub digest: Option<Digest>,
    pub since: Timestamp,
    /// The pods that were created within the second `since` but not provably after the change.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub before: Vec<u32>,
    /// How many values it had. A removal leaves no date in an object, so fewer values mean an undated change.
    #[serde(default, skip_serializing_if = "is_default")]
    pub values: u16,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub leaf: Option<Leaf>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pending {
    pub since: Timestamp,
    /// When the settling time or the delay ends.
    pub until: Timestamp,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roll {
    pub at: Timestamp,
    /// The count of changes that it was made for.
    pub changes: u64,
    /// The sources whose change caused it.
    pub sources: Vec<SourceId>,
    /// The hash that it stamped. `None` if it set `spec.restartAt`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stamp: Option<Box<str>>,
    /// How often it was stamped.
    pub tries: u8,
    /// How long it may go without progress.
    pub timeout: SignedDuration,
    /// How many pods the workload wanted then.
    pub replicas: usize,
    /// All of them came up. This alone is not worth a write, so it may be missing from a roll that did complete.
    #[serde(default, skip_serializing_if = "is_default", rename = "landed")]
    pub completed: bool,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Default for Record {
    fn default() -> Self {
        let (serial, changes, sources, key_secret, served_by) = Default::default();
        let (pending, roll, resumed, request, finding) = Default::default();
        Self { v: VERSION, serial, changes, sources, key_secret, served_by, pending, roll, resumed, request, finding }
    }
}

impl Record {
    /// `None` for text that is not a record of this version, which is then rebuilt from start times.
    pub fn parse(text: &str) -> Option<Self> {
        let record: Self = serde_json::from_str(text).ok()?;
        (record.v == VERSION && record.sources.iter().all(|history| !history.revisions.is_empty())).then_some(record)
    }

    /// Whether a workload that carries `stored` needs a write to carry this.
    pub fn supersedes(&self, stored: &Self) -> bool {
        let roll =
            self.roll.clone().map(|roll| Roll { completed: stored.roll.as_ref().is_some_and(|r| r.completed), ..roll });
        Self { roll, ..self.clone() } != *stored
    }

    /// When this roll gives up its slot at the latest.
    pub fn slot_deadline(&self, roll: &Roll) -> Timestamp {
        let began = self.resumed.map_or(roll.at, |resumed| resumed.max(roll.at));
        began.checked_add(roll.timeout.unsigned_abs().saturating_mul(MOST_TIMEOUTS_IN_A_SLOT)).unwrap_or(Timestamp::MAX)
    }

    pub fn may_have_a_slot(&self, now: Timestamp) -> bool {
        self.roll.as_ref().is_some_and(|roll| !roll.completed && now < self.slot_deadline(roll))
    }

    /// Whether its roll is unfinished and within its first timeout. It is all that we know without a plan.
    pub fn is_rolling(&self, now: Timestamp) -> bool {
        self.roll.as_ref().is_some_and(|roll| !roll.completed && now.duration_since(roll.at) < roll.timeout)
    }

    /// When the latest revision of any source began.
    pub fn last_change(&self) -> Option<Timestamp> {
        self.sources.iter().filter_map(|history| Some(history.revisions.last()?.since)).max()
    }

    /// The release that wrote it, if it says so.
    pub fn release(&self) -> Option<&str> {
        self.served_by.as_deref().or(self.key_secret.as_deref())
    }

    /// Brings back the times that a clock which was ahead has written. Until then, even new pods would count as old.
    pub fn correct_future_times(&mut self, now: Timestamp) {
        let revisions =
            self.sources.iter_mut().flat_map(|history| &mut history.revisions).map(|revision| &mut revision.since);
        let others = [
            self.pending.as_mut().map(|pending| &mut pending.since),
            self.roll.as_mut().map(|roll| &mut roll.at),
            self.resumed.as_mut(),
        ];
        for time in revisions.chain(others.into_iter().flatten()).filter(|time| time.duration_since(now) > CLOCK_SLACK)
        {
            *time = handover_runtime::whole_second(now);
        }
    }

    /// The expiries as they were last recorded, for when the sources are not read.
    pub fn expiries(&self, pods: &[Pod]) -> Vec<SourceReport> {
        let expiry = |revision: &Revision| Some(revision.leaf?.expires);
        let report = |history: &History| SourceReport {
            source: history.source.clone(),
            stored_expiry: history.revisions.last().and_then(expiry),
            in_use_expiry: (pods.iter().filter(|pod| !pod.lacks(&history.source)))
                .filter_map(|pod| expiry(history.revisions.get(history.revision_of(pod)?)?))
                .min(),
            rejected: None,
        };
        self.sources
            .iter()
            .filter(|history| history.revisions.iter().any(|revision| revision.digest.is_some()))
            .map(report)
            .collect()
    }

    pub fn history(&self, source: &SourceId) -> Option<&History> {
        self.sources.iter().find(|history| history.source == *source)
    }
}

impl History {
    /// The index of the revision in which the pod was created. `None` if that was before we first read the source.
    pub fn revision_of(&self, pod: &Pod) -> Option<usize> {
        self.revisions.iter().rposition(|revision| revision.precedes(pod))
    }

    /// What the pod started with, as far as we know: a pod from before the first revision is taken to be of it.
    pub fn started_with(&self, pod: &Pod) -> Option<&Revision> {
        self.revisions.get(self.revision_of(pod).unwrap_or(0))
    }

    /// Whether the pod started with a content that has since changed.
    pub fn is_outdated(&self, pod: &Pod) -> bool {
        self.started_with(pod).is_some_and(|revision| revision.digest != self.digest())
    }

    /// The digest of the latest content.
    pub fn digest(&self) -> Option<Digest> {
        self.revisions.last()?.digest
    }
}

impl Revision {
    fn precedes(&self, pod: &Pod) -> bool {
        self.since < pod.created || (self.since == pod.created && !self.before.contains(&pod.uid_prefix))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = include_str!("../../tests/record-v1.json");

    #[test]
    fn a_record_of_version_1_opens_whole() {
        let record = Record::parse(VERSION_1).unwrap();
        assert_eq!(
            serde_json::to_value(record).unwrap(),
            serde_json::from_str::<serde_json::Value>(VERSION_1).unwrap()
        );
    }

    #[test]
    fn anything_else_counts_as_lost() {
        let no_revisions = r#"{"v":1,"sources":[{"source":"secret/a","eras":[]}]}"#;
        for text in ["", "{}", "[1]", &VERSION_1.replace(r#""v": 1"#, r#""v": 2"#), no_revisions] {
            assert_eq!(Record::parse(text), None, "{text}");
        }
    }
}

//! What we keep on a workload, in the annotation `record`. Every later release must read what this one writes.

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::{
    material::{Digest, Leaf},
    plan::{Reason, SourceReport},
    source::{Scope, SourceId},
    workload::Pod,
};

const VERSION: u32 = 1;
/// However much it seems to progress, a rollout holds its place for no more than this many timeouts.
const LONGEST_HOLD: u32 = 6;
/// Two readings of the apiserver's clock differ by less than this.
pub(crate) const CLOCK_SLACK: SignedDuration = SignedDuration::from_secs(5);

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
    /// When an obstacle to the rollout, such as a pause, last ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resumed: Option<Timestamp>,
    /// The last value of the annotation `roll` that was handled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request: Option<Box<str>>,
    /// What only the controller can find out, for `cert-rotation status` to show.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub finding: Option<Reason>,
}

/// The contents that one source has had, as far as pods may still hold them.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    pub source: SourceId,
    /// With `key`, what the digests are of. Digests on different bases cannot be compared.
    #[serde(default, skip_serializing_if = "is_default")]
    pub scope: Scope,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<Digest>,
    /// Oldest first.
    pub eras: Vec<Era>,
}

/// A time during which a source had one content. The pods created in it started with that content.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Era {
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
    /// All of them came up. This alone is not worth a write, so it may be missing from a roll that did land.
    #[serde(default, skip_serializing_if = "is_default")]
    pub landed: bool,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Default for Record {
    fn default() -> Self {
        let sources = Vec::new();
        Self {
            v: VERSION,
            serial: 0,
            changes: 0,
            sources,
            key_secret: None,
            served_by: None,
            pending: None,
            roll: None,
            resumed: None,
            request: None,
            finding: None,
        }
    }
}

impl Record {
    /// `None` for text that is not a record of this version, which is then rebuilt from start times.
    pub fn parse(text: &str) -> Option<Self> {
        let record: Self = serde_json::from_str(text).ok()?;
        (record.v == VERSION && record.sources.iter().all(|history| !history.eras.is_empty())).then_some(record)
    }

    /// Whether a workload that carries `stored` needs a write to carry this.
    pub fn supersedes(&self, stored: &Self) -> bool {
        let roll =
            self.roll.clone().map(|roll| Roll { landed: stored.roll.as_ref().is_some_and(|r| r.landed), ..roll });
        Self { roll, ..self.clone() } != *stored
    }

    /// When this roll gives up its place at the latest.
    pub fn longest_hold(&self, roll: &Roll) -> Timestamp {
        let began = self.resumed.map_or(roll.at, |resumed| resumed.max(roll.at));
        began.checked_add(roll.timeout.unsigned_abs().saturating_mul(LONGEST_HOLD)).unwrap_or(Timestamp::MAX)
    }

    pub fn may_hold_a_place(&self, now: Timestamp) -> bool {
        self.roll.as_ref().is_some_and(|roll| !roll.landed && now < self.longest_hold(roll))
    }

    /// The release that wrote it, if it tells.
    pub fn claimant(&self) -> Option<&str> {
        self.served_by.as_deref().or(self.key_secret.as_deref())
    }

    /// Brings back the times that a clock which was ahead has written. Until then, even new pods would count as old.
    pub fn correct_future_times(&mut self, now: Timestamp) {
        let eras = self.sources.iter_mut().flat_map(|history| &mut history.eras).map(|era| &mut era.since);
        let others = [
            self.pending.as_mut().map(|pending| &mut pending.since),
            self.roll.as_mut().map(|roll| &mut roll.at),
            self.resumed.as_mut(),
        ];
        for time in eras.chain(others.into_iter().flatten()).filter(|time| time.duration_since(now) > CLOCK_SLACK) {
            *time = handover_runtime::whole_second(now);
        }
    }

    /// The expiries as they were last recorded, for when the sources are not read.
    pub fn expiries(&self, pods: &[Pod]) -> Vec<SourceReport> {
        let expiry = |era: &Era| Some(era.leaf?.expires);
        let report = |history: &History| SourceReport {
            source: history.source.clone(),
            stored_expiry: history.eras.last().and_then(expiry),
            in_use_expiry: (pods.iter().filter(|pod| !pod.lacks(&history.source)))
                .filter_map(|pod| expiry(history.eras.get(history.era_of(pod)?)?))
                .min(),
            rejected: None,
        };
        self.sources.iter().filter(|history| history.eras.iter().any(|era| era.digest.is_some())).map(report).collect()
    }

    pub fn history(&self, source: &SourceId) -> Option<&History> {
        self.sources.iter().find(|history| history.source == *source)
    }
}

impl History {
    /// The index of the era in which the pod was created. `None` if that was before we first looked.
    pub fn era_of(&self, pod: &Pod) -> Option<usize> {
        self.eras.iter().rposition(|era| era.precedes(pod))
    }

    /// What the pod started with, as far as we know: a pod from before the first era is taken to be of it.
    pub fn held_by(&self, pod: &Pod) -> Option<&Era> {
        self.eras.get(self.era_of(pod).unwrap_or(0))
    }

    /// Whether the pod started with a content that has since changed.
    pub fn is_outdated(&self, pod: &Pod) -> bool {
        self.held_by(pod).is_some_and(|era| era.digest != self.digest())
    }

    /// The digest of the latest content.
    pub fn digest(&self) -> Option<Digest> {
        self.eras.last()?.digest
    }
}

impl Era {
    fn precedes(&self, pod: &Pod) -> bool {
        self.since < pod.created || (self.since == pod.created && !self.before.contains(&pod.tag))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = include_str!("../tests/record-v1.json");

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
        let no_eras = r#"{"v":1,"sources":[{"source":"secret/a","eras":[]}]}"#;
        for text in ["", "{}", "[1]", &VERSION_1.replace(r#""v": 1"#, r#""v": 2"#), no_eras] {
            assert_eq!(Record::parse(text), None, "{text}");
        }
    }
}

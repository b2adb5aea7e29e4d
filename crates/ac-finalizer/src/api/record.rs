//! The stored form of a Secret's holds: JSON in an annotation or, if the Secret's own annotations leave no room, the
//! same in hex across labels, whose total has no limit.

use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::{Map, Value};

use super::{
    hold::{Basis, Hold},
    names::HOLDS_ANNOTATION,
};
use crate::labels::Labels;

/// A record with a summary has the later version, so that an earlier release leaves it alone.
const PLAIN: u32 = 1;
const SUMMARIZED: u32 = 2;

/// The apiserver's limits on the keys and values of all annotations together, and on the value of one label.
const ALL_ANNOTATIONS: usize = 256 << 10;
const ONE_LABEL: usize = 63;

/// The size that a record is kept under, however much room there is and however little.
const LARGEST: usize = 64 << 10;
const SMALLEST: usize = 2 << 10;
const LARGEST_IN_LABELS: usize = 16 << 10;

#[derive(Debug, Clone, PartialEq)]
pub struct Record {
    /// Or why they cannot be read.
    pub holds: Result<Vec<Hold>, String>,
    pub size: usize,
}

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    version: u32,
    holds: T,
}

impl Record {
    pub fn read(meta: &ObjectMeta) -> Option<Self> {
        let of = |text: &[u8]| Self { holds: decode(text), size: text.len() };
        if let Some(text) = meta.annotations.as_ref().and_then(|annotations| annotations.get(HOLDS_ANNOTATION)) {
            return Some(of(text.as_bytes()));
        }
        let labels = meta.labels.as_ref().filter(|labels| labels.keys().any(|key| is_label(key)))?;
        let digits: String = (0..).map_while(|index| labels.get(&label(index)).map(String::as_str)).collect();
        Some(of(&hex::decode(digits).unwrap_or_default()))
    }
}

fn label(index: usize) -> String {
    format!("{HOLDS_ANNOTATION}-{index}")
}

fn is_label(key: &str) -> bool {
    key.strip_prefix(HOLDS_ANNOTATION).is_some_and(|rest| rest.starts_with('-'))
}

/// How many bytes the other annotations leave for the record.
pub fn room(meta: &ObjectMeta) -> usize {
    let others = meta.annotations.iter().flatten().filter(|(key, _)| *key != HOLDS_ANNOTATION);
    let taken: usize = others.map(|(key, value)| key.len() + value.len()).sum();
    ALL_ANNOTATIONS.saturating_sub(taken + HOLDS_ANNOTATION.len())
}

/// How many bytes a record should take. It leaves half of the room to the Secret's owner.
pub fn allowance(room: usize) -> usize {
    (room / 2).clamp(SMALLEST, LARGEST)
}

pub fn text(holds: &[&Hold]) -> String {
    let is_summary = |hold: &&Hold| matches!(hold.basis, Basis::Summary(_) | Basis::Logins);
    let version = if holds.iter().any(is_summary) { SUMMARIZED } else { PLAIN };
    // Nothing in a hold can fail to serialize.
    serde_json::to_string(&Stored { version, holds }).unwrap_or_default()
}

/// The annotation, and the merge patch of the labels, that record exactly these holds on a Secret with these
/// `existing` labels and this much [`room`].
pub fn encode(holds: &[&Hold], existing: &Labels, room: usize) -> (Option<String>, Map<String, Value>) {
    let mut labels: Map<_, _> =
        existing.keys().filter(|key| is_label(key)).map(|key| (key.to_owned(), Value::Null)).collect();
    let text = Some(text(holds)).filter(|_| !holds.is_empty());
    match text {
        Some(text) if text.len() > room && text.len() <= LARGEST_IN_LABELS => {
            let parts = text.as_bytes().chunks(ONE_LABEL / 2).map(hex::encode);
            labels.extend(parts.enumerate().map(|(index, part)| (label(index), part.into())));
            (None, labels)
        }
        text => (text, labels),
    }
}

fn decode(text: &[u8]) -> Result<Vec<Hold>, String> {
    let garbled = |error: serde_json::Error| format!("its record of holds is garbled at column {}", error.column());
    let Stored::<IgnoredAny> { version, .. } = serde_json::from_slice(text).map_err(garbled)?;
    if ![PLAIN, SUMMARIZED].contains(&version) {
        return Err(format!("its record of holds has version {version}, and this release reads up to {SUMMARIZED}"));
    }
    let Stored::<Vec<Hold>> { mut holds, .. } = serde_json::from_slice(text).map_err(garbled)?;
    holds.sort_by(|a, b| a.identity().cmp(&b.identity()));
    holds.shrink_to_fit();
    Ok(holds)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_one_stays_readable() {
        let holds = decode(
            br#"{"version":1,"holds":[
                {"kind":"Pod","name":"p","finalizer":"a/b","since":"2030-01-01T00:00:00Z","basis":"workload"},
                {"kind":"Heat","name":"heat","guard":"g","finalizer":"a/b","since":"2030-01-01T00:00:00Z",
                 "basis":{"claim":{"profile":"heat","resource":"heats","group":"heat.openstack.org","uid":"1",
                 "path":"spec.x","generation":1,"until":{"time":"2030-01-02T00:00:00Z","tiedPods":["2"]}}}}]}"#,
        )
        .unwrap();
        assert_eq!(holds[0].until().unwrap().tied_pods, ["2"]);
        assert_eq!(holds[1].basis, Basis::Workload);
    }

    #[test]
    fn version_two_stays_readable() {
        let holds = decode(
            br#"{"version":2,"holds":[{"kind":"Pod","name":"*","finalizer":"a/b","since":"2030-01-01T00:00:00Z",
                 "basis":{"summary":{"members":"0001 ba78"}}}]}"#,
        )
        .unwrap();
        assert!(holds[0].stands_for("abc") && !holds[0].stands_for("abd"));
    }

    #[test]
    fn another_version_or_garbage_is_not_an_empty_record() {
        assert!(decode(br#"{"version":3,"holds":{}}"#).unwrap_err().contains("version 3"));
        assert!(decode(b"").unwrap_err().contains("garbled"));
        let meta = ObjectMeta { labels: Some([(label(1), "7b".to_owned())].into()), ..ObjectMeta::default() };
        assert!(Record::read(&meta).unwrap().holds.unwrap_err().contains("garbled"));
    }
}

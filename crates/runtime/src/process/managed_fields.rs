//! Keeps the times in `managedFields` within the range that the Kubernetes types can decode.
//!
//! Any client can set them, and the apiserver takes dates that jiff does not. One such object would fail every list and
//! watch that includes it, for all namespaces.

use std::{collections::BTreeMap, mem};

use bytes::Bytes;
use memchr::{memmem, memrchr};
use serde::Deserialize;
use serde_json::{Deserializer, value::RawValue};

const TIME_KEY: &[u8] = br#""time":""#;
const EARLIEST: &str = "0000-01-01T00:00:00Z";
const LATEST: &str = "9999-01-01T00:00:00Z";

/// `json` is an object, a list, or whole events of a watch. It is parsed only if it may have such a time.
pub(super) fn clamp_times(json: Bytes) -> Bytes {
    if memmem::find_iter(&json, TIME_KEY).all(|at| bound_passed(&json[at + TIME_KEY.len()..]).is_none()) {
        return json;
    }
    // Every other byte stays: kube decodes an event's raw values only if its type comes first.
    let (mut clamped, mut copied) = (Vec::with_capacity(json.len()), 0);
    for time in Deserializer::from_slice(&json).into_iter().map_while(Result::ok).flat_map(times) {
        let time = time.get().trim_matches('"');
        let Some(bound) = bound_passed(time.as_bytes()) else { continue };
        let at = time.as_ptr().addr() - json.as_ptr().addr();
        clamped.extend(json[copied..at].iter().chain(bound.as_bytes()));
        copied = at + time.len();
    }
    clamped.extend_from_slice(&json[copied..]);
    clamped.into()
}

/// The same for the body of a watch, whose chunks may end within an event.
#[derive(Default)]
pub(super) struct WatchBody {
    unfinished: Vec<u8>,
}

impl WatchBody {
    /// The events that `chunk` completes.
    pub(super) fn clamp_times(&mut self, mut chunk: Bytes) -> Bytes {
        let mut events = chunk.split_to(memrchr(b'\n', &chunk).map_or(0, |at| at + 1));
        if !events.is_empty() && !self.unfinished.is_empty() {
            self.unfinished.extend_from_slice(&events);
            events = mem::take(&mut self.unfinished).into();
        }
        self.unfinished.extend_from_slice(&chunk);
        clamp_times(events)
    }
}

/// The bound that the time at the start of `text` lies beyond. Its year may be negative, or have over four digits.
fn bound_passed(text: &[u8]) -> Option<&'static str> {
    match text {
        [b'-', ..] => Some(EARLIEST),
        [b'9', b'9', b'9', b'9', ..] | [_, _, _, _, b'0'..=b'9', ..] => Some(LATEST),
        _ => None,
    }
}

/// The times in the `managedFields` of an object, of a list's items or of an event's object, in the order of the text.
fn times(reply: &RawValue) -> Vec<&RawValue> {
    let objects = [reply].into_iter().chain(field(reply, "object")).chain(elements(field(reply, "items")));
    let managers =
        objects.flat_map(|object| elements(field(object, "metadata").and_then(|it| field(it, "managedFields"))));
    let mut times = Vec::from_iter(managers.filter_map(|manager| field(manager, "time")));
    times.sort_by_key(|time| time.get().as_ptr());
    times
}

fn field<'a>(object: &'a RawValue, name: &str) -> Option<&'a RawValue> {
    BTreeMap::<String, &RawValue>::deserialize(object).ok()?.remove(name)
}

fn elements(list: Option<&RawValue>) -> Vec<&RawValue> {
    list.and_then(|list| Vec::deserialize(list).ok()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::ConfigMap;
    use serde_json::{Value, from_slice, from_value, json};

    use super::*;

    const TOO_LATE: &str = "9999-12-31T23:59:59Z";

    fn object(time: &str) -> Value {
        json!({"metadata": {"managedFields": [{}, {"time": time}]}, "data": {"time": TOO_LATE}})
    }

    #[test]
    fn times_are_clamped_in_objects_and_lists_and_nothing_else_changes() {
        let clamp = |reply: Value| from_slice::<Value>(&clamp_times(reply.to_string().into())).unwrap();
        for (time, bound) in
            [(TOO_LATE, LATEST), ("20000-01-01T22:59:59Z", LATEST), ("-0001-12-31T23:00:00Z", EARLIEST)]
        {
            assert!(from_value::<ConfigMap>(object(time)).is_err(), "{time}");
            from_value::<ConfigMap>(object(bound)).unwrap();
            assert_eq!(clamp(object(time)), object(bound));
            let list = |time| json!({"items": [object("2030-01-01T00:00:00Z"), object(time)]});
            assert_eq!(clamp(list(time)), list(bound));
        }
    }

    #[test]
    fn what_is_no_json_passes_unchanged() {
        for text in [r#"requests{"time":"9999"} 1"#, r#"{"time":""#, ""] {
            assert_eq!(clamp_times(text.into()), text);
        }
    }

    #[test]
    fn the_events_of_a_watch_are_clamped_wherever_its_chunks_end() {
        let events = |time| {
            let event = |time| format!("{{\"type\":\"ADDED\",\"object\":{}}}\n", object(time));
            [event(time), event("2030-01-01T00:00:00Z"), event(time)].concat()
        };
        let sent = events(TOO_LATE);
        for size in 1..=sent.len() {
            let mut body = WatchBody::default();
            let chunks = sent.as_bytes().chunks(size).map(Bytes::copy_from_slice);
            assert_eq!(Vec::from_iter(chunks.flat_map(|chunk| body.clamp_times(chunk))), events(LATEST).as_bytes());
        }
    }
}

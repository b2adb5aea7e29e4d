//! An image's values: in the `image-pcrs` ConfigMap, as 0.2.2 and later versions write it, or in its status.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use crate::boot::{
    event::{Digest, Event, Pcr, kind},
    prediction::Prediction,
};

/// Its entries by image name. Each is read by itself, so that one bad entry does not spoil the others.
pub type Entries = BTreeMap<String, Value>;

#[derive(Deserialize)]
struct StoredImage {
    reference: String,
    pcrs: Vec<StoredPcr>,
}

#[derive(Deserialize)]
struct StoredPcr {
    id: u8,
    value: Digest,
    events: Option<Vec<Event>>,
    parts: Option<Vec<Part>>,
}

#[derive(Deserialize)]
struct Part {
    name: String,
    hash: Digest,
}

/// The parts of 0.2.2 have no ids. This is what stands at each position.
fn positions(pcr: u8) -> &'static [(&'static str, &'static str)] {
    match pcr {
        4 => &[
            ("EfiCall", kind::ACTION),
            ("Separator", kind::SEPARATOR),
            ("Shim", kind::APPLICATION),
            ("Grub", kind::APPLICATION),
            ("Vmlinuz", kind::APPLICATION),
        ],
        7 => &[
            ("SecureBoot", kind::CONFIG),
            ("Pk", kind::CONFIG),
            ("Kek", kind::CONFIG),
            ("Db", kind::CONFIG),
            ("Dbx", kind::CONFIG),
            ("Separator", kind::SEPARATOR),
            ("ShimCert", kind::AUTHORITY),
            ("SbatLevel", kind::AUTHORITY),
            // A digest does not tell which list GRUB's signer was in. This id claims no tie to PCR 14.
            ("GrubCert", kind::AUTHORITY),
        ],
        14 => &[("MokList", kind::IPL), ("MokListX", kind::IPL), ("MokListTrusted", kind::IPL)],
        _ => &[],
    }
}

/// The values in an entry, or why they cannot be used for the image `reference`.
pub fn prediction(entry: &Value, reference: &str) -> Result<Prediction, String> {
    let entry = StoredImage::deserialize(entry).map_err(|error| format!("its entry cannot be read: {error}"))?;
    if entry.reference != reference {
        return Err("its entry is for another image".to_owned());
    }
    replayed(entry.pcrs)
}

/// The values in the status of upstream's image, if it has any. No release stores them there yet, so they are known
/// by their form and not by the name of their field.
pub fn in_status(status: &Value) -> Option<Result<Prediction, String>> {
    let mut found = Vec::new();
    find_lists(status, &mut found);
    found.dedup();
    match found.as_slice() {
        [] => None,
        [list] => {
            let pcrs = Vec::deserialize(*list).map_err(|error| format!("its status cannot be read: {error}"));
            Some(pcrs.and_then(replayed))
        }
        _ => Some(Err("its status has several lists of PCRs".to_owned())),
    }
}

fn find_lists<'a>(value: &'a Value, found: &mut Vec<&'a Value>) {
    match value {
        Value::Array(all) if all.iter().any(|it| it["id"].is_u64() && it["value"].is_string()) => found.push(value),
        Value::Array(all) => all.iter().for_each(|it| find_lists(it, found)),
        Value::Object(all) => all.values().for_each(|it| find_lists(it, found)),
        _ => {}
    }
}

fn replayed(pcrs: Vec<StoredPcr>) -> Result<Prediction, String> {
    let mut pcrs = pcrs.into_iter().map(pcr).collect::<Result<Vec<_>, _>>()?;
    pcrs.sort_by_key(|pcr| pcr.id);
    let prediction = Prediction { pcrs, imported: true, ..Prediction::default() };
    if !prediction.is_sound() || !prediction.pcrs.is_sorted_by(|a, b| a.id < b.id) {
        return Err("its values have no PCR 4, or a PCR twice".to_owned());
    }
    Ok(prediction)
}

fn pcr(StoredPcr { id, value, events, parts }: StoredPcr) -> Result<Pcr, String> {
    let (parts, positions) = (parts.unwrap_or_default(), positions(id));
    let events = match events {
        Some(events) => events,
        None if parts.iter().map(|part| part.name.as_str()).eq(positions.iter().map(|(_, name)| *name)) => {
            parts.iter().zip(positions).map(|(part, (what, name))| Event::new(id, what, name, part.hash)).collect()
        }
        None => return Err(format!("the parts of PCR {id} are not in the order of 0.2.2")),
    };
    let pcr = Pcr { id, value, events };
    if pcr.replays() { Ok(pcr) } else { Err(format!("the events of PCR {id} do not replay to its value")) }
}

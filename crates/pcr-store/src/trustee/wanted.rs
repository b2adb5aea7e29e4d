//! What Trustee should hold, given all that a namespace approves.

use std::collections::{BTreeMap, BTreeSet};

use base64::{Engine, engine::general_purpose::STANDARD};
use handover_common::conditions::{self, READY};
use kube::ResourceExt;
use serde::Serialize;
use x509_parser::{prelude::FromDer, x509::SubjectPublicKeyInfo};

use super::client::request_size;
use crate::{
    api::{ApprovedImage, AttestationKey, IMPORTED},
    boot::event::{Digest, PCRS},
    combine::{Tuple, combine},
    pem,
    status::{Reason, Verdict},
    upstream::UpstreamKey,
};

/// The reference value that lists the trusted attestation keys.
pub const KEYS: &str = "trusted_aks";
/// The reference value that lists whole combinations.
pub const TUPLES: &str = "tpm_pcr_tuples";
/// Every reference value that we publish. Each is always written, if only as `[]`: Trustee cannot delete one.
pub const NAMES: [&str; 7] = [KEYS, TUPLES, "tpm_pcr4", "tpm_pcr7", "tpm_pcr11", "tpm_pcr14", "tpm_svn"];

/// All that a namespace approves, from complete and live lists.
pub struct Approved {
    /// Its images.
    pub images: Vec<ApprovedImage>,
    /// Its keys.
    pub keys: Vec<AttestationKey>,
    /// Upstream's keys, or why they could not be listed.
    pub upstream_keys: Result<Vec<UpstreamKey>, Verdict>,
}

/// Reference values by name, as compact JSON.
pub type Values = BTreeMap<&'static str, String>;

/// What Trustee should hold.
#[derive(Debug, Default)]
pub struct Wanted {
    /// The reference values.
    pub values: Values,
    /// The images and keys that are left out, as the values would be too large with them.
    pub left_out_images: BTreeSet<String>,
    /// See `left_out_images`.
    pub left_out_keys: BTreeSet<String>,
    /// Why the PCR values in Trustee must stay as they are, if so.
    pub keep_pcrs: Option<Verdict>,
    /// Why no key may leave Trustee, if so.
    pub keep_keys: Option<Verdict>,
    /// How many combinations there are.
    pub combinations: usize,
    /// How many keys there are.
    pub keys: usize,
    /// The largest request that all that is approved would need.
    pub needed_bytes: usize,
}

/// Works out what Trustee should hold. No request is to be over `limit` bytes.
pub fn wanted(approved: &Approved, limit: usize) -> Wanted {
    let mut wanted = Wanted::default();
    add_images(&mut wanted, approved, limit);
    add_keys(&mut wanted, approved, limit);
    wanted
}

/// The per-PCR values and the tuples for these images, and how many tuples there are.
pub fn pcr_values(images: &[&ApprovedImage]) -> (Values, usize) {
    let states = combine(images.iter().flat_map(|image| image.predictions()).filter(|p| p.is_sound()));
    let mut values = Values::from([("tpm_svn", to_json(&["1"]))]);
    for (pcr, name) in PCRS.into_iter().zip(["tpm_pcr4", "tpm_pcr7", "tpm_pcr11", "tpm_pcr14"]) {
        values.insert(name, to_json(&states.keys().filter_map(|tuple| tuple.get(pcr)).collect::<BTreeSet<Digest>>()));
    }
    // Upstream's policy never read its PCR 7, so nobody knows whether the nodes match it.
    let bound = |(tuple, stated): (Tuple, bool)| Tuple { pcr07: tuple.pcr07.filter(|_| stated), ..tuple };
    let tuples: BTreeSet<Tuple> = states.into_iter().map(bound).collect();
    values.insert(TUPLES, to_json(&tuples));
    (values, tuples.len())
}

fn add_images(wanted: &mut Wanted, approved: &Approved, limit: usize) {
    let is_published = |image: &ApprovedImage| image.status.as_ref().is_some_and(|status| status.published);
    let mut images: Vec<&ApprovedImage> = (approved.images.iter())
        .filter(|image| image.metadata.deletion_timestamp.is_none() && image.predictions().next().is_some())
        .collect();
    (wanted.values, wanted.combinations) = pcr_values(&images);
    wanted.needed_bytes = largest_request(&wanted.values);
    if let Some(damaged) = images.iter().find(|image| !image.predictions().all(|p| p.is_sound())) {
        let message =
            format!("the stored events of image {} do not replay, so the list is incomplete", damaged.name_any());
        wanted.keep_pcrs = Some(Reason::ListFailed.because(message));
    }
    if wanted.needed_bytes <= limit {
        return;
    }

    // A newcomer waits. It does not push out an image that nodes may be running.
    images.sort_by_key(|image| (!is_published(image), image.creation_timestamp(), image.name_any()));
    let counts: Vec<usize> = (1..images.len()).collect();
    let fitting = counts.partition_point(|count| largest_request(&pcr_values(&images[..*count]).0) <= limit);
    let (admitted, left_out) = images.split_at(fitting);
    (wanted.values, wanted.combinations) = pcr_values(admitted);
    wanted.left_out_images = left_out.iter().map(|image| image.name_any()).collect();
    if left_out.iter().any(|image| is_published(image)) {
        wanted.keep_pcrs = Some(too_large(limit));
    }
}

fn add_keys(wanted: &mut Wanted, approved: &Approved, limit: usize) {
    let upstream = approved.upstream_keys.as_deref().unwrap_or_default();
    wanted.keep_keys = approved.upstream_keys.as_ref().err().cloned();
    let in_use = |key: &AttestationKey| key.status.as_ref().and_then(|status| status.ak_public.clone());
    let mut keys: Vec<&AttestationKey> = (approved.keys.iter())
        .filter(|key| key.metadata.deletion_timestamp.is_none() && !is_superseded(key, upstream))
        .collect();
    keys.sort_by_key(|key| (in_use(key).is_none(), key.creation_timestamp(), key.name_any()));
    let followed = upstream.iter().filter(|key| key.trusted).map(|key| (None, ak_public(&key.public_key)));
    let ours = keys.iter().map(|key| (Some(*key), ak_public(&key.spec.public_key).or_else(|| in_use(key))));

    let (mut trusted, mut length) = (BTreeSet::new(), 1);
    for (key, claim) in followed.chain(ours) {
        let Some(claim) = claim.filter(|claim| !trusted.contains(claim)) else { continue };
        length += claim.len() + 3;
        wanted.needed_bytes = wanted.needed_bytes.max(request_size(KEYS, length));
        match key {
            _ if request_size(KEYS, length) <= limit => _ = trusted.insert(claim),
            Some(key) if in_use(key).is_none() => _ = wanted.left_out_keys.insert(key.name_any()),
            _ => wanted.keep_keys = Some(too_large(limit)),
        }
    }
    wanted.keys = trusted.len();
    wanted.values.insert(KEYS, to_json(&trusted));
}

/// A PEM public key in the form of Trustee's claim `ak_public`, which is compared exactly.
pub fn ak_public(text: &str) -> Option<String> {
    let der = pem::block(text.as_bytes(), "PUBLIC KEY").ok()?;
    let (rest, _) = SubjectPublicKeyInfo::from_der(&der).ok()?;
    rest.is_empty().then(|| STANDARD.encode(&der))
}

/// Whether this is the imported copy of a key that upstream has since changed or stopped trusting.
pub fn is_superseded(key: &AttestationKey, upstream: &[UpstreamKey]) -> bool {
    let Some(imported) = key.annotations().get(IMPORTED) else { return false };
    let original =
        upstream.iter().find(|original| key.owner_references().iter().any(|owner| owner.uid == original.uid));
    match original {
        Some(original) if !original.trusted => true,
        Some(original) if ak_public(&original.public_key).is_some() => {
            Digest::of(&original.public_key).to_string() != *imported
        }
        // An original that is out of sight, or holds a slip, neither revokes the copy nor brings it back.
        _ => {
            let ready = key.status.as_ref().and_then(|status| conditions::find(&status.conditions, READY));
            !key.owner_references().is_empty() && ready.is_some_and(|ready| ready.reason == Reason::Superseded.word())
        }
    }
}

/// Why something is not published.
pub fn too_large(limit: usize) -> Verdict {
    Reason::TooLarge.because(format!(
        "the reference values would exceed Trustee's limit of {limit} bytes on a request: withdraw old images or \
         keys, or raise the Trustee's requestLimitBytes"
    ))
}

fn largest_request(values: &Values) -> usize {
    values.iter().map(|(name, value)| request_size(name, value.len())).max().unwrap_or(0)
}

pub(super) fn to_json(value: &impl Serialize) -> String {
    // Lists and records of strings always serialize.
    serde_json::to_string(value).unwrap_or_default()
}

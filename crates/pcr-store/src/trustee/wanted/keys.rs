//! The keys that Trustee should trust, and the resources that are theirs.

use std::collections::BTreeSet;

use aws_lc_rs::{encoding::AsDer, rsa};
use base64::{Engine, engine::general_purpose::STANDARD};
use handover_common::conditions::{self, READY};
use kube::ResourceExt;
use x509_parser::{prelude::FromDer, public_key::PublicKey, x509::SubjectPublicKeyInfo};

use super::{Inputs, Wanted, too_large};
use crate::{
    api::{AttestationKey, IMPORTED, ResourcePattern},
    boot::event::Digest,
    pem,
    status::Reason,
    trustee::{
        policy::MAX_RESERVED_BYTES,
        values::{self, ACCESS, Access, KEYS, needed_bytes, to_json},
    },
    upstream::UpstreamKey,
};

/// Why `publicKey` is not trusted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum InvalidKey {
    /// It is no public key.
    #[error("publicKey is not one PEM block \"PUBLIC KEY\"")]
    NotPem,
    /// It is of another kind.
    #[error(
        "publicKey is no RSA key, and Trustee verifies only RSASSA quotes: make one with `tpm2_createak -G rsa -s rsassa`"
    )]
    NotRsa,
    /// Someone else could work out its private key.
    #[error("publicKey has fewer than 2048 bits")]
    TooShort,
    /// It is the wrong half.
    #[error("publicKey holds a private key, which is no longer secret: make a new key, and give its public half")]
    Private,
}

/// A PEM public key in the form of Trustee's claim `ak_public`, which is compared exactly.
pub fn ak_public(text: &str) -> Result<String, InvalidKey> {
    if text.contains("PRIVATE KEY-----") {
        return Err(InvalidKey::Private);
    }
    let from_pkcs1 = || {
        let key = rsa::PublicKey::from_der(&pem::block(text.as_bytes(), "RSA PUBLIC KEY").ok()?).ok()?;
        Some(key.as_der().ok()?.as_ref().to_vec())
    };
    claim_of(&pem::block(text.as_bytes(), "PUBLIC KEY").ok().or_else(from_pkcs1).ok_or(InvalidKey::NotPem)?)
}

fn claim_of(der: &[u8]) -> Result<String, InvalidKey> {
    match SubjectPublicKeyInfo::from_der(der) {
        Ok(([], key)) => match key.parsed() {
            Ok(PublicKey::RSA(key)) if key.key_size() >= 2048 => Ok(STANDARD.encode(der)),
            Ok(PublicKey::RSA(_)) => Err(InvalidKey::TooShort),
            _ => Err(InvalidKey::NotRsa),
        },
        _ => Err(InvalidKey::NotPem),
    }
}

/// The key that was last published for this resource, if it is still valid.
pub fn in_use(key: &AttestationKey) -> Option<String> {
    claim_of(&STANDARD.decode(key.status.as_ref()?.ak_public.as_ref()?).ok()?).ok()
}

/// Whether this is the imported copy of a key that upstream has since changed or stopped trusting.
pub fn is_superseded(key: &AttestationKey, upstream: &[UpstreamKey]) -> bool {
    let Some(imported) = key.annotations().get(IMPORTED) else { return false };
    let original =
        upstream.iter().find(|original| key.owner_references().iter().any(|owner| owner.uid == original.uid));
    match original {
        Some(original) if !original.trusted => true,
        Some(original) if ak_public(&original.public_key) != Err(InvalidKey::NotPem) => {
            Digest::of(&original.public_key).to_string() != *imported
        }
        // An original that is out of sight, or holds a slip, neither revokes the copy nor brings it back.
        _ => {
            let ready = key.status.as_ref().and_then(|status| conditions::find(&status.conditions, READY));
            !key.owner_references().is_empty() && ready.is_some_and(|ready| ready.reason == Reason::Superseded.word())
        }
    }
}

pub(super) fn add(wanted: &mut Wanted, inputs: &Inputs) {
    let Inputs { approved, trustee, .. } = inputs;
    let (limit, upstream) = (trustee.request_limit(), approved.upstream_keys.as_deref().unwrap_or_default());
    let has_lost = approved.lost.keys || approved.lost.upstream;
    let earlier: Access = values::parse(inputs.inherited, ACCESS).unwrap_or_default();
    let missing = approved.keys_unknown.as_ref().or(approved.keys_incomplete.as_ref());
    wanted.keep_keys = missing.or(approved.upstream_keys.as_ref().err()).cloned();

    let mut reserved = earlier.reserved;
    reserved.extend(trustee.status.iter().flat_map(|status| status.reserved_resources.iter().cloned()));
    // Only as they are spelled: a wide pattern must not free the paths of nodes that have gone. And not while a key
    // that we do not see may still name them.
    if missing.is_none() && !has_lost {
        trustee.spec.shared_resources.iter().for_each(|shared| _ = reserved.remove(shared));
    }
    let mut list = List::new(Access {
        reserved,
        reserved_in_verdict: !trustee.takes_our_resource_policy(),
        require_trusted_key: trustee.spec.require_trusted_key,
        ..Access::default()
    });

    let mut keys: Vec<(&AttestationKey, Option<String>)> = approved.keys.iter().map(|key| (key, in_use(key))).collect();
    keys.retain(|(key, _)| key.metadata.deletion_timestamp.is_none() || !approved.has_lost_original(key));
    keys.sort_by_cached_key(|(key, in_use)| (in_use.is_none(), key.creation_timestamp(), key.name_any()));
    let followed = upstream.iter().filter(|key| key.trusted).map(|key| (None, ak_public(&key.public_key).ok(), vec![]));
    // A key that is not trusted reserves its paths all the same, or they would be every node's.
    let ours = keys.iter().map(|(key, in_use)| {
        let counts = key.metadata.deletion_timestamp.is_none() && !is_superseded(key, upstream);
        let claim = ak_public(&key.spec.public_key).ok().or(in_use.clone()).filter(|_| counts);
        (in_use.is_none().then(|| key.name_any()), claim, key.resources())
    });
    for (newcomer, claim, patterns) in followed.chain(ours) {
        match (list.add(claim, patterns, limit), newcomer) {
            (true, _) => {}
            (false, Some(name)) => _ = wanted.left_out_keys.insert(name),
            (false, None) => wanted.keep_keys = Some(too_large(limit)),
        }
    }
    wanted.needed_bytes = wanted.needed_bytes.max(needed_bytes(ACCESS, list.length));

    let mut access = list.access;
    let mut absent = earlier.keys;
    let listed: Option<BTreeSet<String>> = values::parse(inputs.inherited, KEYS);
    for claim in listed.iter().flatten() {
        absent.entry(claim.clone()).or_default();
    }
    // A key that we do not see may be upstream's too, and would lose its paths.
    for (claim, patterns) in access.keys.iter_mut().filter(|_| approved.keys_unknown.is_some()) {
        patterns.extend(absent.get(claim).into_iter().flatten().cloned());
    }
    absent.retain(|claim, _| !access.keys.contains_key(claim) && listed.as_ref().is_none_or(|it| it.contains(claim)));
    if wanted.keep_keys.is_some() {
        wanted.awaits_restore |= inputs.is_restoring && !absent.is_empty();
        access.keys.extend(absent);
    } else if inputs.is_restoring || has_lost {
        // What the namespace has withdrawn is not waited for.
        let ours = keys.into_iter().flat_map(|(key, in_use)| [ak_public(&key.spec.public_key).ok(), in_use]);
        for claim in ours.chain(upstream.iter().map(|key| ak_public(&key.public_key).ok())).flatten() {
            absent.remove(&claim);
        }
        wanted.awaits_restore |= inputs.is_restoring && !absent.is_empty();
        wanted.left.keys = if has_lost { absent.len() } else { 0 };
        access.keys.extend(absent);
    }
    wanted.keys = access.keys.len();
    wanted.values.insert(KEYS, to_json(&BTreeSet::from_iter(access.keys.keys())));
    wanted.values.insert(ACCESS, to_json(&access));
    wanted.reserved = access.reserved;
}

/// An [`Access`], and upper bounds on the bytes that all that was offered to it would take.
struct List {
    access: Access,
    length: usize,
    reserved_length: usize,
}

impl List {
    fn new(access: Access) -> Self {
        Self { length: to_json(&access).len(), reserved_length: bytes(&access.reserved), access }
    }

    /// Returns whether they fit.
    fn add(&mut self, claim: Option<String>, patterns: Vec<ResourcePattern>, limit: usize) -> bool {
        let reserving = bytes(patterns.iter().filter(|pattern| !self.access.reserved.contains(pattern)));
        let naming = claim.as_ref().map_or(0, |claim| {
            bytes(&patterns) + if self.access.keys.contains_key(claim) { 0 } else { claim.len() + r#""":[],"#.len() }
        });
        self.length += reserving + naming;
        self.reserved_length += reserving;
        let fits = reserving + naming == 0
            || (needed_bytes(ACCESS, self.length) <= limit && self.reserved_length <= MAX_RESERVED_BYTES);
        if fits {
            self.access.reserved.extend(patterns.iter().cloned());
            claim.into_iter().for_each(|claim| self.access.keys.entry(claim).or_default().extend(patterns.clone()));
        }
        fits
    }
}

/// What they take in a JSON list.
fn bytes<'a>(patterns: impl IntoIterator<Item = &'a ResourcePattern>) -> usize {
    patterns.into_iter().map(|pattern| pattern.0.len() + r#""","#.len()).sum()
}

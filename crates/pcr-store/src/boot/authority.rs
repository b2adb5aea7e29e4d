//! Which database entry lets a binary run under Secure Boot. That entry is what PCR 7 records.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Refusal,
    efi::{self, Entry, Guid},
    event::Digest,
    machine::Variables,
    pe::Binary,
    refuse,
    shim::Shim,
    signature::{Signature, signs_only_modules},
};

/// How many of a shim's certificates are noted for mixed states. Real shims and MOK lists have a handful.
const MAX_SHIM_KEYS: usize = 32;

/// Where an entry was found.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Store {
    /// The firmware's `db`.
    Db,
    /// The signature lists built into shim.
    VendorDb,
    /// Shim's single certificate, or an enrolled key.
    MokList,
}

/// The measurement of an entry that vouches for a binary.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Authority {
    /// Where the entry is.
    pub store: Store,
    /// What extends PCR 7.
    pub digest: Digest,
}

/// A certificate that shim trusts. Two shims may log the same one differently.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct ShimKey {
    /// The digest of the certificate.
    pub certificate: Digest,
    /// What extends PCR 7 when it vouches for a binary.
    pub hash: Digest,
}

impl Store {
    fn variable(self) -> (Guid, &'static str) {
        match self {
            Self::Db => (efi::DATABASE, "db"),
            Self::VendorDb => (efi::DATABASE, "vendor_db"),
            Self::MokList => (efi::SHIM, "MokListRT"),
        }
    }

    fn measure(self, entry: &Entry) -> Authority {
        let (namespace, name) = self.variable();
        Authority { store: self, digest: efi::variable_digest(namespace, name, entry.owned) }
    }
}

fn lists_digest(entry: &Entry, binary: &Binary) -> bool {
    entry.kind == efi::SHA256 && entry.content() == binary.digest.0
}

fn vouches(entry: &Entry, signature: &Signature) -> bool {
    entry.kind == efi::X509 && signature.leads_to(entry.content())
}

fn check_allowed(what: &str, binary: &Binary, name: &str, denied: &[u8]) -> Result<(), Refusal> {
    if binary.signatures.unreadable {
        refuse!("{what} has a signature that is damaged or not over SHA-256, so its PCR 7 event cannot be told");
    }
    let revokes =
        |entry: &Entry| lists_digest(entry, binary) || binary.signatures.valid.iter().any(|s| vouches(entry, s));
    if efi::entries(name, denied)?.iter().any(revokes) {
        refuse!("{what} or one of its signers is revoked by {name}");
    }
    Ok(())
}

/// What the firmware measures when it loads `binary`: the entry for the first signature that it accepts.
pub fn by_firmware(what: &str, binary: &Binary, variables: &Variables) -> Result<Authority, Refusal> {
    check_allowed(what, binary, "dbx", &variables.dbx)?;
    let db = efi::entries("db", &variables.db)?;
    let by_digest = db.iter().find(|entry| lists_digest(entry, binary));
    let mut by_signature =
        binary.signatures.valid.iter().map(|signature| db.iter().find(|entry| vouches(entry, signature)));
    // The digest is looked up once the first signature has failed, and before the second is tried.
    match by_signature.next().flatten().or(by_digest).or_else(|| by_signature.flatten().next()) {
        Some(entry) => Ok(Store::Db.measure(entry)),
        None => refuse!("nothing in db vouches for {what}, so it would not start with Secure Boot on"),
    }
}

/// What shim measures when it verifies `binary`: the entry for its digest, or else one for every signature.
pub fn by_shim(what: &str, binary: &Binary, shim: &Shim, variables: &Variables) -> Result<Vec<Authority>, Refusal> {
    check_allowed(what, binary, "dbx", &variables.dbx)?;
    check_allowed(what, binary, "MokListX", &shim.mok_list_x)?;
    let mut entries = Vec::new();
    for (store, lists) in
        [(Store::Db, &variables.db), (Store::VendorDb, &shim.vendor_db), (Store::MokList, &shim.mok_list)]
    {
        entries.extend(efi::entries(store.variable().1, lists)?.into_iter().map(|entry| (store, entry)));
    }
    if let Some((store, entry)) = entries.iter().find(|(_, entry)| lists_digest(entry, binary)) {
        return Ok(vec![store.measure(entry)]);
    }
    entries.retain(|(_, entry)| entry.first && !signs_only_modules(entry.content()));
    let found: Vec<Authority> = (binary.signatures.valid.iter())
        .filter_map(|signature| entries.iter().find(|(_, entry)| vouches(entry, signature)))
        .map(|(store, entry)| store.measure(entry))
        .collect();
    if found.is_empty() {
        refuse!("nothing in db, shim or MokList vouches for {what}, so it would not start with Secure Boot on");
    }
    Ok(found)
}

/// The certificates that are built into `shim` or enrolled, each as the first list that has it is logged.
pub fn shim_keys(shim: &Shim) -> Result<Vec<ShimKey>, Refusal> {
    let mut keys: Vec<ShimKey> = Vec::new();
    for (store, lists) in [(Store::VendorDb, &shim.vendor_db), (Store::MokList, &shim.mok_list)] {
        let entries = efi::entries(store.variable().1, lists)?;
        for entry in entries.iter().filter(|entry| entry.kind == efi::X509 && entry.first) {
            let certificate = Digest::of(entry.content());
            if keys.len() < MAX_SHIM_KEYS && keys.iter().all(|key| key.certificate != certificate) {
                keys.push(ShimKey { certificate, hash: store.measure(entry).digest });
            }
        }
    }
    Ok(keys)
}

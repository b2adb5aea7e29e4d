//! Compares pcr-store's reading of a binary with that of the crate `authenticode`.

use anyhow::{Context, Result, ensure};
use authenticode::{AttributeCertificateIterator, authenticode_digest};
use object::read::pe::PeFile64;
use pcr_store::boot::{event::Digest, pe::Binary};

/// The bytes that the crate hashes.
struct Covered(Vec<u8>);

impl digest::Update for Covered {
    fn update(&mut self, bytes: &[u8]) {
        self.0.extend(bytes);
    }
}

/// Fails unless both find the same digest, and as many signatures over it. Returns how many those are.
pub fn agree(file: &[u8]) -> Result<usize> {
    let (ours, theirs) = (Binary::parse(file)?.context("it is no EFI application")?, PeFile64::parse(file)?);
    let mut covered = Covered(Vec::new());
    authenticode_digest(&theirs, &mut covered)?;
    ensure!(ours.digest == Digest::of(covered.0), "the digests differ");
    let mut count = 0;
    for entry in AttributeCertificateIterator::new(&theirs)?.into_iter().flatten() {
        count += usize::from(entry?.get_authenticode_signature()?.digest() == ours.digest.0);
    }
    ensure!(!ours.signatures.unreadable && ours.signatures.valid.len() == count, "the crate finds {count} signatures");
    Ok(count)
}

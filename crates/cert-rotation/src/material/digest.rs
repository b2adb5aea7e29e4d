//! The two kinds of hash: what we decide on, and what we stamp.

use std::fmt;

use handover_common::hash;
use serde::{Deserialize, Serialize};

/// The first half of a SHA-256, which is plenty to tell contents apart and keeps records short.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Digest(#[serde(with = "hex")] [u8; 16]);

impl Digest {
    /// The digest of a sequence of fields.
    pub fn of(fields: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        let mut half = [0; 16];
        half.copy_from_slice(&hash::sha256_fields(fields)[..16]);
        Self(half)
    }
}

impl AsRef<[u8]> for Digest {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

/// OpenShift's canary hash: SHA-256 over the raw values, joined by `|`.
pub fn canary_hash(certificate: &[u8], key: &[u8], authority: Option<&[u8]>) -> String {
    let fields: Vec<&[u8]> = [certificate, key].into_iter().chain(authority).collect();
    hash::sha256_hex(fields.join(&b'|'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_canary_hash_equals_openshifts() {
        for (authority, hash) in [
            (None, "4be5b501b8b6c0b1657cf17b7b5e90c9c45fa8905065c52a2e85fd6453fd2ed6"),
            (Some("CA\n"), "49a9222d2a004c079cc3950c115e77366920236cf1bfb4cdfb6b22b1540b6bdb"),
            (Some(""), "d79637b1f5846068469744cc7836d7afddf068f6e33d816204c6661885623523"),
        ] {
            assert_eq!(canary_hash(b"CERT\n", b"KEY\n", authority.map(str::as_bytes)), hash);
        }
    }
}

//! Content hashing.

use sha2::{Digest, Sha256};

/// The SHA-256 of `bytes`, in lower-case hex.
pub fn sha256_hex(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// The SHA-256 of a sequence of fields. Each is prefixed with its length, so no two sequences share an input.
pub fn sha256_fields(fields: impl IntoIterator<Item = impl AsRef<[u8]>>) -> [u8; 32] {
    let mut hasher = Sha256::new();
    for field in fields {
        let field = field.as_ref();
        hasher.update((field.len() as u64).to_be_bytes());
        hasher.update(field);
    }
    hasher.finalize().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_the_nist_vector() {
        assert_eq!(sha256_hex("abc"), "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
    }

    #[test]
    fn field_boundaries_count() {
        assert_ne!(sha256_fields(["ab", "c"]), sha256_fields(["a", "bc"]));
        assert_ne!(sha256_fields(["a"]), sha256_fields(["a", ""]));
    }

    #[test]
    fn the_field_encoding_is_stable_because_digests_are_stored() {
        assert_eq!(hex::encode(sha256_fields(["abc"])), sha256_hex(b"\0\0\0\0\0\0\0\x03abc"));
    }
}

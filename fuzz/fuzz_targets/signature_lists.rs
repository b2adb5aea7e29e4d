//! Signature lists, the certificates in them, and tables of signatures never cause a panic.

#![no_main]

use pcr_store::boot::{efi, event::Digest, signature};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for entry in efi::entries("db", bytes).unwrap_or_default() {
        assert!(!entry.content().is_empty());
        signature::signs_only_modules(entry.content());
    }
    signature::verify_all(bytes, Digest::default());
});

//! Certificates and keys, as PEM or DER, never cause a panic.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| cert_rotation::fuzz::material(input));

//! Keyrings and key URLs read back as they were, and no envelope causes a panic.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| kms_hsm::fuzz::stored(input));

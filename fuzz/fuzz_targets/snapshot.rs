//! No etcd backup causes a panic or an endless walk, and no part of one is counted twice.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| kms_hsm::fuzz::snapshot(input));

//! No clouds.yaml, template or path causes a panic, and the clouds.yaml that we write reads back.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| ac_finalizer::fuzz::login(input));

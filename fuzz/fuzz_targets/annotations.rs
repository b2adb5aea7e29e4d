//! No annotation of a workload, the record included, makes its plan panic.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &str| cert_rotation::fuzz::annotations(input));

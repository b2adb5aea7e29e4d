//! An event log never causes a panic, nor puts control characters into a message.

#![no_main]

use pcr_store::boot::{
    event::{PCRS, Pcr},
    eventlog, explain,
};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(log) = eventlog::parse(bytes) else { return };
    assert!(log.iter().all(|entry| !entry.label().contains(char::is_control)));
    let _ = eventlog::machine(&log);
    explain::compare(&PCRS.map(|id| Pcr::from_events(id, &[])), &log);
});

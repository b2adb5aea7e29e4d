//! An EFI binary reads the same whole and in pieces, and no part in a chain makes it panic.

#![no_main]

use std::sync::Arc;

use pcr_store::boot::{
    chain::{self, Binaries, Rest},
    machine::{Machine, Variables},
    pe::{Binary, Scanner},
    quirks::Overrides,
    shim,
};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (whole, mut scanner) = (Binary::parse(bytes), Scanner::new(bytes.len() as u64));
    bytes.chunks(509).for_each(|piece| scanner.feed(piece));
    assert_eq!(whole, scanner.finish());

    let Ok(Some(binary)) = whole.map(|binary| binary.map(Arc::new)) else { return };
    let _ = shim::sbat_level(&binary, &Machine::default());
    let machine = Machine { secure_boot: false, variables: Some(Variables::default()), ..Machine::default() };
    for binaries in [
        Binaries { shim: Some(binary.clone()), rest: Rest::Grub { grub: binary.clone(), kernel: binary.clone() } },
        Binaries { shim: None, rest: Rest::Uki { systemd_boot: None, uki: binary.clone() } },
    ] {
        let _ = chain::predict(&binaries, &machine, &[], &Overrides::default());
    }
});

//! The limits and properties of the four parsers.

use std::io::{self, Read};

use pcr_store::{
    boot::{
        efi,
        event::{Digest, Pcr},
        eventlog, explain,
        machine::{Machine, Phase},
        pe::{Binary, Scanner},
    },
    registry::layer::{Layer, Node},
};
use proptest::{
    collection::vec,
    prelude::*,
    sample::Index,
    test_runner::{Config, RngSeed},
};

use crate::{
    assert_fails, binary,
    generated::{
        cross_check,
        image::{Distribution, KERNEL, Tar},
        pe::{CHECKSUM, Pe, SECTION_TABLE, SECURITY_ENTRY, put, words},
        signer::{Signer, sign},
    },
    predict, uki,
};

/// A PCR, a digest and a description.
type Entry = (u8, Digest, Vec<u8>);

fn log(events: &[Entry]) -> Vec<u8> {
    let spec = [&b"Spec ID Event03\0"[..], &[0; 8], &words([2]), &[4, 0, 20, 0, 11, 0, 32, 0, 0]].concat();
    let mut log = [&words([0, 3])[..], &[0; 20], &words([spec.len()]), &spec].concat();
    for (pcr, digest, data) in events {
        let head = words([(*pcr).into(), 0x8000_0003, 2]);
        log.extend([&head[..], &[4, 0], &[0; 20], &[11, 0], &digest.0, &words([data.len()]), data].concat());
    }
    log
}

fn damaged(mut bytes: Vec<u8>, edits: &[(Index, u8)], cut: Option<Index>) -> Vec<u8> {
    for (at, byte) in edits {
        *at.get_mut(&mut bytes) = *byte;
    }
    bytes.truncate(cut.map_or(usize::MAX, |cut| cut.index(bytes.len())));
    bytes
}

fn scan_in_pieces(file: &[u8], piece: usize) -> Result<Option<Binary>, pcr_store::boot::Refusal> {
    let mut scanner = Scanner::new(file.len() as u64);
    file.chunks(piece).for_each(|chunk| scanner.feed(chunk));
    scanner.finish()
}

proptest! {
    #![proptest_config(Config { cases: 128, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_binary_reads_the_same_in_pieces_of_any_size(sizes in vec(1..40_000_usize, 1..4), piece in 1..70_000_usize) {
        let pe = sizes.iter().fold(Pe::uki(257, "k"), |pe, size| pe.with(&format!(".long-name-{size}"), vec![*size as u8; *size]));
        let found = scan_in_pieces(&pe.build(), piece).unwrap().unwrap();
        prop_assert_eq!((found.digest, found.inner_kernel), (pe.digest(), Some(Pe::new("k").digest())));
        prop_assert_eq!(found.sections, pe.0.iter().map(|(name, bytes)| (name.clone(), Digest::of(bytes))).collect::<Vec<_>>());
    }

    #[test]
    fn a_damaged_binary_never_panics_or_keeps_a_signature(edits in vec(any::<(Index, u8)>(), 1..40), cut in any::<Option<Index>>()) {
        let pe = Pe::shim("16.1", &[], &[]);
        let file = damaged(sign(&pe, &[&Signer::new("s").unwrap()]).unwrap(), &edits, cut);
        prop_assert_eq!(Binary::parse(&file), scan_in_pieces(&file, 97));
        if let Ok(Some(found)) = Binary::parse(&file) {
            prop_assert!(found.digest == pe.digest() || found.signatures.valid.is_empty());
        }
    }

    #[test]
    fn signature_lists_read_back_and_damage_never_panics(contents in vec(vec(any::<u8>(), 1..80), 1..5), edits in vec(any::<(Index, u8)>(), 1..6), cut in any::<Option<Index>>()) {
        let lists: Vec<u8> = contents.iter().flat_map(|content| efi::list_of_one(efi::X509, efi::SHIM, content)).collect();
        prop_assert_eq!(efi::entries("db", &lists).unwrap().iter().map(|entry| entry.content().to_vec()).collect::<Vec<_>>(), contents);
        let broken = damaged(lists, &edits, cut);
        if let Ok(entries) = efi::entries("db", &broken) {
            prop_assert!(entries.iter().map(|entry| entry.owned.len()).sum::<usize>() <= broken.len());
        }
    }

    #[test]
    fn event_logs_read_back_and_damage_never_panics(events in vec((0..24_u8, any::<[u8; 32]>().prop_map(Digest), vec(any::<u8>(), 0..60)), 0..8), edits in vec(any::<(Index, u8)>(), 1..6), cut in any::<Option<Index>>()) {
        let bytes = log(&events);
        let read: Vec<_> = eventlog::parse(&bytes).unwrap().iter().map(|e| (e.pcr as u8, e.digest, e.data.to_vec())).collect();
        prop_assert_eq!(read, events);
        for entry in eventlog::parse(&damaged(bytes, &edits, cut)).iter().flatten() {
            prop_assert!(!entry.label().contains(char::is_control));
        }
    }

    #[test]
    fn layers_read_back_and_damage_never_panics(path in "[a-z]{1,90}(/[a-z]{1,90}){0,3}", format in 0..3_usize, edits in vec(any::<(Index, u8)>(), 1..6), cut in any::<Option<Index>>()) {
        let tar = Tar::default().file(&path, Pe::new("k").build()).hard_link(KERNEL, &path);
        let blob = [Tar::gzip, Tar::zstd, Tar::plain][format](&tar).unwrap();
        prop_assert_eq!(Layer::scan(blob.as_slice()).unwrap().get(KERNEL), Some(Node::Binary(binary(&Pe::new("k").build()))));
        let _ = Layer::scan(damaged(blob, &edits, cut).as_slice());
    }
}

#[test]
fn a_binary_has_one_digest_whether_signed_unsigned_or_with_an_empty_table() {
    let pe = Pe::new("code");
    for file in [pe.build(), sign(&pe, &[]).unwrap(), sign(&pe, &[&Signer::new("s").unwrap()]).unwrap()] {
        assert_eq!(binary(&file).digest, pe.digest());
    }
}

#[test]
fn with_a_gap_between_sections_the_end_counts_twice_as_in_the_firmware() {
    let mut file = Pe::new("a").with(".gap", "b").with(".last", "c").build();
    put(&mut file, SECTION_TABLE + 40 + 16, &words([0]));
    let headers = [&file[..CHECKSUM], &file[CHECKSUM + 4..SECURITY_ENTRY], &file[SECURITY_ENTRY + 8..0x400]].concat();
    let hashed = [&headers[..], &file[0x400..0x600], &file[0x800..0xa00], &file[0x800..]].concat();
    assert_eq!(binary(&file).digest, Digest::of(hashed));
}

#[test]
fn huge_inputs_are_refused_without_being_read() {
    let mut scanner = Scanner::new(5 << 30);
    scanner.feed(&Pe::new("k").with(".data", vec![0; 70_000]).build());
    assert!(!scanner.wants_more());
    assert_fails(scanner.finish(), "over the limit");
    assert_fails(Binary::parse(&Pe::new("k").with(".sbat", vec![1; 2 << 20]).build()), ".sbat has over");
    let mut hollow = Pe::default().with(".initrd", "x").build();
    put(&mut hollow, SECTION_TABLE + 8, &words([100 << 20]));
    assert_fails(Binary::parse(&hollow), "not in the file");
    assert_fails(efi::entries("db", &vec![0; efi::MAX_LIST_BYTES + 1]), "over the limit");
    assert_fails(eventlog::parse(&vec![0; eventlog::MAX_LOG_BYTES + 1]), "has over");

    for (kind, complaint) in
        [(tar::EntryType::GNULongName, "bytes of headers"), (tar::EntryType::Regular, "expands to over")]
    {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(kind);
        header.set_size(1 << 40);
        header.set_cksum();
        assert_fails(Layer::scan(header.as_bytes().chain(io::repeat(b'a'))), complaint);
    }
}

#[test]
fn explain_names_the_first_difference_and_its_likely_cause() {
    let os = Distribution::new().unwrap();
    let shim = Pe::shim("16.1", &[], &[]).build();
    let machine = Machine { secure_boot: false, ..os.machine() };
    let pcrs =
        predict(&uki(Some(&shim), None, &Pe::uki(262, "k").build()), &machine, &[Phase::EnterInitrd]).unwrap().pcrs;
    let firmware = pcrs.iter().flat_map(|pcr: &Pcr| &pcr.events).filter(|event| event.id != "Pcr11EnterInitrd");
    let real: Vec<_> = firmware.map(|event| (event.pcr, event.hash, Vec::new())).collect();
    let after = |edit: &dyn Fn(&mut Vec<Entry>)| {
        let mut events = real.clone();
        edit(&mut events);
        let comparisons = explain::compare(&pcrs, &eventlog::parse(&log(&events)).unwrap());
        explain::earliest(&comparisons).map_or(Ok(()), |difference| Err(difference.message.clone()))
    };
    assert_eq!(after(&|_| ()), Ok(()));
    assert_eq!(after(&|events| events.push((7, Digest::of("os-separator"), Vec::new()))), Ok(()));
    assert_fails(after(&|events| drop(events.remove(2))), "PCR 4, event 3: predicted Pcr4Shim");
    assert_fails(after(&|events| drop(events.remove(2))), "leaves this event out");
    let extra = |events: &mut Vec<_>| events.insert(9, (7, Digest::of("DMA Protection Disabled"), Vec::new()));
    assert_fails(after(&extra), "PCR 7, event 6: predicted Pcr7Separator");
    assert_fails(after(&extra), "an event that is not modelled");
    let name: Vec<u8> = "\\EFI\\BOOT\\fbx64.efi".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let loaded = [&[0; 32][..], &[4, 4, name.len() as u8 + 4, 0], &name].concat();
    assert_fails(after(&|events| events.insert(3, (4, Digest::of("fallback"), loaded.clone()))), "fallback loader");
}

#[test]
fn digests_and_signatures_are_read_as_the_crate_authenticode_reads_them() {
    let (plain, chained) = (Signer::new("plain").unwrap(), Signer::with_intermediate("chained").unwrap());
    for pe in [Pe::new("code"), Pe::shim("16.1", &plain.authority, &[]), Pe::uki(257, "k")] {
        assert_eq!(cross_check::agree(&pe.build()).unwrap(), 0);
        assert_eq!(cross_check::agree(&sign(&pe, &[&plain, &chained]).unwrap()).unwrap(), 2);
    }
    let mut gap = Pe::new("a").with(".gap", "b").with(".last", "c").build();
    put(&mut gap, SECTION_TABLE + 40 + 16, &words([0]));
    let unaligned_trailer = [Pe::new("a").build(), b"odd".to_vec()].concat();
    for file in [gap, unaligned_trailer] {
        cross_check::agree(&file).unwrap();
    }
}

/// If the crate stops panicking here, see whether it can replace `boot::signature`.
#[test]
fn a_signature_without_certificates_is_unreadable_where_the_crate_authenticode_panics() {
    let (pe, mut signer) = (Pe::new("code"), Signer::new("s").unwrap());
    signer.certificates.clear();
    let file = sign(&pe, &[&signer]).unwrap();
    assert!(binary(&file).signatures.unreadable);
    let theirs = authenticode::AuthenticodeSignature::from_bytes(&file[pe.build().len() + 8..]).unwrap();
    assert!(std::panic::catch_unwind(|| theirs.certificates().count()).is_err());
}

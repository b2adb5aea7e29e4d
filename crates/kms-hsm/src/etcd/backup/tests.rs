//! Damage to a file of a real etcd, with no hash to reveal it. It has live values, history, a deletion, freed pages
//! with plaintext, and overflow pages.

use std::io::{self, Cursor, SeekFrom};

use super::*;

const FILE: &[u8] = include_bytes!("../../../../../fuzz/seeds/snapshot/db");
const PAGE: usize = 4096;

/// How many values lie in each place, and how many pages are unknown.
fn count(file: impl Read + Seek) -> anyhow::Result<[u64; 4]> {
    let mut counts = [0; 4];
    let summary = scan(file, |value| {
        counts[value.place as usize] += 1;
        Ok(())
    })?;
    counts[3] = summary.unknown_pages;
    Ok(counts)
}

#[test]
fn damage_to_the_structure_never_hides_a_value() {
    let [live, history, freed, unknown] = count(Cursor::new(FILE)).unwrap();
    assert!(live == 9 && history == 3 && freed > 0, "{live} {history} {freed}");
    // The header and the first element of each page.
    for (offset, bits) in (0..FILE.len()).filter(|offset| offset % PAGE < 32).flat_map(|at| [(at, 1), (at, 0x82)]) {
        let mut file = FILE.to_vec();
        file[offset] ^= bits;
        let Ok(after) = count(Cursor::new(&file)) else { continue };
        assert_eq!(after[..2], [live, history], "at {offset}");
        assert!(after[2] >= freed || after[3] > unknown, "at {offset}: {after:?}");
    }
}

#[test]
fn a_lost_page_is_an_error_or_was_free() {
    for page in 0..FILE.len() / PAGE {
        let mut file = FILE.to_vec();
        file[page * PAGE..][..PAGE].fill(0);
        crate::fuzz::snapshot(&file);
        assert!(count(Cursor::new(file)).ok().is_none_or(|counts| counts[..2] == [9, 3]), "page {page}");
        assert!(count(Cursor::new(&FILE[..page * PAGE])).is_err(), "cut before page {page}");
    }
}

#[test]
fn a_branch_that_leads_to_itself_is_refused() {
    let mut file = FILE.to_vec();
    for (id, page) in file.chunks_mut(PAGE).enumerate().filter(|(_, page)| page[8..10] == [1, 0]) {
        page[24..32].copy_from_slice(&(id as u64).to_le_bytes());
    }
    assert!(count(Cursor::new(file)).unwrap_err().to_string().contains("is used twice"));
}

#[test]
fn a_stray_page_is_known_only_if_all_of_it_is_in_a_record() {
    let mut largest = Vec::new();
    scan(Cursor::new(FILE), |value| {
        if value.place == Place::Live && value.bytes.len() > largest.len() {
            largest = value.bytes.to_vec();
        }
        Ok(())
    })
    .unwrap();
    let unknown = |pages: &[&[u8]]| {
        let pages = pages.iter().map(|page| [page, &[0; PAGE][page.len()..]].concat());
        count(Cursor::new([FILE.to_vec()].into_iter().chain(pages).collect::<Vec<_>>().concat())).unwrap()[3]
    };
    let (before, end) = (unknown(&[]), |length: usize| &largest[largest.len() - length..]);
    for length in [1, 15, 16, 17, 1000, PAGE] {
        assert_eq!(unknown(&[end(length)]), before, "{length}");
        for offset in [0, length / 2, length - 1] {
            let mut other = end(length).to_vec();
            other[offset] ^= 0x80;
            assert_eq!(unknown(&[&other]), before + 1, "{length} {offset}");
        }
    }
    // More than one pass takes.
    let many = vec![end(20); 2100];
    assert_eq!(unknown(&many), before);
    assert_eq!(unknown(&[&many[..], &[b"a password"]].concat()), before + 1);
}

#[test]
fn random_damage_breaks_no_promise() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let mut file = FILE.to_vec();
        for _ in 0..random.usize(1..4) {
            // Headers and tables of elements lie at the beginning of a page.
            let reach = if random.bool() { 128 } else { PAGE };
            let offset = random.usize(2..FILE.len() / PAGE) * PAGE + random.usize(..reach);
            file[offset] = [0, 1, 0xff, random.u8(..)][random.usize(..4)];
        }
        crate::fuzz::snapshot(&file);
    }
}

/// A file whose owner commits once its length has been asked for.
struct Busy(Cursor<Vec<u8>>);

impl Read for Busy {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Seek for Busy {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        if to == SeekFrom::End(0) {
            // A snapshot's second page has the transaction before its first's.
            self.0.get_mut().copy_within(PAGE..2 * PAGE, 0);
        }
        self.0.seek(to)
    }
}

#[test]
fn a_file_that_is_written_meanwhile_is_refused() {
    assert!(count(Busy(Cursor::new(FILE.to_vec()))).unwrap_err().to_string().contains("changed while it was read"));
}

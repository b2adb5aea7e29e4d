//! Freed pages from the middle or the end of a node whose first page has been reused.
//!
//! Nothing says whose they were, and a random Secret looks like ciphertext. Yet every write leaves such pages, also
//! just after `defrag`. Until the next compaction those are copies of records that the database still has, and that
//! have been counted. So a fragment is known if all of it is found among the records, and otherwise unknown.

use std::{
    collections::HashSet,
    io::{Read, Seek},
    ops::ControlFlow,
};

use super::bolt::{Bucket, Database};

/// A fragment is looked for in blocks of this many bytes.
const BLOCK: usize = size_of::<u128>();
/// So many bytes of fragments are held at once, and looked for in one pass over the records.
const BATCH: u64 = 8 << 20;
/// A file with more batches was not just defragmented, and is not worth the passes.
const BATCH_LIMIT: u64 = 16;

/// The parts of fragments that have not been found yet.
struct Unmatched {
    blocks: HashSet<u128>,
    /// How many of the blocks each slot has. It spares almost every byte of the database a lookup in the set.
    slots: Vec<u8>,
    /// Fragments shorter than a block. Only padding follows them, so each ends a record.
    ends: HashSet<Vec<u8>>,
}

fn unpadded(bytes: &[u8]) -> &[u8] {
    &bytes[..bytes.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1)]
}

/// Blocks that cover `fragment`. The last overlaps the one before it.
fn blocks(fragment: &[u8]) -> impl Iterator<Item = u128> {
    fragment.as_chunks().0.iter().chain(fragment.last_chunk()).copied().map(u128::from_le_bytes)
}

/// How many of the fragments in `pages` were not shown to hold only what `records` do.
pub(super) fn unknown(
    database: &mut Database<impl Read + Seek>,
    records: &Bucket,
    pages: &[u64],
) -> anyhow::Result<u64> {
    let (batch, mut left) = (BATCH / database.page_size(), pages.len() as u64);
    if left > batch * BATCH_LIMIT {
        return Ok(left);
    }
    for pages in pages.chunks(batch as usize) {
        let known = known(database, records, pages)?;
        left -= known as u64;
        // No further pass could change the result.
        if known < pages.len() {
            break;
        }
    }
    Ok(left)
}

fn known(database: &mut Database<impl Read + Seek>, records: &Bucket, pages: &[u64]) -> anyhow::Result<usize> {
    let mut page = Vec::new();
    let read = |id: &u64| database.read(*id, 1, &mut page).map(|()| unpadded(&page).to_vec());
    let fragments = pages.iter().map(read).collect::<Result<Vec<_>, _>>()?;
    let (mut missing, mut window) = (Unmatched::of(&fragments), 0);
    // A leaf holds names and records with no gap, and the walk goes backwards.
    database.walk(records, &mut database.nothing_used(), |name, record| {
        window = missing.strike(record, window);
        window = missing.strike(name, window);
        missing.strike_end(unpadded(record));
        let is_done = missing.blocks.is_empty() && missing.ends.is_empty();
        Ok(if is_done { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    })?;
    let is_known = |fragment: &&Vec<u8>| {
        !missing.ends.contains(*fragment) && !blocks(fragment).any(|block| missing.blocks.contains(&block))
    };
    Ok(fragments.iter().filter(is_known).count())
}

impl Unmatched {
    const SLOT_BITS: u32 = 22;

    fn of(fragments: &[Vec<u8>]) -> Self {
        let blocks: HashSet<u128> = fragments.iter().flat_map(|fragment| blocks(fragment)).collect();
        let mut slots = vec![0_u8; 1 << Self::SLOT_BITS];
        for slot in blocks.iter().copied().map(Self::slot) {
            slots[slot] = slots[slot].saturating_add(1);
        }
        Self { blocks, slots, ends: fragments.iter().filter(|fragment| fragment.len() < BLOCK).cloned().collect() }
    }

    fn slot(block: u128) -> usize {
        (block.wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835) >> (u128::BITS - Self::SLOT_BITS)) as usize
    }

    /// Strikes each block that begins in `bytes`. `window` is the block after them; the one they begin is returned.
    fn strike(&mut self, bytes: &[u8], mut window: u128) -> u128 {
        let slots = &mut self.slots[..];
        for byte in bytes.iter().rev() {
            window = window << 8 | u128::from(*byte);
            let slot = &mut slots[Self::slot(window)];
            if *slot != 0 && self.blocks.remove(&window) {
                *slot -= 1;
            }
        }
        window
    }

    fn strike_end(&mut self, record: &[u8]) {
        if !self.ends.is_empty() {
            for start in record.len().saturating_sub(BLOCK)..record.len() {
                self.ends.remove(&record[start..]);
            }
        }
    }
}

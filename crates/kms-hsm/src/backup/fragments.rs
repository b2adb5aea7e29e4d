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
/// With more than this, the file was not just defragmented, and all its fragments count as unknown.
const LIMIT: usize = 8 << 20;

#[derive(Default)]
pub(super) struct Fragments {
    /// Without the zeros that pad them.
    kept: Vec<Vec<u8>>,
    count: u64,
    size: usize,
}

/// The parts of fragments that have not been found yet.
struct Missing {
    blocks: HashSet<u128>,
    /// How many of the blocks each slot has. It spares almost every byte of the database a look into the set.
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

impl Fragments {
    pub(super) fn add(&mut self, page: &[u8]) {
        self.count += 1;
        self.size = self.size.saturating_add(page.len());
        if self.size <= LIMIT {
            self.kept.push(unpadded(page).to_vec());
        }
    }

    /// How many hold anything that `records` do not.
    pub(super) fn unknown(self, database: &mut Database<impl Read + Seek>, records: &Bucket) -> anyhow::Result<u64> {
        if self.count == 0 || self.size > LIMIT {
            return Ok(self.count);
        }
        let (mut missing, mut window) = (Missing::of(&self.kept), 0);
        // A leaf holds names and records with no gap, and the walk goes backwards.
        database.walk(records, &mut database.nothing_used(), |name, record| {
            window = missing.strike(record, window);
            window = missing.strike(name, window);
            missing.strike_end(unpadded(record));
            let is_done = missing.blocks.is_empty() && missing.ends.is_empty();
            Ok(if is_done { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })?;
        let is_unknown = |fragment: &&Vec<u8>| {
            missing.ends.contains(*fragment) || blocks(fragment).any(|block| missing.blocks.contains(&block))
        };
        Ok(self.kept.iter().filter(is_unknown).count() as u64)
    }
}

impl Missing {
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

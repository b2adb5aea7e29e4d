//! What freed pages still hold. bbolt never wipes a page, and a snapshot copies all of them.

use std::io::{Read, Seek};

use prost::encoding::decode_varint;

use super::bolt::{Database, META_PAGES, TreeNode, Used, is_blank};
use crate::inventory::{Place, Value};

/// The tags of a record's fields, in the order in which etcd writes them.
const KEY: u8 = 0x0a;
const REVISIONS_AND_VERSION: [u8; 3] = [0x10, 0x18, 0x20];
const VALUE: u8 = 0x2a;

/// Shows `see` each value that begins in a page that is not `used`, and returns the pages that belong to no node.
pub(super) fn scan(
    database: &mut Database<impl Read + Seek>,
    used: &Used,
    see: &mut impl FnMut(Value) -> anyhow::Result<()>,
) -> anyhow::Result<Vec<u64>> {
    let (mut fragments, mut bytes, mut page) = (Vec::new(), Vec::new(), Vec::new());
    let mut next = META_PAGES;
    while next < database.pages {
        let first = next;
        next += 1;
        if used.has(first) {
            continue;
        }
        database.read(first, 1, &mut bytes)?;
        let (page_size, span) = (bytes.len(), TreeNode::span(first, &bytes));
        // Whatever was later written over a part of this node begins with a header, so up to there it is intact.
        while next < database.pages.min(first + span.unwrap_or(1)) && !used.has(next) {
            database.read(next, 1, &mut page)?;
            if TreeNode::span(next, &page).is_some() {
                break;
            }
            bytes.extend_from_slice(&page);
            next += 1;
        }
        match span.and_then(|span| TreeNode::parse(&bytes, span * database.page_size())) {
            Some(TreeNode::Leaf(elements)) => {
                for element in elements {
                    match record(element.value) {
                        Some((value, _)) => see(value)?,
                        // While there are few records, their whole bucket is one element of its parent.
                        None => search(element.value, see)?,
                    }
                }
            }
            Some(TreeNode::Branch(_) | TreeNode::Freelist) => {}
            // Each page is taken alone, as its neighbour may be left of another node.
            None => {
                for (id, page) in (first..).zip(bytes.chunks(page_size)).filter(|(_, page)| !is_blank(page)) {
                    search(page, see)?;
                    fragments.push(id);
                }
            }
        }
    }
    Ok(fragments)
}

/// Finds records by their shape, where no table of elements says where they begin.
fn search(mut rest: &[u8], see: &mut impl FnMut(Value) -> anyhow::Result<()>) -> anyhow::Result<()> {
    while let Some(start) = rest.iter().position(|byte| *byte == KEY) {
        match record(&rest[start..]).filter(|(value, _)| value.path.starts_with(b"/")) {
            Some((value, after)) => {
                see(value)?;
                rest = after;
            }
            None => rest = &rest[start + 1..],
        }
    }
    Ok(())
}

/// The value of the record that `bytes` begin with, and what follows it. Unlike a protobuf decoder, this takes a
/// value that is cut off.
fn record(mut bytes: &[u8]) -> Option<(Value<'_>, &[u8])> {
    fn number(bytes: &mut &[u8], tag: u8) -> Option<u64> {
        *bytes = bytes.strip_prefix(&[tag])?;
        decode_varint(bytes).ok()
    }
    let length = usize::try_from(number(&mut bytes, KEY)?).ok()?;
    let (path, mut bytes) = bytes.split_at_checked(length)?;
    for tag in REVISIONS_AND_VERSION {
        number(&mut bytes, tag)?;
    }
    let length = usize::try_from(number(&mut bytes, VALUE)?).ok()?;
    let (value, after) = bytes.split_at(length.min(bytes.len()));
    Some((Value { path, bytes: value, place: Place::Freed, whole: value.len() == length }, after))
}

//! Reads an etcd backup: the file of `etcdctl snapshot save`, or a member's `db`. It never writes.
//!
//! Every page is accounted for. It belongs to the database's tree, or it is freed and searched for what it still
//! holds, or it is counted as unknown.

mod bolt;
mod fragments;
mod freed;

use std::{
    collections::HashSet,
    hash::{BuildHasher, RandomState},
    io::{Read, Seek},
    ops::ControlFlow,
};

use anyhow::{Context, bail, ensure};
use prost::Message;

use self::bolt::{Bucket, Database, Used};
use crate::inventory::{Place, Value};

/// A record's name is its revision, `_`, and its place in the transaction. A deletion's has `t` after that.
const NAME_LENGTH: usize = 17;

/// What is known of a backup, apart from its values.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Summary {
    pub revision: i64,
    /// Freed pages with a part of a value whose beginning is gone, so that it could be anything.
    pub unknown_pages: u64,
}

/// One revision of one key.
#[derive(Message)]
pub(crate) struct KeyValue {
    #[prost(bytes, tag = "1")]
    pub key: Vec<u8>,
    #[prost(int64, tag = "3")]
    mod_revision: i64,
    #[prost(int64, tag = "4")]
    version: i64,
    #[prost(bytes, tag = "5")]
    pub value: Vec<u8>,
}

/// Shows `see` every value in `file`. After an error, what it was shown is not the whole.
pub(crate) fn scan(
    file: impl Read + Seek,
    mut see: impl FnMut(Value) -> anyhow::Result<()>,
) -> anyhow::Result<Summary> {
    let mut database = Database::open(file)?;
    let summary = read(&mut database, &mut see);
    // Asked first, because a file that is being written also looks damaged.
    ensure!(
        !database.has_changed()?,
        "it changed while it was read; use `etcdctl snapshot save`, or stop this member first"
    );
    summary
}

fn read(
    database: &mut Database<impl Read + Seek>,
    see: &mut impl FnMut(Value) -> anyhow::Result<()>,
) -> anyhow::Result<Summary> {
    let mut used = database.nothing_used();
    let (mut records, mut compacted) = (None, 0);
    for (name, bucket) in database.buckets(&mut used)? {
        if name == b"key" {
            records = Some(bucket);
            continue;
        }
        database.walk(&bucket, &mut used, |key, value| {
            if name == b"meta" && key == b"finishedCompactRev" {
                compacted = revision_of(value)?.0;
            }
            Ok(ControlFlow::Continue(()))
        })?;
    }
    let records = records.context("it is a bbolt database, but not that of etcd 3: it has no bucket `key`")?;
    let newest = read_records(database, &records, &mut used, compacted, see)?;
    let fragments = freed::scan(database, &used, see)?;
    Ok(Summary { revision: newest.max(compacted), unknown_pages: fragments::unknown(database, &records, &fragments)? })
}

/// Returns the newest revision. Records come newest first, so the first of each key is its present value.
fn read_records(
    database: &mut Database<impl Read + Seek>,
    records: &Bucket,
    used: &mut Used,
    compacted: i64,
    see: &mut impl FnMut(Value) -> anyhow::Result<()>,
) -> anyhow::Result<i64> {
    let (mut replaced, hasher, mut newest) = (HashSet::new(), RandomState::new(), 0);
    database.walk(records, used, |name, bytes| {
        let (revision, is_deletion) = revision_of(name)?;
        newest = newest.max(revision);
        // `etcdutl snapshot restore --bump-revision` adds an empty record.
        if bytes.is_empty() {
            return Ok(ControlFlow::Continue(()));
        }
        let record = KeyValue::decode(bytes).ok().filter(|record| is_deletion || record.mod_revision == revision);
        let record = record.with_context(|| format!("it is damaged: revision {revision} cannot be read"))?;
        let key = hasher.hash_one(&record.key);
        if !is_deletion {
            let place = if replaced.contains(&key) { Place::History } else { Place::Live };
            see(Value { path: &record.key, bytes: &record.value, place, whole: true })?;
        }
        // Only a key that may have an older value is remembered, so memory follows the history and not the data.
        if revision > compacted && record.version != 1 {
            replaced.insert(key);
        } else {
            replaced.remove(&key);
        }
        Ok(ControlFlow::Continue(()))
    })?;
    Ok(newest)
}

/// The revision in a record's name, and whether the record is a deletion.
fn revision_of(name: &[u8]) -> anyhow::Result<(i64, bool)> {
    match (name.split_first_chunk(), name.get(NAME_LENGTH..)) {
        (Some((revision, [b'_', ..])), Some(mark @ ([] | [b't']))) => {
            Ok((i64::from_be_bytes(*revision), !mark.is_empty()))
        }
        _ => bail!("it is damaged: a revision has a name that etcd does not give"),
    }
}

#[cfg(test)]
mod tests;

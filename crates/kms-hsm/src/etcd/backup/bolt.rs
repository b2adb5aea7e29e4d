//! bbolt's file format, read one node at a time. The crates for it map or load the whole file, trust it, and do not
//! show freed pages.

use std::{
    io::{self, Read, Seek, SeekFrom},
    ops::ControlFlow,
};

use anyhow::{Context, anyhow, bail, ensure};
use aws_lc_rs::digest::{self, SHA256, SHA256_OUTPUT_LEN};

const MAGIC: u32 = 0xED0C_DAED;
const VERSION: u32 = 2;
/// The length of a page's header, of an element's, and of a bucket's.
const HEADER: usize = 16;
const META_LENGTH: usize = HEADER + 64;
/// The first pages each hold the database's state. They are written in turn.
pub(super) const META_PAGES: u64 = 2;
/// A node holds a few values, and etcd advises at most 10 MiB for one.
const NODE_LIMIT: u64 = 128 << 20;
/// etcd has about a dozen.
const BUCKET_LIMIT: usize = 256;

const BRANCH: u16 = 0x01;
const LEAF: u16 = 0x02;
const FREELIST: u16 = 0x10;
const IS_BUCKET: u32 = 0x01;

/// What a file is, by the bytes at an offset, and what to do about it.
const OTHER_FORMATS: [(usize, &[u8], &str); 8] = [
    (0, b"\x1f\x8b", "compressed with gzip; unpack it first"),
    (0, b"\x28\xb5\x2f\xfd", "compressed with zstd; unpack it first"),
    (0, b"\xfd7zXZ", "compressed with xz; unpack it first"),
    (0, b"BZh", "compressed with bzip2; unpack it first"),
    (0, b"PK\x03\x04", "a zip archive; unpack it first"),
    (257, b"ustar", "a tar archive; unpack it first"),
    (0, b"SQLite format 3", "an SQLite database, and not etcd's"),
    (HEADER, &MAGIC.to_be_bytes(), "from a big-endian machine, which is not supported"),
];

pub(super) struct Database<F> {
    file: F,
    meta: Meta,
    /// The pages in the file. A member's file has more than its database uses.
    pub pages: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Meta {
    page_size: u32,
    root: u64,
    pages: u64,
    transaction: u64,
}

pub(super) enum Bucket {
    Page(u64),
    /// A small bucket is a leaf inside its parent.
    Inline(Vec<u8>),
}

/// The pages that a walk has reached.
pub(super) struct Used(Vec<bool>);

/// A page with its overflow pages.
pub(super) enum TreeNode<'a> {
    Branch(Vec<u64>),
    Leaf(Vec<Element<'a>>),
    Freelist,
}

pub(super) struct Element<'a> {
    key: &'a [u8],
    pub value: &'a [u8],
    is_bucket: bool,
}

/// The `N` bytes at `offset`.
fn at<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    at(bytes, offset).map(u32::from_le_bytes)
}

fn u64_at(bytes: &[u8], offset: usize) -> Option<u64> {
    at(bytes, offset).map(u64::from_le_bytes)
}

pub(super) fn is_blank(bytes: &[u8]) -> bool {
    const ZEROS: &[u8] = &[0; 4096];
    bytes.chunks(ZEROS.len()).all(|chunk| ZEROS.starts_with(chunk))
}

fn damaged(page: u64, why: &str) -> anyhow::Error {
    anyhow!("it is damaged: page {page} {why}")
}

impl Meta {
    fn parse(page: &[u8]) -> Option<Self> {
        let (fields, checksum) = page.get(HEADER..META_LENGTH)?.split_last_chunk()?;
        let fnv1a = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
        let meta = Self {
            page_size: u32_at(fields, 8)?,
            root: u64_at(fields, 16)?,
            pages: u64_at(fields, 40)?,
            transaction: u64_at(fields, 48)?,
        };
        let is_intact = fields.iter().fold(0xcbf2_9ce4_8422_2325, fnv1a) == u64::from_le_bytes(*checksum);
        (is_intact && meta.page_size.is_power_of_two() && (1 << 10..=1 << 20).contains(&meta.page_size)).then_some(meta)
    }

    /// The newer of the two.
    fn read(file: &mut (impl Read + Seek)) -> anyhow::Result<Self> {
        let mut beginning = |offset| {
            let mut bytes = Vec::new();
            file.seek(SeekFrom::Start(offset))?;
            file.by_ref().take(512).read_to_end(&mut bytes).map(|_| bytes)
        };
        let page = beginning(0)?;
        ensure!(!page.is_empty(), "it is empty");
        if u32_at(&page, HEADER) != Some(MAGIC) {
            let found =
                OTHER_FORMATS.iter().find(|(offset, mark, _)| page.get(*offset..offset + mark.len()) == Some(mark));
            bail!("it is {}", found.map_or("neither an etcd snapshot nor a member's `db` file", |format| format.2));
        }
        let parse = |id, page: &[u8]| {
            ensure!(page.len() >= META_LENGTH, "it is cut short, within its first two pages");
            Self::parse(page).ok_or_else(|| damaged(id, "fails its checksum"))
        };
        let first = parse(0, &page)?;
        ensure!(u32_at(&page, HEADER + 4) == Some(VERSION), "it is not in version {VERSION} of bbolt's format");
        let second = parse(1, &beginning(first.page_size.into())?)?;
        Ok(if second.transaction > first.transaction { second } else { first })
    }
}

impl Used {
    pub(super) fn has(&self, page: u64) -> bool {
        usize::try_from(page).is_ok_and(|page| self.0.get(page) == Some(&true))
    }

    /// No page is entered twice, which ends every walk.
    fn add(&mut self, page: u64) -> anyhow::Result<()> {
        let used = usize::try_from(page).ok().filter(|_| page >= META_PAGES).and_then(|page| self.0.get_mut(page));
        let used = used.ok_or_else(|| damaged(page, "lies outside the database"))?;
        ensure!(!std::mem::replace(used, true), damaged(page, "is used twice"));
        Ok(())
    }
}

impl<'a> TreeNode<'a> {
    /// How many pages the node has that begins with `page`, if one does. A node's header holds its own number.
    pub(super) fn span(id: u64, page: &[u8]) -> Option<u64> {
        let span = u64::from(u32_at(page, 12)?) + 1;
        let is_node = u64_at(page, 0)? == id && [BRANCH, LEAF, FREELIST].contains(&u16::from_le_bytes(at(page, 8)?));
        (is_node && span * page.len() as u64 <= NODE_LIMIT).then_some(span)
    }

    /// Parses a node of `length` bytes, of which `bytes` may be only the first. bbolt leaves no gap between elements
    /// and only zeros after them, so a node that parses hides nothing.
    pub(super) fn parse(bytes: &'a [u8], length: u64) -> Option<Self> {
        let (kind, count) = (u16::from_le_bytes(at(bytes, 8)?), usize::from(u16::from_le_bytes(at(bytes, 10)?)));
        if kind == FREELIST {
            let is_page_number = |word: &[u8]| word.ends_with(&[0; 4]);
            return bytes.get(HEADER..)?.chunks(8).all(is_page_number).then_some(Self::Freelist);
        }
        let (table, mut rest) = bytes.get(HEADER..)?.split_at_checked(count * HEADER)?;
        let mut take = |length: u32| {
            let taken;
            (taken, rest) = rest.split_at(rest.len().min(length as usize));
            taken
        };
        let (mut children, mut elements, mut end) = (Vec::new(), Vec::new(), table.len() as u64);
        for (index, entry) in table.chunks(HEADER).enumerate() {
            let (position, key_length, value_length) = match kind {
                BRANCH => (u32_at(entry, 0)?, u32_at(entry, 4)?, 0),
                _ => (u32_at(entry, 4)?, u32_at(entry, 8)?, u32_at(entry, 12)?),
            };
            if (index * HEADER) as u64 + u64::from(position) != end {
                return None;
            }
            end += u64::from(key_length) + u64::from(value_length);
            let (key, value) = (take(key_length), take(value_length));
            match kind {
                BRANCH => children.push(u64_at(entry, 8)?),
                _ => elements.push(Element { key, value, is_bucket: u32_at(entry, 0)? & IS_BUCKET != 0 }),
            }
        }
        match kind {
            _ if HEADER as u64 + end > length || !is_blank(rest) => None,
            BRANCH => Some(Self::Branch(children)),
            LEAF => Some(Self::Leaf(elements)),
            _ => None,
        }
    }
}

impl<F: Read + Seek> Database<F> {
    /// Checks the file's kind and length, and a snapshot's hash.
    pub(super) fn open(mut file: F) -> anyhow::Result<Self> {
        let meta = Meta::read(&mut file)?;
        let (length, page_size) = (file.seek(SeekFrom::End(0))?, u64::from(meta.page_size));
        let (pages, needed) = (length / page_size, meta.pages.saturating_mul(page_size));
        ensure!(length >= needed, "it is cut short: it has {length} bytes, and its database has {needed}");
        let mut database = Self { file, meta, pages };
        match length % page_size {
            0 => {}
            rest if rest == SHA256_OUTPUT_LEN as u64 => database.check_hash(length - rest)?,
            rest => {
                bail!("it is cut short or was added to: it ends in {rest} bytes that are neither a page nor a hash")
            }
        }
        Ok(database)
    }

    fn check_hash(&mut self, length: u64) -> anyhow::Result<()> {
        const STEP: u64 = 1 << 20;
        let (mut hash, mut bytes) = (digest::Context::new(&SHA256), Vec::new());
        for offset in (0..length).step_by(STEP as usize) {
            self.read_at(offset, STEP.min(length - offset), &mut bytes)?;
            hash.update(&bytes);
        }
        self.read_at(length, SHA256_OUTPUT_LEN as u64, &mut bytes)?;
        ensure!(hash.finish().as_ref() == bytes, "it is damaged: its content does not match the hash at its end");
        Ok(())
    }

    fn read_at(&mut self, offset: u64, length: u64, bytes: &mut Vec<u8>) -> io::Result<()> {
        let length = usize::try_from(length).map_err(io::Error::other)?;
        bytes.reserve_exact(length.saturating_sub(bytes.len()));
        bytes.resize(length, 0);
        self.file.seek(SeekFrom::Start(offset))?;
        self.file.read_exact(bytes)
    }

    pub(super) fn page_size(&self) -> u64 {
        self.meta.page_size.into()
    }

    /// Replaces `bytes` with `count` pages.
    pub(super) fn read(&mut self, first: u64, count: u64, bytes: &mut Vec<u8>) -> io::Result<()> {
        self.read_at(first * self.page_size(), count * self.page_size(), bytes)
    }

    /// Whether a transaction has been committed since the file was opened.
    pub(super) fn has_changed(&mut self) -> anyhow::Result<bool> {
        Ok(Meta::read(&mut self.file)? != self.meta)
    }

    pub(super) fn nothing_used(&self) -> Used {
        Used(vec![false; usize::try_from(self.meta.pages).unwrap_or_default()])
    }

    /// The buckets, by name.
    pub(super) fn buckets(&mut self, used: &mut Used) -> anyhow::Result<Vec<(Vec<u8>, Bucket)>> {
        let mut buckets = Vec::new();
        self.walk_elements(&Bucket::Page(self.meta.root), used, |Element { key, value, is_bucket }| {
            let bucket = match value.split_at_checked(HEADER).zip(u64_at(value, 0)).filter(|_| is_bucket) {
                Some(((_, leaf), 0)) => Bucket::Inline(leaf.to_vec()),
                Some(((_, []), root)) => Bucket::Page(root),
                _ => bail!("it is damaged: its list of buckets cannot be read"),
            };
            let is_modest = buckets.len() < BUCKET_LIMIT && key.len() + value.len() <= 1 << 20;
            ensure!(is_modest, "it is a bbolt database, but its buckets are not those of etcd");
            buckets.push((key.to_vec(), bucket));
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(buckets)
    }

    /// Shows `see` each key of `bucket` and its value, from the last to the first.
    pub(super) fn walk(
        &mut self,
        bucket: &Bucket,
        used: &mut Used,
        mut see: impl FnMut(&[u8], &[u8]) -> anyhow::Result<ControlFlow<()>>,
    ) -> anyhow::Result<()> {
        self.walk_elements(bucket, used, |element| {
            ensure!(!element.is_bucket, "it is damaged, or not etcd's: it has a bucket within a bucket");
            see(element.key, element.value)
        })
    }

    fn walk_elements(
        &mut self,
        bucket: &Bucket,
        used: &mut Used,
        mut see: impl FnMut(Element) -> anyhow::Result<ControlFlow<()>>,
    ) -> anyhow::Result<()> {
        let mut previous: Option<Vec<u8>> = None;
        let mut show = |elements: Vec<Element>| {
            for element in elements.into_iter().rev() {
                let is_in_order = previous.replace(element.key.to_vec()).is_none_or(|after| element.key < &after[..]);
                ensure!(is_in_order, "it is damaged: its keys are out of order");
                if see(element)?.is_break() {
                    return Ok(ControlFlow::Break(()));
                }
            }
            Ok(ControlFlow::Continue(()))
        };
        let root = match bucket {
            Bucket::Page(root) => *root,
            Bucket::Inline(bytes) => match TreeNode::parse(bytes, bytes.len() as u64) {
                Some(TreeNode::Leaf(elements)) => return show(elements).map(drop),
                _ => bail!("it is damaged: a small bucket cannot be read"),
            },
        };
        used.add(root)?;
        let (mut waiting, mut page, mut long) = (vec![root], Vec::new(), Vec::new());
        while let Some(id) = waiting.pop() {
            self.read(id, 1, &mut page).with_context(|| format!("cannot read page {id}"))?;
            let span = TreeNode::span(id, &page).ok_or_else(|| damaged(id, "has no valid header"))?;
            (id + 1..id + span).try_for_each(|overflow| used.add(overflow))?;
            if span > 1 {
                self.read(id, span, &mut long).with_context(|| format!("cannot read the pages after {id}"))?;
            }
            let bytes = if span > 1 { &long } else { &page };
            match TreeNode::parse(bytes, bytes.len() as u64) {
                Some(TreeNode::Branch(children)) if !children.is_empty() => {
                    children.iter().try_for_each(|child| used.add(*child))?;
                    waiting.extend(children);
                }
                // Only the root of an empty bucket has no element.
                Some(TreeNode::Leaf(elements)) if !elements.is_empty() || id == root => {
                    if show(elements)?.is_break() {
                        break;
                    }
                }
                _ => bail!(damaged(id, "is not a valid part of the tree")),
            }
        }
        Ok(())
    }
}

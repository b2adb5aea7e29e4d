//! Reduces one layer, in a single pass and within fixed limits, to what finding boot files takes.

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet, HashMap},
    io::{self, BufRead, BufReader, Read},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use tar::EntryType;
use tokio_util::sync::CancellationToken;

use super::Limits;
use crate::boot::{
    Refusal,
    event::Digest,
    pe::{Binary, Scanner},
    refuse,
};

/// The most that one layer may expand to.
pub const MAX_EXPANDED: u64 = 64 << 30;
/// The most that may stand between two files: headers, long names and extended attributes.
pub const MAX_METADATA: u64 = 1 << 20;
/// The longest path or link target.
pub const MAX_PATH: usize = 4096;

const BUFFER: usize = 128 << 10;
const PLAIN_WEIGHT: usize = 24;
const NAMED_WEIGHT: usize = 96;
/// A path is hashed, as is each directory that it implies. Bytes beyond these count as weight, which bounds that work.
const USUAL_PATH: usize = 128;

/// What is at a path.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Node {
    /// Something whose content does not matter.
    Plain(Plain),
    /// An EFI application.
    Binary(Arc<Binary>),
    /// An EFI application that cannot be read. That is an error only if a chain needs it.
    Damaged(String),
    /// A symbolic link, as written.
    Symlink(String),
    /// A hard link whose target is not earlier in the same layer.
    HardLink(String),
}

/// The things of which only the existence is kept.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Plain {
    Directory,
    Empty,
    Other,
}

/// The summary of a layer. Paths have no leading slash, and the root is the empty one.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layer {
    /// Binaries, links, and whatever is named like a boot file.
    named: BTreeMap<String, Node>,
    /// All else, which can only hide what a lower layer has, by the digest of its path.
    plain: HashMap<u64, Plain>,
    whiteouts: BTreeSet<String>,
    opaque: BTreeSet<String>,
    weight: usize,
}

impl Layer {
    /// Reads a tar archive that is plain, or compressed with gzip or zstd.
    pub fn scan(reader: impl Read) -> Result<Self, Refusal> {
        Self::scan_within(reader, Limits::LARGEST, &CancellationToken::new())
    }

    /// The same, within `limits`. It fails once `stop` is cancelled, however far its last input expands.
    pub(super) fn scan_within(reader: impl Read, limits: Limits, stop: &CancellationToken) -> Result<Self, Refusal> {
        let mut layer = Self::default();
        let read = decompress(reader, limits.window_log).and_then(|tar| layer.read(tar, limits.layer_weight, stop));
        read.map_err(|error| Refusal(format!("{error:.300}")))?;
        layer.plain.shrink_to_fit();
        Ok(layer)
    }

    /// What this layer puts at `path`.
    pub fn get(&self, path: &str) -> Option<Node> {
        self.named.get(path).cloned().or_else(|| self.plain.get(&key(path)).copied().map(Node::Plain))
    }

    /// Whether this layer removes whatever lower ones have at `path`.
    pub fn hides(&self, path: &str) -> bool {
        self.whiteouts.contains(path)
            || ancestors(path).any(|above| {
                self.whiteouts.contains(above)
                    || self.opaque.contains(above)
                    || self.get(above).is_some_and(|node| node != Node::Plain(Plain::Directory))
            })
    }

    /// The names in `directory` that may lead to a boot file.
    pub fn children<'a>(&'a self, directory: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        let prefix = if directory.is_empty() { String::new() } else { format!("{directory}/") };
        self.named.range(prefix.clone()..).map_while(move |(path, _)| path.strip_prefix(&prefix)?.split('/').next())
    }

    /// About how much memory it takes.
    pub fn weight(&self) -> usize {
        self.weight
    }

    fn read(&mut self, tar: impl Read, max_weight: usize, stop: &CancellationToken) -> io::Result<()> {
        // The tar crate reads long names into memory whatever their size, so it gets a limit for each entry.
        let limit = Cell::new(MAX_METADATA);
        let mut archive = tar::Archive::new(Limited { inner: tar, position: 0, until: &limit, stop });
        let mut buffer = vec![0; BUFFER];
        for entry in archive.entries()? {
            let mut entry = entry?;
            let kind = entry.header().entry_type();
            let stored = if kind.is_gnu_sparse() { entry.header().entry_size()? } else { entry.size() };
            let end = entry.raw_file_position().saturating_add(stored);
            if end > MAX_EXPANDED {
                return Err(io::Error::other(format!("it expands to over {MAX_EXPANDED} bytes")));
            }
            limit.set(end + MAX_METADATA);
            let target = String::from_utf8_lossy(&entry.link_name_bytes().unwrap_or_default()).into_owned();
            let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
            if path.len().max(target.len()) > MAX_PATH {
                return Err(io::Error::other(format!("a path has over {MAX_PATH} bytes")));
            }
            let node = match kind {
                EntryType::XGlobalHeader => continue,
                EntryType::Directory => Node::Plain(Plain::Directory),
                EntryType::Regular if path.ends_with('/') => Node::Plain(Plain::Directory),
                EntryType::Regular | EntryType::Continuous => classify(entry.size(), &mut entry, &mut buffer)?,
                EntryType::GNUSparse => Node::Damaged("it is stored as a sparse file".to_owned()),
                EntryType::Symlink => Node::Symlink(target),
                EntryType::Link => self.get(&clean(&target)).unwrap_or_else(|| Node::HardLink(clean(&target))),
                _ => Node::Plain(Plain::Other),
            };
            self.add(clean(&path), node).map_err(io::Error::other)?;
            if self.weight > max_weight {
                let why =
                    format!("it has too many files, or too deep ones: listing them takes over {max_weight} bytes");
                return Err(io::Error::other(why));
            }
        }
        Ok(())
    }

    fn add(&mut self, path: String, node: Node) -> Result<(), Refusal> {
        let (parent, name) = path.rsplit_once('/').unwrap_or(("", &path));
        let keep_name = !matches!(node, Node::Plain(_)) || looks_like_a_boot_file(name);
        // An archive need not list its directories.
        for above in ancestors(&path) {
            match self.get(above) {
                Some(Node::Plain(Plain::Directory)) => break,
                // Container runtimes disagree on where such a file ends up.
                Some(_) if looks_like_a_boot_file(name) => refuse!("{path} is written through {above}, no directory"),
                Some(_) => break,
                None => self.put_plain(above, Plain::Directory),
            }
        }
        if let Some(hidden) = name.strip_prefix(".wh.") {
            self.weight += path.len() + NAMED_WEIGHT;
            match hidden {
                ".wh..opq" => self.opaque.insert(parent.to_owned()),
                _ => self.whiteouts.insert(clean(&format!("{parent}/{hidden}"))),
            };
        } else if let (Node::Plain(plain), false) = (&node, keep_name) {
            self.named.remove(&path);
            self.put_plain(&path, *plain);
        } else {
            self.weight += path.len() + NAMED_WEIGHT + node.weight();
            self.named.insert(path, node);
        }
        Ok(())
    }

    fn put_plain(&mut self, path: &str, plain: Plain) {
        self.weight += PLAIN_WEIGHT + path.len().saturating_sub(USUAL_PATH);
        self.plain.insert(key(path), plain);
    }
}

impl Node {
    fn weight(&self) -> usize {
        match self {
            Self::Plain(_) => 0,
            Self::Binary(binary) => binary.weight(),
            Self::Damaged(text) | Self::Symlink(text) | Self::HardLink(text) => text.len(),
        }
    }
}

/// Reads as much of a file as it takes to tell what it is.
pub(super) fn classify(size: u64, file: &mut impl Read, buffer: &mut [u8]) -> io::Result<Node> {
    if size == 0 {
        return Ok(Node::Plain(Plain::Empty));
    }
    let mut scanner = Scanner::new(size);
    // Two bytes rule out nearly every file.
    let mut step = 2;
    while scanner.wants_more() {
        let count = file.read(&mut buffer[..step])?;
        if count == 0 {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "a file is cut short"));
        }
        scanner.feed(&buffer[..count]);
        step = buffer.len();
    }
    Ok(match scanner.finish() {
        Ok(Some(binary)) => Node::Binary(Arc::new(binary)),
        Ok(None) => Node::Plain(Plain::Other),
        Err(Refusal(why)) => Node::Damaged(why),
    })
}

/// Such a file is kept by name even if it is junk, so that it is an error and not overlooked.
fn looks_like_a_boot_file(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    name == "vmlinuz" || name.ends_with(".efi") || name.ends_with(".efi.signed")
}

/// The media type is not consulted: registries hold layers whose type is wrong, and runtimes accept them.
fn decompress<'a>(mut reader: impl Read + 'a, window_log: u32) -> io::Result<Box<dyn BufRead + 'a>> {
    let mut magic = Vec::new();
    reader.by_ref().take(4).read_to_end(&mut magic)?;
    let input = BufReader::with_capacity(BUFFER, io::Cursor::new(magic.clone()).chain(reader));
    Ok(match magic.as_slice() {
        [0x1f, 0x8b, ..] => Box::new(BufReader::with_capacity(BUFFER, flate2::bufread::MultiGzDecoder::new(input))),
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
            let mut decoder = zstd::Decoder::with_buffer(input)?;
            decoder.window_log_max(window_log)?;
            Box::new(BufReader::with_capacity(BUFFER, decoder))
        }
        _ => Box::new(input),
    })
}

struct Limited<'a, R> {
    inner: R,
    position: u64,
    until: &'a Cell<u64>,
    stop: &'a CancellationToken,
}

impl<R: Read> Read for Limited<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.stop.is_cancelled() {
            return Err(io::Error::other("stopped"));
        }
        if self.position > self.until.get() {
            return Err(io::Error::other(format!("an entry has over {MAX_METADATA} bytes of headers")));
        }
        let step = buffer.len().min(BUFFER);
        let count = self.inner.read(&mut buffer[..step])?;
        self.position += count as u64;
        Ok(count)
    }
}

fn key(path: &str) -> u64 {
    u64::from_le_bytes(Digest::of(path).0.as_chunks().0[0])
}

/// The directories above `path`, from the nearest to the root.
fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    path.rmatch_indices('/').map(|(index, _)| &path[..index]).chain((!path.is_empty()).then_some(""))
}

/// A path without `.`, `..` or empty parts, which cannot leave the root.
fn clean(path: &str) -> String {
    let mut parts = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            name => parts.push(name),
        }
    }
    parts.join("/")
}

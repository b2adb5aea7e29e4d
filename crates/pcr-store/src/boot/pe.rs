//! Reads an EFI binary in one pass, keeping only what a prediction needs. A UKI of any size costs a few kilobytes.
//!
//! The crate `authenticode` is not used for the digest, as it takes the whole file in memory: 12.7 MB for the recorded
//! UKI, and up to 4 GiB for a tenant's. Tests compare the two, on generated binaries and on the recorded ones.

use std::{collections::BTreeMap, ops::Range};

use object::{
    LittleEndian as LE, pe,
    read::pe::{ImageNtHeaders, ImageOptionalHeader},
};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use super::{Refusal, event::Digest, refuse, signature, signature::Signatures, until_nul};

/// The largest binary. It is also the most that a FAT file system holds.
pub const MAX_FILE: u64 = u32::MAX as u64;
/// The headers must lie within this many bytes.
pub const MAX_HEADERS: usize = 64 << 10;
/// The most sections. The PE format's own loaders stop here too.
pub const MAX_SECTIONS: usize = 96;
/// The most that is kept of one section, of the signatures, and of the table of long names.
pub const MAX_KEPT: u64 = 1 << 20;
/// The most zeros that the loader may have to add to the sections.
pub const MAX_PADDING: u64 = 128 << 20;

/// The sections in which a binary describes itself.
const DESCRIPTIONS: [&str; 5] = [".sbat", ".sdmagic", ".data.ident", ".sbatlevel", ".vendor_cert"];

/// What an x86-64 EFI application contributes to a boot.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Binary {
    /// The Authenticode digest, from the file itself and never from its signature.
    pub digest: Digest,
    /// The name of each section that is not empty, and the digest of its content as loaded.
    pub sections: Vec<(String, Digest)>,
    /// The content of the sections in which it describes itself.
    pub descriptions: BTreeMap<String, Vec<u8>>,
    /// Who signed it.
    pub signatures: Signatures,
    /// The Authenticode digest of its `.linux` section, if that is an EFI application.
    pub inner_kernel: Option<Digest>,
}

impl Binary {
    /// Reads a binary that is in memory. `None` means that it is no x86-64 EFI application.
    pub fn parse(bytes: &[u8]) -> Result<Option<Self>, Refusal> {
        let mut scanner = Scanner::new(bytes.len() as u64);
        scanner.feed(bytes);
        scanner.finish()
    }

    /// Whether it has a section of this name.
    pub fn has(&self, section: &str) -> bool {
        self.sections.iter().any(|(name, _)| name == section)
    }

    /// A describing section, as text.
    pub fn text(&self, section: &str) -> String {
        let bytes = self.descriptions.get(section).map_or(&[][..], |bytes| until_nul(bytes));
        String::from_utf8_lossy(bytes).into_owned()
    }

    /// About how much memory it takes.
    pub fn weight(&self) -> usize {
        let certificates = self.signatures.valid.iter().flat_map(|signature| &signature.chain);
        self.sections.len() * 64 + self.descriptions.values().chain(certificates).map(Vec::len).sum::<usize>()
    }
}

/// Takes a file of a known size, piece by piece.
pub struct Scanner {
    size: u64,
    offset: u64,
    /// A kernel inside a UKI is not searched for a further one.
    nested: bool,
    state: State,
}

enum State {
    Headers(Vec<u8>),
    Body(Box<Body>),
    Foreign,
    Damaged(Refusal),
}

impl Scanner {
    /// Starts on a file of `size` bytes.
    pub fn new(size: u64) -> Self {
        Self { size, offset: 0, nested: false, state: State::Headers(Vec::new()) }
    }

    /// Whether more bytes can change the result.
    pub fn wants_more(&self) -> bool {
        self.offset < self.size && matches!(self.state, State::Headers(_) | State::Body(_))
    }

    /// Takes the next bytes.
    pub fn feed(&mut self, mut bytes: &[u8]) {
        if let State::Headers(headers) = &mut self.state {
            let length = self.size.min(MAX_HEADERS as u64) as usize;
            let (taken, rest) = bytes.split_at(bytes.len().min(length - headers.len()));
            headers.extend(taken);
            self.offset += taken.len() as u64;
            bytes = rest;
            if headers.len() >= 2 && !headers.starts_with(b"MZ") {
                self.state = State::Foreign;
            } else if headers.len() == length {
                self.state = match Body::plan(headers, self.size, self.nested) {
                    Ok(Some(mut body)) => {
                        body.feed(0, headers);
                        State::Body(Box::new(body))
                    }
                    Ok(None) => State::Foreign,
                    Err(refusal) => State::Damaged(refusal),
                };
            }
        }
        if let State::Body(body) = &mut self.state {
            body.feed(self.offset, bytes);
            self.offset += bytes.len() as u64;
        }
    }

    /// The binary, or `None` if the file is no x86-64 EFI application.
    pub fn finish(self) -> Result<Option<Binary>, Refusal> {
        match self.state {
            State::Damaged(refusal) => Err(refusal),
            State::Foreign => Ok(None),
            _ if self.offset != self.size => refuse!("it has {} bytes, not {}", self.offset, self.size),
            State::Headers(_) => Ok(None),
            State::Body(body) => body.finish().map(Some),
        }
    }
}

/// The part of `bytes`, which start at `offset` of the file, that lies in `range`.
fn within<'a>(range: &Range<u64>, offset: u64, bytes: &'a [u8]) -> &'a [u8] {
    let index = |position: u64| position.saturating_sub(offset).min(bytes.len() as u64) as usize;
    bytes.get(index(range.start)..index(range.end)).unwrap_or_default()
}

/// A range of the file that is kept as it goes by.
#[derive(Default)]
struct Kept {
    range: Range<u64>,
    bytes: Vec<u8>,
}

impl Kept {
    fn new(range: Range<u64>) -> Self {
        Self { range, bytes: Vec::new() }
    }

    fn feed(&mut self, offset: u64, bytes: &[u8]) {
        self.bytes.extend(within(&self.range, offset, bytes));
    }
}

struct Section {
    name: String,
    range: Range<u64>,
    /// How many zeros the loader adds to what is in the file.
    padding: u64,
    hasher: Sha256,
    kept: Kept,
    kernel: Option<Scanner>,
}

struct Body {
    /// The headers and sections that Authenticode covers, in file order.
    covered: Vec<Range<u64>>,
    /// The firmware takes the trailing data to start at the number of bytes hashed so far. If the sections leave
    /// gaps, that is inside the last of them, and these bytes count twice.
    repeated: Kept,
    trailing: Range<u64>,
    hasher: Sha256,
    sections: Vec<Section>,
    certificates: Kept,
    long_names: Kept,
}

impl Body {
    fn plan(headers: &[u8], size: u64, nested: bool) -> Result<Option<Self>, Refusal> {
        let Ok(dos) = pe::ImageDosHeader::parse(headers) else { return Ok(None) };
        let start = u64::from(dos.nt_headers_offset());
        let mut offset = start;
        let Ok((nt, directories)) = pe::ImageNtHeaders64::parse(headers, &mut offset) else { return Ok(None) };
        let (file, optional) = (nt.file_header(), nt.optional_header());
        if file.machine.get(LE) != pe::IMAGE_FILE_MACHINE_AMD64
            || optional.subsystem() != pe::IMAGE_SUBSYSTEM_EFI_APPLICATION
        {
            return Ok(None);
        }
        if size > MAX_FILE {
            refuse!("it has {size} bytes, over the limit of {MAX_FILE}");
        }
        let Some(table) = nt.sections(headers, offset).ok().filter(|table| table.len() <= MAX_SECTIONS) else {
            refuse!("its section table is cut short, or has over {MAX_SECTIONS} entries");
        };
        let headers_end = u64::from(optional.size_of_headers());
        if headers_end < offset || headers_end > size {
            refuse!("its headers claim {headers_end} bytes, which do not fit the file");
        }

        // Authenticode leaves out the checksum and the directory entry of the signatures, if there is one.
        let (checksum, entry) = (start + 88, start + 168);
        let mut covered = vec![0..checksum, checksum + 4..headers_end];
        let security = directories.iter().nth(pe::IMAGE_DIRECTORY_ENTRY_SECURITY);
        if security.is_some() {
            covered.splice(1.., [checksum + 4..entry, entry + 8..headers_end]);
        }
        let (signed_at, signed_size) = security.map_or((0, 0), pe::ImageDataDirectory::address_range);
        let certificates = span(signed_at, signed_size);
        if !certificates.is_empty() && (certificates.end > size || u64::from(signed_size) > MAX_KEPT) {
            refuse!("its signatures lie outside the file, or have over {MAX_KEPT} bytes");
        }

        let mut in_file: Vec<_> =
            table.iter().map(|s| span(s.pointer_to_raw_data.get(LE), s.size_of_raw_data.get(LE))).collect();
        in_file.retain(|range| !range.is_empty());
        in_file.sort_by_key(|range| range.start);
        let (mut end, mut hashed) = (headers_end, headers_end);
        for range in &in_file {
            if range.start < end || range.end > size {
                refuse!("a section at byte {} overlaps another or runs past the end of the file", range.start);
            }
            (end, hashed) = (range.end, hashed + (range.end - range.start));
        }
        covered.extend(in_file);
        let Some(trailing_end) = size.checked_sub(signed_size.into()).filter(|at| *at >= hashed) else {
            refuse!("its signatures overlap its sections");
        };
        if end - hashed > MAX_KEPT {
            refuse!("the gaps between its sections have over {MAX_KEPT} bytes");
        }

        let symbols = u64::from(file.pointer_to_symbol_table.get(LE));
        let names_at = symbols + u64::from(file.number_of_symbols.get(LE)) * pe::IMAGE_SIZEOF_SYMBOL as u64;
        let mut budget = 4 * MAX_KEPT;
        Ok(Some(Self {
            covered,
            repeated: Kept::new(hashed..end.min(trailing_end)),
            trailing: end..trailing_end,
            hasher: Sha256::new(),
            sections: table.iter().map(|header| Section::plan(header, nested, &mut budget)).collect(),
            certificates: Kept::new(certificates),
            long_names: if symbols == 0 { Kept::default() } else { Kept::new(names_at..names_at + MAX_KEPT) },
        }))
    }

    fn feed(&mut self, offset: u64, bytes: &[u8]) {
        for range in &self.covered {
            self.hasher.update(within(range, offset, bytes));
        }
        self.repeated.feed(offset, bytes);
        if offset + bytes.len() as u64 >= self.trailing.start {
            self.hasher.update(std::mem::take(&mut self.repeated.bytes));
            self.hasher.update(within(&self.trailing, offset, bytes));
        }
        self.certificates.feed(offset, bytes);
        self.long_names.feed(offset, bytes);
        for section in &mut self.sections {
            let part = within(&section.range, offset, bytes);
            section.hasher.update(part);
            section.kept.feed(offset, bytes);
            if let Some(kernel) = &mut section.kernel {
                kernel.feed(part);
            }
        }
    }

    fn finish(self) -> Result<Binary, Refusal> {
        let digest = Digest::from(self.hasher);
        let signatures = signature::verify_all(&self.certificates.bytes, digest);
        let mut binary =
            Binary { digest, sections: Vec::new(), descriptions: BTreeMap::new(), signatures, inner_kernel: None };
        // A kernel needs a few times its own size. A tiny file must not buy minutes of hashing.
        let (mut padded, allowed) = (0, MAX_PADDING.min(MAX_HEADERS as u64 + 16 * self.trailing.start));
        for mut section in self.sections {
            let name = long_name(&section.name, &self.long_names.bytes).unwrap_or(section.name);
            if section.range.is_empty() {
                continue;
            }
            if DESCRIPTIONS.contains(&name.as_str()) {
                if section.kept.range.is_empty() {
                    refuse!("its section {name} has over {MAX_KEPT} bytes");
                }
                binary.descriptions.insert(name.clone(), section.kept.bytes);
            }
            // Only a UKI's sections are measured one by one, so the zeros of code and data need no hashing.
            let padding = if [".text", ".data", ".bss"].contains(&&*name) { 0 } else { section.padding };
            padded += padding;
            if padded > allowed {
                refuse!("its sections claim over {allowed} bytes that are not in the file");
            }
            let zeros = vec![0; padding as usize];
            section.hasher.update(&zeros);
            if let Some(mut kernel) = section.kernel {
                kernel.feed(&zeros);
                binary.inner_kernel = kernel.finish().ok().flatten().map(|kernel| kernel.digest);
            }
            binary.sections.push((name, section.hasher.into()));
        }
        Ok(binary)
    }
}

impl Section {
    fn plan(header: &pe::ImageSectionHeader, nested: bool, budget: &mut u64) -> Self {
        let name = String::from_utf8_lossy(until_nul(&header.name)).into_owned();
        let loaded = header.virtual_size.get(LE);
        let stored = header.size_of_raw_data.get(LE).min(loaded);
        let range = span(header.pointer_to_raw_data.get(LE), stored);
        // A long name is known only at the end of the file, so any such section may be a description.
        let keep =
            (name.starts_with('/') || DESCRIPTIONS.contains(&&*name)) && u64::from(stored) <= MAX_KEPT.min(*budget);
        if keep {
            *budget -= u64::from(stored);
        }
        Self {
            kept: if keep { Kept::new(range.clone()) } else { Kept::default() },
            kernel: (name == ".linux" && !nested).then(|| Scanner { nested: true, ..Scanner::new(loaded.into()) }),
            padding: (loaded - stored).into(),
            hasher: Sha256::new(),
            name,
            range,
        }
    }
}

fn span(start: u32, length: u32) -> Range<u64> {
    start.into()..u64::from(start) + u64::from(length)
}

/// A name of over 8 bytes is written as `/OFFSET` into the COFF string table.
fn long_name(short: &str, table: &[u8]) -> Option<String> {
    let name = until_nul(table.get(short.strip_prefix('/')?.parse::<usize>().ok()?..)?);
    Some(String::from_utf8_lossy(&name[..name.len().min(64)]).into_owned())
}

//! The firmware's event log, in the TCG's crypto-agile format.

use super::{
    Cursor, Refusal,
    efi::Guid,
    event::{Digest, UKI_ADDITIONS, kind},
    machine::{Addition, Machine, Phase, Variables},
    refuse, until_nul,
};

/// The largest log. Real ones have tens of kilobytes.
pub const MAX_LOG_BYTES: usize = 16 << 20;
/// What the firmware measures when a boot option gives up.
pub const RETURNING: &str = "Returning from EFI Application from Boot Option";

const MAX_BANKS: u32 = 16;
const SHA256: u16 = 0x000b;
const NO_ACTION: u32 = 3;

/// One entry that extends a PCR.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Logged<'a> {
    /// Its place in the log, where the header is 0.
    pub number: usize,
    /// The PCR.
    pub pcr: u32,
    /// The TCG's number for its type.
    pub code: u32,
    /// Its digest in the SHA-256 bank.
    pub digest: Digest,
    /// Its description, which the digest need not cover.
    pub data: &'a [u8],
}

/// The entries of a log.
pub fn parse(bytes: &[u8]) -> Result<Vec<Logged<'_>>, Refusal> {
    if bytes.len() > MAX_LOG_BYTES {
        refuse!("the event log has over {MAX_LOG_BYTES} bytes");
    }
    let mut cursor = Cursor(bytes);
    let Some(banks) = header(&mut cursor) else { refuse!("this is not a TPM 2.0 event log: its header is wrong") };
    if !banks.contains(&(SHA256, 32)) {
        refuse!("the event log has no SHA-256 bank");
    }
    // A log that was copied from the firmware's memory ends in filler.
    let filler = bytes.iter().rev().take_while(|byte| [0, 0xff].contains(byte) && Some(*byte) == bytes.last()).count();
    let mut entries = Vec::new();
    while cursor.0.len() > filler {
        let (number, offset) = (entries.len() + 1, bytes.len() - cursor.0.len());
        let Some(entry) = entry(&mut cursor, &banks, number) else {
            refuse!("event {number} of the log, at byte {offset}, is damaged or cut short");
        };
        entries.push(entry);
    }
    entries.retain(|entry| entry.code != NO_ACTION);
    Ok(entries)
}

/// The algorithms in the log, each with the size of its digests.
fn header(cursor: &mut Cursor) -> Option<Vec<(u16, u16)>> {
    cursor.bytes(28)?;
    let size = cursor.size()?;
    let mut spec = Cursor(cursor.bytes(size)?.strip_prefix(b"Spec ID Event03\0")?);
    spec.bytes(8)?;
    let count = spec.u32().filter(|count| *count <= MAX_BANKS)?;
    (0..count).map(|_| Some((spec.u16()?, spec.u16()?))).collect()
}

fn entry<'a>(cursor: &mut Cursor<'a>, banks: &[(u16, u16)], number: usize) -> Option<Logged<'a>> {
    let (pcr, code, count) = (cursor.u32()?, cursor.u32()?, cursor.u32().filter(|count| *count <= MAX_BANKS)?);
    let mut digest = None;
    for _ in 0..count {
        let algorithm = cursor.u16()?;
        let bytes = cursor.bytes(banks.iter().find(|(id, _)| *id == algorithm)?.1.into())?;
        if algorithm == SHA256 {
            digest = bytes.try_into().ok().map(Digest);
        }
    }
    let size = cursor.size()?;
    Some(Logged { number, pcr, code, digest: digest?, data: cursor.bytes(size)? })
}

impl<'a> Logged<'a> {
    /// The name of its type.
    pub fn name(&self) -> String {
        match self.code {
            0x4 => kind::SEPARATOR,
            0xd => kind::IPL,
            0x8000_0001 => kind::CONFIG,
            0x8000_0003 => kind::APPLICATION,
            0x8000_0007 => kind::ACTION,
            0x8000_00e0 => kind::AUTHORITY,
            other => return format!("type {other:#x}"),
        }
        .to_owned()
    }

    /// The name and content of the variable that it measures.
    pub fn variable(&self) -> Option<(String, &'a [u8])> {
        let mut cursor = Cursor(self.data);
        let _: Guid = cursor.array().filter(|_| [kind::CONFIG, kind::AUTHORITY].contains(&&*self.name()))?;
        let mut length = || usize::try_from(u64::from_le_bytes(cursor.array()?)).ok();
        let (characters, size) = (length()?, length()?);
        Some((utf16(cursor.bytes(characters.checked_mul(2)?)?), cursor.bytes(size)?))
    }

    /// What it says of itself: a variable's name, a file's path or its own text.
    pub fn label(&self) -> String {
        let text = match self.variable() {
            Some((name, _)) => name,
            None if self.name() == kind::APPLICATION => file_path(self.data).unwrap_or_default(),
            None if self.data.get(1) == Some(&0) => utf16(self.data),
            None => String::from_utf8_lossy(until_nul(self.data)).into_owned(),
        };
        text.chars().filter(|c| c.is_ascii_graphic() || *c == ' ').take(80).collect()
    }
}

fn utf16(bytes: &[u8]) -> String {
    let units: Vec<u16> = bytes.as_chunks().0.iter().map(|pair| u16::from_le_bytes(*pair)).collect();
    String::from_utf16_lossy(&units).replace('\0', "")
}

/// The file in the device path that follows an image's addresses.
fn file_path(data: &[u8]) -> Option<String> {
    let (mut nodes, mut path) = (Cursor(data.get(32..)?), String::new());
    while let (Some(kind), Some(length)) = (nodes.array(), nodes.u16()) {
        let content = nodes.bytes(usize::from(length).checked_sub(4)?)?;
        if kind == [4, 4] {
            path += &utf16(content);
        }
    }
    Some(path)
}

/// What a log tells of the machine that wrote it: Secure Boot, its keys, the boot options that failed, and what it
/// added to a UKI.
pub fn machine(log: &[Logged]) -> Result<Machine, Refusal> {
    let variable = |expected: &str| {
        let mut measured = log.iter().filter(|entry| entry.pcr == 7 && entry.name() == kind::CONFIG);
        let found = measured.find_map(|entry| entry.variable().filter(|(name, _)| name == expected));
        found
            .map(|(_, data)| data.to_vec())
            .ok_or_else(|| Refusal(format!("the event log does not measure {expected}")))
    };
    let failed = log.iter().filter(|entry| entry.pcr == 4 && entry.digest == Digest::of(RETURNING)).count();
    Ok(Machine {
        secure_boot: variable("SecureBoot")? == [1],
        variables: Some(Variables {
            pk: variable("PK")?,
            kek: variable("KEK")?,
            db: variable("db")?,
            dbx: variable("dbx")?,
        }),
        failed_boot_options: failed.try_into().unwrap_or(u8::MAX),
        uki_additions: log.iter().filter_map(addition).collect(),
        ..Machine::default()
    })
}

/// As text where that gives the same digest, so that people see what they declare.
fn addition(entry: &Logged) -> Option<Addition> {
    if entry.pcr != u32::from(UKI_ADDITIONS) || entry.digest == Digest::of(Phase::OsSeparator.word()) {
        return None;
    }
    let text = Some(Addition::text(utf16(entry.data))).filter(|text| text.measurement() == Ok(entry.digest));
    text.or(Some(Addition { command_line: None, digest: Some(entry.digest) }))
}

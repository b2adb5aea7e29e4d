//! UEFI's encodings: GUIDs, measured variables and signature lists.

use super::{Cursor, Refusal, event::Digest, refuse};

/// The most that one variable of signature lists may hold. Real stores are far smaller.
pub const MAX_LIST_BYTES: usize = 1 << 20;

/// A GUID in its stored form, where the first three fields are little-endian.
pub type Guid = [u8; 16];

/// The namespace of `SecureBoot`, `PK` and `KEK`.
pub const GLOBAL: Guid = guid(0x8be4df61_93ca_11d2_aa0d_00e098032b8c);
/// The namespace of `db` and `dbx`.
pub const DATABASE: Guid = guid(0xd719b2cb_3d3a_4596_a3bc_dad00e67656f);
/// Shim's namespace.
pub const SHIM: Guid = guid(0x605dab50_e046_4300_abb6_3dd810dd8b23);
/// The type of an entry that holds a certificate.
pub const X509: Guid = guid(0xa5c059a1_94e4_4aa7_87b5_ab155c2bf072);
/// The type of an entry that holds a binary's digest.
pub const SHA256: Guid = guid(0xc1c41626_504c_4092_aca9_41f936934328);

const LIST_HEADER: usize = 28;

const fn guid(written: u128) -> Guid {
    let b = written.to_be_bytes();
    [b[3], b[2], b[1], b[0], b[5], b[4], b[7], b[6], b[8], b[9], b[10], b[11], b[12], b[13], b[14], b[15]]
}

/// The name that efivarfs gives a variable.
pub fn file_name(namespace: Guid, name: &str) -> String {
    let digits = hex::encode(guid(u128::from_be_bytes(namespace)));
    format!("{name}-{}-{}-{}-{}-{}", &digits[..8], &digits[8..12], &digits[12..16], &digits[16..20], &digits[20..])
}

/// The digest with which a variable is measured.
pub fn variable_digest(namespace: Guid, name: &str, data: &[u8]) -> Digest {
    let mut record = namespace.to_vec();
    record.extend((name.encode_utf16().count() as u64).to_le_bytes());
    record.extend((data.len() as u64).to_le_bytes());
    record.extend(name.encode_utf16().flat_map(u16::to_le_bytes));
    record.extend(data);
    Digest::of(record)
}

/// One entry of a signature list.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Entry<'a> {
    /// What it holds.
    pub kind: Guid,
    /// Whether it is the first of its list. Shim looks at no other certificate.
    pub first: bool,
    /// The owner's GUID and the content, which are measured together.
    pub owned: &'a [u8],
}

impl<'a> Entry<'a> {
    /// The certificate or digest.
    pub fn content(&self) -> &'a [u8] {
        self.owned.get(size_of::<Guid>()..).unwrap_or_default()
    }
}

/// The entries of the signature lists in `bytes`, which errors call `name`.
pub fn entries<'a>(name: &str, bytes: &'a [u8]) -> Result<Vec<Entry<'a>>, Refusal> {
    if bytes.len() > MAX_LIST_BYTES {
        refuse!("{name} has {} bytes, over the limit of {MAX_LIST_BYTES}", bytes.len());
    }
    let (mut cursor, mut entries) = (Cursor(bytes), Vec::new());
    while !cursor.0.is_empty() {
        let offset = bytes.len() - cursor.0.len();
        if read_list(&mut cursor, &mut entries).is_none() {
            refuse!("{name} is not a sequence of EFI signature lists: the one at byte {offset} is damaged");
        }
    }
    Ok(entries)
}

fn read_list<'a>(cursor: &mut Cursor<'a>, entries: &mut Vec<Entry<'a>>) -> Option<()> {
    let (kind, list_size, header_size, entry_size) = (cursor.array()?, cursor.size()?, cursor.size()?, cursor.size()?);
    let body = cursor.bytes(list_size.checked_sub(LIST_HEADER)?)?.get(header_size..)?;
    if entry_size <= size_of::<Guid>() || !body.len().is_multiple_of(entry_size) {
        return None;
    }
    entries.extend(body.chunks(entry_size).enumerate().map(|(index, owned)| Entry { kind, first: index == 0, owned }));
    Some(())
}

/// A signature list of one entry.
pub fn list_of_one(kind: Guid, owner: Guid, content: &[u8]) -> Vec<u8> {
    let entry_size = owner.len() + content.len();
    let sizes = [LIST_HEADER + entry_size, 0, entry_size].map(|size| (size as u32).to_le_bytes());
    [&kind, sizes.as_flattened(), &owner, content].concat()
}

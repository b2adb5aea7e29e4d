//! What shim brings along: its built-in keys and its SBAT level.

use super::{
    Cursor, Refusal, efi,
    machine::{Machine, sbat_age},
    pe::Binary,
    quirks::ShimVersion,
    refuse, until_nul,
};

const ORIGINAL_LEVEL: &str = "sbat,1,2021030218\n";

/// A shim on one machine.
#[derive(Debug, Clone)]
pub struct Shim {
    /// Its version.
    pub version: ShimVersion,
    /// Its built-in signature lists, if it has those and not a single certificate.
    pub vendor_db: Vec<u8>,
    /// The built-in keys, then the enrolled ones.
    pub mok_list: Vec<u8>,
    /// The built-in revocations, then the enrolled ones.
    pub mok_list_x: Vec<u8>,
}

/// The keys in `.vendor_cert`, as signature lists.
pub struct BuiltIn {
    /// What shim trusts.
    pub allowed: Vec<u8>,
    /// Whether that was stored as lists.
    pub is_database: bool,
    /// What it refuses.
    pub denied: Vec<u8>,
}

impl BuiltIn {
    /// Takes them from the binary.
    pub fn of(binary: &Binary) -> Result<Self, Refusal> {
        let Some((allowed, denied)) = binary.descriptions.get(".vendor_cert").and_then(|bytes| split(bytes)) else {
            refuse!("shim's .vendor_cert section is missing or damaged");
        };
        efi::entries("shim's built-in deny list", denied)?;
        // A certificate is a DER sequence with a long length. No type of signature list begins like that.
        let is_database = !allowed.starts_with(&[0x30, 0x82]) && !allowed.starts_with(&[0x30, 0x81]);
        let allowed = if is_database { allowed.to_vec() } else { efi::list_of_one(efi::X509, efi::SHIM, allowed) };
        efi::entries("shim's built-in key list", &allowed)?;
        Ok(Self { allowed, is_database, denied: denied.to_vec() })
    }
}

fn split(section: &[u8]) -> Option<(&[u8], &[u8])> {
    let mut header = Cursor(section);
    let (allowed, denied, allowed_at, denied_at) = (header.size()?, header.size()?, header.size()?, header.size()?);
    Some((section.get(allowed_at..)?.get(..allowed)?, section.get(denied_at..)?.get(..denied)?))
}

impl Shim {
    /// The shim in `binary`, once it has read the machine's variables.
    pub fn new(binary: &Binary, version: ShimVersion, machine: &Machine) -> Result<Self, Refusal> {
        let built_in = BuiltIn::of(binary)?;
        Ok(Self {
            version,
            mok_list: mirror(&built_in.allowed, &machine.mok_list),
            mok_list_x: mirror(&built_in.denied, &machine.mok_list_x),
            vendor_db: if built_in.is_database { built_in.allowed } else { Vec::new() },
        })
    }
}

/// Shim never leaves a list empty: it puts in one digest of zeros.
pub fn mirror(built_in: &[u8], enrolled: &[u8]) -> Vec<u8> {
    let lists = [built_in, enrolled].concat();
    if lists.is_empty() { efi::list_of_one(efi::SHA256, efi::SHIM, &[0; 32]) } else { lists }
}

/// The SBAT level that this shim measures on this machine.
pub fn sbat_level(binary: &Binary, machine: &Machine) -> Result<String, Refusal> {
    // Without Secure Boot, shim resets whatever is stored.
    if !machine.secure_boot {
        return Ok(ORIGINAL_LEVEL.to_owned());
    }
    let own = match binary.descriptions.get(".sbatlevel").map(|section| automatic_level(section)) {
        None => ORIGINAL_LEVEL,
        Some(Some(level)) => level,
        Some(None) => refuse!("shim's .sbatlevel section is damaged, or of a format that is not modelled"),
    };
    let stored = machine.sbat_level.as_deref().filter(|stored| sbat_age(stored) >= sbat_age(own));
    Ok(stored.unwrap_or(own).to_owned())
}

fn automatic_level(section: &[u8]) -> Option<&str> {
    let mut cursor = Cursor(section);
    cursor.u32().filter(|format| *format == 0)?;
    let payload = cursor.0;
    str::from_utf8(until_nul(payload.get(cursor.size()?..)?)).ok().filter(|level| sbat_age(level).is_some())
}

//! How each GRUB, shim and systemd-stub measures, keyed on what the binary says of itself.
//!
//! docs/test-coverage.md lists the evidence for each row. `cargo xtask record-boot` supplies it for a new one.

use std::ops::RangeInclusive;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Refusal, pe::Binary, refuse, until_nul};

/// Settings for boot binaries whose version pcr-store does not know. Check them with pcr-store explain.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, clap::Args)]
#[serde(rename_all = "camelCase")]
pub struct Overrides {
    /// How many times the kernel is measured into PCR 4, from 0 to 2. It applies to every platform.
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(..=2))]
    #[schemars(range(max = 2))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kernel_events: Option<u8>,
    /// Treat shim as this version, such as 16.1.
    #[arg(long, value_name = "VERSION")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shim_version: Option<String>,
    /// Treat systemd-stub and systemd-boot as this version, such as 257.
    #[arg(long, value_name = "VERSION")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub systemd_version: Option<u16>,
}

/// How many times one family of GRUB builds has the kernel measured. `None` is not known.
struct Grub {
    vendors: &'static [&'static str],
    release: &'static str,
    /// The lowest SBAT generation of `grub` itself.
    generation: u32,
    /// With Secure Boot on.
    on: u8,
    /// With it off, behind shim 15 and behind shim 16.
    off: Option<[u8; 2]>,
}

const DEBIAN: &[&str] = &["grub.debian"];
const RED_HAT: &[&str] = &["grub.rh", "grub.rhel", "grub.fedora", "grub.centos"];

const GRUBS: [Grub; 5] = [
    Grub { vendors: DEBIAN, release: "2.06", generation: 3, on: 2, off: Some([0, 0]) },
    Grub { vendors: DEBIAN, release: "2.12", generation: 4, on: 1, off: Some([0, 0]) },
    Grub { vendors: DEBIAN, release: "2.14", generation: 5, on: 1, off: Some([0, 1]) },
    Grub { vendors: RED_HAT, release: "2.06", generation: 3, on: 1, off: None },
    Grub { vendors: RED_HAT, release: "2.12", generation: 3, on: 1, off: None },
];

/// Major and minor.
pub type ShimVersion = (u16, u16);

const SHIMS: RangeInclusive<ShimVersion> = (15, 5)..=(16, 1);
const SYSTEMDS: RangeInclusive<u16> = 252..=262;
/// From this version the stub starts the kernel itself, and the firmware never sees it.
const STUB_LOADS_KERNEL_ITSELF: u16 = 258;

/// The sections that the stub measures, in its order, each with the version that began to.
const UKI_SECTIONS: [(&str, u16); 10] = [
    (".linux", 252),
    (".osrel", 252),
    (".cmdline", 252),
    (".initrd", 252),
    (".ucode", 256),
    (".splash", 252),
    (".dtb", 252),
    (".uname", 254),
    (".sbat", 254),
    (".pcrpkey", 252),
];
/// With these, what is measured depends on the hardware or on a choice at the boot menu.
const SELECTED_SECTIONS: [&str; 4] = [".profile", ".dtbauto", ".hwids", ".efifw"];

/// How many times this GRUB has the kernel measured into PCR 4.
pub fn grub_kernel_events(
    grub: &Binary,
    shim: ShimVersion,
    secure_boot: bool,
    overrides: &Overrides,
) -> Result<u8, Refusal> {
    if let Some(count) = overrides.kernel_events {
        return Ok(count);
    }
    let sbat = grub.text(".sbat");
    let rows: Vec<Vec<&str>> = sbat.lines().map(|line| line.split(',').collect()).collect();
    let (mut vendor, mut release, mut generation) = ("no vendor", "no version", 0);
    for row in &rows {
        match row.as_slice() {
            ["grub", number, _, _, version, ..] => (release, generation) = (version, number.parse().unwrap_or(0)),
            // A derived build adds its own line after those of its origin.
            [name, ..] if name.starts_with("grub.") && *name != "grub.peimage" => vendor = name,
            _ => {}
        }
    }
    // Debian adds a line for each of its releases, such as grub.debian13.
    let vendor = vendor.trim_end_matches(|c: char| c.is_ascii_digit());
    let known =
        GRUBS.iter().find(|g| g.vendors.contains(&vendor) && g.release == release && generation >= g.generation);
    match known.and_then(
        |known| if secure_boot { Some(known.on) } else { known.off.map(|off| off[usize::from(shim.0 >= 16)]) },
    ) {
        Some(count) => Ok(count),
        None => refuse!(
            "it is not known how this GRUB ({vendor:.40}, {release:.40}, generation {generation}) measures the kernel \
             with Secure Boot {}: count the kernel's events in a real log, and set the override kernelEvents \
             (--kernel-events)",
            if secure_boot { "on" } else { "off" }
        ),
    }
}

/// The version of a shim that is modelled.
pub fn shim_version(shim: &Binary, overrides: &Overrides) -> Result<ShimVersion, Refusal> {
    let identity = shim.text(".data.ident");
    let stated = identity.split_once("$Version: ").and_then(|(_, rest)| rest.split_whitespace().next());
    let text = overrides.shim_version.as_deref().or(stated).unwrap_or("of no stated version");
    let (major, minor) = text.split_once('.').unwrap_or((text, "0"));
    match major.parse().ok().zip(minor.parse().ok()).filter(|version| SHIMS.contains(version)) {
        Some(version) => Ok(version),
        None => refuse!(
            "shim {text:.40} is not modelled, only 15.5 to 16.1: if a real log shows that it measures like one of \
             those, set the override shimVersion (--shim-version)"
        ),
    }
}

/// Refuses PCR 7 for a shim that logs its keys or its SBAT level in another way.
pub fn check_shim_for_pcr7((major, minor): ShimVersion, secure_boot: bool) -> Result<(), Refusal> {
    if (major, minor) < (15, if secure_boot { 7 } else { 8 }) {
        refuse!(
            "PCR 7 is modelled from shim 15.7, and without Secure Boot from 15.8, but this is {major}.{minor}: leave \
             out the firmware's variables to predict the other PCRs"
        );
    }
    Ok(())
}

/// Refuses the one shim that verifies and measures a UKI's kernel anew.
pub fn check_shim_for_uki(version: ShimVersion) -> Result<(), Refusal> {
    if version == (16, 0) {
        refuse!("a UKI behind shim 16.0 is not modelled: use 16.1");
    }
    Ok(())
}

/// The version of `program`, which is `systemd-stub` or `systemd-boot`, if it is modelled.
pub fn systemd_version(binary: &Binary, program: &str, overrides: &Overrides) -> Result<u16, Refusal> {
    let magic = binary.descriptions.get(".sdmagic").map_or(&[][..], |bytes| until_nul(bytes));
    let stated = magic.strip_prefix(format!("#### LoaderInfo: {program} ").as_bytes()).and_then(|rest| {
        let digits = rest.strip_prefix(b"v").unwrap_or(rest).split(|byte| !byte.is_ascii_digit()).next()?;
        str::from_utf8(digits).ok()?.parse().ok()
    });
    let version = overrides.systemd_version.or(stated);
    match version.filter(|version| SYSTEMDS.contains(version)) {
        Some(version) => Ok(version),
        None => refuse!(
            "{program} {} is not modelled, only {} to {}: if a real log shows that it measures like one of those, set \
             the override systemdVersion (--systemd-version)",
            version.map_or("of no stated version".to_owned(), |version| version.to_string()),
            SYSTEMDS.start(),
            SYSTEMDS.end()
        ),
    }
}

/// How many times a UKI's kernel is measured into PCR 4, besides the UKI itself.
pub fn stub_kernel_events(version: u16, secure_boot: bool, overrides: &Overrides) -> u8 {
    // With Secure Boot on, the stub vouches for the kernel in the firmware's place, which skips the measurement too.
    overrides.kernel_events.unwrap_or(u8::from(!secure_boot && version < STUB_LOADS_KERNEL_ITSELF))
}

/// The sections that this stub measures if they are present.
pub fn measured_sections(uki: &Binary, version: u16) -> Result<Vec<&'static str>, Refusal> {
    if let Some(name) = SELECTED_SECTIONS.iter().find(|name| uki.has(name)) {
        refuse!("the UKI has a {name} section, so what it measures is chosen at boot; that is not modelled");
    }
    Ok(UKI_SECTIONS.iter().filter(|(_, since)| version >= *since).map(|(name, _)| *name).collect())
}

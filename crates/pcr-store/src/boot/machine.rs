//! What an image does not tell: the state of the machine that boots it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Refusal, efi, event::Digest, refuse};

/// More failed boot options than this are surely a mistake.
pub const MAX_FAILED_BOOT_OPTIONS: u8 = 32;
/// Each phase is an event in an image's status, and only os-separator can be repeated.
const MAX_PHASES: usize = 16;
/// Likewise, each addition to a UKI is an event.
const MAX_ADDITIONS: usize = 32;

/// A machine. The default is what we assume of one that nobody described.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Machine {
    /// Whether Secure Boot is on.
    pub secure_boot: bool,
    /// The firmware's keys. Without them there is no PCR 7.
    pub variables: Option<Variables>,
    /// The signature lists that were enrolled as machine owner keys.
    pub mok_list: Vec<u8>,
    /// The signature lists that were enrolled as forbidden.
    pub mok_list_x: Vec<u8>,
    /// The `SbatLevel` that an earlier shim stored.
    pub sbat_level: Option<String>,
    /// How many boot options fail before the one that works.
    pub failed_boot_options: u8,
    /// What systemd has measured by the time of the quote. `None` leaves it to the image.
    pub phases: Option<Vec<Phase>>,
    /// What it adds to a UKI, in the order of measurement.
    pub uki_additions: Vec<Addition>,
}

/// One measurement in PCR 12. It has exactly one of the two fields.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Addition {
    /// A command line that the loader, an add-on or SMBIOS passes, exactly as it is passed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub command_line: Option<String>,
    /// The event log's digest of any other addition, such as credentials.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub digest: Option<Digest>,
}

impl Addition {
    /// A command line.
    pub fn text(command_line: impl Into<String>) -> Self {
        Self { command_line: Some(command_line.into()), digest: None }
    }

    /// What extends the PCR. systemd measures a command line in UTF-16, with its NUL.
    pub fn measurement(&self) -> Result<Digest, Refusal> {
        match (&self.command_line, self.digest) {
            (Some(text), None) => {
                Ok(Digest::of(text.encode_utf16().chain([0]).flat_map(u16::to_le_bytes).collect::<Vec<u8>>()))
            }
            (None, Some(digest)) => Ok(digest),
            _ => refuse!("each of ukiAdditions has exactly one of commandLine and digest"),
        }
    }
}

/// The Secure Boot variables, without attribute bytes. One that is absent is empty.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Variables {
    pub pk: Vec<u8>,
    pub kek: Vec<u8>,
    pub db: Vec<u8>,
    pub dbx: Vec<u8>,
}

/// A word that systemd measures: os-separator into PCRs 4, 7, 12 and 14, the others into a UKI's PCR 11.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs)]
pub enum Phase {
    OsSeparator,
    EnterInitrd,
    LeaveInitrd,
    Sysinit,
    Ready,
}

impl Phase {
    /// All of them, in the order of a boot.
    pub const ALL: [Self; 5] = [Self::OsSeparator, Self::EnterInitrd, Self::LeaveInitrd, Self::Sysinit, Self::Ready];

    /// The word that is measured.
    pub fn word(self) -> &'static str {
        match self {
            Self::OsSeparator => "os-separator",
            Self::EnterInitrd => "enter-initrd",
            Self::LeaveInitrd => "leave-initrd",
            Self::Sysinit => "sysinit",
            Self::Ready => "ready",
        }
    }
}

impl Default for Machine {
    fn default() -> Self {
        Self {
            secure_boot: true,
            variables: None,
            mok_list: Vec::new(),
            mok_list_x: Vec::new(),
            sbat_level: None,
            failed_boot_options: 0,
            phases: None,
            uki_additions: Vec::new(),
        }
    }
}

impl Machine {
    /// Refuses a state that no machine can be in.
    pub fn check(&self) -> Result<(), Refusal> {
        efi::entries("MokList", &self.mok_list)?;
        efi::entries("MokListX", &self.mok_list_x)?;
        if let Some(Variables { pk, kek, db, dbx }) = &self.variables {
            for (name, lists) in [("PK", pk), ("KEK", kek), ("db", db), ("dbx", dbx)] {
                efi::entries(name, lists)?;
            }
            if self.secure_boot && pk.is_empty() {
                refuse!("Secure Boot cannot be on without a PK");
            }
        }
        if self.sbat_level.as_deref().is_some_and(|level| sbat_age(level).is_none()) {
            refuse!("the stored SbatLevel does not begin with a line such as sbat,1,2025021800");
        }
        if self.failed_boot_options > MAX_FAILED_BOOT_OPTIONS {
            refuse!("at most {MAX_FAILED_BOOT_OPTIONS} failed boot options are modelled");
        }
        if self.phases.as_ref().is_some_and(|phases| phases.len() > MAX_PHASES) {
            refuse!("at most {MAX_PHASES} phases are modelled");
        }
        if self.uki_additions.len() > MAX_ADDITIONS {
            refuse!("at most {MAX_ADDITIONS} additions to a UKI are modelled");
        }
        self.uki_additions.iter().try_for_each(|addition| addition.measurement().map(drop))?;
        let in_pcr_11 = self.phases.iter().flatten().filter(|phase| **phase != Phase::OsSeparator);
        if !in_pcr_11.map(|phase| *phase as u8).is_sorted_by(|earlier, later| earlier < later) {
            refuse!("phases come once each, in the order enter-initrd, leave-initrd, sysinit, ready");
        }
        Ok(())
    }
}

/// The version and date of an SBAT level, by which shim tells the newer of two.
pub fn sbat_age(level: &str) -> Option<(u32, u64)> {
    let (version, date) = level.lines().next()?.strip_prefix("sbat,")?.split_once(',')?;
    Some((version.parse().ok()?, date.get(..10)?.parse().ok()?))
}

/// An SBAT level as shim stores it, whatever an editor did to it: each line ends in a line feed and nothing else.
pub fn tidy_sbat_level(text: &str) -> String {
    let lines = text.trim_matches('\0').lines().map(str::trim).filter(|line| !line.is_empty());
    lines.flat_map(|line| [line, "\n"]).collect()
}

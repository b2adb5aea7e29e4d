//! The options that describe a machine.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use fs_err as fs;
use handover_runtime::{bounded, text};

use crate::boot::{
    efi::{self, Guid},
    machine::{Addition, Machine, Phase, Variables, tidy_sbat_level},
};

/// In efivarfs, a variable's content follows this many bytes of attributes.
const ATTRIBUTES: usize = 4;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Machine")]
pub struct MachineArgs {
    /// A folder of firmware variables, such as /sys/firmware/efi/efivars. PCR 7 cannot be predicted without them.
    #[arg(long, value_name = "DIR")]
    pub efivars: Option<PathBuf>,
    /// Whether Secure Boot is on [default: as --efivars says, or else on].
    #[arg(long, value_name = "on|off", value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    secure_boot: Option<bool>,
    /// The enrolled machine owner keys (MOK), as signature lists without attribute bytes or shim's built-in keys.
    #[arg(long, value_name = "FILE")]
    pub mok_list: Option<PathBuf>,
    /// The enrolled MOK revocations, in the same format.
    #[arg(long, value_name = "FILE")]
    pub mok_list_x: Option<PathBuf>,
    /// The text of the SbatLevel that the machine has stored.
    #[arg(long, value_name = "FILE")]
    sbat_level: Option<PathBuf>,
    /// How many boot options fail before the one that works, such as an empty CD drive [default: 0].
    #[arg(long, value_name = "N")]
    failed_boot_options: Option<u8>,
    /// The phases that systemd has measured when the node attests: none, or some of os-separator, enter-initrd,
    /// leave-initrd, sysinit, ready [default: enter-initrd for a UKI whose image has that unit, or else none].
    #[arg(long, value_name = "none|WORD,...")]
    phases: Option<String>,
    /// Something that the machine adds to a UKI: a command line, or sha256:DIGEST. Repeat it for each measurement in
    /// PCR 12.
    #[arg(long = "uki-addition", value_name = "TEXT", value_parser = addition, allow_hyphen_values = true)]
    uki_additions: Vec<Addition>,
}

impl MachineArgs {
    /// The machine that the options describe.
    pub fn machine(&self) -> Result<Machine> {
        self.amend(self.efivars.as_deref().map_or_else(|| Ok(Machine::default()), read_efivars)?)
    }

    /// `machine`, with what the options other than `--efivars` say.
    pub fn amend(&self, mut machine: Machine) -> Result<Machine> {
        machine.secure_boot = self.secure_boot.unwrap_or(machine.secure_boot);
        machine.failed_boot_options = self.failed_boot_options.unwrap_or(machine.failed_boot_options);
        for (path, lists) in [(&self.mok_list, &mut machine.mok_list), (&self.mok_list_x, &mut machine.mok_list_x)] {
            if let Some(path) = path {
                *lists = read(path, efi::MAX_LIST_BYTES)?;
            }
        }
        if let Some(path) = &self.sbat_level {
            let bytes = read(path, efi::MAX_LIST_BYTES)?;
            machine.sbat_level =
                Some(tidy_sbat_level(&text::decode(&bytes).with_context(|| path.display().to_string())?));
        }
        machine.phases = self.phases.as_deref().map(phases).transpose()?;
        if !self.uki_additions.is_empty() {
            machine.uki_additions.clone_from(&self.uki_additions);
        }
        machine.check()?;
        Ok(machine)
    }
}

fn addition(text: &str) -> Result<Addition, &'static str> {
    match text.strip_prefix("sha256:") {
        Some(digest) => Ok(Addition { command_line: None, digest: Some(digest.parse()?) }),
        None => Ok(Addition::text(text)),
    }
}

fn phases(text: &str) -> Result<Vec<Phase>> {
    if text.trim().eq_ignore_ascii_case("none") {
        return Ok(Vec::new());
    }
    let phase = |word: &str| {
        let known = Phase::ALL.into_iter().find(|phase| phase.word().eq_ignore_ascii_case(word.trim()));
        known.with_context(|| {
            format!("--phases takes none or some of {}, not {word:?}", Phase::ALL.map(Phase::word).join(", "))
        })
    };
    text.split([',', ':']).map(phase).collect()
}

/// The Secure Boot state in a folder like efivarfs. What shim left there is not read: another image may bring another.
pub fn read_efivars(directory: &Path) -> Result<Machine> {
    let secure_boot = match variable(directory, efi::GLOBAL, "SecureBoot")?.as_deref() {
        Some([state @ (0 | 1)]) => *state == 1,
        Some(_) => bail!("SecureBoot in {} is not 4 attribute bytes and then 0 or 1", directory.display()),
        None => bail!("{} has no {}", directory.display(), efi::file_name(efi::GLOBAL, "SecureBoot")),
    };
    let lists = |namespace, name| variable(directory, namespace, name).map(Option::unwrap_or_default);
    let variables = Variables {
        pk: lists(efi::GLOBAL, "PK")?,
        kek: lists(efi::GLOBAL, "KEK")?,
        db: lists(efi::DATABASE, "db")?,
        dbx: lists(efi::DATABASE, "dbx")?,
    };
    Ok(Machine { secure_boot, variables: Some(variables), ..Machine::default() })
}

/// The content of a variable, if it exists.
pub fn variable(directory: &Path, namespace: Guid, name: &str) -> Result<Option<Vec<u8>>> {
    let expected = efi::file_name(namespace, name);
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        if entry.file_name().eq_ignore_ascii_case(&expected) {
            let bytes = read(&entry.path(), efi::MAX_LIST_BYTES)?;
            let content = bytes.get(ATTRIBUTES..).with_context(|| format!("{expected} lacks its 4 attribute bytes"))?;
            return Ok(Some(content.to_vec()));
        }
    }
    Ok(None)
}

/// Reads a file of at most `limit` bytes.
pub fn read(path: &Path, limit: usize) -> Result<Vec<u8>> {
    bounded::read(fs::File::open(path)?, limit)?.with_context(|| format!("{} has over {limit} bytes", path.display()))
}

//! `pcr-store platform`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use handover_runtime::output;

use super::machine::{self, MachineArgs};
use crate::{
    api::BootPlatform,
    boot::{
        efi, eventlog,
        machine::{Machine, tidy_sbat_level},
        pe::Binary,
        shim::{self, BuiltIn},
    },
};

const EFIVARS: &str = "/sys/firmware/efi/efivars";
const EVENT_LOG: &str = "/sys/kernel/security/tpm0/binary_bios_measurements";
const MAX_SHIM_BYTES: usize = 16 << 20;

#[derive(Debug, clap::Args)]
pub struct PlatformArgs {
    /// The name of the BootPlatform.
    #[arg(default_value = "default")]
    name: String,
    /// An event log, which shows failed boot options and additions to a UKI. Without --efivars it also supplies the
    /// firmware variables, but no enrolled keys or SBAT level. With neither option, both are read from this machine.
    #[arg(long, value_name = "FILE")]
    event_log: Option<PathBuf>,
    /// The shim that the machine booted, to tell its built-in keys from enrolled ones.
    #[arg(long, value_name = "FILE")]
    shim: Option<PathBuf>,
    /// The output format.
    #[arg(short, long, value_enum, ignore_case = true, default_value = "yaml")]
    output: Format,
    #[command(flatten)]
    machine: MachineArgs,
}

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
enum Format {
    Yaml,
    Json,
}

pub fn print(args: &PlatformArgs) -> Result<()> {
    let (efivars, log) = match (args.machine.efivars.as_deref(), args.event_log.as_deref()) {
        (None, None) => (Some(Path::new(EFIVARS)), Some(Path::new(EVENT_LOG))),
        given => given,
    };
    let mut found = Machine::default();
    if let Some(path) = log {
        let advice = "run this as root on a node, or pass --efivars or --event-log";
        found = eventlog::machine(&eventlog::parse(&machine::read(path, eventlog::MAX_LOG_BYTES).context(advice)?)?)?;
    }
    if let Some(directory) = efivars {
        let Machine { failed_boot_options, uki_additions, .. } = found;
        found = Machine { failed_boot_options, uki_additions, ..machine::read_efivars(directory)? };
        add_shim_state(&mut found, directory, args)?;
    }
    let platform = BootPlatform::new(&args.name, (&args.machine.amend(found)?).into());
    Ok(output::print(&match args.output {
        Format::Yaml => serde_saphyr::to_string(&platform)?,
        Format::Json => serde_json::to_string_pretty(&platform)? + "\n",
    })?)
}

/// Reads the copies that shim leaves of its variables, which begin with what is built into it.
fn add_shim_state(found: &mut Machine, directory: &Path, args: &PlatformArgs) -> Result<()> {
    let copy = |name| machine::variable(directory, efi::SHIM, name);
    for (name, what) in [
        ("MokSBStateRT", "shim's validation is turned off"),
        ("MokIgnoreDB", "shim is set to ignore db"),
        ("MokPolicyRT", "a MokPolicy is set"),
        ("MokListRT1", "MokList is too large for one variable"),
    ] {
        ensure!(copy(name)?.is_none(), "{what} on this machine, which is not modelled");
    }
    let untrusted = copy("MokListRT")?.is_some() && copy("MokListTrustedRT")?.is_none();
    ensure!(!untrusted, "MokListTrustedRT is not set on this machine, which is not modelled");
    found.sbat_level =
        copy("SbatLevelRT")?.filter(|_| found.secure_boot).map(|text| tidy_sbat_level(&String::from_utf8_lossy(&text)));

    let Some(path) = &args.shim else {
        // A single entry can only be shim's own.
        if args.machine.mok_list.is_none()
            && efi::entries("MokListRT", &copy("MokListRT")?.unwrap_or_default())?.len() > 1
        {
            bail!(
                "MokListRT has several entries: pass --shim with the machine's shimx64.efi, to tell which are enrolled"
            );
        }
        if args.machine.mok_list_x.is_none() && copy("MokListXRT")?.is_some() {
            eprintln!("note: no revocation is taken to be enrolled in MokListX; --shim checks that");
        }
        return Ok(());
    };
    let binary = Binary::parse(&machine::read(path, MAX_SHIM_BYTES)?)
        .context("--shim")?
        .context("--shim is not an x86-64 EFI application")?;
    let BuiltIn { allowed, denied, .. } = BuiltIn::of(&binary)?;
    for (name, built_in, enrolled) in
        [("MokListRT", allowed, &mut found.mok_list), ("MokListXRT", denied, &mut found.mok_list_x)]
    {
        let Some(whole) = copy(name)?.filter(|whole| *whole != shim::mirror(&built_in, &[])) else { continue };
        let rest = whole.strip_prefix(built_in.as_slice());
        *enrolled = rest.with_context(|| format!("{name} was not written by {}", path.display()))?.to_vec();
    }
    Ok(())
}

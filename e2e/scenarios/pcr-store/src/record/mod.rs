//! `record-boot`: boots a chain under QEMU, keeps what its TPM saw, and holds the prediction against it.

mod machine;

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use fs_err as fs;
use handover_lab::workspace::{self, Profile};
use object::{
    pe::ImageNtHeaders64,
    read::pe::{ImageNtHeaders, ImageOptionalHeader, PeFile},
};
use pcr_store::boot::{efi, event::PCRS, eventlog, machine::Variables};
use serde_json::{Value, json};

const COMMAND_LINE: &str = "console=ttyS0 quiet panic=-1";

/// Boots a chain under QEMU, OVMF and swtpm, and compares the TPM's values with the prediction.
///
/// Needs qemu-system-x86_64, swtpm, mtools and a static busybox; for a UKI, objcopy; to sign, sbsign.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Where to keep the recording: the image's files, the event log, the PCRs and the firmware's variables.
    out: PathBuf,
    /// A kernel with the TPM driver built in.
    #[arg(long, value_name = "FILE")]
    kernel: PathBuf,
    /// Start with this shim.
    #[arg(long, value_name = "FILE")]
    shim: Option<PathBuf>,
    /// Boot the kernel through this GRUB.
    #[arg(long, value_name = "FILE", requires = "shim", conflicts_with = "stub", required_unless_present = "stub")]
    grub: Option<PathBuf>,
    /// The folder under EFI/ in which that GRUB looks for grub.cfg.
    #[arg(long, value_name = "NAME", default_value = "debian")]
    vendor: String,
    /// Have GRUB use `linuxefi`. Before 2.12, `linux` leaves no event log when Secure Boot is off.
    #[arg(long)]
    linuxefi: bool,
    /// Make a UKI of the kernel with this systemd-stub.
    #[arg(long, value_name = "FILE")]
    stub: Option<PathBuf>,
    /// Add a section to the UKI.
    #[arg(long, value_name = "NAME=FILE", requires = "stub")]
    section: Vec<String>,
    /// Start the UKI from this systemd-boot.
    #[arg(long, value_name = "FILE", requires = "stub")]
    systemd_boot: Option<PathBuf>,
    /// Sign the UKI and systemd-boot with this key and certificate.
    #[arg(long, value_names = ["KEY", "CERT"], num_args = 2)]
    sign: Vec<PathBuf>,
    /// The firmware's variable store, which decides whether Secure Boot is on. virt-fw-vars edits one.
    #[arg(long, value_name = "FILE", default_value = "/usr/share/OVMF/OVMF_VARS_4M.ms.fd")]
    vars: PathBuf,
    /// The MokList that the variable store holds, for the prediction.
    #[arg(long, value_name = "FILE")]
    mok_list: Option<PathBuf>,
    /// The SbatLevel that the variable store holds, for the prediction.
    #[arg(long, value_name = "FILE")]
    sbat_level: Option<PathBuf>,
    /// Put this many empty CD drives first in the boot order.
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = clap::value_parser!(u8).range(..=5))]
    failed_boot_options: u8,
    /// The firmware.
    #[arg(long, value_name = "FILE", default_value = "/usr/share/OVMF/OVMF_CODE_4M.secboot.fd")]
    firmware: PathBuf,
    /// A static busybox.
    #[arg(long, value_name = "FILE", default_value = "/bin/busybox")]
    busybox: PathBuf,
    /// Do not boot: compare the recording that is in the folder already.
    #[arg(long)]
    compare_only: bool,
}

/// Records the boot that `args` describe, and fails unless the prediction matches it.
pub async fn run(args: &Args) -> Result<()> {
    if !args.compare_only {
        ensure!(!args.out.join("rootfs").exists(), "{} holds a recording already", args.out.display());
        let work = tempfile::tempdir()?;
        machine::initramfs(&args.busybox, work.path())?;
        install(args, work.path())?;
        let reading = machine::boot(args, work.path())?;
        fs::write(args.out.join("eventlog.bin"), reading.event_log)?;
        let pcrs: serde_json::Map<_, _> = reading.pcrs.into_iter().map(|(id, value)| (id, json!(value))).collect();
        fs::write(args.out.join("pcrs.json"), format!("{:#}\n", json!({"sha256": pcrs})))?;
    }
    compare(args).await
}

async fn compare(args: &Args) -> Result<()> {
    let log = fs::read(args.out.join("eventlog.bin"))?;
    let machine = eventlog::machine(&eventlog::parse(&log)?)?;
    let Variables { pk, kek, db, dbx } = machine.variables.unwrap_or_default();
    for (namespace, name, content) in [
        (efi::GLOBAL, "SecureBoot", vec![machine.secure_boot.into()]),
        (efi::GLOBAL, "PK", pk),
        (efi::GLOBAL, "KEK", kek),
        (efi::DATABASE, "db", db),
        (efi::DATABASE, "dbx", dbx),
    ] {
        write(
            &args.out.join("efivars").join(efi::file_name(namespace, name)),
            &[&[6, 0, 0, 0], &content[..]].concat(),
        )?;
    }

    let chain = match (args.grub.is_some(), args.shim.is_some(), args.systemd_boot.is_some()) {
        (true, ..) => "shim-grub",
        (_, true, true) => "shim-systemd-boot",
        (_, true, false) => "shim-uki",
        (_, false, true) => "systemd-boot",
        (_, false, false) => "uki",
    };
    let mut explain = Command::new(workspace::binary("pcr-store", Profile::Debug).await?);
    explain.arg("explain").arg(format!("dir:{}", args.out.join("rootfs").display()));
    explain.arg("--event-log").arg(args.out.join("eventlog.bin")).arg("--efivars").arg(args.out.join("efivars"));
    explain.args(["-o", "json", "--chain", chain, "--failed-boot-options", &args.failed_boot_options.to_string()]);
    for (option, file) in [("--mok-list", &args.mok_list), ("--sbat-level", &args.sbat_level)] {
        explain.args(file.iter().flat_map(|file| [Path::new(option), file]));
    }
    let report: Value = serde_json::from_str(&handover_lab::output(explain, "").await?)?;
    let tpm: Value = serde_json::from_slice(&fs::read(args.out.join("pcrs.json"))?)?;
    for id in PCRS {
        let pcr =
            report["pcrs"].as_array().into_iter().flatten().find(|pcr| pcr["id"] == id).context("a PCR is missing")?;
        let stored = &tpm["sha256"][id.to_string()];
        ensure!(pcr["predicted"] == *stored, "PCR {id} is {stored} in the TPM, but {} was predicted", pcr["predicted"]);
    }
    println!("{chain}: the prediction matches the TPM in PCRs 4, 7, 11 and 14");
    Ok(())
}

/// Puts each binary on the ESP, and where a bootable container image has it.
fn install(args: &Args, work: &Path) -> Result<()> {
    let place = |file: &Path, on_esp: &str, in_image: &str| {
        let content = fs::read(file)?;
        write(&work.join("esp").join(on_esp), &content)?;
        write(&args.out.join("rootfs").join(in_image), &content)
    };
    let loaders = format!("usr/lib/bootupd/updates/EFI/{}", args.vendor);
    let mut next = "EFI/BOOT/BOOTX64.EFI";
    if let Some(shim) = &args.shim {
        place(shim, next, &format!("{loaders}/shimx64.efi"))?;
        next = "EFI/BOOT/grubx64.efi";
    }
    if let Some(grub) = &args.grub {
        place(grub, next, &format!("{loaders}/grubx64.efi"))?;
        place(&args.kernel, "vmlinuz", "usr/lib/modules/recorded/vmlinuz")?;
        fs::copy(work.join("initrd.img"), work.join("esp/initrd.img"))?;
        let efi = if args.linuxefi { "efi" } else { "" };
        let script = format!("linux{efi} /vmlinuz {COMMAND_LINE}\ninitrd{efi} /initrd.img\nboot\n");
        write(&work.join(format!("esp/EFI/{}/grub.cfg", args.vendor)), script.as_bytes())?;
    }
    if let Some(manager) = &args.systemd_boot {
        let copy = work.join("systemd-boot.efi");
        fs::copy(manager, &copy)?;
        place(&sign(args, copy)?, next, "usr/lib/systemd/boot/efi/systemd-bootx64.efi")?;
        next = "EFI/Linux/recorded.efi";
    }
    if let Some(stub) = &args.stub {
        place(&sign(args, uki(args, stub, work)?)?, next, "boot/EFI/Linux/recorded.efi")?;
    }
    Ok(())
}

fn uki(args: &Args, stub: &Path, work: &Path) -> Result<PathBuf> {
    let text = |name: &str, content: &str| fs::write(work.join(name), content).map(|()| work.join(name));
    let mut sections = vec![
        (".osrel", text("osrel", "ID=recorded\nVERSION_ID=1\n")?),
        (".cmdline", text("cmdline", COMMAND_LINE)?),
        (".uname", text("uname", "recorded")?),
    ];
    for extra in &args.section {
        let (name, file) = extra.split_once('=').context("write --section NAME=FILE")?;
        sections.push((name, file.into()));
    }
    sections.extend([(".initrd", work.join("initrd.img")), (".linux", args.kernel.clone())]);

    let bytes = fs::read(stub)?;
    let header = PeFile::<ImageNtHeaders64>::parse(&*bytes)?.nt_headers().optional_header();
    let mut address = header.image_base() + u64::from(header.size_of_image());
    let mut objcopy = Command::new("objcopy");
    for (name, file) in sections {
        address = address.next_multiple_of(0x1000);
        objcopy.arg("--add-section").arg(format!("{name}={}", file.display()));
        objcopy.arg("--change-section-vma").arg(format!("{name}={address:#x}"));
        address += fs::metadata(file)?.len();
    }
    tool(objcopy.arg(stub).arg(work.join("uki.efi")))?;
    Ok(work.join("uki.efi"))
}

fn sign(args: &Args, file: PathBuf) -> Result<PathBuf> {
    let [key, cert] = args.sign.as_slice() else { return Ok(file) };
    tool(Command::new("sbsign").arg("--key").arg(key).arg("--cert").arg(cert).arg(&file))?;
    Ok(file.with_added_extension("signed"))
}

fn write(path: &Path, content: &[u8]) -> Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    Ok(fs::write(path, content)?)
}

fn tool(command: &mut Command) -> Result<()> {
    let name = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("cannot run {name}"))?;
    ensure!(output.status.success(), "{name} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

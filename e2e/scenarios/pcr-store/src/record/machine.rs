//! One boot of QEMU with OVMF and a software TPM.

use std::{
    path::Path,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use fs_err as fs;

use super::{Args, tool};

/// Without KVM, on a loaded machine, a boot can take minutes.
const BOOT_DEADLINE: Duration = Duration::from_secs(600);

/// The guest's only process. It prints the event log and the PCRs between marks, and turns the machine off.
const INIT: &str = r#"#!/busybox sh
/busybox --install -s /
export PATH=/
mkdir /sys
mount -t sysfs sysfs /sys
mount -t securityfs securityfs /sys/kernel/security
echo "@@log"
cat /sys/kernel/security/tpm0/binary_bios_measurements | base64
for pcr in 4 7 11 14; do echo "@@pcr $pcr $(cat /sys/class/tpm/tpm0/pcr-sha256/$pcr)"; done
poweroff -f
"#;

/// What the guest read from its TPM.
pub struct Reading {
    pub event_log: Vec<u8>,
    pub pcrs: Vec<(String, String)>,
}

/// Writes `initrd.img` into `work`.
pub fn initramfs(busybox: &Path, work: &Path) -> Result<()> {
    let root = work.join("initramfs");
    fs::create_dir(&root)?;
    fs::copy(busybox, root.join("busybox"))?;
    fs::write(root.join("init"), INIT)?;
    let pack = "chmod +x init && printf 'busybox\\ninit\\n' | ./busybox cpio -o -H newc > ../initrd.img";
    tool(Command::new("sh").args(["-c", pack]).current_dir(&root))
}

/// Boots from the files in `work/esp`.
pub fn boot(args: &Args, work: &Path) -> Result<Reading> {
    let pack = "truncate -s 96M esp.img && mformat -i esp.img -F :: && mcopy -s -i esp.img esp/* ::";
    tool(Command::new("sh").args(["-c", pack]).current_dir(work))?;
    fs::copy(&args.firmware, work.join("code.fd"))?;
    fs::copy(&args.vars, work.join("vars.fd"))?;
    fs::create_dir(work.join("tpm"))?;

    let _tpm = start(work, "swtpm socket --tpm2 --tpmstate dir=tpm --ctrl type=unixio,path=tpm.sock --terminate")?;
    wait("swtpm to listen", || Ok(work.join("tpm.sock").exists()))?;
    let mut line = "qemu-system-x86_64 -machine q35,smm=on -accel tcg -m 512 -nodefaults -nic none -display none \
        -no-reboot -serial file:serial.log -global driver=cfi.pflash01,property=secure,value=on \
        -drive if=pflash,format=raw,readonly=on,file=code.fd -drive if=pflash,format=raw,file=vars.fd \
        -chardev socket,id=c,path=tpm.sock -tpmdev emulator,id=t,chardev=c -device tpm-tis,tpmdev=t \
        -drive if=none,id=d,format=raw,file=esp.img -device ide-hd,drive=d,bus=ide.0,bootindex=9"
        .to_owned();
    for drive in 1..=args.failed_boot_options {
        line += &format!(" -device ide-cd,bus=ide.{drive},bootindex={drive}");
    }
    let mut qemu = start(work, &line)?;
    let console = || String::from_utf8_lossy(&fs::read(work.join("serial.log")).unwrap_or_default()).into_owned();
    // A machine that refuses a binary waits at a prompt for ever.
    let refused =
        |text: &str| ["Access Denied", "Security Violation", "Press any key"].iter().any(|m| text.contains(m));
    let ended = wait("the machine to turn off", || Ok(qemu.0.try_wait()?.is_some() || refused(&console())));
    fs::write(args.out.join("serial.log"), console())?;
    ended.and_then(|()| read_console(&console())).with_context(|| format!("see {}/serial.log", args.out.display()))
}

fn read_console(console: &str) -> Result<Reading> {
    let Some((_, rest)) = console.split_once("@@log") else { bail!("the machine did not boot") };
    let mut parts = rest.split("@@pcr ");
    let encoded: String = parts.next().unwrap_or_default().split_whitespace().collect();
    let event_log = STANDARD.decode(encoded).context("the guest found no event log: try --linuxefi")?;
    let pcrs: Vec<_> = parts
        .filter_map(|part| part.lines().next()?.trim().split_once(' '))
        .map(|(id, value)| (id.to_owned(), value.to_ascii_lowercase()))
        .collect();
    ensure!(pcrs.len() == 4, "the guest did not print its PCRs");
    Ok(Reading { event_log, pcrs })
}

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn start(work: &Path, line: &str) -> Result<Running> {
    let mut words = line.split_whitespace();
    let program = words.next().unwrap_or_default();
    let child = Command::new(program).args(words).current_dir(work).stdin(Stdio::null()).spawn();
    child.map(Running).with_context(|| format!("cannot run {program}"))
}

fn wait(what: &str, mut done: impl FnMut() -> Result<bool>) -> Result<()> {
    let started = Instant::now();
    while !done()? {
        ensure!(started.elapsed() < BOOT_DEADLINE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(100));
    }
    Ok(())
}

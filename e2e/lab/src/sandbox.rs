//! A scratch folder and the processes that run in it, all gone when their owner is.

use std::{
    env,
    ffi::OsStr,
    net::{Ipv4Addr, TcpListener},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::{
        LazyLock, Mutex,
        atomic::{AtomicBool, AtomicU16, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use fs_err as fs;
use handover_runtime::lock;
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::AsyncWriteExt;

use crate::until;

/// Kills the process group and removes the folder when its stdin closes, which happens however this process ends,
/// SIGKILL included.
const WATCHDOG: &str =
    r#"read -r _; kill -s KILL -- "-$1"; [ -n "$LAB_KEEP" ] || rm -rf "$2" || { sleep 1; rm -rf "$2"; }"#;

/// A scratch folder and a process group. Set `LAB_KEEP` to keep the folder, with every log.
pub struct Sandbox {
    dir: PathBuf,
    /// The leader of the process group. It keeps the group's id from being reused while the watchdog may still signal
    /// it.
    anchor: Child,
    watchdog: Child,
}

impl Sandbox {
    /// Makes an empty sandbox.
    pub fn new() -> Result<Self> {
        let dir = tempfile::Builder::new().prefix("handover-lab-").tempdir()?.keep();
        let quiet = |command: &mut Command| {
            // Each in a group of its own, where the terminal's Ctrl-C does not reach it.
            command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()
        };
        let anchor = quiet(&mut Command::new("cat")).context("cannot run cat")?;
        let watchdog = quiet(Command::new("sh").args(["-c", WATCHDOG, "sh", &anchor.id().to_string()]).arg(&dir));
        Ok(Self { dir, anchor, watchdog: watchdog.context("cannot run sh")? })
    }

    /// The scratch folder.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Writes a file into the folder and returns its path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.dir.join(name);
        fs::create_dir_all(path.parent().unwrap_or(&self.dir))?;
        fs::write(&path, content)?;
        Ok(path)
    }

    /// A command that runs in the sandbox's group, without the caller's proxy or cluster.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.process_group(self.anchor.id().cast_signed()).stdin(Stdio::null());
        for (name, _) in env::vars_os() {
            let upper = name.to_string_lossy().to_ascii_uppercase();
            if upper.ends_with("_PROXY") || ["KUBE", "HANDOVER_", "HELM_"].iter().any(|own| upper.starts_with(own)) {
                command.env_remove(name);
            }
        }
        command.env("KUBECONFIG", self.dir.join("no-kubeconfig"));
        command
    }

    /// Starts a [`Sandbox::command`] in the background, appending its output to `NAME.log`.
    pub fn start(&self, name: &str, command: &mut Command) -> Result<Process> {
        let log = self.dir.join(format!("{name}.log"));
        let file = fs::OpenOptions::new().create(true).append(true).open(&log)?.into_file();
        let child = command.stdout(file.try_clone()?).stderr(file).spawn();
        let child = child.with_context(|| format!("cannot start {}", command.get_program().display()))?;
        Ok(Process { name: name.to_owned(), log, child: Mutex::new(child), was_killed: AtomicBool::new(false) })
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        // Waiting closes the child's input first.
        let _ = self.watchdog.wait();
        let _ = self.anchor.wait();
    }
}

/// Runs a command to its end with `input`, and returns what it printed. A failure quotes both of its streams.
pub async fn output(command: Command, input: &str) -> Result<String> {
    let program = Path::new(command.get_program()).file_name().unwrap_or_default().display().to_string();
    let mut command = tokio::process::Command::from(command);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn().with_context(|| format!("cannot run {program}"))?;
    let mut stdin = child.stdin.take().context("no pipe to the child")?;
    // A program that fails without reading its input is reported by its exit status.
    let feed = async move { _ = stdin.write_all(input.as_bytes()).await };
    let ((), output) = tokio::join!(feed, child.wait_with_output());
    let output = output?;
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    ensure!(output.status.success(), "{program} ended with {}: {stdout}{stderr}", output.status);
    Ok(stdout.into_owned())
}

/// A background process. Dropping it kills it.
pub struct Process {
    name: String,
    log: PathBuf,
    child: Mutex<Child>,
    was_killed: AtomicBool,
}

/// What a process has used so far.
#[derive(Debug, Clone, Copy)]
pub struct Usage {
    /// Resident memory now, in MiB.
    pub resident_mib: f64,
    /// The most resident memory at any time, in MiB.
    pub peak_mib: f64,
    /// Processor time, in all its threads.
    pub cpu: Duration,
}

impl Process {
    /// Its process id.
    pub fn pid(&self) -> u32 {
        lock(&self.child).id()
    }

    /// All that it, and earlier processes of its name, have printed.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// The last lines of [`Process::log`].
    pub fn tail(&self) -> String {
        let log = self.log();
        let lines: Vec<&str> = log.lines().collect();
        format!("--- {} ---\n{}", self.name, lines[lines.len().saturating_sub(30)..].join("\n"))
    }

    /// How it ended, if it has.
    pub fn exit_status(&self) -> Option<ExitStatus> {
        lock(&self.child).try_wait().ok().flatten()
    }

    /// Sends a signal, unless it has ended.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        let mut child = lock(&self.child);
        if child.try_wait()?.is_none() {
            kill_process(Pid::from_child(&child), signal)?;
        }
        Ok(())
    }

    /// Kills it at once, as a crash would.
    pub fn kill(&self) {
        self.was_killed.store(true, Ordering::Relaxed);
        let mut child = lock(&self.child);
        // Both fail only if it is gone already.
        let _ = child.kill();
        let _ = child.wait();
    }

    /// Whether [`Self::kill`] was called.
    pub fn was_killed(&self) -> bool {
        self.was_killed.load(Ordering::Relaxed)
    }

    /// Waits for it to end.
    pub async fn ended(&self) -> Result<ExitStatus> {
        until(&format!("{} to end", self.name), async || self.exit_status().context("it still runs")).await
    }

    /// Sends SIGTERM and waits for it to end.
    pub async fn terminate(&self) -> Result<ExitStatus> {
        self.signal(Signal::TERM)?;
        self.ended().await
    }

    /// Waits until `check` succeeds. Fails at once, with the log, if the process ends first.
    pub async fn ready(&self, mut check: impl AsyncFnMut() -> Result<()>) -> Result<()> {
        let what = format!("{} to be ready", self.name);
        let ended = until(&what, async || match self.exit_status() {
            Some(status) => Ok(Some(status)),
            None => check().await.map(|()| None),
        });
        match ended.await.with_context(|| self.tail())? {
            Some(status) => bail!("{} ended with {status}\n{}", self.name, self.tail()),
            None => Ok(()),
        }
    }

    /// Its memory and processor time. Linux only.
    pub fn usage(&self) -> Result<Usage> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid()))?;
        let mib = |field: &str| -> Option<f64> {
            let kib = status.lines().find_map(|line| line.strip_prefix(field))?.split_whitespace().next()?;
            Some(kib.parse::<f64>().ok()? / 1024.0)
        };
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.pid()))?;
        let fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
        let ticks: f64 = fields.skip(11).take(2).filter_map(|ticks| ticks.parse::<f64>().ok()).sum();
        Ok(Usage {
            resident_mib: mib("VmRSS:").context("no VmRSS")?,
            peak_mib: mib("VmHWM:").context("no VmHWM")?,
            cpu: Duration::from_secs_f64(ticks / rustix::param::clock_ticks_per_second() as f64),
        })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// A loopback port for a child to bind. It lies below the range that the kernel hands to outgoing connections, so
/// none of those takes it in the meantime.
pub fn free_port() -> Result<u16> {
    const FIRST: u16 = 12_000;
    const COUNT: u16 = 20_000;
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| AtomicU16::new(fastrand::u16(..COUNT)));
    (0..COUNT)
        .map(|_| FIRST + NEXT.fetch_add(1, Ordering::Relaxed) % COUNT)
        .find(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, *port)).is_ok())
        .context("no loopback port is free")
}

//! A limit on a process's memory, for scenarios with huge input.

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::Process;

/// The limit in bytes, on the heap and the stacks together.
pub const LIMIT: u64 = 256 << 20;

/// From now on, the process dies when it allocates beyond [`LIMIT`].
pub fn apply(process: &Process) -> Result<()> {
    let pid = Pid::from_raw(process.pid().cast_signed()).context("the process has no id")?;
    let status = fs_err::read_to_string(format!("/proc/{}/status", process.pid()))?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmData:")?.split_whitespace().next());
    let mapped = kib.context("the process has ended")?.parse::<u64>()? << 10;
    ensure!(mapped < LIMIT, "it has mapped {mapped} bytes already, which is not below the limit");
    prlimit(Some(pid), Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    prlimit(Some(pid), Resource::Data, Rlimit { current: Some(LIMIT), maximum: Some(LIMIT) })?;
    Ok(())
}

/// Runs `test` with `process` under the limit, and fails as soon as the process dies.
pub async fn survives<T>(process: &Process, test: impl Future<Output = Result<T>>) -> Result<T> {
    apply(process)?;
    let death = async { while process.ended().await.is_err() {} };
    let result = tokio::select! {
        result = test => result,
        () = death => Err(anyhow::anyhow!("it died")),
    };
    ensure!(process.exit_status().is_none(), "it died under the memory limit\n{}", process.tail());
    result
}

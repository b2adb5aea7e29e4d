//! For scenarios of huge input: a cap on a process's memory, and a server whose answers never end.

use std::{convert::Infallible, net::SocketAddr};

use anyhow::{Context, Result, ensure};
use axum::{
    Router,
    body::{Body, Bytes},
};
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use crate::Process;

/// The heap and the stacks of a capped process together.
pub const MEMORY_CAP: u64 = 256 << 20;

/// From now on, the process dies when it allocates beyond [`MEMORY_CAP`].
pub fn cap(process: &Process) -> Result<()> {
    let pid = Pid::from_raw(process.pid().cast_signed()).context("the process has no id")?;
    let status = fs_err::read_to_string(format!("/proc/{}/status", process.pid()))?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmData:")?.split_whitespace().next());
    let mapped = kib.context("the process has ended")?.parse::<u64>()? << 10;
    ensure!(mapped < MEMORY_CAP, "it has mapped {mapped} bytes already, which the cap would not limit");
    prlimit(Some(pid), Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    prlimit(Some(pid), Resource::Data, Rlimit { current: Some(MEMORY_CAP), maximum: Some(MEMORY_CAP) })?;
    Ok(())
}

/// Runs `trial`, and fails as soon as the capped `process` dies of it.
pub async fn survives<T>(process: &Process, trial: impl Future<Output = Result<T>>) -> Result<T> {
    cap(process)?;
    let death = async { while process.ended().await.is_err() {} };
    let result = tokio::select! {
        result = trial => result,
        () = death => Err(anyhow::anyhow!("it died")),
    };
    ensure!(process.exit_status().is_none(), "it died under the memory cap\n{}", process.tail());
    result
}

/// A body of blanks that never ends.
pub fn endless() -> Body {
    Body::from_stream(futures::stream::repeat(Ok::<_, Infallible>(Bytes::from(vec![b' '; 64 << 10]))))
}

/// Serves on loopback, until the returned task is dropped. `routes` is given the address.
pub async fn serve(routes: impl FnOnce(SocketAddr) -> Router) -> Result<(SocketAddr, AbortOnDropHandle<()>)> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    let server = axum::serve(listener, routes(address));
    Ok((address, AbortOnDropHandle::new(tokio::spawn(async { _ = server.await }))))
}

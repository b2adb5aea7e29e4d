//! A network namespace with loopback alone, for a plugin that listens on every address. Its one way out leads to the
//! vault double's proxy, through a Unix socket.

use std::{
    env,
    net::SocketAddr,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::ExitCode,
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use handover_lab::{Process, harness, workspace::Profile};
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream, UnixListener, UnixStream},
};
use tokio_util::task::AbortOnDropHandle;

use crate::vault::TestVault;

/// Makes the test's own program the relay inside the namespace. Its value is `ADDRESS SOCKET`.
const RELAY: &str = "KMS_HSM_TEST_RELAY";
const LISTENING: &str = "the relay listens";
/// All that a program in the namespace inherits, so that it finds no other identity than that of its `azure.json`.
const INHERITED: [&str; 2] = ["HTTPS_PROXY", "SSL_CERT_FILE"];

/// Serves as the relay, if this process was started as one.
pub fn relay() -> Option<ExitCode> {
    let route = env::var(RELAY).ok()?;
    Some(harness::main(async {
        let (address, socket) = route.split_once(' ').context("the route has no socket")?;
        let listener = TcpListener::bind(address).await?;
        println!("{LISTENING}");
        loop {
            let (mut inner, mut outer) = (listener.accept().await?.0, UnixStream::connect(socket).await?);
            inner.set_nodelay(true)?;
            tokio::spawn(async move { copy_bidirectional(&mut inner, &mut outer).await });
        }
    }))
}

pub(crate) struct NetworkNamespace {
    vault: Arc<TestVault>,
    /// The namespace lasts as long as this process does.
    relay: Process,
    is_root: bool,
    _bridge: AbortOnDropHandle<Result<()>>,
}

impl NetworkNamespace {
    pub(crate) async fn new(vault: &Arc<TestVault>) -> Result<Self> {
        let proxy: SocketAddr = vault.azure()?.proxy_url().trim_start_matches("http://").parse()?;
        let socket: PathBuf = vault.sandbox.dir().join("proxy.sock");
        let bridge = AbortOnDropHandle::new(tokio::spawn(bridge(UnixListener::bind(&socket)?, proxy)));
        let is_root = fs_err::metadata(&socket)?.uid() == 0;
        let mut command = vault.sandbox.command("unshare");
        command.args((!is_root).then_some("--map-root-user"));
        command.args(["--net", "sh", "-c", r#"ip link set lo up && exec "$0""#]).arg(env::current_exe()?);
        // The proxy has the same address on both sides.
        let relay = vault.sandbox.start("relay", command.env(RELAY, format!("{proxy} {}", socket.display())))?;
        let listens = async || {
            ensure!(relay.log().contains(LISTENING), "it does not listen yet");
            Ok(())
        };
        relay.ready(listens).await?;
        Ok(Self { vault: vault.clone(), relay, is_root, _bridge: bridge })
    }

    /// Starts `program` inside.
    pub(crate) async fn start(&self, name: &str, program: &Path, arguments: &[String]) -> Result<Process> {
        let outside = self.vault.command(Profile::Debug).await?;
        let inherited = outside.get_envs().filter(|(name, _)| INHERITED.iter().any(|known| known == name));
        let mut command = self.vault.sandbox.command("nsenter");
        command.env_clear().envs(inherited.filter_map(|(name, value)| Some((name, value?))));
        command.envs(env::var_os("PATH").map(|path| ("PATH", path)));
        command.args(["--target", &self.relay.pid().to_string(), "--net"]);
        command.args(["--user", "--preserve-credentials"].into_iter().filter(|_| !self.is_root));
        self.vault.sandbox.start(name, command.arg(program).args(arguments))
    }
}

async fn bridge(listener: UnixListener, proxy: SocketAddr) -> Result<()> {
    loop {
        let (mut inner, mut outer) = (listener.accept().await?.0, TcpStream::connect(proxy).await?);
        outer.set_nodelay(true)?;
        tokio::spawn(async move { copy_bidirectional(&mut inner, &mut outer).await });
    }
}

//! A single etcd member.

use std::path::PathBuf;

use anyhow::Result;
use tokio::net::TcpStream;

use crate::{Process, Sandbox, free_port, programs};

/// An etcd, which keeps its address and data across restarts.
pub struct Etcd {
    /// The port of its client URL.
    pub port: u16,
    /// Its peer URL.
    pub peer_url: String,
    /// Its data folder.
    pub data_dir: PathBuf,
    /// The running server.
    pub process: Process,
}

impl Etcd {
    /// Starts an empty one.
    pub async fn start(sandbox: &Sandbox) -> Result<Self> {
        let peer_url = format!("http://127.0.0.1:{}", free_port()?);
        Self::start_at(sandbox, free_port()?, peer_url, sandbox.dir().join("etcd")).await
    }

    /// Starts one at a given address, on whatever `data_dir` holds.
    pub async fn start_at(sandbox: &Sandbox, port: u16, peer_url: String, data_dir: PathBuf) -> Result<Self> {
        let url = format!("http://127.0.0.1:{port}");
        let mut command = sandbox.command(programs::path("etcd").await?);
        command.arg("--data-dir").arg(&data_dir).args([
            "--unsafe-no-fsync",
            "--quota-backend-bytes=8000000000",
            &format!("--listen-client-urls={url}"),
            &format!("--advertise-client-urls={url}"),
            &format!("--listen-peer-urls={peer_url}"),
            &format!("--initial-advertise-peer-urls={peer_url}"),
            &format!("--initial-cluster=default={peer_url}"),
        ]);
        let process = sandbox.start("etcd", &mut command)?;
        process.ready(async || Ok(TcpStream::connect(("127.0.0.1", port)).await.map(drop)?)).await?;
        Ok(Self { port, peer_url, data_dir, process })
    }

    /// Its client URL.
    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }
}

//! A double of Trustee's Key Broker Service, as v0.20.0 and v0.21.0 were seen to behave, faults included.
//!
//! It starts from the same configuration file, keeps the same files, checks TPM quotes, and runs policies in the Rego
//! engine that Trustee uses. It takes no other kind of evidence, and does not sign its verdicts.

pub mod admin;
mod api;
pub mod config;
mod evidence;
pub mod policy;
pub mod storage;

use std::{net::SocketAddr, sync::Arc};

use anyhow::Result;
use axum::Router;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
    task::{JoinHandle, JoinSet},
};
use tokio_rustls::TlsAcceptor;

use self::api::Server;
pub use self::{
    config::{Config, Version},
    storage::{Kind, Storage},
};

/// A running server. Dropping it stops it.
pub struct Double {
    /// Where it listens.
    pub address: SocketAddr,
    server: Arc<Server>,
    task: JoinHandle<()>,
}

impl Double {
    /// Starts one.
    pub async fn start(config: Config) -> Result<Self> {
        let listener = TcpListener::bind(config.address).await?;
        let (address, tls) = (listener.local_addr()?, config.tls.clone().map(TlsAcceptor::from));
        config.storage.open()?;
        let server = Arc::new(Server::new(config));
        let router = Router::new().fallback(api::handle).with_state(server.clone());
        let accept = async move {
            // No connection outlives the server.
            let mut connections = JoinSet::new();
            while let Ok((socket, _)) = listener.accept().await {
                let (tls, router) = (tls.clone(), router.clone());
                while connections.try_join_next().is_some() {}
                connections.spawn(async move {
                    socket.set_nodelay(true).ok()?;
                    match tls {
                        Some(tls) => serve(tls.accept(socket).await.ok()?, router).await,
                        None => serve(socket, router).await,
                    }
                });
            }
        };
        Ok(Self { address, server, task: tokio::spawn(accept) })
    }

    /// How many reference values it was asked for.
    pub fn reads(&self) -> usize {
        self.server.reads()
    }
}

async fn serve(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, router: Router) -> Option<()> {
    let (builder, service) = (auto::Builder::new(TokioExecutor::new()), TowerToHyperService::new(router));
    builder.serve_connection(TokioIo::new(stream), service).await.ok()
}

impl Drop for Double {
    fn drop(&mut self) {
        self.task.abort();
    }
}

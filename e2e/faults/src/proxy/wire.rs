//! Connections. Each of a controller's gets one of its own to the server, as kms-hsm's survey relies on that.

use std::{net::SocketAddr, sync::Arc};

use anyhow::{Context, Result};
use axum::body::{Body, Bytes, to_bytes};
use handover_lab::pki::Authority;
use http::{Request, Response};
use hyper::{
    body::Incoming,
    client::conn::http1::{SendRequest, handshake},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    sync::{Mutex, oneshot},
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::{Proxy, relay::Outcome};

/// Far above the largest image layer or list of any scenario.
pub const BODY_LIMIT: usize = 64 << 20;

/// The way of one controller to one server.
pub struct Gate {
    pub server: SocketAddr,
    /// Only the apiserver speaks it.
    pub tls: Option<Tls>,
    pub caller: usize,
}

pub struct Tls {
    acceptor: TlsAcceptor,
    connector: TlsConnector,
}

impl Tls {
    /// Shows a certificate of the cluster's authority, and trusts no other.
    pub fn under(authority: &Authority) -> Result<Self> {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(authority.certificate().as_bytes())?)?;
        let client = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        let client = client.with_root_certificates(roots).with_no_client_auth();
        Ok(Self { acceptor: authority.acceptor()?, connector: Arc::new(client).into() })
    }
}

/// The server's side of one connection.
pub struct Line {
    pub gate: Arc<Gate>,
    sender: Mutex<Option<SendRequest<Body>>>,
}

impl Line {
    pub async fn send(&self, request: Request<Bytes>) -> Result<Response<Body>> {
        let mut kept = self.sender.lock().await;
        let is_open = match kept.as_mut() {
            Some(sender) => sender.ready().await.is_ok(),
            None => false,
        };
        if !is_open {
            *kept = Some(self.connect().await?);
        }
        let sender = kept.as_mut().context("no connection")?;
        Ok(sender.send_request(request.map(Body::from)).await?.map(Body::new))
    }

    async fn connect(&self) -> Result<SendRequest<Body>> {
        let socket = TcpStream::connect(self.gate.server).await?;
        socket.set_nodelay(true)?;
        match &self.gate.tls {
            Some(tls) => speak(tls.connector.connect(self.gate.server.ip().into(), socket).await?).await,
            None => speak(socket).await,
        }
    }
}

async fn speak(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) -> Result<SendRequest<Body>> {
    let (sender, connection) = handshake(TokioIo::new(stream)).await?;
    // It ends with the sender and the last reply.
    tokio::spawn(connection);
    Ok(sender)
}

pub async fn listen(proxy: Proxy, listener: TcpListener, gate: Arc<Gate>) {
    while let Ok((socket, _)) = listener.accept().await {
        let line = Arc::new(Line { gate: gate.clone(), sender: Mutex::default() });
        proxy.spawn(accept(proxy.clone(), socket, line));
    }
}

async fn accept(proxy: Proxy, socket: TcpStream, line: Arc<Line>) -> Result<()> {
    socket.set_nodelay(true)?;
    match &line.gate.tls {
        Some(tls) => serve(proxy, tls.acceptor.accept(socket).await?, line.clone()).await,
        None => serve(proxy, socket, line).await,
    }
}

async fn serve(proxy: Proxy, stream: impl AsyncRead + AsyncWrite + Unpin, line: Arc<Line>) -> Result<()> {
    let service = service_fn(|request| answer(proxy.clone(), line.clone(), request));
    Ok(http1::Builder::new().serve_connection(TokioIo::new(stream), service).await?)
}

/// An error breaks the connection.
async fn answer(proxy: Proxy, line: Arc<Line>, request: Request<Incoming>) -> Result<Response<Body>> {
    let (head, body) = request.into_parts();
    let request = Request::from_parts(head, to_bytes(Body::new(body), BODY_LIMIT).await?);
    let (done, outcome) = oneshot::channel();
    // A request that has left goes on when its sender dies.
    let relay = proxy.clone();
    proxy.spawn(async move { done.send(relay.relay(&line, request).await).is_ok() });
    match outcome.await?? {
        Outcome::Reply(response) => Ok(response),
        // This future is dropped when the controller gives up, and with it the token.
        Outcome::Silence(_unfinished) => std::future::pending().await,
    }
}

//! The proxy's connections. Each one from a controller gets its own to the server, because kms-hsm relies on a
//! connection staying with one apiserver.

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

use super::{Proxy, relay::Answer};

/// Far above the largest image layer or list of any scenario.
pub const BODY_LIMIT: usize = 64 << 20;

/// The server behind one listener, and the number of the controller that calls it.
pub struct Target {
    pub server: SocketAddr,
    /// Only the apiserver uses TLS.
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

/// The connection to the server that belongs to one connection from a controller.
pub struct Connection {
    pub target: Arc<Target>,
    sender: Mutex<Option<SendRequest<Body>>>,
}

impl Connection {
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
        let socket = TcpStream::connect(self.target.server).await?;
        socket.set_nodelay(true)?;
        match &self.target.tls {
            Some(tls) => start_http(tls.connector.connect(self.target.server.ip().into(), socket).await?).await,
            None => start_http(socket).await,
        }
    }
}

async fn start_http(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) -> Result<SendRequest<Body>> {
    let (sender, connection) = handshake(TokioIo::new(stream)).await?;
    // The task ends once the sender is dropped and the last reply is read.
    tokio::spawn(connection);
    Ok(sender)
}

pub async fn listen(proxy: Proxy, listener: TcpListener, target: Arc<Target>) {
    while let Ok((socket, _)) = listener.accept().await {
        let connection = Arc::new(Connection { target: target.clone(), sender: Mutex::default() });
        proxy.spawn(accept(proxy.clone(), socket, connection));
    }
}

async fn accept(proxy: Proxy, socket: TcpStream, connection: Arc<Connection>) -> Result<()> {
    socket.set_nodelay(true)?;
    match &connection.target.tls {
        Some(tls) => serve(proxy, tls.acceptor.accept(socket).await?, connection.clone()).await,
        None => serve(proxy, socket, connection).await,
    }
}

async fn serve(proxy: Proxy, stream: impl AsyncRead + AsyncWrite + Unpin, connection: Arc<Connection>) -> Result<()> {
    let service = service_fn(|request| handle(proxy.clone(), connection.clone(), request));
    Ok(http1::Builder::new().serve_connection(TokioIo::new(stream), service).await?)
}

/// An error breaks the connection.
async fn handle(proxy: Proxy, connection: Arc<Connection>, request: Request<Incoming>) -> Result<Response<Body>> {
    let (head, body) = request.into_parts();
    let request = Request::from_parts(head, to_bytes(Body::new(body), BODY_LIMIT).await?);
    let (done, answer) = oneshot::channel();
    // In a task of its own, so that the request still reaches the server if the controller is killed.
    let relay = proxy.clone();
    proxy.spawn(async move { done.send(relay.relay(&connection, request).await).is_ok() });
    match answer.await?? {
        Answer::Reply(response) => Ok(response),
        // This future is dropped when the controller gives up, and with it the token.
        Answer::Hang(_unfinished) => std::future::pending().await,
    }
}

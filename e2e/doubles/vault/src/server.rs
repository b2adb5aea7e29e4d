//! The network side: a CONNECT proxy that ends each tunnel itself, and the managed identity endpoint.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use anyhow::{Context, Result};
use axum::body::{Body, to_bytes};
use handover_lab::{http_stub, pki::Authority};
use handover_runtime::lock;
use http::{HeaderMap, Response};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};
use tokio_rustls::TlsAcceptor;

use crate::{CLOUDS, State, vault::Address};

const BODY_LIMIT: usize = 1 << 20;

type Shared = Arc<Mutex<State>>;

/// A request, read whole.
pub(crate) struct Request {
    pub method: String,
    pub path: String,
    pub query: BTreeMap<String, String>,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl Request {
    pub(crate) fn header(&self, name: &str) -> &str {
        self.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
    }
}

/// An answer. A body of `null` is sent as none.
pub(crate) struct Reply {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Value,
}

impl Reply {
    pub(crate) fn new(status: u16, body: Value) -> Self {
        Self { status, headers: Vec::new(), body }
    }
}

/// Decodes a query or a form.
pub(crate) fn fields(text: &str) -> BTreeMap<String, String> {
    let url = reqwest::Url::parse(&format!("form:?{text}"));
    url.map(|url| url.query_pairs().into_owned().collect()).unwrap_or_default()
}

pub(crate) fn tls(authority: &Authority) -> Result<TlsAcceptor> {
    let names = CLOUDS.map(|cloud| {
        [format!("*.vault.{}", cloud.domain), format!("*.managedhsm.{}", cloud.domain), cloud.authority.to_owned()]
    });
    let identity = authority.issue(&names.iter().flatten().map(String::as_str).collect::<Vec<_>>())?;
    let chain = vec![CertificateDer::from_pem_slice(identity.certificate.as_bytes())?];
    let key = PrivateKeyDer::from_pem_slice(identity.key.as_bytes())?;
    let config = rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    Ok(Arc::new(config.with_safe_default_protocol_versions()?.with_no_client_auth().with_single_cert(chain, key)?)
        .into())
}

pub(crate) async fn proxy(listener: TcpListener, tls: TlsAcceptor, state: Shared) {
    while let Ok((stream, _)) = listener.accept().await {
        tokio::spawn(tunnel(stream, tls.clone(), state.clone()));
    }
}

pub(crate) async fn identity(listener: TcpListener, state: Shared) {
    while let Ok((stream, _)) = listener.accept().await {
        tokio::spawn(serve(stream, None, state.clone()));
    }
}

/// The proxy of the existing plugins' proxy mode: plain HTTP, and a header that says where a request should go.
pub(crate) async fn relay(listener: TcpListener, state: Shared) {
    while let Ok((stream, _)) = listener.accept().await {
        let state = state.clone();
        let service = service_fn(move |request| forward(request, state.clone()));
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}

async fn forward(mut request: http::Request<Incoming>, state: Shared) -> Result<Response<Body>> {
    let uri = request.uri().to_string();
    let host = match request.headers().get("x-azure-proxy-target").context("no target")?.to_str()? {
        "AzureActiveDirectory" => CLOUDS[0].authority,
        "KeyVault" => {
            let (host, rest) = uri.trim_start_matches('/').split_once('/').context("no vault in the path")?;
            *request.uri_mut() = format!("/{rest}").parse()?;
            host
        }
        other => anyhow::bail!("{other} is no target"),
    };
    respond(request, Some(&host.to_ascii_lowercase()), &state).await
}

async fn tunnel(stream: TcpStream, tls: TlsAcceptor, state: Shared) -> Result<()> {
    stream.set_nodelay(true)?;
    let mut stream = BufReader::new(stream);
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") && stream.read_line(&mut head).await? > 0 {}
    let host = head.split(' ').nth(1).context("no request line")?.trim_end_matches(":443").to_ascii_lowercase();
    let known = {
        let mut state = lock(&state);
        state.tunnels.push(host.clone());
        state.vaults.contains_key(&host) || CLOUDS.iter().any(|cloud| cloud.authority == host)
    };
    if !known {
        return Ok(stream.write_all(b"HTTP/1.1 502 No such host\r\ncontent-length: 0\r\n\r\n").await?);
    }
    stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    serve(tls.accept(stream).await?, Some(host), state).await
}

/// With no `host`, this is the managed identity endpoint.
async fn serve(stream: impl AsyncRead + AsyncWrite + Unpin, host: Option<String>, state: Shared) -> Result<()> {
    let mut connection = http1::Builder::new();
    // Managed HSM sends no Date header.
    connection.auto_date_header(!host.as_deref().and_then(Address::parse).is_some_and(|address| address.is_hsm));
    let service = service_fn(|request| respond(request, host.as_deref(), &state));
    Ok(connection.serve_connection(TokioIo::new(stream), service).await?)
}

async fn respond(request: http::Request<Incoming>, host: Option<&str>, state: &Shared) -> Result<Response<Body>> {
    let (head, body) = request.into_parts();
    let request = Request {
        method: head.method.to_string(),
        path: head.uri.path().to_owned(),
        query: fields(head.uri.query().unwrap_or_default()),
        headers: head.headers,
        body: to_bytes(Body::new(body), BODY_LIMIT).await?.to_vec(),
    };
    if host.is_some() && lock(state).flooding.as_deref() == host {
        return Ok(Response::new(http_stub::endless()));
    }
    let reply = match host.map(|host| (host, Address::parse(host))) {
        None => lock(state).directory.managed(&request),
        Some((authority, None)) => lock(state).directory.answer(authority, &request),
        Some((_, Some(address))) => call_vault(&address, &request, state).await?,
    };
    let mut response = Response::builder().status(reply.status);
    for (name, value) in reply.headers {
        response = response.header(name, value);
    }
    if reply.body.is_null() {
        return Ok(response.body(Body::empty())?);
    }
    Ok(response.header("content-type", "application/json; charset=utf-8").body(reply.body.to_string().into())?)
}

async fn call_vault(address: &Address<'_>, request: &Request, state: &Shared) -> Result<Reply> {
    let vault = lock(state).vaults.get(address.host).map(|vault| (vault.held.subscribe(), vault.delay));
    let (mut gate, delay) = vault.context("no such vault")?;
    gate.wait_for(|held| !held).await?;
    if !delay.is_zero() {
        tokio::time::sleep(delay).await;
    }
    let State { directory, vaults, .. } = &mut *lock(state);
    let signed_in = directory.accepts(request.header("authorization"), address);
    Ok(vaults.get_mut(address.host).context("no such vault")?.answer(address, request, signed_in))
}

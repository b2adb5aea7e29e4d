//! An image registry on loopback.
//!
//! The images are kept by a real registry if there is one: `REGISTRY_BIN`, or `docker-registry` on the path. Otherwise
//! they are kept in memory. Either way, pulls pass a proxy that counts them, asks for tokens and injects faults.

use std::{
    collections::HashMap,
    convert::Infallible,
    env,
    net::SocketAddr,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result};
use axum::{
    Router,
    body::{Body, Bytes},
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use base64::{Engine, engine::general_purpose::STANDARD};
use handover_common::hash::sha256_hex;
use handover_runtime::lock;
use http::{HeaderMap, StatusCode, header};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::AbortOnDropHandle;

use crate::{Process, Sandbox, free_port, pki::Identity};

/// Every token begins with this, by which a leaked one is found.
pub(crate) const TOKEN_MARK: &str = "registry-token-";

/// What goes wrong with a pull.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// Every request is answered 503.
    Outage,
    /// One bit of each layer is flipped.
    CorruptLayers,
    /// Each manifest gains a space.
    CorruptManifests,
    /// Each layer ends half way.
    ShortLayers,
    /// Each layer comes at 20 KiB/s.
    SlowLayers,
    /// Every request is answered 429, with a wait of a second.
    RateLimit,
    /// Every request for a token is answered 503.
    TokenOutage,
}

/// A registry. Dropping it stops it.
pub struct Registry {
    /// The address of the proxy, which speaks plain HTTP.
    pub address: SocketAddr,
    proxy: Arc<Proxy>,
    _task: AbortOnDropHandle<()>,
    _process: Option<Process>,
}

struct Proxy {
    real: Option<SocketAddr>,
    http: reqwest::Client,
    state: Mutex<Settings>,
}

#[derive(Default)]
struct Settings {
    /// Without a real registry: the type and content at each path.
    stored: HashMap<String, (String, Bytes)>,
    fault: Option<Fault>,
    /// The header of the one login, and where tokens are handed out.
    login: Option<(String, String)>,
    /// How many more requests each token is good for.
    tokens: HashMap<String, u32>,
    pulled: Vec<String>,
    rejected_logins: usize,
}

impl Registry {
    /// Starts an empty one.
    pub async fn start(sandbox: &Sandbox) -> Result<Self> {
        let http = reqwest::Client::builder().no_proxy().build()?;
        let (mut real, mut process) = (None, None);
        if let Some(program) = program() {
            let address = SocketAddr::from(([127, 0, 0, 1], free_port()?));
            let name = format!("registry-{}", address.port());
            let storage = json!({"filesystem": {"rootdirectory": sandbox.dir().join(&name)}});
            let config =
                json!({"version": "0.1", "log": {"level": "error"}, "storage": storage, "http": {"addr": address}});
            let config = sandbox.write(&format!("{name}.yaml"), config.to_string())?;
            let started = sandbox.start(&name, sandbox.command(program).arg("serve").arg(config))?;
            started.ready(async || Ok(http.get(format!("http://{address}/v2/")).send().await.map(drop)?)).await?;
            (real, process) = (Some(address), Some(started));
        }
        let proxy = Arc::new(Proxy { real, http, state: Mutex::default() });
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let (address, router) = (listener.local_addr()?, Router::new().fallback(handle).with_state(proxy.clone()));
        let task = AbortOnDropHandle::new(tokio::spawn(async move { _ = axum::serve(listener, router).await }));
        Ok(Self { address, proxy, _task: task, _process: process })
    }

    /// The address of the real registry itself, if there is one.
    pub fn real(&self) -> Option<SocketAddr> {
        self.proxy.real
    }

    /// Stores a blob, and returns its digest.
    pub async fn push_blob(&self, repository: &str, content: Vec<u8>) -> Result<String> {
        // This hash is fast in debug builds too, and benchmarks push gigabytes.
        let digest = format!("sha256:{}", hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, &content)));
        let Some(real) = self.proxy.real else {
            let entry = ("application/octet-stream".to_owned(), content.into());
            lock(&self.proxy.state).stored.insert(format!("/v2/{repository}/blobs/{digest}"), entry);
            return Ok(digest);
        };
        let begun = self.proxy.http.post(format!("http://{real}/v2/{repository}/blobs/uploads/")).send().await?;
        let location = begun.headers().get(header::LOCATION).context("the registry takes no upload")?.to_str()?;
        self.proxy.http.put(format!("{location}&digest={digest}")).body(content).send().await?.error_for_status()?;
        Ok(digest)
    }

    /// Stores a manifest or an index under a tag, and returns its digest.
    pub async fn push_manifest(&self, repository: &str, tag: &str, manifest: &Value) -> Result<String> {
        let (text, type_) = (manifest.to_string(), manifest["mediaType"].as_str().context("it has no mediaType")?);
        let digest = format!("sha256:{}", sha256_hex(&text));
        if let Some(real) = self.proxy.real {
            let put = self.proxy.http.put(format!("http://{real}/v2/{repository}/manifests/{tag}"));
            put.header(header::CONTENT_TYPE, type_).body(text).send().await?.error_for_status()?;
        } else {
            let entry =
                |name: &str| (format!("/v2/{repository}/manifests/{name}"), (type_.to_owned(), text.clone().into()));
            lock(&self.proxy.state).stored.extend([entry(tag), entry(&digest)]);
        }
        Ok(digest)
    }

    /// From now on, pulls need a token from `public_url`, which only this login gets. A token lasts three requests.
    pub fn require_login(&self, user: &str, password: &str, public_url: &str) {
        let header = format!("Basic {}", STANDARD.encode(format!("{user}:{password}")));
        lock(&self.proxy.state).login = Some((header, format!("{public_url}/token")));
    }

    /// Sets or lifts the fault.
    pub fn inject(&self, fault: Option<Fault>) {
        lock(&self.proxy.state).fault = fault;
    }

    /// How often a token was asked for with a wrong login.
    pub fn rejected_logins(&self) -> usize {
        lock(&self.proxy.state).rejected_logins
    }

    /// The digests of the blobs that were pulled, in order and with repeats.
    pub fn pulled(&self) -> Vec<String> {
        lock(&self.proxy.state).pulled.clone()
    }
}

fn program() -> Option<PathBuf> {
    let on_path =
        || env::split_paths(&env::var_os("PATH")?).map(|dir| dir.join("docker-registry")).find(|file| file.is_file());
    env::var_os("REGISTRY_BIN").filter(|name| !name.is_empty()).map(PathBuf::from).or_else(on_path)
}

async fn handle(State(proxy): State<Arc<Proxy>>, request: Request) -> Response {
    let (path, headers) = (request.uri().path().to_owned(), request.headers().clone());
    let (fault, stored) = {
        let mut state = lock(&proxy.state);
        if let Some(answer) = state.intercept(&path, &headers) {
            return answer;
        }
        state.pulled.extend(path.split_once("/blobs/").map(|(_, digest)| digest.to_owned()));
        (state.fault, state.stored.get(&path).cloned())
    };
    let found = match proxy.real {
        Some(real) => proxy.fetch(real, &path, &headers).await,
        None => stored.ok_or(if path == "/v2/" { StatusCode::OK } else { StatusCode::NOT_FOUND }),
    };
    let (type_, mut content) = match found {
        Ok(found) => found,
        Err(status) => return status.into_response(),
    };
    match (fault, path.contains("/blobs/")) {
        (Some(Fault::CorruptLayers), true) => {
            // In gzip this is the time stamp, so the layer still reads well.
            content = content.iter().enumerate().map(|(index, byte)| byte ^ u8::from(index == 4)).collect();
        }
        (Some(Fault::ShortLayers), true) => content.truncate(content.len() / 2),
        (Some(Fault::SlowLayers), true) => return ([(header::CONTENT_TYPE, type_)], slowly(content)).into_response(),
        (Some(Fault::CorruptManifests), false) => content = [&content[..], b" "].concat().into(),
        _ => {}
    }
    ([(header::CONTENT_TYPE, type_)], Body::from(content)).into_response()
}

fn slowly(content: Bytes) -> Body {
    Body::from_stream(futures::stream::unfold(content, async |mut rest| {
        tokio::time::sleep(Duration::from_millis(250)).await;
        let chunk = rest.split_to(rest.len().min(5 << 10));
        (!chunk.is_empty()).then_some((Ok::<_, Infallible>(chunk), rest))
    }))
}

impl Settings {
    /// The response to a request that the proxy answers itself: an injected fault, a token or a challenge.
    fn intercept(&mut self, path: &str, headers: &HeaderMap) -> Option<Response> {
        match (self.fault, path) {
            (Some(Fault::Outage), _) | (Some(Fault::TokenOutage), "/token") => {
                return Some(StatusCode::SERVICE_UNAVAILABLE.into_response());
            }
            (Some(Fault::RateLimit), _) => {
                return Some((StatusCode::TOO_MANY_REQUESTS, [(header::RETRY_AFTER, "1")]).into_response());
            }
            _ => {}
        }
        let (login, realm) = self.login.as_ref()?;
        let given = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()).unwrap_or_default();
        if path == "/token" && given == login {
            let token = format!("{TOKEN_MARK}{:x}", fastrand::u64(..));
            self.tokens.insert(format!("Bearer {token}"), 3);
            return Some(json!({"token": token}).to_string().into_response());
        }
        self.rejected_logins += usize::from(path == "/token" && !given.is_empty());
        if let Some(left @ 1..) = self.tokens.get_mut(given) {
            *left -= 1;
            return None;
        }
        let challenge = format!("Bearer realm=\"{realm}\",service=\"lab\"");
        Some((StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, challenge)]).into_response())
    }
}

impl Proxy {
    async fn fetch(&self, real: SocketAddr, path: &str, headers: &HeaderMap) -> Result<(String, Bytes), StatusCode> {
        let mut request = self.http.get(format!("http://{real}{path}"));
        for accepted in headers.get_all(header::ACCEPT) {
            request = request.header(header::ACCEPT, accepted);
        }
        let failed = |error: reqwest::Error| error.status().unwrap_or(StatusCode::BAD_GATEWAY);
        let response = request.send().await.and_then(reqwest::Response::error_for_status).map_err(failed)?;
        let type_ = response.headers().get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
        Ok((type_.unwrap_or_default().to_owned(), response.bytes().await.map_err(failed)?))
    }
}

/// Serves a plain server over TLS, at the returned address, until the returned task is dropped.
pub async fn behind_tls(server: SocketAddr, identity: &Identity) -> Result<(SocketAddr, AbortOnDropHandle<()>)> {
    let builder = rustls::ServerConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
    let config = builder.with_safe_default_protocol_versions()?.with_no_client_auth().with_single_cert(
        vec![CertificateDer::from_pem_slice(identity.certificate.as_bytes())?],
        PrivateKeyDer::from_pem_slice(identity.key.as_bytes())?,
    )?;
    let (acceptor, listener) =
        (tokio_rustls::TlsAcceptor::from(Arc::new(config)), TcpListener::bind("127.0.0.1:0").await?);
    let address = listener.local_addr()?;
    let serve = async move {
        while let Ok((socket, _)) = listener.accept().await {
            let accepted = acceptor.accept(socket);
            tokio::spawn(async move {
                tokio::io::copy_bidirectional(&mut accepted.await?, &mut TcpStream::connect(server).await?).await
            });
        }
    };
    Ok((address, AbortOnDropHandle::new(tokio::spawn(serve))))
}

//! Stands between the controller and Keystone on loopback, to lose a reply or forge an error.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use anyhow::Result;
use axum::{
    Router,
    body::Bytes,
    extract::State,
    response::{IntoResponse, Response},
};
use handover_runtime::lock;
use http::{HeaderMap, Method, StatusCode, Uri};
use serde_json::json;
use tokio::{net::TcpListener, sync::Notify};
use tokio_util::task::AbortOnDropHandle;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Fault {
    #[default]
    None,
    /// Lets this many calls through. Keystone carries the next one out, and its reply never comes.
    HangAfter(usize),
    /// The next call waits for [`Gateway::resume`].
    Pause,
    /// Keystone carries out the next creation, and the caller gets a proxy's error.
    LoseCreation,
    /// Every creation fails with a message that quotes the token and the request.
    QuoteRequest,
    /// Every login by application credential is refused.
    RefuseCredentials,
    /// Every call gets a web server's page, as from a wrong address.
    NotFound,
    /// Every call gets a load balancer's page, as when Keystone is down behind it.
    Unavailable,
    /// Every call gets a 429 that asks for a wait of this many seconds.
    Busy(u64),
    /// Each 401 of Keystone's is replaced by a web server's page.
    ErrorPage,
    /// No call is ever answered.
    Silence,
}

#[derive(Default)]
struct Shared {
    fault: Fault,
    /// The tokens and secrets that were quoted.
    quoted: Vec<String>,
    resumed: Arc<Notify>,
    /// The method of each call that has arrived.
    calls: Vec<Method>,
    /// How many logins by password Keystone has refused.
    refused_passwords: usize,
}

pub struct Gateway {
    pub address: SocketAddr,
    shared: Arc<Mutex<Shared>>,
    _task: AbortOnDropHandle<std::io::Result<()>>,
}

impl Gateway {
    pub async fn start(upstream: SocketAddr) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let (address, shared) = (listener.local_addr()?, Arc::<Mutex<Shared>>::default());
        let state = (reqwest::Client::builder().no_proxy().build()?, upstream, shared.clone());
        let serve = axum::serve(listener, Router::new().fallback(relay).with_state(state));
        Ok(Self { address, shared, _task: AbortOnDropHandle::new(tokio::spawn(serve.into_future())) })
    }

    pub fn inject(&self, fault: Fault) {
        lock(&self.shared).fault = fault;
    }

    /// Whether a fault that strikes once has done so.
    pub fn has_struck(&self) -> bool {
        lock(&self.shared).fault == Fault::None
    }

    pub fn resume(&self) {
        lock(&self.shared).resumed.notify_one();
    }

    pub fn calls(&self) -> Vec<Method> {
        lock(&self.shared).calls.clone()
    }

    pub fn refused_passwords(&self) -> usize {
        lock(&self.shared).refused_passwords
    }

    pub fn quoted(&self) -> Vec<String> {
        lock(&self.shared).quoted.clone()
    }
}

async fn relay(
    State((http, upstream, shared)): State<(reqwest::Client, SocketAddr, Arc<Mutex<Shared>>)>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let creates = method == Method::POST && uri.path().ends_with("/application_credentials");
    let text = String::from_utf8_lossy(&body).into_owned();
    let error = |status, message: &str| (status, json!({"error": {"message": message}}).to_string()).into_response();
    lock(&shared).calls.push(method.clone());
    let fault = lock(&shared).fault;
    match fault {
        Fault::Silence => return std::future::pending().await,
        Fault::Unavailable => return (StatusCode::SERVICE_UNAVAILABLE, "No server is available").into_response(),
        Fault::Busy(seconds) => {
            return (StatusCode::TOO_MANY_REQUESTS, [("retry-after", seconds.to_string())]).into_response();
        }
        Fault::Pause => {
            lock(&shared).fault = Fault::None;
            let resumed = lock(&shared).resumed.clone();
            resumed.notified().await;
        }
        Fault::NotFound => return (StatusCode::NOT_FOUND, "<h1>Not here</h1>").into_response(),
        Fault::RefuseCredentials if !creates && text.contains("application_credential") => {
            return error(StatusCode::UNAUTHORIZED, "The request you have made requires authentication.");
        }
        Fault::QuoteRequest if creates => {
            let token = headers.get("x-auth-token").and_then(|value| value.to_str().ok()).unwrap_or_default();
            let secret = text.split("\"secret\":\"").nth(1).and_then(|rest| rest.split('"').next()).unwrap_or_default();
            lock(&shared).quoted.extend([token.to_owned(), secret.to_owned()]);
            return error(StatusCode::BAD_REQUEST, &format!("Could not use token {token} for {text}"));
        }
        _ => {}
    }
    let reply = async {
        let reply = http.request(method, format!("http://{upstream}{uri}")).headers(headers).body(body).send().await?;
        reqwest::Result::Ok((reply.status(), reply.headers().clone(), reply.bytes().await?).into_response())
    };
    let reply = reply.await.unwrap_or_else(|_| StatusCode::BAD_GATEWAY.into_response());
    lock(&shared).refused_passwords += usize::from(reply.status() == 401 && text.contains("\"password\""));
    match fault {
        Fault::HangAfter(0) => {
            lock(&shared).fault = Fault::None;
            return std::future::pending().await;
        }
        Fault::HangAfter(left) => lock(&shared).fault = Fault::HangAfter(left - 1),
        Fault::ErrorPage if reply.status() == 401 => return (reply.status(), "<h1>Sorry</h1>").into_response(),
        Fault::LoseCreation if creates => {
            lock(&shared).fault = Fault::None;
            return StatusCode::GATEWAY_TIMEOUT.into_response();
        }
        _ => {}
    }
    reply
}

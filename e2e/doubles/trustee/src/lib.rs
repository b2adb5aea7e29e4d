//! A double of the admin API of Trustee's Key Broker Service, as v0.20.0 was recorded to behave, faults included.
//!
//! It takes no evidence and checks no quote. [`Storage::attest`] runs the installed policy, in the Rego engine that
//! Trustee uses, on claims that the test supplies.

pub mod admin;
pub mod policy;

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use anyhow::{Context, Result};
use axum::{
    Router,
    body::Body,
    extract::{Request, State},
    http::{HeaderValue, Method, StatusCode, header},
    response::Response,
};
use base64::{
    Engine,
    engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD},
};
use handover_common::lock;
use serde_json::{Map, Value, json};
use tokio::{net::TcpListener, task::JoinHandle};

const BODY_LIMIT: usize = 2 << 20;
const JSON: Option<&str> = Some("application/json");

/// Trustee's `storage_type`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A restart loses everything.
    Memory,
    /// Everything is kept.
    LocalFs,
    /// Everything is kept, and a write to a name that exists is dropped.
    LocalJson,
}

/// What a Trustee stores. Clones share it, as pods share a volume.
#[derive(Debug, Clone)]
pub struct Storage {
    kind: Kind,
    content: Arc<Mutex<Content>>,
}

#[derive(Debug, Default)]
struct Content {
    values: BTreeMap<String, Value>,
    attestation_policy: Option<String>,
    resource_policy: Option<String>,
    resources: BTreeMap<String, Vec<u8>>,
}

impl Storage {
    /// An empty one.
    pub fn new(kind: Kind) -> Self {
        Self { kind, content: Arc::default() }
    }

    /// The claim `executables` that the installed policy gives these claims: 3 passes, and 33 does not.
    pub fn attest(&self, claims: &Value) -> Result<u64> {
        let content = lock(&self.content);
        let rego = content.attestation_policy.as_deref().context("no attestation policy is installed")?;
        policy::executables(rego, &content.values, claims)
    }

    /// The attestation policy and the resource policy.
    pub fn policies(&self) -> [Option<String>; 2] {
        let content = lock(&self.content);
        [content.attestation_policy.clone(), content.resource_policy.clone()]
    }

    /// A resource that an administrator stored.
    pub fn resource(&self, path: &str) -> Option<Vec<u8>> {
        lock(&self.content).resources.get(path).cloned()
    }
}

/// A running server. Dropping it stops it.
pub struct Double {
    /// Where it listens.
    pub address: SocketAddr,
    task: JoinHandle<()>,
}

struct Server {
    storage: Storage,
    admin_key: Vec<u8>,
}

impl Double {
    /// Starts one that obeys the holder of the Ed25519 key whose public half is `admin_key`, in PEM.
    pub async fn start(address: SocketAddr, admin_key: &str, storage: &Storage) -> Result<Self> {
        let listener = TcpListener::bind(address).await?;
        if storage.kind == Kind::Memory {
            *lock(&storage.content) = Content::default();
        }
        let server = Arc::new(Server { storage: storage.clone(), admin_key: admin::public_key(admin_key)? });
        let address = listener.local_addr()?;
        let router = Router::new().fallback(handle).with_state(server);
        Ok(Self { address, task: tokio::spawn(async move { _ = axum::serve(listener, router).await }) })
    }
}

impl Drop for Double {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn handle(State(server): State<Arc<Server>>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let Some(path) = head.uri.path().strip_prefix("/kbs/v0/") else { return reply(StatusCode::NOT_FOUND, None, "") };
    // All of it is read, so that the client gets the answer and not a broken pipe.
    let body = axum::body::to_bytes(body, 32 * BODY_LIMIT).await.ok().filter(|body| body.len() <= BODY_LIMIT);
    let Some(body) = body else {
        return reply(StatusCode::PAYLOAD_TOO_LARGE, Some("text/plain; charset=utf-8"), "payload reached size limit");
    };
    let (plugin, name) = path.split_once('/').unwrap_or((path, ""));
    let known = match plugin {
        "reference-value" => [Method::GET, Method::POST].contains(&head.method),
        "attestation-policy" | "resource-policy" | "resource" => head.method == Method::POST,
        _ => false,
    };
    if !known {
        return error(StatusCode::NOT_FOUND, "PluginNotFound", &format!("Plugin {plugin} not found"));
    }
    let token = head.headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    if token.and_then(|token| admin::verify(token, &server.admin_key)).is_none() {
        let detail = "Admin auth error: Admin Token could not be verified for any admin persona";
        return error(StatusCode::UNAUTHORIZED, "AdminAuth", detail);
    }

    let mut content = lock(&server.storage.content);
    let rvps =
        |detail: &str| error(StatusCode::UNAUTHORIZED, "RvpsError", &format!("RVPS configuration failed: {detail}"));
    match (plugin, head.method == Method::GET) {
        ("reference-value", true) => match content.values.get(name) {
            Some(value) => reply(StatusCode::OK, JSON, &value.to_string()),
            None if name.is_empty() => rvps("Failed to get reference_values: query reference values"),
            None => rvps(&format!("Failed to get reference_values: No reference value found for the given id: {name}")),
        },
        ("reference-value", false) => {
            let Some(values) = payload(&body) else {
                return rvps("Failed to register reference value: register reference value");
            };
            for (name, value) in values {
                if server.storage.kind != Kind::LocalJson || !content.values.contains_key(&name) {
                    content.values.insert(name, value);
                }
            }
            reply(StatusCode::OK, JSON, "")
        }
        ("resource", _) => {
            content.resources.insert(name.to_owned(), body.to_vec());
            reply(StatusCode::OK, None, "")
        }
        _ => {
            let Some(rego) = rego(&body) else { return error(StatusCode::UNAUTHORIZED, "PolicyEngine", "bad policy") };
            let content = &mut *content;
            *if plugin == "resource-policy" { &mut content.resource_policy } else { &mut content.attestation_policy } =
                Some(rego);
            reply(StatusCode::OK, None, "")
        }
    }
}

fn payload(body: &[u8]) -> Option<Map<String, Value>> {
    let message: Value = serde_json::from_slice(body).ok()?;
    let values: Map<String, Value> =
        serde_json::from_slice(&STANDARD.decode(message["payload"].as_str()?).ok()?).ok()?;
    let is_storable = |name: &String| name.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
    let version = message.get("version").map_or(Some("0.1.0"), Value::as_str);
    (version == Some("0.1.0") && message["type"] == "sample" && values.keys().all(is_storable)).then_some(values)
}

fn rego(body: &[u8]) -> Option<String> {
    let message: Value = serde_json::from_slice(body).ok()?;
    String::from_utf8(URL_SAFE_NO_PAD.decode(message["policy"].as_str()?).ok()?).ok()
}

fn error(status: StatusCode, kind: &str, detail: &str) -> Response {
    let type_ = json!(format!("https://github.com/confidential-containers/kbs/errors/{kind}"));
    reply(status, None, &format!(r#"{{"type":{type_},"detail":{}}}"#, json!(detail)))
}

fn reply(status: StatusCode, content_type: Option<&'static str>, body: &str) -> Response {
    let mut response = Response::new(Body::from(body.to_owned()));
    *response.status_mut() = status;
    // No connection may outlive the server.
    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    response.headers_mut().extend(content_type.map(|type_| (header::CONTENT_TYPE, HeaderValue::from_static(type_))));
    response
}

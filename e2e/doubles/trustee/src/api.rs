//! The answers to requests.

use std::{
    collections::BTreeMap,
    future::pending,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result};
use axum::{
    body::Body,
    extract::{Request, State},
    http::{HeaderValue, StatusCode, header, request::Parts},
    response::Response,
};
use base64::{
    Engine,
    engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD},
};
use handover_runtime::lock;
use serde_json::{Map, Value, json};
use tokio::time::{Instant, sleep, sleep_until};

use crate::{
    Config, Kind, Version, admin, evidence, policy,
    storage::{ATTESTATION_POLICY, RESOURCE_POLICY, resource_file},
};

const BODY_LIMIT: usize = 2 << 20;
const JSON: Option<&str> = Some("application/json");
/// How long a read holds Trustee's lock on the values. It is longer than in the real one, so that a meeting is likely.
const READ_TIME: Duration = Duration::from_millis(10);
/// How long v0.20.0 waits for that lock.
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);
const SESSION_LIFE: Duration = Duration::from_secs(300);

pub struct Server {
    config: Config,
    /// Held while a policy runs or a file is written.
    state: Mutex<Memory>,
}

#[derive(Default)]
struct Memory {
    sessions: BTreeMap<String, Session>,
    opened: u64,
    reads: usize,
    reading_until: Option<Instant>,
    is_hung: bool,
}

#[derive(Clone)]
struct Session {
    nonce: String,
    expires: Instant,
    /// The verdict, which stands whatever changes later, and the key to encrypt for.
    attested: Option<(Value, Value)>,
}

pub async fn handle(State(server): State<Arc<Server>>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let decoded = percent_encoding::percent_decode_str(head.uri.path()).decode_utf8_lossy();
    let (config, path) = (&server.config, decoded.strip_prefix("/kbs/v0/"));
    // Another worker goes on answering what needs no reference value.
    if lock(&server.state).is_hung && (config.has_one_worker || path.is_some_and(|path| path != "resource-policy")) {
        return pending().await;
    }
    let Some(path) = path else {
        let is_known =
            head.uri.path() == "/metrics" || (head.uri.path() == "/healthz" && config.version != Version::V0_20);
        return reply(if is_known { StatusCode::OK } else { StatusCode::NOT_FOUND }, None, "");
    };
    // All of it is read, so that the client gets the answer and not a broken pipe.
    let body = axum::body::to_bytes(body, 32 * BODY_LIMIT).await.ok().filter(|body| body.len() <= BODY_LIMIT);
    let Some(body) = body else {
        return reply(StatusCode::PAYLOAD_TOO_LARGE, Some("text/plain; charset=utf-8"), "payload reached size limit");
    };
    let (plugin, name) = path.split_once('/').unwrap_or((path, ""));
    match (head.method.as_str(), plugin) {
        ("POST", "auth") => server.challenge(),
        ("POST", "attest") => server.attest(&head, &body).await.unwrap_or_else(|why| {
            error(StatusCode::UNAUTHORIZED, "AttestationError", &format!("Attestation error: {why:#}"))
        }),
        ("GET", "resource") => server.resource(&head, path, name),
        ("GET" | "POST", "reference-value" | "resource-policy") | ("POST", "attestation-policy" | "resource") => {
            match (server.refuse_admin(&head), head.method.as_str(), plugin) {
                (Some(refusal), ..) => refusal,
                (_, "GET", "reference-value") => server.read(name).await,
                (_, "GET", _) => reply(StatusCode::OK, JSON, r#"["resource-policy"]"#),
                _ => server.write(plugin, name, &body),
            }
        }
        _ => error(StatusCode::NOT_FOUND, "PluginNotFound", &format!("Plugin {plugin} not found")),
    }
}

impl Server {
    pub fn new(config: Config) -> Self {
        Self { config, state: Mutex::default() }
    }

    pub fn reads(&self) -> usize {
        lock(&self.state).reads
    }

    fn refuse_admin(&self, head: &Parts) -> Option<Response> {
        let Config { version, admin_key, issuer, audience, allowed_endpoints, .. } = &self.config;
        let token = head.headers.get(header::AUTHORIZATION).and_then(|it| it.to_str().ok()?.strip_prefix("Bearer "));
        let claims = token.and_then(|token| admin::verify(token, admin_key));
        if *version == Version::V0_20 {
            let detail = "Admin auth error: Admin Token could not be verified for any admin persona";
            let passes = claims.is_some_and(|claims| claims["aud"].is_null());
            return (!passes).then(|| error(StatusCode::UNAUTHORIZED, "AdminAuth", detail));
        }
        let has = |claims: &Value, name: &str, wanted: &Option<String>| wanted.iter().all(|it| claims[name] == **it);
        let is_allowed = allowed_endpoints.iter().all(|allowed| allowed.is_match(&head.uri.to_string()));
        let detail = match claims.filter(|claims| has(claims, "iss", issuer) && has(claims, "aud", audience)) {
            Some(claims) if claims["role"] == "admin" && is_allowed => return None,
            Some(_) => format!("Admin access denied: Role admin not allowed for path {}", head.uri),
            None => "Admin access denied: Cannot verify token with any of the issuers".to_owned(),
        };
        Some(error(StatusCode::UNAUTHORIZED, "AdminAuthAccess", &detail))
    }

    async fn read(&self, name: &str) -> Response {
        let (found, until) = {
            let mut state = lock(&self.state);
            let found = self.config.storage.value(name);
            state.reads += 1;
            // For a name that has no file, Trustee awaits nothing while it holds the lock.
            let until = Instant::now() + if matches!(found, Ok(None)) { Duration::ZERO } else { READ_TIME };
            state.reading_until = state.reading_until.max(Some(until));
            (found, until)
        };
        sleep_until(until).await;
        if lock(&self.state).is_hung {
            return pending().await;
        }
        match found {
            Ok(Some(value)) => reply(StatusCode::OK, JSON, &value.to_string()),
            Ok(None) => {
                rvps(&format!("Failed to get reference_values: No reference value found for the given id: {name}"))
            }
            Err(_) => rvps("Failed to get reference_values: query reference values"),
        }
    }

    fn write(&self, plugin: &str, name: &str, body: &[u8]) -> Response {
        let (_alone, storage) = (lock(&self.state), &self.config.storage);
        let overwrite = storage.kind != Kind::LocalJson || self.config.version != Version::V0_20;
        if plugin == "reference-value" {
            let store =
                |values: Map<_, _>| values.iter().try_for_each(|(it, value)| storage.set_value(it, value, overwrite));
            return match payload(body).map(store) {
                Some(Ok(())) => reply(StatusCode::OK, JSON, ""),
                _ => rvps("Failed to register reference value: register reference value"),
            };
        }
        let (file, content) = match plugin {
            "resource" => (resource_file(name), Some(body.to_vec())),
            "resource-policy" => (RESOURCE_POLICY.to_owned(), rego(body)),
            _ => (ATTESTATION_POLICY.to_owned(), rego(body)),
        };
        match content.map(|content| storage.put(&file, &content, overwrite)) {
            Some(Ok(())) => reply(StatusCode::OK, None, ""),
            _ => error(StatusCode::UNAUTHORIZED, "PolicyEngineError", "cannot store it"),
        }
    }

    fn challenge(&self) -> Response {
        let (mut state, now) = (lock(&self.state), Instant::now());
        state.opened += 1;
        let (id, nonce) = (state.opened.to_string(), STANDARD.encode(format!("{now:?}")));
        state.sessions.retain(|_, session| session.expires > now);
        state
            .sessions
            .insert(id.clone(), Session { nonce: nonce.clone(), expires: now + SESSION_LIFE, attested: None });
        let mut response = reply(StatusCode::OK, JSON, &json!({"nonce": nonce, "extra-params": ""}).to_string());
        let cookie = HeaderValue::try_from(format!("kbs-session-id={id}; Path=/")).ok();
        response.headers_mut().extend(cookie.map(|cookie| (header::SET_COOKIE, cookie)));
        response
    }

    fn session(&self, head: &Parts) -> Option<(String, Session)> {
        let id = head.headers.get(header::COOKIE)?.to_str().ok()?.strip_prefix("kbs-session-id=")?;
        Some((id.to_owned(), lock(&self.state).sessions.get(id)?.clone()))
    }

    async fn attest(&self, head: &Parts, body: &[u8]) -> Result<Response> {
        let ((id, mut session), storage) = (self.session(head).context("session not found")?, &self.config.storage);
        let body: Value = serde_json::from_slice(body)?;
        let claims = evidence::claims(&body, &session.nonce)?;
        let is_reading = lock(&self.state).reading_until.is_some_and(|until| until > Instant::now());
        if is_reading && storage.policy(ATTESTATION_POLICY)?.contains("query_reference_value") {
            if self.config.version == Version::V0_20 {
                sleep(LOCK_TIMEOUT).await;
                anyhow::bail!("Get Reference Value from RVPS timeout");
            }
            lock(&self.state).is_hung = true;
            return pending().await;
        }
        let mut state = lock(&self.state);
        let verdict = storage.verdict(&claims)?;
        let parts = [json!({"alg": "ES256"}), json!({"submods": {"cpu0": verdict}}), json!("unsigned")];
        session.attested = Some((verdict, body["runtime-data"]["tee-pubkey"].clone()));
        state.sessions.insert(id, session);
        let token = parts.map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        Ok(reply(StatusCode::OK, JSON, &json!({"token": token}).to_string()))
    }

    fn resource(&self, head: &Parts, path: &str, name: &str) -> Response {
        let refuse = |kind, detail| error(StatusCode::UNAUTHORIZED, kind, detail);
        let Some((verdict, key)) = self.session(head).and_then(|(_, session)| session.attested) else {
            return refuse("TokenNotFound", "Attestation Token not found");
        };
        if !self.config.believes_verdicts {
            return refuse("TokenVerifierError", "Token Verifier error");
        }
        let (_alone, storage) = (lock(&self.state), &self.config.storage);
        match storage.policy(RESOURCE_POLICY).and_then(|rego| policy::allows(&rego, &verdict, path)) {
            Ok(true) => {}
            Ok(false) => return refuse("PolicyDeny", "Access denied by policy"),
            Err(_) => return refuse("PolicyEngineError", "Policy engine error"),
        }
        match storage.get(&resource_file(name)).ok().flatten().map(|content| evidence::encrypt(&key, content)) {
            Some(Ok(jwe)) => reply(StatusCode::OK, JSON, &jwe.to_string()),
            Some(Err(_)) => refuse("JweError", "JWE failed"),
            None => refuse("PluginInternalError", "Plugin internal error"),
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

fn rego(body: &[u8]) -> Option<Vec<u8>> {
    let message: Value = serde_json::from_slice(body).ok()?;
    URL_SAFE_NO_PAD.decode(message["policy"].as_str()?).ok()
}

fn rvps(detail: &str) -> Response {
    error(StatusCode::UNAUTHORIZED, "RvpsError", &format!("RVPS configuration failed: {detail}"))
}

fn error(status: StatusCode, kind: &str, detail: &str) -> Response {
    let type_ = json!(format!("https://github.com/confidential-containers/kbs/errors/{kind}"));
    reply(status, None, &format!(r#"{{"type":{type_},"detail":{}}}"#, json!(detail)))
}

fn reply(status: StatusCode, content_type: Option<&'static str>, body: &str) -> Response {
    let mut response = Response::new(Body::from(body.to_owned()));
    *response.status_mut() = status;
    response.headers_mut().extend(content_type.map(|type_| (header::CONTENT_TYPE, HeaderValue::from_static(type_))));
    response
}

//! The admin API of Trustee's Key Broker Service, from v0.20.0.

use std::time::Duration;

use aws_lc_rs::signature::Ed25519KeyPair;
use base64::{
    Engine,
    engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD},
};
use handover_common::{bounded, output::causes, process::Shell};
use jiff::Timestamp;
use reqwest::{RequestBuilder, StatusCode, header::CONTENT_TYPE};
use serde_json::{Value, json};

use crate::{
    pem,
    status::{Reason, Verdict},
};

const CONNECT_DEADLINE: Duration = Duration::from_secs(3);
const CALL_DEADLINE: Duration = Duration::from_secs(15);
/// It allows for clocks that differ by a few minutes.
const TOKEN_SECONDS: i64 = 300;
const MAX_ANSWER: usize = 64 << 20;
/// Parsed, an item takes up to a hundred times its bytes. The largest request that may be configured has fewer.
const MAX_ITEMS: usize = 1_000_000;

/// Where a Trustee is, and what lets us in.
#[derive(Clone, PartialEq, Eq)]
pub struct Endpoint {
    /// Its base URL.
    pub url: String,
    /// An Ed25519 private key, in PEM.
    pub admin_key: Vec<u8>,
    /// The only authorities to trust, in PEM.
    pub ca: Option<Vec<u8>>,
}

/// A connection to one Trustee.
pub struct Kbs {
    endpoint: Endpoint,
    key: Ed25519KeyPair,
    http: reqwest::Client,
    replica: Option<Shell>,
}

/// The body that sets `name` to the JSON text `value`.
pub fn write_request(name: &str, value: &str) -> String {
    let payload = STANDARD.encode(format!("{{\"{name}\":{value}}}"));
    format!(r#"{{"version":"0.1.0","type":"sample","payload":"{payload}"}}"#)
}

/// The length of [`write_request`], for a value of `length` bytes.
pub fn request_size(name: &str, length: usize) -> usize {
    r#"{"version":"0.1.0","type":"sample","payload":""}"#.len() + (name.len() + length + 5).div_ceil(3) * 4
}

/// The key pair in a PEM file.
pub fn admin_key(text: &[u8]) -> Option<Ed25519KeyPair> {
    Ed25519KeyPair::from_pkcs8_maybe_unchecked(&pem::block(text, "PRIVATE KEY").ok()?).ok()
}

impl Kbs {
    /// Prepares a connection. Nothing is sent yet.
    pub fn new(endpoint: Endpoint) -> Result<Self, Verdict> {
        let key = admin_key(&endpoint.admin_key)
            .ok_or_else(|| Reason::InvalidSecret.because("private.key is not an Ed25519 private key in PEM"))?;
        let build = || {
            let mut builder = (reqwest::Client::builder())
                .connect_timeout(CONNECT_DEADLINE)
                .timeout(CALL_DEADLINE)
                .redirect(reqwest::redirect::Policy::none());
            if let Some(ca) = &endpoint.ca {
                let blocks = pem::blocks(ca, "CERTIFICATE")?;
                let authorities = blocks.iter().map(|der| reqwest::Certificate::from_der(der));
                builder = builder.tls_certs_only(authorities.collect::<Result<Vec<_>, _>>()?);
            }
            anyhow::Ok(builder.build()?)
        };
        let http = build().map_err(|why| Reason::InvalidSecret.because(format!("cannot use the CA: {why:#}")))?;
        Ok(Self { endpoint, key, http, replica: None })
    }

    /// Writes only while this replica leads. Trustee has no preconditions by which to refuse a leader that wakes late.
    pub(super) fn of_replica(self, replica: Shell) -> Self {
        Self { replica: Some(replica), ..self }
    }

    /// What it was made from.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// A reference value, or `None` if Trustee says that it has none of that name.
    pub async fn read(&self, name: &str) -> Result<Option<Value>, Verdict> {
        let (status, body) = self.send(self.http.get(self.url(&format!("reference-value/{name}")))).await?;
        if status == StatusCode::OK {
            let mut value: Value = serde_json::from_slice(&body).map_err(|_| {
                Reason::Rejected.because(format!("{} does not answer as Trustee does", self.endpoint.url))
            })?;
            value.sort_all_objects();
            return Ok(Some(value));
        }
        // A missing name, a broken store and a bad token all come as 401.
        match problem(&body) {
            Some((kind, detail)) if kind == "RvpsError" && detail.contains("No reference value found") => Ok(None),
            _ => Err(self.refusal(status, &body)),
        }
    }

    /// Replaces a reference value with the JSON text `value`. Success here proves nothing: read it back.
    pub async fn write(&self, name: &str, value: &str) -> Result<(), Verdict> {
        self.post("reference-value", write_request(name, value)).await
    }

    /// Replaces the attestation policy for processors.
    pub async fn set_attestation_policy(&self, rego: &str) -> Result<(), Verdict> {
        let body = json!({"type": "rego", "policy_id": "default_cpu", "policy": URL_SAFE_NO_PAD.encode(rego)});
        self.post("attestation-policy", body.to_string()).await
    }

    /// Replaces the resource policy.
    pub async fn set_resource_policy(&self, rego: &str) -> Result<(), Verdict> {
        self.post("resource-policy", json!({"policy": URL_SAFE_NO_PAD.encode(rego)}).to_string()).await
    }

    fn url(&self, path: &str) -> String {
        format!("{}/kbs/v0/{path}", self.endpoint.url.trim_end_matches('/'))
    }

    async fn post(&self, path: &str, body: String) -> Result<(), Verdict> {
        if self.replica.as_ref().is_some_and(|replica| !replica.is_leader()) {
            return Err(Reason::TrusteeUnreachable.because("not writing: this replica does not hold the Lease"));
        }
        match self.send(self.http.post(self.url(path)).header(CONTENT_TYPE, "application/json").body(body)).await? {
            (StatusCode::OK, _) => Ok(()),
            (status, body) => Err(self.refusal(status, &body)),
        }
    }

    async fn send(&self, request: RequestBuilder) -> Result<(StatusCode, Vec<u8>), Verdict> {
        let unreachable = |error: reqwest::Error| {
            let message = format!("cannot reach {}: {}", self.endpoint.url, causes(&error.without_url()));
            Reason::TrusteeUnreachable.because(message)
        };
        let response = request.bearer_auth(self.token(Timestamp::now())).send().await.map_err(unreachable)?;
        let status = response.status();
        let Some(body) = bounded::collect(response.bytes_stream(), MAX_ANSWER).await.map_err(unreachable)? else {
            return Err(Reason::Rejected.because(format!("an answer has over {MAX_ANSWER} bytes")));
        };
        if body.iter().filter(|byte| matches!(byte, b',' | b':' | b'[' | b'{')).nth(MAX_ITEMS).is_some() {
            return Err(Reason::Rejected.because(format!("an answer has over {MAX_ITEMS} items")));
        }
        Ok((status, body))
    }

    /// v0.20.0 needs only `exp`, and later versions also `role`.
    fn token(&self, now: Timestamp) -> String {
        let now = now.as_second();
        let claims = json!({"role": "admin", "iat": now - TOKEN_SECONDS, "exp": now + TOKEN_SECONDS});
        let signed =
            [json!({"alg": "EdDSA", "typ": "JWT"}), claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string()));
        let signed = signed.join(".");
        format!("{signed}.{}", URL_SAFE_NO_PAD.encode(self.key.sign(signed.as_bytes())))
    }

    /// Only Trustee's own errors are quoted: the URL may lead to any server, and a status is widely readable.
    fn refusal(&self, status: StatusCode, body: &[u8]) -> Verdict {
        let url = &self.endpoint.url;
        match problem(body) {
            Some((kind, detail)) if kind.starts_with("AdminAuth") => Reason::Unauthorized.because(format!(
                "{url} refuses the admin key ({detail:.200}); a Trustee before v0.20.0 must be upgraded first"
            )),
            Some((kind, detail)) => Reason::Rejected.because(format!("{url} answered {kind:.40}: {detail:.200}")),
            None if status == StatusCode::PAYLOAD_TOO_LARGE => {
                Reason::TooLarge.because(format!("{url} takes smaller requests than requestLimitBytes says"))
            }
            None if status.is_server_error() => Reason::TrusteeUnreachable.because(format!("{url} answered {status}")),
            None => Reason::Rejected.because(format!("{url} answered {status}")),
        }
    }
}

/// The kind and detail of one of Trustee's errors.
fn problem(body: &[u8]) -> Option<(String, String)> {
    let body: Value = serde_json::from_slice(body).ok()?;
    let (_, kind) = body["type"].as_str()?.rsplit_once("/kbs/errors/")?;
    Some((kind.to_owned(), body["detail"].as_str()?.to_owned()))
}

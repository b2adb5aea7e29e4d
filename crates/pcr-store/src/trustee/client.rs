//! Trustee's Key Broker Service, from v0.20.0: its admin API, and the protocol that nodes attest with.

use std::{collections::BTreeMap, convert::Infallible, net::IpAddr, time::Duration};

use aws_lc_rs::signature::Ed25519KeyPair;
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use handover_common::conditions::Because;
use handover_runtime::{
    bounded, clock,
    egress::{Egress, SendError},
    jwt,
    output::causes,
    process::{Manager, NotLeading, lost_lease},
};
use reqwest::{
    RequestBuilder, StatusCode, Url,
    header::{CONTENT_LENGTH, CONTENT_TYPE, COOKIE, SET_COOKIE},
};
use serde_json::{Value, json};

use super::{
    clock_skew::ClockSkew,
    values::{canonical, write_request},
};
use crate::{
    api::{Finding, Reason},
    pem,
};

const CONNECT_DEADLINE: Duration = Duration::from_secs(3);
const CALL_DEADLINE: Duration = Duration::from_secs(15);
/// Trustee closes an idle connection after five seconds, and a request must not race that.
const IDLE_CONNECTION: Duration = Duration::from_secs(2);
/// How long an admin token is good for.
const TOKEN_SECONDS: i64 = 300;
/// For a Trustee whose clock is behind. An early `iat` gives nobody more time.
const BACKDATING_SECONDS: i64 = 3600;
/// For a reference value, unless Trustee takes requests of over half of this.
const MAX_VALUE: usize = 8 << 20;
/// For every other answer. The largest is an attestation result that lists the reserved paths.
const MAX_ANSWER: usize = 4 << 20;
/// Parsed, an item takes up to a hundred times its bytes. The largest request that may be configured has fewer.
const MAX_ITEMS: usize = 1_000_000;

/// Where a Trustee is, and what lets us in.
#[derive(Clone, PartialEq, Eq)]
pub struct Endpoint {
    /// Its base URL.
    pub url: String,
    /// Where to connect in place of that URL's host, which then need not be among the allowed ones.
    pub exempt_address: Option<IpAddr>,
    /// An Ed25519 private key, in PEM.
    pub admin_key: Vec<u8>,
    /// The only authorities to trust, in PEM.
    pub ca: Option<Vec<u8>>,
    /// The claim `iss` of admin tokens.
    pub issuer: Option<String>,
    /// Their claim `aud`.
    pub audience: Option<String>,
}

/// What Trustee has under a name.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Stored {
    /// It was never written.
    Absent,
    /// Trustee cannot read it, as when a crash has left its file empty.
    Unreadable,
    /// JSON, spelled as we write it.
    Value(String),
}

impl Stored {
    /// The value, if there is one.
    pub fn text(&self) -> Option<&str> {
        if let Self::Value(text) = self { Some(text) } else { None }
    }
}

/// One attestation, from its challenge on.
pub struct Session {
    /// What the evidence must bind.
    pub nonce: String,
    cookies: String,
}

/// Trustee's attestation result for a processor.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Claims {
    /// Whether it approves as a whole.
    pub is_affirming: bool,
    /// Its trust claims.
    pub vector: BTreeMap<String, i64>,
}

impl Claims {
    /// One trust claim.
    pub fn get(&self, name: &str) -> Option<i64> {
        self.vector.get(name).copied()
    }
}

/// What becomes of a request for a resource.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    /// The resource policy refuses it.
    Denied,
    /// The policy lets it through, whether or not there is such a resource.
    Allowed,
    /// The policy cannot be evaluated.
    PolicyFailed,
    /// Trustee does not believe the session's attestation result.
    VerdictRefused,
}

struct Reply {
    status: StatusCode,
    cookies: String,
    body: Vec<u8>,
}

/// A connection to one Trustee.
pub struct Kbs {
    endpoint: Endpoint,
    key: Ed25519KeyPair,
    http: reqwest::Client,
    egress: Egress,
    skew: ClockSkew,
    replica: Option<Manager>,
}

/// The key pair in a PEM file.
pub fn admin_key(text: &[u8]) -> Option<Ed25519KeyPair> {
    Ed25519KeyPair::from_pkcs8_maybe_unchecked(&pem::block(pem::typed(text).as_bytes(), "PRIVATE KEY").ok()?).ok()
}

impl Kbs {
    /// Prepares a connection. Nothing is sent yet.
    pub fn new(endpoint: Endpoint, egress: &Egress) -> Result<Self, Finding> {
        let key = admin_key(&endpoint.admin_key)
            .ok_or_else(|| Reason::InvalidSecret.because("private.key is not an Ed25519 private key in PEM"))?;
        let egress = if endpoint.exempt_address.is_some() { Egress::default() } else { egress.clone() };
        let build = || {
            let mut builder = (egress.client())
                .connect_timeout(CONNECT_DEADLINE)
                .timeout(CALL_DEADLINE)
                .pool_idle_timeout(IDLE_CONNECTION)
                // v0.21.0 matches allowed_endpoints against the whole URI, which over HTTP/2 begins with https://.
                .http1_only()
                .redirect(reqwest::redirect::Policy::none());
            if let Some(address) = endpoint.exempt_address {
                builder =
                    builder.resolve(Url::parse(&endpoint.url)?.host_str().unwrap_or_default(), (address, 0).into());
            }
            if let Some(ca) = &endpoint.ca {
                let blocks = pem::blocks(pem::typed(ca).as_bytes(), "CERTIFICATE")?;
                let authorities = blocks.iter().map(|der| reqwest::Certificate::from_der(der));
                builder = builder.tls_certs_only(authorities.collect::<Result<Vec<_>, _>>()?);
            }
            anyhow::Ok(builder.build()?)
        };
        let http = build().map_err(|why| Reason::InvalidSecret.because(format!("cannot use the CA: {why:#}")))?;
        Ok(Self { endpoint, key, http, egress, skew: ClockSkew::default(), replica: None })
    }

    /// Writes only while this replica leads. Trustee has no preconditions by which to refuse a leader that wakes late.
    #[must_use]
    pub fn of_replica(self, replica: Manager) -> Self {
        Self { replica: Some(replica), ..self }
    }

    /// What it was made from.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// Reads a reference value, which came in a request of up to `request_limit` bytes. If the read meets an
    /// attestation, v0.21.0 hangs.
    pub async fn read(&self, name: &str, request_limit: usize) -> Result<Stored, Finding> {
        let limit = MAX_VALUE.max(request_limit * 2);
        let reply =
            self.send(self.as_admin(self.http.get(self.url(&format!("reference-value/{name}")))), limit).await?;
        match problem(&reply.body) {
            Some((kind, detail)) if kind == "RvpsError" && reply.status != StatusCode::OK => Ok(failed_read(&detail)),
            _ => Ok(Stored::Value(canonical(&self.json(&reply)?))),
        }
    }

    /// Whether an admin call passes. This one touches no reference value.
    pub async fn takes_token(&self) -> Result<bool, Finding> {
        let ask = || self.send(self.as_admin(self.http.get(self.url("resource-policy"))), MAX_ANSWER);
        let (skew, mut reply) = (self.skew.seconds(), ask().await?);
        // Only this reply has shown that the token had expired by Trustee's clock.
        if reply.status == StatusCode::UNAUTHORIZED && self.skew.seconds() > skew {
            reply = ask().await?;
        }
        match problem(&reply.body) {
            None if reply.status.is_server_error() || reply.status == StatusCode::TOO_MANY_REQUESTS => {
                Err(self.refusal(&reply))
            }
            _ => Ok(reply.status == StatusCode::OK),
        }
    }

    /// Asks for a challenge, as a TPM.
    pub async fn open_session(&self) -> Result<Session, Finding> {
        let request = json!({"version": "0.4.0", "tee": "tpm", "extra-params": {}});
        let reply = self.send(self.http.post(self.url("auth")).json(&request), MAX_ANSWER).await?;
        let nonce = self.json(&reply)?["nonce"].as_str().ok_or_else(|| self.not_trustee())?.to_owned();
        Ok(Session { nonce, cookies: reply.cookies })
    }

    /// Presents evidence. The result's signature is not checked, as it comes over the same connection as all else.
    pub async fn attest(&self, session: &Session, evidence: &Value) -> Result<Claims, Finding> {
        let request = self.http.post(self.url("attest")).header(COOKIE, &session.cookies).json(evidence);
        let answer = self.json(&self.send(request, MAX_ANSWER).await?)?;
        let claims = || {
            let payload = URL_SAFE_NO_PAD.decode(answer["token"].as_str()?.split('.').nth(1)?).ok()?;
            let token: Value = serde_json::from_slice(Some(&payload).filter(|it| !is_dense(it))?).ok()?;
            let appraisal = &token["submods"]["cpu0"];
            Some(Claims {
                is_affirming: appraisal["ear.status"].as_str()? == "affirming",
                vector: serde_json::from_value(appraisal["ear.trustworthiness-vector"].clone()).unwrap_or_default(),
            })
        };
        claims().ok_or_else(|| self.not_trustee())
    }

    /// Asks for a resource, as the session's machine.
    pub async fn ask_for(&self, session: &Session, path: &str) -> Result<Answer, Finding> {
        let request = self.http.get(self.url(&format!("resource/{path}"))).header(COOKIE, &session.cookies);
        let reply = self.send(request, MAX_ANSWER).await?;
        match problem(&reply.body).as_ref().map(|(kind, _)| kind.as_str()) {
            // The plugin, which has no such resource, runs only after the policy.
            Some("PluginInternalError") => Ok(Answer::Allowed),
            None if reply.status == StatusCode::OK => Ok(Answer::Allowed),
            Some("PolicyDeny") => Ok(Answer::Denied),
            Some("PolicyEngineError") => Ok(Answer::PolicyFailed),
            Some("TokenVerifierError") => Ok(Answer::VerdictRefused),
            _ => Err(self.refusal(&reply)),
        }
    }

    /// Replaces a reference value with the JSON text `value`. Success here proves nothing.
    pub async fn write(&self, name: &str, value: &str) -> Result<(), Finding> {
        self.post("reference-value", write_request(name, value)).await
    }

    /// Replaces the attestation policy for processors.
    pub async fn set_attestation_policy(&self, rego: &str) -> Result<(), Finding> {
        let body = json!({"type": "rego", "policy_id": "default_cpu", "policy": URL_SAFE_NO_PAD.encode(rego)});
        self.post("attestation-policy", body.to_string()).await
    }

    /// Replaces the resource policy.
    pub async fn set_resource_policy(&self, rego: &str) -> Result<(), Finding> {
        self.post("resource-policy", json!({"policy": URL_SAFE_NO_PAD.encode(rego)}).to_string()).await
    }

    /// The URL of a path of its API.
    pub fn url(&self, path: &str) -> String {
        format!("{}/kbs/v0/{path}", self.endpoint.url.trim_end_matches('/').trim_end_matches("/kbs/v0"))
    }

    async fn post(&self, path: &str, body: String) -> Result<(), Finding> {
        let replica = self.replica.clone();
        let may_write = move || replica.as_ref().map_or(Ok(()), Manager::ensure_leading);
        may_write().map_err(lease_lost)?;
        let request = self.as_admin(self.http.post(self.url(path)).header(CONTENT_TYPE, "application/json"));
        let reply = self.send(with_body_if(request, body, may_write), MAX_ANSWER).await?;
        if reply.status == StatusCode::OK { Ok(()) } else { Err(self.refusal(&reply)) }
    }

    fn as_admin(&self, request: RequestBuilder) -> RequestBuilder {
        request.bearer_auth(self.token())
    }

    async fn send(&self, request: RequestBuilder, limit: usize) -> Result<Reply, Finding> {
        let unanswered = |error| self.unanswered(error);
        let response = self.egress.send(request).await.map_err(|error| match error {
            SendError::Refused(why) => Reason::AddressRefused.because(format!("Trustee is not called: {why}")),
            SendError::Http(error) => unanswered(error),
        })?;
        self.skew.observe(response.headers(), clock::now());
        // A load balancer's cookie keeps the session on one replica.
        let cookies =
            response.headers().get_all(SET_COOKIE).iter().filter_map(|it| it.to_str().ok()?.split(';').next());
        let (status, cookies) = (response.status(), Vec::from_iter(cookies).join("; "));
        let Some(body) = bounded::collect(response.bytes_stream(), limit).await.map_err(unanswered)? else {
            return Err(Reason::Rejected.because(format!("an answer has over {limit} bytes")));
        };
        if is_dense(&body) {
            return Err(Reason::Rejected.because(format!("an answer has over {MAX_ITEMS} items")));
        }
        Ok(Reply { status, cookies, body })
    }

    fn json(&self, reply: &Reply) -> Result<Value, Finding> {
        if reply.status != StatusCode::OK {
            return Err(self.refusal(reply));
        }
        serde_json::from_slice(&reply.body).map_err(|_| self.not_trustee())
    }

    /// v0.20.0 needs only `exp`, and later versions also `role`.
    fn token(&self) -> String {
        let now = clock::now().as_second();
        let (issued, expires) = (now - BACKDATING_SECONDS, now + self.skew.seconds() + TOKEN_SECONDS);
        let mut claims = json!({"role": "admin", "iat": issued, "exp": expires});
        for (claim, value) in [("iss", &self.endpoint.issuer), ("aud", &self.endpoint.audience)] {
            value.iter().for_each(|value| claims[claim] = value.as_str().into());
        }
        let sign = |signed: &[u8]| Ok::<_, Infallible>(self.key.sign(signed));
        let Ok(token) = jwt::encode(&json!({"alg": "EdDSA", "typ": "JWT"}), &claims, sign);
        token
    }

    fn unanswered(&self, error: reqwest::Error) -> Finding {
        const HANG: &str = "Trustee v0.21.0 hangs for good when a read of a reference value meets an attestation: \
                            restart it, and move to a later version";
        let url = &self.endpoint.url;
        match (error.is_timeout(), error.is_connect()) {
            _ if lost_lease(&error) => lease_lost(NotLeading),
            (true, false) => {
                Reason::TrusteeHung.because(format!("{url} accepts connections but does not answer. {HANG}"))
            }
            // A hung Trustee does not finish a TLS handshake either.
            (true, true) => Reason::TrusteeUnreachable
                .because(format!("cannot reach {url}: no connection within {CONNECT_DEADLINE:?}. If it runs, {HANG}")),
            _ => {
                Reason::TrusteeUnreachable.because(format!("cannot reach {url}: {:.300}", causes(&error.without_url())))
            }
        }
    }

    fn not_trustee(&self) -> Finding {
        Reason::Rejected.because(format!("{} does not answer as Trustee does", self.endpoint.url))
    }

    /// Only Trustee's own errors are quoted: the URL may lead to any server, and a status is widely readable.
    fn refusal(&self, Reply { status, body, .. }: &Reply) -> Finding {
        let url = &self.endpoint.url;
        match problem(body) {
            Some((kind, _)) if kind.starts_with("AdminAuth") && self.skew.is_excessive() => Reason::Unauthorized
                .because(format!(
                    "{url} refuses the admin token, and its clock is over {} minutes ahead of the apiserver's: set the \
                     one that is wrong",
                    ClockSkew::MOST_MINUTES
                )),
            Some((kind, detail)) if kind.starts_with("AdminAuth") => Reason::Unauthorized.because(format!(
                "{url} refuses the admin token ({detail:.200}). Check the key, and that external.issuer and \
                 external.audience are what it demands. A Trustee before v0.20.0 cannot be used, such as that of \
                 operator 0.2.2, which has no admin API"
            )),
            Some((kind, detail)) => Reason::Rejected.because(format!("{url} answered {kind:.40}: {detail:.200}")),
            None if *status == StatusCode::PAYLOAD_TOO_LARGE => {
                Reason::TooLarge.because(format!("{url} takes smaller requests than requestLimitBytes says"))
            }
            None if *status == StatusCode::TOO_MANY_REQUESTS => Reason::RateLimited
                .because(format!("{url} answered {status}, probably from a proxy in front of Trustee")),
            None if status.is_server_error() => Reason::TrusteeUnreachable
                .because(format!("{url} answered {status}, probably from a load balancer with no Trustee behind it")),
            None => Reason::Rejected.because(format!("{url} answered {status}")),
        }
    }
}

/// Asks `may_write` just as the body goes out. A term can end while a request waits for its connection.
fn with_body_if(
    request: RequestBuilder,
    body: String,
    may_write: impl FnOnce() -> Result<(), NotLeading> + Send + 'static,
) -> RequestBuilder {
    let request = request.header(CONTENT_LENGTH, body.len());
    request.body(reqwest::Body::wrap_stream(futures::stream::once(async { may_write().map(|()| body) })))
}

fn lease_lost(why: NotLeading) -> Finding {
    Reason::LeaseLost.because(why.to_string())
}

fn is_dense(json: &[u8]) -> bool {
    json.iter().filter(|byte| matches!(byte, b',' | b':' | b'[' | b'{')).nth(MAX_ITEMS).is_some()
}

/// What the detail of an `RvpsError` says. Trustee has one kind and one status code for a name that is missing and for
/// one that is damaged, so only its words tell. Any other words mean damage, which lets nothing be taken over.
fn failed_read(detail: &str) -> Stored {
    if detail.contains("No reference value found") { Stored::Absent } else { Stored::Unreadable }
}

/// The kind and detail of one of Trustee's errors.
fn problem(body: &[u8]) -> Option<(String, String)> {
    let body: Value = serde_json::from_slice(body).ok()?;
    let (_, kind) = body["type"].as_str()?.rsplit_once("/kbs/errors/")?;
    Some((kind.to_owned(), body["detail"].as_str()?.to_owned()))
}

#[cfg(test)]
mod tests {
    use std::sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    };

    use tokio::{io::AsyncReadExt, net::TcpListener};

    use super::*;

    #[test]
    fn only_the_known_words_say_that_a_value_was_never_written() {
        assert_eq!(failed_read("RVPS configuration failed: No reference value found for tpm_pcr4"), Stored::Absent);
        for detail in ["EOF while parsing a value at line 1 column 0", "not found", ""] {
            assert_eq!(failed_read(detail), Stored::Unreadable, "{detail}");
        }
    }

    #[tokio::test]
    async fn a_write_that_was_prepared_within_the_term_is_not_sent_after_it() {
        handover_runtime::process::install_tls_provider();
        let (listener, leads) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::new(AtomicBool::new(true)));
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let (request, term) = (client.post(format!("http://{}", listener.local_addr().unwrap())), leads.clone());
        let may_write = move || term.load(Ordering::SeqCst).then_some(()).ok_or(NotLeading);
        let sent = with_body_if(request, "stale".to_owned(), may_write).send();
        leads.store(false, Ordering::SeqCst);
        assert!(lost_lease(&sent.await.unwrap_err()));
        let mut received = String::new();
        listener.accept().await.unwrap().0.read_to_string(&mut received).await.unwrap();
        assert_eq!(received, "");
    }
}

//! The few calls of Keystone's v3 API that the issuer needs.
//!
//! Keystone's messages can quote a request or a whole token, so each is redacted before it leaves this module.

use std::{
    collections::BTreeSet,
    sync::{Arc, OnceLock},
    time::Duration,
};

use handover_common::truncate;
use handover_runtime::{
    bounded,
    egress::{Egress, SendError},
    lock,
    output::causes,
    whole_second,
};
use jiff::{Timestamp, civil::DateTime, tz::Offset};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Certificate, Method, RequestBuilder, StatusCode, header::RETRY_AFTER, redirect};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{
    clouds::{Cloud, credential_request},
    error::{Cause, Error, Result},
    owner::Owned,
    turns::{Turn, off_thread},
};
use crate::api::ApplicationCredentialSpec;

const CONNECT_DEADLINE: Duration = Duration::from_secs(10);
const CALL_DEADLINE: Duration = Duration::from_secs(30);
/// Long enough for the calls of one pass, and shorter than any load balancer keeps a connection.
const IDLE_DEADLINE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
const LARGEST_REPLY: usize = 1 << 20;
const LONGEST_MESSAGE: usize = 400;
/// Tokens and generated secrets are longer than this, and IDs are no longer.
const LONGEST_PLAIN_WORD: usize = 64;

#[derive(Clone)]
pub struct Keystone {
    http: reqwest::Client,
    url: String,
    turn: Arc<Turn>,
}

/// A login that is scoped to a project.
pub struct Session {
    keystone: Keystone,
    token: SecretString,
    pub user_id: String,
    /// Keystone's own clock at the login.
    pub time: Timestamp,
}

/// A credential as Keystone describes it.
#[derive(Debug)]
pub struct Issued {
    pub id: String,
    pub name: String,
    pub description: String,
    pub expires_at: Timestamp,
}

/// What Keystone makes of a credential that is used to log in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    Works,
    /// The secret is wrong, it has expired, it has no role left, or its user is disabled.
    Refused,
    Deleted,
}

struct Reply {
    status: StatusCode,
    token: Option<SecretString>,
    /// The first factor was accepted, and the user's rules ask for another.
    has_receipt: bool,
    body: Vec<u8>,
}

#[derive(Deserialize)]
struct Token {
    user: Identified,
    project: Option<Identified>,
    issued_at: String,
}

#[derive(Deserialize)]
struct Identified {
    id: String,
}

#[derive(Deserialize)]
struct Described {
    id: String,
    name: String,
    description: Option<String>,
    expires_at: Option<String>,
}

impl Keystone {
    /// With a `ca`, it alone is trusted, as OpenStack's own clients do.
    pub async fn new(url: &str, ca: Option<Vec<u8>>, turn: &Arc<Turn>) -> Result<Self> {
        // Loading the system's authorities is slow, so those who trust them share a client.
        static PUBLIC: OnceLock<reqwest::Client> = OnceLock::new();
        let egress = turn.egress.clone();
        let http = match (ca, PUBLIC.get()) {
            (None, Some(http)) => http.clone(),
            (None, None) => {
                off_thread(move || client(&egress, None).map(|http| PUBLIC.get_or_init(|| http).clone())).await?
            }
            (Some(pem), _) => off_thread(move || client(&egress, Some(&pem))).await?,
        };
        Ok(Self { http, url: url.to_owned(), turn: turn.clone() })
    }

    pub async fn log_in(&self, cloud: &Cloud) -> Result<Session> {
        let reply = self.ask_for_token(&cloud.token_request()).await?;
        let token: Token = match reply.status {
            StatusCode::CREATED => reply.field("token")?,
            StatusCode::NOT_FOUND if reply.message().is_some() => {
                return Err(Cause::LoginRefused.because(reply.refusal("log in", &[&cloud.secret]).to_string()));
            }
            _ => return Err(reply.refusal("log in", &[&cloud.secret])),
        };
        // Keystone would let an unscoped token make a credential, which could then do nothing.
        token.project.ok_or(Cause::NoProject.because("the login is not scoped to a project"))?;
        Ok(Session {
            keystone: self.clone(),
            token: reply.token.ok_or_else(unintelligible)?,
            user_id: token.user.id,
            time: parse_time(&token.issued_at)?,
        })
    }

    /// Logs in to no project, so that only the user and the password can be at fault.
    pub async fn check_password(&self, cloud: &Cloud) -> Result<()> {
        let mut request = cloud.token_request();
        request["auth"]["scope"] = json!("unscoped");
        let reply = self.ask_for_token(&request).await?;
        match reply.status {
            StatusCode::CREATED => Ok(()),
            // A proxy may put its own page in place of Keystone's answer, and the failure counts all the same.
            StatusCode::UNAUTHORIZED if reply.message().is_none() && !reply.has_receipt => {
                Err(Cause::LoginRefused.because("cannot log in: Keystone, or a proxy before it, answered 401."))
            }
            _ => Err(reply.refusal("log in", &[&cloud.secret])),
        }
    }

    /// Logs in with a credential. That is the only test that works whatever its access rules are.
    pub async fn test(&self, id: &str, secret: &SecretString) -> Result<Standing> {
        let reply = self.ask_for_token(&credential_request(json!({"id": id}), secret)).await?;
        match reply.status {
            StatusCode::CREATED if reply.field::<Token>("token")?.project.is_some() => Ok(Standing::Works),
            StatusCode::CREATED => Ok(Standing::Refused),
            StatusCode::UNAUTHORIZED if reply.message().is_some() => Ok(Standing::Refused),
            _ if reply.is_absence() => Ok(Standing::Deleted),
            _ => Err(reply.refusal("test a credential", &[secret])),
        }
    }

    async fn ask_for_token(&self, body: &Value) -> Result<Reply> {
        self.send(self.http.post(format!("{}/auth/tokens?nocatalog", self.url)).json(body)).await
    }

    /// Keystone has no preconditions, so a leader that wakes after its term must see that for itself.
    async fn send(&self, request: RequestBuilder) -> Result<Reply> {
        self.turn.manager.ensure_leading()?;
        self.turn.wait_for(self.exchange(request)).await
    }

    async fn exchange(&self, request: RequestBuilder) -> Result<Reply> {
        let unreachable = |error: reqwest::Error| {
            Cause::KeystoneUnreachable.because(format!("cannot reach {}: {}", self.url, causes(&error.without_url())))
        };
        let response = self.turn.egress.send(request).await.map_err(|error| match error {
            SendError::Refused(why) => Cause::AddressRefused.because(format!("Keystone is not called: {why}")),
            SendError::Http(error) => unreachable(error),
        })?;
        if let Some(seconds) = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok()) {
            *lock(&self.turn.retry_after) = Duration::from_secs(seconds).min(LONGEST_PAUSE);
        }
        let token = response.headers().get("x-subject-token").and_then(|value| value.to_str().ok()).map(Into::into);
        let (status, has_receipt) = (response.status(), response.headers().contains_key("openstack-auth-receipt"));
        let Some(body) = bounded::collect(response.bytes_stream(), LARGEST_REPLY).await.map_err(unreachable)? else {
            let why = format!("the answer has over {} MiB; check auth_url", LARGEST_REPLY >> 20);
            return Err(Cause::KeystoneError.because(why));
        };
        Ok(Reply { status, token, has_receipt, body })
    }
}

fn client(egress: &Egress, ca: Option<&[u8]>) -> Result<reqwest::Client> {
    // Following a redirect would send the password wherever it points.
    let mut builder = (egress.client().redirect(redirect::Policy::none()))
        .user_agent(concat!("handover-ac-finalizer/", env!("CARGO_PKG_VERSION")))
        .pool_idle_timeout(IDLE_DEADLINE)
        .connect_timeout(CONNECT_DEADLINE)
        .timeout(CALL_DEADLINE);
    if let Some(pem) = ca {
        let roots = Certificate::from_pem_bundle(pem).ok().filter(|roots| !roots.is_empty());
        builder =
            builder.tls_certs_only(roots.ok_or(Cause::AuthSecretUnusable.because("cacert has no PEM certificate"))?);
    }
    builder.build().map_err(|error| Cause::AuthSecretUnusable.because(causes(&error)))
}

impl Session {
    pub fn keystone(&self) -> &Keystone {
        &self.keystone
    }

    pub fn url(&self) -> &str {
        &self.keystone.url
    }

    /// Keystone's own links leave the user out, so the address is built here.
    fn request(&self, method: Method, user_id: &str, id: Option<&str>) -> RequestBuilder {
        // The IDs come from a status, and must not lead to another path.
        let segment = |id| format!("/{}", utf8_percent_encode(id, NON_ALPHANUMERIC));
        let (user, credential) = (segment(user_id), id.map(segment).unwrap_or_default());
        let url = format!("{}/users{user}/application_credentials{credential}", self.keystone.url);
        self.keystone.http.request(method, url).header("x-auth-token", self.token.expose_secret())
    }

    pub async fn find(&self, user_id: &str, name: &str) -> Result<Option<Issued>> {
        let reply = self.keystone.send(self.request(Method::GET, user_id, None).query(&[("name", name)])).await?;
        if reply.status != StatusCode::OK {
            return Err(reply.refusal("list credentials", &[&self.token]));
        }
        let listed: Vec<Described> = reply.field("application_credentials")?;
        listed.into_iter().find(|found| found.name == name).map(Described::into_issued).transpose()
    }

    pub async fn get(&self, user_id: &str, id: &str) -> Result<Option<Issued>> {
        let reply = self.keystone.send(self.request(Method::GET, user_id, Some(id))).await?;
        match reply.status {
            StatusCode::OK => {
                let found = reply.field::<Described>("application_credential")?.into_issued()?;
                if found.id == id { Ok(Some(found)) } else { Err(unintelligible()) }
            }
            _ if reply.is_absence_of(id) => Ok(None),
            _ => Err(reply.refusal("look a credential up", &[&self.token])),
        }
    }

    pub async fn create(
        &self,
        name: &str,
        description: &str,
        secret: &SecretString,
        spec: &ApplicationCredentialSpec,
        expires_at: Timestamp,
    ) -> Result<Issued> {
        let mut credential = json!({
            "name": name,
            "description": description,
            "secret": secret.expose_secret(),
            "expires_at": expires_at.strftime("%Y-%m-%dT%H:%M:%S").to_string(),
            "roles": spec.roles.iter().map(|role| json!({"name": role})).collect::<Vec<_>>(),
            "unrestricted": spec.unrestricted,
        });
        if !spec.access_rules.is_empty() {
            credential["access_rules"] = json!(BTreeSet::from_iter(&spec.access_rules));
        }
        let request =
            self.request(Method::POST, &self.user_id, None).json(&json!({"application_credential": credential}));
        let reply = self.keystone.send(request).await?;
        if reply.status != StatusCode::CREATED {
            return Err(reply.refusal("create a credential", &[&self.token, secret]));
        }
        let made = reply.field::<Described>("application_credential")?.into_issued()?;
        if made.expires_at == Timestamp::MAX { Err(unintelligible()) } else { Ok(made) }
    }

    /// Succeeds too if the credential is already gone.
    pub async fn delete(&self, user_id: &str, credential: &Owned) -> Result<()> {
        let reply = self.keystone.send(self.request(Method::DELETE, user_id, Some(credential.id()))).await?;
        if reply.status == StatusCode::NO_CONTENT || reply.is_absence_of(credential.id()) {
            Ok(())
        } else {
            Err(reply.refusal("revoke a credential", &[&self.token]))
        }
    }
}

impl Described {
    fn into_issued(self) -> Result<Issued> {
        let expires_at = self.expires_at.as_deref().map_or(Ok(Timestamp::MAX), parse_time)?;
        Ok(Issued { id: self.id, name: self.name, description: self.description.unwrap_or_default(), expires_at })
    }
}

impl Reply {
    fn field<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        let mut body: Value = serde_json::from_slice(&self.body).map_err(|_| unintelligible())?;
        serde_json::from_value(body.get_mut(name).ok_or_else(unintelligible)?.take()).map_err(|_| unintelligible())
    }

    /// The message of an error in Keystone's own format. Whatever else answers is never quoted.
    fn message(&self) -> Option<String> {
        self.field::<Value>("error").ok()?["message"].as_str().map(str::to_owned)
    }

    /// A proxy's 404 says nothing about a credential.
    fn is_absence(&self) -> bool {
        self.status == StatusCode::NOT_FOUND && self.message().is_some()
    }

    /// A dead token is also a 404, but one that does not name the credential.
    fn is_absence_of(&self, id: &str) -> bool {
        self.is_absence() && self.message().is_some_and(|message| message.contains(id))
    }

    fn refusal(&self, action: &str, secrets: &[&SecretString]) -> Error {
        let status = self.status;
        if self.has_receipt {
            return Cause::MultiFactorRequired.because(format!(
                "cannot {action}: Keystone asks this user for a second factor. Use a user without that rule, or an \
                 unrestricted application credential that the rule allows"
            ));
        }
        let Some(message) = self.message() else {
            let (cause, why) = match status.as_u16() {
                408 | 429 | 500.. => (Cause::KeystoneUnavailable, "Keystone is down or busy behind a server that"),
                401 | 403 | 407 => (Cause::KeystoneError, "a proxy or firewall before Keystone"),
                300..=399 => (Cause::KeystoneError, "redirects are not followed, so check auth_url: the server"),
                _ => (Cause::KeystoneError, "check auth_url: a server that is not Keystone"),
            };
            return cause.because(format!("cannot {action}: {why} answered {status}"));
        };
        let cause = match self.status {
            StatusCode::UNAUTHORIZED => Cause::LoginRefused,
            StatusCode::FORBIDDEN if message.contains("maximum of") => Cause::LimitReached,
            StatusCode::FORBIDDEN => Cause::Forbidden,
            StatusCode::BAD_REQUEST | StatusCode::NOT_FOUND => Cause::RequestRejected,
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => Cause::KeystoneUnavailable,
            _ => Cause::KeystoneError,
        };
        cause.because(format!("cannot {action}: Keystone answered {}: {}", self.status, redact(&message, secrets)))
    }
}

fn unintelligible() -> Error {
    Cause::KeystoneError.because("the answer is not what Keystone's v3 API sends; check auth_url")
}

/// Tokens have a zone. Credentials are in UTC without saying so.
fn parse_time(text: &str) -> Result<Timestamp> {
    let zoneless = || Offset::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok();
    text.parse().ok().or_else(zoneless).map(whole_second).ok_or_else(unintelligible)
}

/// Takes out the secrets that we know, and any word that is long enough to be one that we do not.
fn redact(message: &str, secrets: &[&SecretString]) -> String {
    const REDACTED: &str = "[redacted]";
    let known = secrets.iter().fold(message.to_owned(), |text, secret| text.replace(secret.expose_secret(), REDACTED));
    // A quoted request has its secret escaped, and so unlike the one that we know.
    let unquoted = known.split_once('{').map_or(known.clone(), |(before, _)| format!("{before}{REDACTED}"));
    let in_word = |c: char| c.is_ascii_alphanumeric() || "-_=%".contains(c);
    let pieces = unquoted.split_inclusive(|c| !in_word(c)).flat_map(|piece| {
        let (word, separator) = piece.split_at(piece.trim_end_matches(|c| !in_word(c)).len());
        [if word.len() > LONGEST_PLAIN_WORD { REDACTED } else { word }, separator]
    });
    truncate(&pieces.collect::<String>().replace(char::is_control, " "), LONGEST_MESSAGE).to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(status: u16, body: &Value) -> Error {
        let reply = Reply {
            status: status.try_into().unwrap(),
            token: None,
            has_receipt: false,
            body: body.to_string().into(),
        };
        reply.refusal("try", &[&"hunter2".into()])
    }

    #[test]
    fn secrets_and_tokens_are_redacted_and_ids_are_not() {
        let id = "0123456789abcdef0123456789abcdef";
        let message = format!("No token gAAAAA{}: hunter2 of {id}. Got {{'password': 'a\\\\b'}}", "x-_".repeat(50));
        let error = refusal(404, &json!({"error": {"message": message}})).to_string();
        assert!(error.ends_with(&format!("No token [redacted]: [redacted] of {id}. Got [redacted]")), "{error}");
    }

    #[test]
    fn each_refusal_has_its_cause() {
        let cause = |status, message| refusal(status, &json!({"error": {"message": message}})).cause();
        assert_eq!(cause(401, ""), Cause::LoginRefused);
        assert_eq!(cause(403, "maximum of 2 already exceeded"), Cause::LimitReached);
        assert_eq!(cause(403, ""), Cause::Forbidden);
        assert_eq!(cause(400, ""), Cause::RequestRejected);
        assert_eq!(cause(500, ""), Cause::KeystoneError);
        for status in [429, 500, 502, 503, 504] {
            let of_proxy = refusal(status, &json!("no server is available"));
            assert!(of_proxy.cause() == Cause::KeystoneUnavailable && !of_proxy.to_string().contains("auth_url"));
        }
        let foreign = refusal(404, &json!("a private page"));
        assert!(foreign.cause() == Cause::KeystoneError && !foreign.to_string().contains("private"));
    }

    #[test]
    fn a_time_without_a_zone_is_utc() {
        for text in ["2035-01-01T12:00:00.000000", "2035-01-01T12:00:00.900000Z", "2035-01-01T14:00:00+02:00"] {
            assert_eq!(parse_time(text).unwrap().to_string(), "2035-01-01T12:00:00Z");
        }
    }
}

//! The few calls of Keystone's v3 API that the issuer needs.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::identity,
    pin::pin,
    sync::{Mutex, OnceLock},
    time::Duration,
};

use handover_common::conditions::{Because, Finding};
use handover_runtime::{
    bounded,
    egress::{Egress, SendError},
    lock,
    output::causes,
    process::Manager,
};
use jiff::Timestamp;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Certificate, Method, RequestBuilder, StatusCode, header::RETRY_AFTER, redirect};
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};
use tokio::{sync::OwnedSemaphorePermit, time::timeout};

use super::{
    error::Result,
    owner::Owned,
    reply::{Described, Reply, Token, parse_time, unintelligible},
    session::{Endpoint, Issued, Session},
};
use crate::{
    api::{ApplicationCredentialSpec, IssuerReason},
    clouds::{self, Cloud},
    worker::off_thread,
};

const CONNECT_DEADLINE: Duration = Duration::from_secs(10);
const CALL_DEADLINE: Duration = Duration::from_secs(30);
/// Long enough for the calls of one reconcile, and shorter than any load balancer keeps a connection.
const IDLE_DEADLINE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
const LARGEST_REPLY: usize = 1 << 20;

/// A reconcile that has waited this long for Keystone gives up its permit.
const SLOW_CALL: Duration = Duration::from_millis(500);

/// The client of one reconcile.
pub struct Keystone {
    manager: Manager,
    egress: Egress,
    /// By the CA that each trusts.
    clients: Mutex<BTreeMap<Vec<u8>, reqwest::Client>>,
    /// Counts the reconcile among those that run at once, until Keystone is slow.
    permit: Mutex<Option<OwnedSemaphorePermit>>,
    retry_after: Mutex<Duration>,
}

impl Keystone {
    pub fn new(manager: &Manager, egress: &Egress, permit: OwnedSemaphorePermit) -> Self {
        let (clients, retry_after) = Default::default();
        Self {
            manager: manager.clone(),
            egress: egress.clone(),
            clients,
            permit: Mutex::new(Some(permit)),
            retry_after,
        }
    }

    /// How long Keystone has asked this reconcile to wait.
    pub fn retry_after(&self) -> Duration {
        *lock(&self.retry_after)
    }

    /// Waits for something that depends on Keystone, and lets another reconcile start if that takes long.
    pub async fn wait_for<T>(&self, answer: impl Future<Output = T>) -> T {
        let mut answer = pin!(answer);
        if let Ok(prompt) = timeout(SLOW_CALL, &mut answer).await {
            return prompt;
        }
        lock(&self.permit).take();
        answer.await
    }

    /// Fails, without a call, if the endpoint's CA is unusable.
    pub async fn http(&self, endpoint: &Endpoint) -> Result<reqwest::Client> {
        // Loading the system's authorities is slow, so those who trust them share a client.
        static PUBLIC: OnceLock<reqwest::Client> = OnceLock::new();
        let known = endpoint.ca.as_ref().map_or(PUBLIC.get().cloned(), |ca| lock(&self.clients).get(ca).cloned());
        if let Some(http) = known {
            return Ok(http);
        }
        let (egress, ca) = (self.egress.clone(), endpoint.ca.clone());
        let http = off_thread(move || client(&egress, ca.as_deref())).await?;
        match &endpoint.ca {
            Some(ca) => _ = lock(&self.clients).insert(ca.clone(), http.clone()),
            None => _ = PUBLIC.set(http.clone()),
        }
        Ok(http)
    }

    pub async fn log_in(&self, endpoint: &Endpoint, cloud: &Cloud) -> Result<Session> {
        let reply = self.ask_for_token(endpoint, &cloud.token_request()).await?;
        let token: Token = match reply.status {
            StatusCode::CREATED => reply.field("token")?,
            StatusCode::NOT_FOUND if reply.message().is_some() => {
                let why = reply.refusal("log in", &[&cloud.secret]).message;
                return Err(IssuerReason::LoginRefused.because(why).into());
            }
            _ => return Err(reply.refusal("log in", &[&cloud.secret]).into()),
        };
        // Keystone would let an unscoped token make a credential, which could then do nothing.
        token.project.ok_or(IssuerReason::NoProject.because("the login is not scoped to a project"))?;
        Ok(Session {
            endpoint: endpoint.clone(),
            token: reply.token.ok_or_else(unintelligible)?,
            user_id: token.user.id,
            time: parse_time(&token.issued_at)?,
        })
    }

    /// Logs in to no project, so that only the user and the password can be at fault.
    pub async fn check_password(&self, endpoint: &Endpoint, cloud: &Cloud) -> Result<()> {
        let mut request = cloud.token_request();
        request["auth"]["scope"] = json!("unscoped");
        let reply = self.ask_for_token(endpoint, &request).await?;
        match reply.status {
            StatusCode::CREATED => Ok(()),
            // A proxy may put its own page in place of Keystone's answer, and the failure counts all the same.
            StatusCode::UNAUTHORIZED if reply.message().is_none() && !reply.has_receipt => {
                let why = "cannot log in: Keystone, or a proxy in front of it, answered 401.";
                Err(IssuerReason::LoginRefused.because(why).into())
            }
            _ => Err(reply.refusal("log in", &[&cloud.secret]).into()),
        }
    }

    /// Whether a credential logs in. That is the only test that works whatever its access rules are.
    pub async fn test(&self, endpoint: &Endpoint, id: &str, secret: &SecretString) -> Result<bool> {
        let reply = self.ask_for_token(endpoint, &clouds::credential_request(json!({"id": id}), secret)).await?;
        match reply.status {
            StatusCode::CREATED => Ok(reply.field::<Token>("token")?.project.is_some()),
            // The secret is wrong, it has expired, it has no role left, or its user is disabled.
            StatusCode::UNAUTHORIZED if reply.message().is_some() => Ok(false),
            _ if reply.is_absence() => Ok(false),
            _ => Err(reply.refusal("test a credential", &[secret]).into()),
        }
    }

    pub async fn find(&self, session: &Session, user_id: &str, name: &str) -> Result<Option<Issued>> {
        let reply = self.call(session, Method::GET, user_id, None, |request| request.query(&[("name", name)])).await?;
        if reply.status != StatusCode::OK {
            return Err(reply.refusal("list credentials", &[&session.token]).into());
        }
        let listed: Vec<Described> = reply.field("application_credentials")?;
        Ok(listed.into_iter().find(|found| found.name == name).map(Described::into_issued).transpose()?)
    }

    pub async fn get(&self, session: &Session, user_id: &str, id: &str) -> Result<Option<Issued>> {
        let reply = self.call(session, Method::GET, user_id, Some(id), identity).await?;
        match reply.status {
            StatusCode::OK => {
                let found = reply.field::<Described>("application_credential")?.into_issued()?;
                if found.id == id { Ok(Some(found)) } else { Err(unintelligible().into()) }
            }
            _ if reply.is_absence_of(id) => Ok(None),
            _ => Err(reply.refusal("look a credential up", &[&session.token]).into()),
        }
    }

    pub async fn create(
        &self,
        session: &Session,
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
        let body = json!({"application_credential": credential});
        let reply = self.call(session, Method::POST, &session.user_id, None, |request| request.json(&body)).await?;
        if reply.status != StatusCode::CREATED {
            return Err(reply.refusal("create a credential", &[&session.token, secret]).into());
        }
        let made = reply.field::<Described>("application_credential")?.into_issued()?;
        if made.expires_at == Timestamp::MAX { Err(unintelligible().into()) } else { Ok(made) }
    }

    /// Succeeds too if the credential is already gone.
    pub async fn delete(&self, session: &Session, user_id: &str, credential: &Owned) -> Result<()> {
        let reply = self.call(session, Method::DELETE, user_id, Some(credential.id()), identity).await?;
        if reply.status == StatusCode::NO_CONTENT || reply.is_absence_of(credential.id()) {
            Ok(())
        } else {
            Err(reply.refusal("revoke a credential", &[&session.token]).into())
        }
    }

    /// Calls on a user's credentials. Keystone's own links leave the user out, so the address is built here.
    async fn call(
        &self,
        session: &Session,
        method: Method,
        user_id: &str,
        id: Option<&str>,
        complete: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<Reply> {
        // The IDs come from a status, and must not lead to another path.
        let segment = |id| format!("/{}", utf8_percent_encode(id, NON_ALPHANUMERIC));
        let (user, credential) = (segment(user_id), id.map(segment).unwrap_or_default());
        let url = format!("{}/users{user}/application_credentials{credential}", session.endpoint.url);
        let request = self.http(&session.endpoint).await?.request(method, url);
        self.send(&session.endpoint, complete(request.header("x-auth-token", session.token.expose_secret()))).await
    }

    async fn ask_for_token(&self, endpoint: &Endpoint, body: &Value) -> Result<Reply> {
        let request = self.http(endpoint).await?.post(format!("{}/auth/tokens?nocatalog", endpoint.url));
        self.send(endpoint, request.json(body)).await
    }

    /// Keystone has no preconditions, so a leader that wakes after its term must see that for itself.
    async fn send(&self, endpoint: &Endpoint, request: RequestBuilder) -> Result<Reply> {
        self.manager.ensure_leading()?;
        self.wait_for(self.exchange(&endpoint.url, request)).await
    }

    async fn exchange(&self, url: &str, request: RequestBuilder) -> Result<Reply> {
        let unreachable = |error: reqwest::Error| {
            IssuerReason::KeystoneUnreachable.because(format!("cannot reach {url}: {}", causes(&error.without_url())))
        };
        let response = self.egress.send(request).await.map_err(|error| match error {
            SendError::Refused(why) => IssuerReason::AddressRefused.because(format!("Keystone is not called: {why}")),
            SendError::Http(error) => unreachable(error),
        })?;
        if let Some(seconds) = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok()) {
            *lock(&self.retry_after) = Duration::from_secs(seconds).min(LONGEST_PAUSE);
        }
        let token = response.headers().get("x-subject-token").and_then(|value| value.to_str().ok()).map(Into::into);
        let (status, has_receipt) = (response.status(), response.headers().contains_key("openstack-auth-receipt"));
        let Some(body) = bounded::collect(response.bytes_stream(), LARGEST_REPLY).await.map_err(unreachable)? else {
            let why = format!("the answer has over {} MiB; check auth_url", LARGEST_REPLY >> 20);
            return Err(IssuerReason::KeystoneError.because(why).into());
        };
        Ok(Reply { status, token, has_receipt, body })
    }
}

fn client(egress: &Egress, ca: Option<&[u8]>) -> Result<reqwest::Client, Finding<IssuerReason>> {
    // Following a redirect would send the password wherever it points.
    let mut builder = (egress.client().redirect(redirect::Policy::none()))
        .user_agent(concat!("handover-ac-finalizer/", env!("CARGO_PKG_VERSION")))
        .pool_idle_timeout(IDLE_DEADLINE)
        .connect_timeout(CONNECT_DEADLINE)
        .timeout(CALL_DEADLINE);
    if let Some(pem) = ca {
        let roots = Certificate::from_pem_bundle(pem).ok().filter(|roots| !roots.is_empty());
        builder = builder
            .tls_certs_only(roots.ok_or(IssuerReason::AuthSecretUnusable.because("cacert has no PEM certificate"))?);
    }
    builder.build().map_err(|error| IssuerReason::AuthSecretUnusable.because(causes(&error)))
}

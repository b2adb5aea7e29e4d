//! Pulls from a registry.
//!
//! oci-client is not used, since it reads a manifest or a token of any size into memory.

use std::{env, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Context;
use handover_runtime::{
    bounded, clock,
    egress::{Egress, SendError},
    output::causes,
};
use jiff::Timestamp;
use oci_spec::distribution::Reference;
use reqwest::{
    RequestBuilder, Response, StatusCode,
    header::{ACCEPT, RETRY_AFTER, WWW_AUTHENTICATE},
};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use tokio::sync::Mutex;

use super::{Error, credentials::Login, lockout::Rejections};
use crate::{boot::event::Digest, pem};

const CONNECT_DEADLINE: Duration = Duration::from_secs(10);
const SILENCE_DEADLINE: Duration = Duration::from_secs(30);
/// The wait after a 429 that names none, and the longest that one may ask for.
const USUAL_RATE_WAIT: Duration = Duration::from_secs(60);
const LONGEST_RATE_WAIT: Duration = Duration::from_secs(3600);
/// A token must fit into a header.
const MAX_GRANT: usize = 1 << 20;
const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";

/// How to reach registries.
#[derive(Debug, Clone, Default, clap::Args)]
pub struct RegistryArgs {
    /// Use plain HTTP for this registry. Content is still checked against its digest.
    #[arg(long, env = "HANDOVER_INSECURE_REGISTRY", value_name = "HOST:PORT", value_delimiter = ',')]
    pub insecure_registry: Vec<String>,
    /// Also trust the certificate authorities in this PEM file. It is read again for each image.
    #[arg(long, env = "HANDOVER_REGISTRY_CA", value_name = "FILE")]
    pub registry_ca: Option<PathBuf>,
}

/// One repository, with the logins that may open it.
pub struct Repository {
    reference: Reference,
    /// The URL of the API, which tells how to log in.
    root: String,
    http: reqwest::Client,
    egress: Egress,
    logins: Vec<Login>,
    rejections: Arc<Rejections>,
    /// What was last accepted, or is to be tried first.
    access: Mutex<Authorization>,
}

#[derive(Clone)]
enum Authorization {
    Anonymous,
    Basic(Login),
    Bearer(SecretString),
}

/// How a login, or a request without one, was turned down.
#[derive(PartialEq)]
enum Denial {
    /// It gives no access to this repository.
    Forbidden,
    /// The user or the password is wrong.
    Rejected,
}

/// Where a registry sends us for a token.
struct TokenService {
    realm: String,
    service: Option<String>,
}

/// A token service's answer.
#[derive(Deserialize)]
struct Grant {
    token: Option<SecretString>,
    access_token: Option<SecretString>,
}

/// `None` if the refusal asks for no token.
fn token_service(refusal: &Response) -> Option<TokenService> {
    let mut challenges =
        http_auth::ChallengeParser::new(refusal.headers().get(WWW_AUTHENTICATE)?.to_str().ok()?).flatten();
    let bearer = challenges.find(|challenge| challenge.scheme.eq_ignore_ascii_case("Bearer"))?;
    let parameter = |expected: &str| {
        bearer
            .params
            .iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(expected))
            .map(|(_, value)| value.to_unescaped())
    };
    Some(TokenService { realm: parameter("realm")?, service: parameter("service") })
}

fn denial(response: &Response) -> Option<Denial> {
    match response.status() {
        StatusCode::UNAUTHORIZED => Some(Denial::Rejected),
        StatusCode::FORBIDDEN => Some(Denial::Forbidden),
        _ => None,
    }
}

/// Fails on an answer that is about the server, and so says nothing about a login or an image.
fn ensure_available(who: &str, response: &Response) -> Result<(), Error> {
    let (status, why) = (response.status(), format!("{who} answered {}", response.status()));
    if status == StatusCode::TOO_MANY_REQUESTS {
        let seconds = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.trim().parse().ok());
        let wait = seconds.map_or(USUAL_RATE_WAIT, Duration::from_secs);
        return Err(Error::RateLimited(why, wait.min(LONGEST_RATE_WAIT)));
    }
    if status.is_server_error() || status == StatusCode::REQUEST_TIMEOUT { Err(Error::Transient(why)) } else { Ok(()) }
}

impl Repository {
    /// Prepares to pull `reference`. Nothing is sent yet.
    pub fn new(reference: Reference, logins: Vec<Login>, args: &RegistryArgs, egress: &Egress) -> Result<Self, Error> {
        Self::build(reference, logins, args, egress.clone()).map_err(|error| Error::Unavailable(causes(error.as_ref())))
    }

    fn build(reference: Reference, logins: Vec<Login>, args: &RegistryArgs, egress: Egress) -> anyhow::Result<Self> {
        let host = reference.resolve_registry();
        let plain = args.insecure_registry.iter().any(|allowed| allowed.trim().eq_ignore_ascii_case(host));
        let authorities = match &args.registry_ca {
            Some(path) => {
                pem::blocks(pem::typed(&fs_err::read(path)?).as_bytes(), "CERTIFICATE").context("--registry-ca")?
            }
            None => Vec::new(),
        };
        let trusted = authorities.iter().map(|der| reqwest::Certificate::from_der(der));
        let http = (egress.client())
            .user_agent(concat!("pcr-store/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(CONNECT_DEADLINE)
            .read_timeout(SILENCE_DEADLINE)
            .https_only(!plain)
            // Layers come over a connection each, so that a slow reader slows only its own.
            .http1_only()
            .tls_certs_merge(trusted.collect::<Result<Vec<_>, _>>()?)
            .build()?;
        let root = format!("{}://{host}/v2/", if plain { "http" } else { "https" });
        Ok(Self {
            reference,
            root,
            http,
            egress,
            logins,
            rejections: Arc::default(),
            access: Mutex::new(Authorization::Anonymous),
        })
    }

    /// Tries no login that `rejections` has, and notes there those that are rejected.
    #[must_use]
    pub fn remembering(self, rejections: Arc<Rejections>) -> Self {
        Self { rejections, ..self }
    }

    /// The image that was asked for.
    pub fn reference(&self) -> &Reference {
        &self.reference
    }

    /// Starts the download of a manifest, by tag or digest.
    pub(super) async fn manifest(&self, name: &str) -> Result<Response, Error> {
        self.get(&format!("manifests/{name}")).await
    }

    /// Starts the download of a layer.
    pub(super) async fn blob(&self, digest: Digest) -> Result<Response, Error> {
        self.get(&format!("blobs/sha256:{digest}")).await
    }

    async fn get(&self, path: &str) -> Result<Response, Error> {
        let url = format!("{}{}/{path}", self.root, self.reference.repository());
        let access = self.access.lock().await.clone();
        let mut response = self.send(&url, &access).await?;
        // A token may also run out in the middle of an image.
        if denial(&response).is_some() {
            response = self.log_in(&url).await?;
        }
        ensure_available(&url, &response)?;
        match response.status() {
            StatusCode::OK => Ok(response),
            StatusCode::NOT_FOUND => Err(Error::Unavailable(format!("{url} was not found"))),
            status => Err(Error::Transient(format!("{url} answered {status}"))),
        }
    }

    /// The answer for `url` with the first login that opens it, or else with none.
    async fn log_in(&self, url: &str) -> Result<Response, Error> {
        let challenge = self.send(&self.root, &Authorization::Anonymous).await?;
        ensure_available(&self.root, &challenge)?;
        let (service, mut is_rejected) = (token_service(&challenge), false);
        // A repository may answer 401 to a good login that cannot read it. The root judges only the password.
        let check_at = if challenge.status() == StatusCode::UNAUTHORIZED { &self.root } else { url };
        for login in &self.logins {
            let access = match self.check_login(login, service.as_ref(), check_at).await? {
                Ok(access) => self.try_access(url, access).await?.map_err(|_| Denial::Forbidden),
                Err(denial) => Err(denial),
            };
            match access {
                Ok(response) => return Ok(response),
                Err(denial) => is_rejected |= denial == Denial::Rejected,
            }
        }
        if let Some(service) = &service
            && let Ok(access) = self.token(service, None).await?
            && let Ok(response) = self.try_access(url, access).await?
        {
            return Ok(response);
        }
        let advice = if self.logins.is_empty() { "there is no login for it" } else { "no login was accepted" };
        let why = format!("access to {url} is denied, and {advice}");
        Err(if is_rejected { Error::LoginRejected(why) } else { Error::Unavailable(why) })
    }

    /// Has the password checked by the token service, or else at `url`, unless it was rejected too recently.
    async fn check_login(
        &self,
        login: &Login,
        service: Option<&TokenService>,
        url: &str,
    ) -> Result<Result<Authorization, Denial>, Error> {
        let repository = self.reference.repository();
        let mut history = self.rejections.history(self.reference.resolve_registry(), login).await;
        if history.blocked_since(repository, clock::now()).is_some() {
            return Ok(Err(Denial::Rejected));
        }
        let result = match service {
            Some(service) => self.token(service, Some(login)).await?,
            None => {
                let access = Authorization::Basic(login.clone());
                let response = self.send(url, &access).await?;
                ensure_available(url, &response)?;
                if response.status() == StatusCode::UNAUTHORIZED { Err(Denial::Rejected) } else { Ok(access) }
            }
        };
        if matches!(result, Err(Denial::Rejected)) {
            // As exact as a status keeps it.
            let now = clock::now();
            history.reject(repository, Timestamp::from_microsecond(now.as_microsecond()).unwrap_or(now));
        }
        Ok(result)
    }

    async fn try_access(&self, url: &str, access: Authorization) -> Result<Result<Response, Denial>, Error> {
        let response = self.send(url, &access).await?;
        if let Some(denial) = denial(&response) {
            return Ok(Err(denial));
        }
        *self.access.lock().await = access;
        Ok(Ok(response))
    }

    async fn token(
        &self,
        service: &TokenService,
        login: Option<&Login>,
    ) -> Result<Result<Authorization, Denial>, Error> {
        let (TokenService { realm, service }, registry) = (service, self.reference.resolve_registry());
        let scope = format!("repository:{}:pull", self.reference.repository());
        let mut request = self.http.get(realm).query(&[("scope", Some(scope)), ("service", service.clone())]);
        if let Some(Login { user, password }) = login {
            request = request.basic_auth(user, Some(password.expose_secret()));
        }
        let unreachable = |error: reqwest::Error| {
            let why = causes(&error.without_url());
            Error::Transient(format!("cannot reach the token service of {registry}: {why:.300}"))
        };
        let response = self.call(request.timeout(SILENCE_DEADLINE), unreachable).await?;
        ensure_available(&format!("the token service of {registry}"), &response)?;
        if response.status() != StatusCode::OK {
            return Ok(Err(denial(&response).unwrap_or(Denial::Forbidden)));
        }
        let Some(body) = bounded::collect(response.bytes_stream(), MAX_GRANT).await.map_err(unreachable)? else {
            return Err(Error::Transient(format!("the answer of the token service has over {MAX_GRANT} bytes")));
        };
        // A parser's error may quote the answer.
        let token = serde_json::from_slice(&body).ok().and_then(|grant: Grant| grant.token.or(grant.access_token));
        let token = token.ok_or_else(|| Error::Transient("the registry's token service gave no token".to_owned()))?;
        Ok(Ok(Authorization::Bearer(token)))
    }

    async fn send(&self, url: &str, access: &Authorization) -> Result<Response, Error> {
        let request = self.http.get(url).header(ACCEPT, MANIFEST_TYPES);
        let request = match access {
            Authorization::Anonymous => request,
            Authorization::Basic(login) => request.basic_auth(&login.user, Some(login.password.expose_secret())),
            Authorization::Bearer(token) => request.bearer_auth(token.expose_secret()),
        };
        self.call(request, |error| self.unreachable(error)).await
    }

    /// Every request goes through here, as the registry chooses its token service and its redirects.
    async fn call(
        &self,
        request: RequestBuilder,
        unreachable: impl Fn(reqwest::Error) -> Error,
    ) -> Result<Response, Error> {
        self.egress.send(request).await.map_err(|error| match error {
            SendError::Refused(why) => Error::AddressRefused(why),
            SendError::Http(error) => unreachable(error),
        })
    }

    /// The URL is left out: after a redirect it may carry a signature.
    fn unreachable(&self, error: reqwest::Error) -> Error {
        let hint = match tls_error(&error) {
            Some(rustls::Error::InvalidCertificate(_)) => "; for a private CA see --registry-ca",
            Some(rustls::Error::InvalidMessage(_)) => "; for plain HTTP see --insecure-registry",
            _ => "",
        };
        let why = causes(&error.without_url());
        Error::Transient(format!("cannot reach {}: {why:.300}{hint}", self.reference.resolve_registry()))
    }
}

/// The TLS error behind `error`. An `io::Error` does not give the error that it wraps as its source.
fn tls_error<'a>(error: &'a (dyn std::error::Error + 'static)) -> Option<&'a rustls::Error> {
    let wrapped = error.downcast_ref::<std::io::Error>().and_then(|error| Some(error.get_ref()? as _));
    error.downcast_ref().or_else(|| tls_error(wrapped.or(error.source())?))
}

//! Pulls from a registry.
//!
//! oci-client parses references and negotiates tokens. The downloads are ours, since it reads a manifest of any size
//! into memory.

use std::{path::PathBuf, time::Duration};

use anyhow::Context;
use handover_common::output::causes;
use oci_client::{
    Reference, RegistryOperation,
    client::{Certificate, CertificateEncoding, ClientConfig, ClientProtocol},
    errors::OciDistributionError,
    secrets::RegistryAuth,
};
use reqwest::{Response, StatusCode, header::ACCEPT};
use secrecy::{ExposeSecret, SecretString};
use tokio::sync::Mutex;

use super::{Error, credentials::Login};
use crate::boot::event::Digest;

const CONNECT_DEADLINE: Duration = Duration::from_secs(10);
const SILENCE_DEADLINE: Duration = Duration::from_secs(30);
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
    base: String,
    http: reqwest::Client,
    tokens: oci_client::Client,
    logins: Vec<Login>,
    /// What was last accepted, or is to be tried first.
    access: Mutex<Access>,
}

#[derive(Clone)]
enum Access {
    Anonymous,
    Basic(Login),
    Bearer(SecretString),
}

impl Repository {
    /// Prepares to pull `reference`. Nothing is sent yet.
    pub fn new(reference: Reference, logins: Vec<Login>, args: &RegistryArgs) -> Result<Self, Error> {
        Self::build(reference, logins, args).map_err(|error| Error::Unavailable(causes(error.as_ref())))
    }

    fn build(reference: Reference, logins: Vec<Login>, args: &RegistryArgs) -> anyhow::Result<Self> {
        let host = reference.resolve_registry();
        let plain = args.insecure_registry.iter().any(|allowed| allowed.trim().eq_ignore_ascii_case(host));
        let authorities = match &args.registry_ca {
            Some(path) => crate::pem::blocks(&fs_err::read(path)?, "CERTIFICATE").context("--registry-ca")?,
            None => Vec::new(),
        };
        let trusted = authorities.iter().map(|der| reqwest::Certificate::from_der(der));
        let http = reqwest::Client::builder()
            .user_agent(concat!("pcr-store/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(CONNECT_DEADLINE)
            .read_timeout(SILENCE_DEADLINE)
            .https_only(!plain)
            // Layers come over a connection each, so that a slow reader holds back only its own.
            .http1_only()
            .tls_certs_merge(trusted.collect::<Result<Vec<_>, _>>()?)
            .build()?;
        let tokens = oci_client::Client::try_from(ClientConfig {
            protocol: if plain { ClientProtocol::Http } else { ClientProtocol::Https },
            extra_root_certificates: (authorities.into_iter())
                .map(|data| Certificate { encoding: CertificateEncoding::Der, data })
                .collect(),
            connect_timeout: Some(CONNECT_DEADLINE),
            read_timeout: Some(SILENCE_DEADLINE),
            ..ClientConfig::default()
        })?;
        let base = format!("{}://{host}/v2/{}", if plain { "http" } else { "https" }, reference.repository());
        Ok(Self { reference, base, http, tokens, logins, access: Mutex::new(Access::Anonymous) })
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
        let url = format!("{}/{path}", self.base);
        let access = self.access.lock().await.clone();
        let mut response = self.send(&url, &access).await?;
        // A token may also run out in the middle of an image.
        let mut candidates = self.logins.iter().map(Some).chain([None]);
        while matches!(response.status(), StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
            let Some(login) = candidates.next() else {
                let advice = if self.logins.is_empty() { "there is no login for it" } else { "no login was accepted" };
                return Err(Error::Unavailable(format!("access to {url} is denied, and {advice}")));
            };
            if let Some(access) = self.log_in(login).await? {
                response = self.send(&url, &access).await?;
                *self.access.lock().await = access;
            }
        }
        match response.status() {
            StatusCode::OK => Ok(response),
            StatusCode::NOT_FOUND => Err(Error::Unavailable(format!("{url} was not found"))),
            status => Err(Error::Passing(format!("{url} answered {status}"))),
        }
    }

    /// `None` if the token service turns the login down.
    async fn log_in(&self, login: Option<&Login>) -> Result<Option<Access>, Error> {
        let auth = login.map_or(RegistryAuth::Anonymous, |Login { user, password }| {
            RegistryAuth::Basic(user.clone(), password.expose_secret().to_owned())
        });
        match self.tokens.auth(&self.reference, &auth, RegistryOperation::Pull).await {
            Ok(Some(token)) => Ok(Some(Access::Bearer(token.into()))),
            Ok(None) => Ok(login.cloned().map(Access::Basic)),
            Err(OciDistributionError::AuthenticationFailure(_)) => Ok(None),
            Err(OciDistributionError::RequestError(error)) => Err(self.unreachable(error)),
            // The other errors may quote the token service's answer.
            Err(_) => Err(Error::Passing("the registry's token service gave no token".to_owned())),
        }
    }

    async fn send(&self, url: &str, access: &Access) -> Result<Response, Error> {
        let request = self.http.get(url).header(ACCEPT, MANIFEST_TYPES);
        let request = match access {
            Access::Anonymous => request,
            Access::Basic(login) => request.basic_auth(&login.user, Some(login.password.expose_secret())),
            Access::Bearer(token) => request.bearer_auth(token.expose_secret()),
        };
        request.send().await.map_err(|error| self.unreachable(error))
    }

    /// The URL is left out: after a redirect it may carry a signature.
    fn unreachable(&self, error: reqwest::Error) -> Error {
        let why = causes(&error.without_url());
        let hint = match () {
            () if why.contains("certificate") => "; for a private CA see --registry-ca",
            () if why.contains("corrupt message") => "; for plain HTTP see --insecure-registry",
            () => "",
        };
        Error::Passing(format!("cannot reach {}: {why}{hint}", self.reference.resolve_registry()))
    }
}

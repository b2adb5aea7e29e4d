//! The SDK credential that `azure.json` describes, rebuilt from the files as they change.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::Context;
use azure_core::{
    cloud::CustomConfiguration,
    credentials::{AccessToken, TokenCredential, TokenRequestOptions},
    http::{ClientOptions, RetryOptions, Transport},
};
use azure_identity::{
    ClientAssertionCredential, ClientAssertionCredentialOptions, ClientSecretCredential, ClientSecretCredentialOptions,
    ManagedIdentityCredential, ManagedIdentityCredentialOptions, UserAssignedId, WorkloadIdentityCredential,
    WorkloadIdentityCredentialOptions,
};
use handover_common::{lock, output::causes};
use secrecy::ExposeSecret;
use tracing::warn;

use super::{
    certificate::Certificate,
    config::{AzureConfig, Identity, Proof},
    transport::Bounded,
};
use crate::key::Cloud;

/// For this long one credential, and so one token, serves a burst of first calls.
const REBUILD_AFTER: Duration = Duration::from_secs(5);

/// A credential that reads its files afresh for each new token. The SDK's pipeline caches that token, and asks for
/// one at a time.
#[derive(Debug)]
pub(super) struct Credential {
    path: PathBuf,
    cloud: &'static Cloud,
    http: reqwest::Client,
    current: Mutex<(Instant, Arc<dyn TokenCredential>)>,
}

impl Credential {
    pub(super) fn new(path: &Path, cloud: &'static Cloud, http: reqwest::Client) -> anyhow::Result<Self> {
        let current = Mutex::new((Instant::now(), build(path, cloud, &http)?));
        Ok(Self { path: path.to_owned(), cloud, http, current })
    }

    fn current(&self) -> Arc<dyn TokenCredential> {
        let mut current = lock(&self.current);
        if current.0.elapsed() >= REBUILD_AFTER {
            current.0 = Instant::now();
            match build(&self.path, self.cloud, &self.http) {
                Ok(credential) => current.1 = credential,
                Err(error) => warn!(error = causes(error.as_ref()), "keeping the previous credential"),
            }
        }
        current.1.clone()
    }
}

#[async_trait::async_trait]
impl TokenCredential for Credential {
    async fn get_token(
        &self,
        scopes: &[&str],
        options: Option<TokenRequestOptions<'_>>,
    ) -> azure_core::Result<AccessToken> {
        self.current().get_token(scopes, options).await
    }
}

fn build(path: &Path, cloud: &Cloud, http: &reqwest::Client) -> anyhow::Result<Arc<dyn TokenCredential>> {
    let identity = AzureConfig::load(path)?.identity(|name| std::env::var(name).ok());
    let (tenant, client, proof) = match identity.with_context(|| format!("in {}", path.display()))? {
        Identity::Managed { id } => return managed(id, cloud),
        Identity::Application { tenant, client, proof } => (tenant, client, proof),
    };
    let client_options = options(cloud, http);
    Ok(match proof {
        Proof::Secret(secret) => {
            let options = ClientSecretCredentialOptions { client_options };
            ClientSecretCredential::new(&tenant, client, secret.expose_secret().to_owned().into(), Some(options))?
        }
        Proof::Certificate { path, password } => {
            let audience = format!("https://{}/{tenant}/oauth2/v2.0/token", cloud.authority);
            let certificate = Certificate::parse(&fs_err::read(&path)?, password.expose_secret(), &client, audience)
                .with_context(|| format!("cannot use the certificate {}", path.display()))?;
            let options = ClientAssertionCredentialOptions { client_options };
            ClientAssertionCredential::new(tenant, client, certificate, Some(options))?
        }
        Proof::FederatedToken(file) => WorkloadIdentityCredential::new(Some(WorkloadIdentityCredentialOptions {
            credential_options: ClientAssertionCredentialOptions { client_options },
            client_id: Some(client),
            tenant_id: Some(tenant),
            token_file_path: Some(file),
        }))?,
    })
}

fn managed(id: Option<String>, cloud: &Cloud) -> anyhow::Result<Arc<dyn TokenCredential>> {
    // The endpoint is local to the machine: a proxy would answer with its own identity, or see our token.
    let direct = http_client().no_proxy().build()?;
    let user_assigned_id =
        id.map(|id| if id.starts_with('/') { UserAssignedId::ResourceId(id) } else { UserAssignedId::ClientId(id) });
    let options = ManagedIdentityCredentialOptions { user_assigned_id, client_options: options(cloud, &direct) };
    Ok(ManagedIdentityCredential::new(Some(options))?)
}

pub(super) fn http_client() -> reqwest::ClientBuilder {
    reqwest::Client::builder()
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(Duration::from_secs(5))
        // One HTTP/2 connection that died silently would hold up every call.
        .http1_only()
        .tcp_keepalive(Duration::from_secs(30))
}

/// The SDK would retry for a minute, far beyond an apiserver's deadline, so retrying is left to us.
pub(super) fn options(cloud: &Cloud, http: &reqwest::Client) -> ClientOptions {
    let mut authority = CustomConfiguration::default();
    authority.authority_host = format!("https://{}", cloud.authority);
    ClientOptions {
        retry: RetryOptions::none(),
        transport: Some(Transport::new(Arc::new(Bounded(http.clone())))),
        cloud: Some(Arc::new(authority.into())),
        ..ClientOptions::default()
    }
}

//! The SDK credential that `azure.json` describes, rebuilt from the files as they change.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::Context;
use azure_core::credentials::{AccessToken, TokenCredential, TokenRequestOptions};
use azure_identity::{
    ClientAssertionCredential, ClientAssertionCredentialOptions, ClientSecretCredential, ClientSecretCredentialOptions,
    ManagedIdentityCredential, ManagedIdentityCredentialOptions, UserAssignedId, WorkloadIdentityCredential,
    WorkloadIdentityCredentialOptions,
};
use handover_runtime::{lock, output::causes};
use jiff::Timestamp;
use secrecy::ExposeSecret;
use tracing::warn;

use super::{
    certificate::Certificate,
    config::{Authentication, AzureConfig, Identity},
    dataplane::DataPlaneIdentity,
    transport::{Http, Target},
};
use crate::key::azure::Cloud;

/// For this long one credential, and so one token, serves a burst of first calls.
const REBUILD_AFTER: Duration = Duration::from_secs(5);

/// A credential that reads its files afresh for each new token. The SDK's pipeline caches that token, and asks for
/// one at a time.
#[derive(Debug)]
pub(super) struct Credential {
    path: PathBuf,
    cloud: &'static Cloud,
    /// What to ask for in place of what the vault's challenge names.
    scope: Option<&'static str>,
    http: Http,
    current: Mutex<(Instant, Built)>,
}

#[derive(Debug)]
struct Built {
    credential: Arc<dyn TokenCredential>,
    /// When a data plane identity's certificate was issued.
    not_before: Option<Timestamp>,
}

impl Credential {
    pub(super) fn new(
        path: &Path,
        cloud: &'static Cloud,
        scope: Option<&'static str>,
        http: Http,
    ) -> anyhow::Result<Self> {
        let current = Mutex::new((Instant::now(), build(path, cloud, &http)?));
        Ok(Self { path: path.to_owned(), cloud, scope, http, current })
    }

    fn current(&self) -> Arc<dyn TokenCredential> {
        let mut current = lock(&self.current);
        if current.0.elapsed() >= REBUILD_AFTER {
            current.0 = Instant::now();
            match build(&self.path, self.cloud, &self.http) {
                Ok(built) if built.not_before.is_some() && built.not_before < current.1.not_before => {
                    warn!("keeping the previous credential, as the file now holds an older one");
                }
                Ok(built) => current.1 = built,
                Err(error) => warn!(error = causes(error.as_ref()), "keeping the previous credential"),
            }
        }
        current.1.credential.clone()
    }
}

#[async_trait::async_trait]
impl TokenCredential for Credential {
    async fn get_token(
        &self,
        scopes: &[&str],
        options: Option<TokenRequestOptions<'_>>,
    ) -> azure_core::Result<AccessToken> {
        self.current().get_token(self.scope.as_ref().map_or(scopes, std::slice::from_ref), options).await
    }
}

fn build(path: &Path, cloud: &Cloud, http: &Http) -> anyhow::Result<Built> {
    let identity = AzureConfig::load(path)?.identity(|name| std::env::var(name).ok());
    let credential = match identity.with_context(|| format!("in {}", path.display()))? {
        Identity::Managed { id } => managed(id, cloud)?,
        Identity::DataPlane(file) => return data_plane(&file, http),
        Identity::Application { tenant, client, authentication } => {
            application(tenant, client, authentication, cloud, http)?
        }
    };
    Ok(Built { credential, not_before: None })
}

fn application(
    tenant: String,
    client: String,
    authentication: Authentication,
    cloud: &Cloud,
    http: &Http,
) -> anyhow::Result<Arc<dyn TokenCredential>> {
    let authority = authority(cloud);
    let client_options = http.options(Target::SignIn, &authority);
    Ok(match authentication {
        Authentication::Secret(secret) => {
            let options = ClientSecretCredentialOptions { client_options };
            ClientSecretCredential::new(&tenant, client, secret.expose_secret().to_owned().into(), Some(options))?
        }
        Authentication::Certificate { path, password } => {
            let certificate = Certificate::parse(
                &fs_err::read(&path)?,
                password.expose_secret(),
                &client,
                audience(&authority, &tenant),
            )
            .with_context(|| format!("cannot use the certificate {}", path.display()))?;
            let options = ClientAssertionCredentialOptions { client_options };
            ClientAssertionCredential::new(tenant, client, certificate, Some(options))?
        }
        Authentication::FederatedToken(file) => {
            WorkloadIdentityCredential::new(Some(WorkloadIdentityCredentialOptions {
                credential_options: ClientAssertionCredentialOptions { client_options },
                client_id: Some(client),
                tenant_id: Some(tenant),
                token_file_path: Some(file),
            }))?
        }
    })
}

fn data_plane(file: &Path, http: &Http) -> anyhow::Result<Built> {
    let DataPlaneIdentity { tenant, client, authority, certificate, not_before } = DataPlaneIdentity::load(file)?;
    let certificate = Certificate::parse(&certificate, "", &client, audience(&authority, &tenant))
        .with_context(|| format!("cannot use the client_secret of {}", file.display()))?;
    let options = ClientAssertionCredentialOptions { client_options: http.options(Target::SignIn, &authority) };
    let credential = ClientAssertionCredential::new(tenant, client, certificate.sending_chain(), Some(options))?;
    Ok(Built { credential, not_before })
}

fn managed(id: Option<String>, cloud: &Cloud) -> anyhow::Result<Arc<dyn TokenCredential>> {
    // The endpoint is local to the machine: a proxy would answer with its own identity, or see our token.
    let client_options = Http::direct()?.options(Target::SignIn, &authority(cloud));
    let user_assigned_id =
        id.map(|id| if id.starts_with('/') { UserAssignedId::ResourceId(id) } else { UserAssignedId::ClientId(id) });
    Ok(ManagedIdentityCredential::new(Some(ManagedIdentityCredentialOptions { user_assigned_id, client_options }))?)
}

pub(super) fn authority(cloud: &Cloud) -> String {
    format!("https://{}", cloud.authority)
}

fn audience(authority: &str, tenant: &str) -> String {
    format!("{authority}/{tenant}/oauth2/v2.0/token")
}

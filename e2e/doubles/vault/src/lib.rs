//! A double of Azure Key Vault, Managed HSM and their sign-in, with real cryptography.
//!
//! It is a proxy on loopback that answers for Azure's true host names under a throw-away authority, so a client needs
//! only `HTTPS_PROXY` and `SSL_CERT_FILE`. It forwards nothing. It shares no code with the plugin, so that the two
//! cannot agree by sharing a mistake.
//!
//! The challenge, the answers to cryptographic calls and the differences between the two services follow Azure's
//! documentation and its SDKs' recordings. The error codes for key states, and the answer to an algorithm that does
//! not suit the key, are not confirmed against Azure.

mod keys;
mod server;
mod signin;
mod vault;

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, SocketAddr},
    sync::{Arc, Mutex},
};

use anyhow::Result;
use handover_lab::pki::Authority;
use handover_runtime::lock;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

pub use self::{
    signin::{CLIENT, Directory, SignIn, TENANT},
    vault::{Call, Vault},
};

/// One of Azure's clouds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Cloud {
    /// Its name in `azure.json`.
    pub name: &'static str,
    /// What follows `vault.` or `managedhsm.` in its host names.
    pub domain: &'static str,
    /// The host that signs clients in.
    pub authority: &'static str,
}

/// The five clouds, the public one first.
pub const CLOUDS: [Cloud; 5] = [
    Cloud { name: "AzurePublicCloud", domain: "azure.net", authority: "login.microsoftonline.com" },
    Cloud { name: "AzureUSGovernmentCloud", domain: "usgovcloudapi.net", authority: "login.microsoftonline.us" },
    Cloud { name: "AzureChinaCloud", domain: "azure.cn", authority: "login.chinacloudapi.cn" },
    Cloud { name: "AzureGermanCloud", domain: "microsoftazure.de", authority: "login.microsoftonline.de" },
    Cloud { name: "AzureBleuCloud", domain: "sovcloud-api.fr", authority: "login.sovcloud-identity.fr" },
];

#[derive(Default)]
struct State {
    directory: Directory,
    vaults: BTreeMap<String, Vault>,
    tunnels: Vec<String>,
    flooding: Option<String>,
}

/// The running double. Dropping it stops it.
pub struct Azure {
    state: Arc<Mutex<State>>,
    proxy: SocketAddr,
    identity: SocketAddr,
    relay: SocketAddr,
    authority: String,
    _servers: [AbortOnDropHandle<()>; 3],
}

impl Azure {
    /// Starts it, with no vaults.
    pub async fn start() -> Result<Self> {
        handover_runtime::process::install_tls_provider();
        let authority = Authority::new()?;
        let state = Arc::<Mutex<State>>::default();
        let proxy = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let identity = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let relay = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        Ok(Self {
            relay: relay.local_addr()?,
            proxy: proxy.local_addr()?,
            identity: identity.local_addr()?,
            authority: authority.certificate(),
            _servers: [
                AbortOnDropHandle::new(tokio::spawn(server::proxy(proxy, server::tls(&authority)?, state.clone()))),
                AbortOnDropHandle::new(tokio::spawn(server::identity(identity, state.clone()))),
                AbortOnDropHandle::new(tokio::spawn(server::relay(relay, state.clone()))),
            ],
            state,
        })
    }

    /// The value for `HTTPS_PROXY`.
    pub fn proxy_url(&self) -> String {
        format!("http://{}", self.proxy)
    }

    /// The values for `--proxy-address` and `--proxy-port`. It signs clients in to the public cloud.
    pub fn relay_address(&self) -> SocketAddr {
        self.relay
    }

    /// The value for `IDENTITY_ENDPOINT`: a managed identity endpoint on loopback.
    pub fn identity_url(&self) -> String {
        format!("http://{}/token", self.identity)
    }

    /// The content for `SSL_CERT_FILE`.
    pub fn authority(&self) -> &str {
        &self.authority
    }

    /// An `azure.json` that signs in with the client secret.
    pub fn azure_json(&self, cloud: Cloud) -> Value {
        let secret = self.directory(|directory| directory.secret.clone());
        json!({"cloud": cloud.name, "tenantId": TENANT, "aadClientId": CLIENT, "aadClientSecret": secret})
    }

    /// Looks at or changes the vault at `host`, such as `prod.managedhsm.azure.net`. The first use creates it.
    pub fn vault<T>(&self, host: &str, with: impl FnOnce(&mut Vault) -> T) -> T {
        with(lock(&self.state).vaults.entry(host.to_ascii_lowercase()).or_default())
    }

    /// Looks at or changes who may sign in.
    pub fn directory<T>(&self, with: impl FnOnce(&mut Directory) -> T) -> T {
        with(&mut lock(&self.state).directory)
    }

    /// Makes every answer of one host endless, or of none.
    pub fn flood(&self, host: Option<&str>) {
        lock(&self.state).flooding = host.map(str::to_owned);
    }

    /// Every credential, every token, and every data key that a vault was given to wrap.
    pub fn secrets(&self) -> Vec<Vec<u8>> {
        let state = lock(&self.state);
        let Directory { secret, federated_token, identity_header, tokens, .. } = &state.directory;
        let texts = [secret, federated_token, identity_header].into_iter().chain(tokens.keys());
        let data_keys = state.vaults.values().flat_map(|vault| &vault.plaintexts);
        texts.map(|text| text.as_bytes().to_vec()).chain(data_keys.cloned()).collect()
    }

    /// The host of every connection that the proxy was asked for, refused ones included.
    pub fn tunnels(&self) -> Vec<String> {
        lock(&self.state).tunnels.clone()
    }
}

fn random_hex() -> String {
    format!("{:032x}", fastrand::u128(..))
}

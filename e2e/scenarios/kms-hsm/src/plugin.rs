//! A running plugin, and an apiserver's side of its socket.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use handover_lab::{Process, free_port, workspace::Profile};
use kms_hsm::{
    key::Key,
    proto::{self, v1, v2},
};
use tonic::{Request, Status, transport::Channel};

use crate::vault::TestVault;

/// What an apiserver would have wrapped.
pub const DATA_KEY: &[u8; 32] = b"thirty-two bytes of data key....";
/// Far above an apiserver's, so that a loaded machine fails no test.
const DEADLINE: Duration = Duration::from_secs(60);

type ClientV1 = v1::key_management_service_client::KeyManagementServiceClient<Channel>;
type Client = v2::key_management_service_client::KeyManagementServiceClient<Channel>;

/// A plugin's process.
pub struct Plugin {
    /// The process.
    pub process: Process,
    /// Its socket.
    pub socket: PathBuf,
    /// A KMS v2 client.
    pub client: Client,
    v1: ClientV1,
    health_port: u16,
    metrics_port: u16,
}

/// The flags that name `key`, with one dash as Go allows.
pub fn key_flags(key: &Key) -> Vec<String> {
    vec![format!("-key-name={}", key.azure().name()), "-key-version".to_owned(), key.azure().version().to_owned()]
}

/// A request with the usual deadline.
pub fn request<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.set_timeout(DEADLINE);
    request
}

impl Plugin {
    /// Starts one on the socket `NAME.sock`, and waits until it is alive.
    pub async fn start(vault: &TestVault, name: &str, flags: &[String], profile: Profile) -> Result<Self> {
        let (health_port, metrics_port) = (free_port()?, free_port()?);
        let socket = vault.sandbox.dir().join(format!("{name}.sock"));
        let mut command = vault.command(profile).await?;
        // There is no `plugin` before the flags: this is how the image of the existing plugin is run.
        command.arg("--config-file-path").arg(&vault.config).args([
            format!("--listen-addr=unix://{}", socket.display()),
            format!("--keyvault-name={}", vault.host.split('.').next().unwrap_or_default()),
            format!("--managed-hsm={}", vault.host.contains(".managedhsm.")),
            format!("--healthz-port={health_port}"),
            format!("--metrics-addr={metrics_port}"),
            "--bind-address=127.0.0.1".to_owned(),
        ]);
        let process = vault.sandbox.start(&format!("plugin-{name}"), command.args(flags))?;
        let (client, v1) = (Client::new(proto::channel(&socket)), ClientV1::new(proto::channel(&socket)));
        let plugin = Self { client, v1, process, socket, health_port, metrics_port };
        plugin.process.ready(async || plugin.probe("/healthz").await.map(drop)).await?;
        Ok(plugin)
    }

    /// Reads a path of the health port. Any status but 200 is an error that quotes the body.
    pub async fn probe(&self, path: &str) -> Result<String> {
        get(self.health_port, path).await
    }

    /// Reads the metrics port.
    pub async fn metrics(&self) -> Result<String> {
        get(self.metrics_port, "/metrics").await
    }

    /// Calls `Status`.
    pub async fn status(&self) -> Result<v2::StatusResponse, Status> {
        Ok(self.client.clone().status(request(v2::StatusRequest {})).await?.into_inner())
    }

    /// Has [`DATA_KEY`] encrypted, and returns the request that an apiserver would later decrypt it with.
    pub async fn encrypt(&self) -> Result<v2::DecryptRequest, Status> {
        let message = v2::EncryptRequest { plaintext: DATA_KEY.into(), uid: "test".to_owned() };
        let v2::EncryptResponse { ciphertext, key_id, annotations } =
            self.client.clone().encrypt(request(message)).await?.into_inner();
        Ok(v2::DecryptRequest { ciphertext, key_id, annotations, uid: "test".to_owned() })
    }

    /// Calls `Decrypt`.
    pub async fn decrypt(&self, stored: &v2::DecryptRequest) -> Result<Vec<u8>, Status> {
        Ok(self.client.clone().decrypt(request(stored.clone())).await?.into_inner().plaintext)
    }

    /// Calls KMS v1's `Encrypt`.
    pub async fn encrypt_v1(&self, plain: &[u8]) -> Result<Vec<u8>, Status> {
        let message = v1::EncryptRequest { plain: plain.into(), ..Default::default() };
        Ok(self.v1.clone().encrypt(request(message)).await?.into_inner().cipher)
    }

    /// Calls KMS v1's `Decrypt`.
    pub async fn decrypt_v1(&self, cipher: &[u8]) -> Result<Vec<u8>, Status> {
        let message = v1::DecryptRequest { cipher: cipher.into(), ..Default::default() };
        Ok(self.v1.clone().decrypt(request(message)).await?.into_inner().plain)
    }
}

async fn get(port: u16, path: &str) -> Result<String> {
    let response = loopback_client()?.get(format!("http://127.0.0.1:{port}{path}")).send().await?;
    let (status, body) = (response.status(), response.text().await?);
    anyhow::ensure!(status.is_success(), "{path} answered {status}: {body}");
    Ok(body)
}

/// A client for plain HTTP on loopback.
pub(crate) fn loopback_client() -> Result<reqwest::Client> {
    reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(DEADLINE).build().context("no HTTP client")
}

//! A double of the plugins that clusters are adopted from. It is as strict as they are about what it reads.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use anyhow::Result;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use handover_common::hash::sha256_hex;
use kms_hsm::{
    encoding::Encoding,
    key::Key,
    proto::v2::{
        DecryptRequest, DecryptResponse, EncryptRequest, EncryptResponse, StatusRequest, StatusResponse,
        key_management_service_server::{KeyManagementService, KeyManagementServiceServer},
    },
};
use tokio::{net::UnixListener, sync::oneshot, task::JoinHandle};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response, Status};

use crate::vault::TestVault;

const ALGORITHM: &str = "RSA-OAEP-256";

/// Azure/kubernetes-kms or OpenShift's fork: one key, and one encoding.
struct AzurePlugin {
    vault: Arc<TestVault>,
    key: Key,
    encoding: Encoding,
}

pub(crate) struct Running(oneshot::Sender<()>, JoinHandle<Result<(), tonic::transport::Error>>);

pub(crate) fn start(vault: &Arc<TestVault>, key: &Key, socket: &Path) -> Result<Running> {
    start_as(Encoding::Azure, vault, key, socket)
}

pub(crate) fn start_as(encoding: Encoding, vault: &Arc<TestVault>, key: &Key, socket: &Path) -> Result<Running> {
    fs_err::remove_file(socket).ok();
    let incoming = UnixListenerStream::new(UnixListener::bind(socket)?);
    let service = KeyManagementServiceServer::new(AzurePlugin { vault: vault.clone(), key: key.clone(), encoding });
    let (stop, stopped) = oneshot::channel();
    let server = tonic::transport::Server::builder().add_service(service);
    Ok(Running(stop, tokio::spawn(server.serve_with_incoming_shutdown(incoming, async { _ = stopped.await }))))
}

impl Running {
    /// Stops it. Its socket file stays behind.
    pub(crate) async fn stop(self) -> Result<()> {
        drop(self.0);
        Ok(self.1.await??)
    }
}

impl AzurePlugin {
    fn key_id(&self) -> String {
        sha256_hex(self.key.to_string())
    }

    async fn operate(&self, operation: &str, value: &[u8]) -> Result<Vec<u8>, Status> {
        self.vault
            .operate(&self.key, operation, ALGORITHM, value)
            .await
            .map_err(|error| Status::unknown(error.to_string()))
    }
}

fn annotations() -> BTreeMap<String, Vec<u8>> {
    [("version.azure.akv.io".into(), "1".into()), ("algorithm.azure.akv.io".into(), ALGORITHM.into())].into()
}

#[tonic::async_trait]
impl KeyManagementService for AzurePlugin {
    async fn status(&self, _: Request<StatusRequest>) -> Result<Response<StatusResponse>, Status> {
        Ok(Response::new(StatusResponse { version: "v2beta1".into(), healthz: "ok".into(), key_id: self.key_id() }))
    }

    async fn encrypt(&self, request: Request<EncryptRequest>) -> Result<Response<EncryptResponse>, Status> {
        let plaintext = &request.get_ref().plaintext;
        let ciphertext = match self.encoding {
            Encoding::Azure => BASE64.encode(self.operate("encrypt", plaintext).await?).into(),
            Encoding::Openshift => self.operate("encrypt", BASE64.encode(plaintext).as_bytes()).await?,
        };
        Ok(Response::new(EncryptResponse { ciphertext, key_id: self.key_id(), annotations: annotations() }))
    }

    async fn decrypt(&self, request: Request<DecryptRequest>) -> Result<Response<DecryptResponse>, Status> {
        let stored = request.into_inner();
        let annotated = annotations().iter().all(|(name, value)| stored.annotations.get(name) == Some(value));
        if !annotated || stored.key_id != self.key_id() {
            return Err(Status::unknown("this is not under the plugin's key"));
        }
        let decode = |text: &[u8]| BASE64.decode(text).map_err(|_| Status::unknown("this is the other encoding"));
        let plaintext = match self.encoding {
            Encoding::Azure => self.operate("decrypt", &decode(&stored.ciphertext)?).await?,
            Encoding::Openshift => decode(&self.operate("decrypt", &stored.ciphertext).await?)?,
        };
        Ok(Response::new(DecryptResponse { plaintext }))
    }
}

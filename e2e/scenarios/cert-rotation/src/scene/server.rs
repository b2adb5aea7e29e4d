//! TLS servers in the pods' places.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
};

use anyhow::{Context, Result};
use futures::FutureExt;
use handover_lab::Stage;
use handover_runtime::lock;
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::{Api, ResourceExt};
use rustls::{
    ServerConfig,
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

pub const PORT: u16 = 8443;

/// A pod template annotation: the server reads its Secret anew for each connection.
pub const RELOADS: &str = "example.test/reloads";
/// A pod template annotation: the server uses this Secret, not the one that it mounts.
pub const SERVES: &str = "example.test/serves";

/// The `app` labels of the pods that were connected to.
#[derive(Default)]
pub struct Visited(pub Mutex<BTreeSet<String>>);

/// From now on each new pod reads its first Secret when it starts, and serves it on [`PORT`].
pub fn run_in_pods(stage: &Stage) {
    let secrets = Api::<Secret>::namespaced(stage.cluster().client(), stage.namespace());
    let visited = stage.state::<Visited>();
    stage.cluster().kubelet.run(stage.namespace(), move |pod, address| {
        let (secrets, visited) = (secrets.clone(), visited.clone());
        async move {
            let name = secret_of(&pod).context("the pod mounts no Secret")?;
            let mut acceptor = load(&secrets, &name).await?;
            let listener = TcpListener::bind((address, PORT)).await?;
            let serve = async move {
                while let Ok((socket, _)) = listener.accept().await {
                    lock(&visited.0).extend(pod.labels().get("app").cloned());
                    if pod.annotations().contains_key(RELOADS) {
                        acceptor = load(&secrets, &name).await.unwrap_or(acceptor);
                    }
                    tokio::spawn(acceptor.accept(socket));
                }
            };
            Ok(serve.boxed())
        }
    });
}

fn secret_of(pod: &Pod) -> Option<String> {
    let mounted = || pod.spec.as_ref()?.volumes.as_ref()?.first()?.secret.as_ref()?.secret_name.clone();
    pod.annotations().get(SERVES).cloned().or_else(mounted)
}

async fn load(secrets: &Api<Secret>, name: &str) -> Result<TlsAcceptor> {
    let data = secrets.get(name).await?.data.unwrap_or_default();
    let value = |key: &str| data.get(key).map(|value| value.0.as_slice()).context("a value is missing");
    let (certificate, key) =
        (CertificateDer::from_pem_slice(value("tls.crt")?)?, PrivateKeyDer::from_pem_slice(value("tls.key")?)?);
    let builder =
        ServerConfig::builder_with_provider(Arc::new(default_provider())).with_safe_default_protocol_versions()?;
    Ok(Arc::new(builder.with_no_client_auth().with_single_cert(vec![certificate], key)?).into())
}

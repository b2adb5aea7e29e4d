//! Asks a pod which certificate it serves.
//!
//! The address comes from the status of one of the workload's own pods, and no proxy is used. We send a handshake and
//! nothing else. We trust the peer with nothing, so there is nothing to verify: its certificate is compared byte for
//! byte with the Secret's.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use rustls::{
    ClientConfig, DigitallySignedStruct, Error, SignatureScheme,
    client::{
        Resumption,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, ServerName, UnixTime},
};
use tokio::{io::AsyncWriteExt, net::TcpStream};
use tokio_rustls::TlsConnector;

use crate::material::{Digest, certificate_id};

const DEADLINE: Duration = Duration::from_secs(3);

/// The digest of the leaf that is served at `address`, or why none was.
pub async fn served_leaf(address: SocketAddr, server_name: Option<&str>) -> Result<Digest, String> {
    let recorder = Arc::new(LeafRecorder::default());
    let builder =
        ClientConfig::builder_with_provider(Arc::new(default_provider())).with_safe_default_protocol_versions();
    let builder = builder.map_err(|error| error.to_string())?;
    let mut config = builder.dangerous().with_custom_certificate_verifier(recorder.clone()).with_no_client_auth();
    // A resumed session would show the certificate of its first handshake.
    config.resumption = Resumption::disabled();
    let name = server_name.and_then(|name| ServerName::try_from(name.to_owned()).ok()).unwrap_or(address.ip().into());
    let handshake = async {
        let socket = TcpStream::connect(address).await?;
        TlsConnector::from(Arc::new(config)).connect(name, socket).await?.shutdown().await
    };
    // A server that wants a client certificate ends the handshake, but has sent its own by then.
    match (tokio::time::timeout(DEADLINE, handshake).await, recorder.0.get()) {
        (_, Some(leaf)) => Ok(*leaf),
        (Ok(Err(error)), None) => Err(error.to_string()),
        _ => Err("no answer in time".to_owned()),
    }
}

#[derive(Debug, Default)]
struct LeafRecorder(std::sync::OnceLock<Digest>);

impl ServerCertVerifier for LeafRecorder {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.0.get_or_init(|| certificate_id(leaf));
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        let mut schemes = default_provider().signature_verification_algorithms.supported_schemes();
        schemes.push(SignatureScheme::ED448);
        schemes
    }
}

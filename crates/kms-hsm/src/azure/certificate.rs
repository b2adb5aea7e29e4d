//! Signing in with a certificate. The SDK's own credential for this needs OpenSSL, so we sign its assertion.

use anyhow::{Context, anyhow};
use aws_lc_rs::{
    digest, rand,
    rsa::KeyPair,
    signature::{KeyPair as _, RSA_PKCS1_SHA256},
};
use azure_core::{error::ErrorKind, http::ClientMethodOptions};
use azure_identity::ClientAssertion;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use handover_runtime::{clock, jwt};
use p12_keystore::{KeyStore, Pkcs12ImportPolicy};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use serde_json::json;

use crate::files;

const LIFETIME_SECONDS: i64 = 600;

#[derive(Debug)]
pub(super) struct Certificate {
    key: KeyPair,
    thumbprint: String,
    /// The leaf first.
    chain: Vec<Vec<u8>>,
    sends_chain: bool,
    client: String,
    audience: String,
}

impl Certificate {
    /// Takes PKCS#12, or PEM with an unencrypted key.
    pub(super) fn parse(file: &[u8], password: &str, client: &str, audience: String) -> anyhow::Result<Self> {
        let pem = files::decode_pem(file);
        let mut chain: Vec<_> = CertificateDer::pem_slice_iter(&pem).flatten().map(|found| found.to_vec()).collect();
        let key = if chain.is_empty() {
            let store = KeyStore::from_pkcs12(file, password, Pkcs12ImportPolicy::Relaxed)
                .map_err(|_| anyhow!("it is neither PEM nor PKCS#12, or aadClientCertPassword is wrong"))?;
            let (_, found) = store.private_key_chain().context("it has no private key")?;
            chain.extend(found.certs().iter().map(|certificate| certificate.as_der().to_vec()));
            found.key().as_der().to_vec()
        } else {
            PrivateKeyDer::from_pem_slice(&pem).ok().context("it has no unencrypted private key")?.secret_der().to_vec()
        };
        let key = KeyPair::from_pkcs8(&key).or_else(|_| KeyPair::from_der(&key)).ok();
        let key = key.context("its key is not RSA of at least 2048 bits")?;
        let public = key.public_key().as_ref();
        let leaf = chain.iter().position(|certificate| certificate.windows(public.len()).any(|part| part == public));
        chain[..=leaf.context("it has no certificate for its key")?].rotate_right(1);
        Ok(Self {
            // The thumbprint only names the certificate to Entra ID.
            thumbprint: BASE64.encode(digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, &chain[0])),
            key,
            chain,
            sends_chain: false,
            client: client.to_owned(),
            audience,
        })
    }

    /// For a certificate that Entra ID trusts by its subject and issuer, and so has no copy of.
    pub(super) fn sending_chain(self) -> Self {
        Self { sends_chain: true, ..self }
    }

    fn sign(&self) -> Result<String, aws_lc_rs::error::Unspecified> {
        let now = clock::local().as_second();
        let mut id = [0; 16];
        rand::fill(&mut id)?;
        let mut header = json!({"alg": "RS256", "typ": "JWT", "x5t": self.thumbprint});
        if self.sends_chain {
            header["x5c"] = self.chain.iter().map(|certificate| BASE64_STANDARD.encode(certificate)).collect();
        }
        let claims = json!({
            "aud": self.audience, "iss": self.client, "sub": self.client,
            "jti": BASE64.encode(id), "nbf": now, "exp": now + LIFETIME_SECONDS,
        });
        jwt::encode(&header, &claims, |signed| {
            let mut signature = vec![0; self.key.public_modulus_len()];
            self.key.sign(&RSA_PKCS1_SHA256, &rand::SystemRandom::new(), signed, &mut signature).map(|()| signature)
        })
    }
}

#[async_trait::async_trait]
impl ClientAssertion for Certificate {
    async fn secret(&self, _: Option<ClientMethodOptions<'_>>) -> azure_core::Result<String> {
        self.sign().map_err(|_| azure_core::Error::with_message(ErrorKind::Credential, "cannot sign the assertion"))
    }
}

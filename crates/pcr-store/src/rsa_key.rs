//! Attestation keys, in the form of Trustee's claim `ak_public`.

use aws_lc_rs::{encoding::AsDer, rsa};
use base64::{Engine, engine::general_purpose::STANDARD};
use x509_parser::{prelude::FromDer, public_key::PublicKey, x509::SubjectPublicKeyInfo};

use crate::pem;

/// Why `publicKey` is not trusted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum InvalidKey {
    /// It is no public key.
    #[error("publicKey is not one PEM block \"PUBLIC KEY\"")]
    NotPem,
    /// It is of another kind.
    #[error(
        "publicKey is not an RSA key, and Trustee verifies only RSASSA quotes: make one with \
     `tpm2_createak -G rsa -s rsassa`"
    )]
    NotRsa,
    /// Someone else could work out its private key.
    #[error("publicKey has fewer than 2048 bits")]
    TooShort,
    /// It is the wrong half.
    #[error("publicKey holds a private key, which is no longer secret: make a new key, and give its public half")]
    Private,
}

/// A PEM public key in the form of Trustee's claim `ak_public`, which is compared exactly.
pub fn ak_public(text: &str) -> Result<String, InvalidKey> {
    if text.contains("PRIVATE KEY-----") {
        return Err(InvalidKey::Private);
    }
    let from_pkcs1 = || {
        let key = rsa::PublicKey::from_der(&pem::block(text.as_bytes(), "RSA PUBLIC KEY").ok()?).ok()?;
        Some(key.as_der().ok()?.as_ref().to_vec())
    };
    ak_of(&pem::block(text.as_bytes(), "PUBLIC KEY").ok().or_else(from_pkcs1).ok_or(InvalidKey::NotPem)?)
}

fn ak_of(der: &[u8]) -> Result<String, InvalidKey> {
    match SubjectPublicKeyInfo::from_der(der) {
        Ok(([], key)) => match key.parsed() {
            Ok(PublicKey::RSA(key)) if key.key_size() >= 2048 => Ok(STANDARD.encode(der)),
            Ok(PublicKey::RSA(_)) => Err(InvalidKey::TooShort),
            _ => Err(InvalidKey::NotRsa),
        },
        _ => Err(InvalidKey::NotPem),
    }
}

/// Whether `ak` is a key that [`ak_public`] would accept.
pub fn is_valid_ak(ak: &str) -> bool {
    STANDARD.decode(ak).is_ok_and(|der| ak_of(&der).is_ok())
}

//! Administrators' keys and tokens.

use anyhow::{Context, Result};
use aws_lc_rs::{
    encoding::AsDer,
    signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey},
};
use base64::{
    Engine,
    engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD},
};
use jiff::Timestamp;
use serde_json::{Value, json};

/// An Ed25519 key pair, in PEM.
#[derive(Debug, Clone)]
pub struct Admin {
    /// What upstream keeps under `private.key`.
    pub private: String,
    /// What upstream keeps under `public.pub`.
    pub public: String,
}

impl Admin {
    /// Makes a new one.
    pub fn generate() -> Result<Self> {
        let key = Ed25519KeyPair::generate()?;
        let pem =
            |label, der: &[u8]| format!("-----BEGIN {label}-----\n{}\n-----END {label}-----\n", STANDARD.encode(der));
        Ok(Self {
            private: pem("PRIVATE KEY", key.to_pkcs8v1()?.as_ref()),
            public: pem("PUBLIC KEY", key.public_key().as_der()?.as_ref()),
        })
    }

    /// A token that is good for five minutes.
    pub fn token(&self) -> Result<String> {
        let now = Timestamp::now().as_second();
        self.sign(&json!({"role": "admin", "iat": now, "exp": now + 300}))
    }

    /// A token with these claims.
    pub fn sign(&self, claims: &Value) -> Result<String> {
        let key = Ed25519KeyPair::from_pkcs8_maybe_unchecked(&der(&self.private)?)?;
        let signed = [&json!({"alg": "EdDSA", "typ": "JWT"}), claims]
            .map(|part| URL_SAFE_NO_PAD.encode(part.to_string()))
            .join(".");
        Ok(format!("{signed}.{}", URL_SAFE_NO_PAD.encode(key.sign(signed.as_bytes()))))
    }
}

fn der(pem: &str) -> Result<Vec<u8>> {
    Ok(STANDARD.decode(pem.lines().filter(|line| !line.starts_with("-----")).collect::<String>())?)
}

pub(crate) fn public_key(pem: &str) -> Result<Vec<u8>> {
    Ok(der(pem)?.last_chunk::<32>().context("this is no Ed25519 public key")?.to_vec())
}

/// The claims of a token that `key` has signed, and that has not expired.
pub(crate) fn verify(token: &str, key: &[u8]) -> Option<Value> {
    let (signed, signature) = token.rsplit_once('.')?;
    UnparsedPublicKey::new(&ED25519, key).verify(signed.as_bytes(), &URL_SAFE_NO_PAD.decode(signature).ok()?).ok()?;
    let part = |text| serde_json::from_slice::<Value>(&URL_SAFE_NO_PAD.decode(text).ok()?).ok();
    let (header, claims) = signed.split_once('.')?;
    let claims = part(claims)?;
    (part(header)?["alg"] == "EdDSA" && claims["exp"].as_i64()? > Timestamp::now().as_second()).then_some(claims)
}

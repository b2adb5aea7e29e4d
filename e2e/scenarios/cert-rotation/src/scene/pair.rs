//! Certificates for scenarios.

use std::time::Duration;

use anyhow::Result;
use base64::{Engine, engine::general_purpose::STANDARD};
use handover_common::hash::sha256_hex;
use jiff::{SignedDuration, Timestamp};
use rcgen::{CertificateParams, DnType, Issuer, KeyPair};
use serde_json::{Value, json};

use super::second_of;

/// The values of `tls.crt` and `tls.key`.
#[derive(Clone)]
pub struct Pair {
    pub certificate: Vec<u8>,
    pub key: Vec<u8>,
    pub expires: Timestamp,
}

/// This many days from now, which may be negative.
pub fn in_days(days: i64) -> Timestamp {
    Timestamp::now() + SignedDuration::from_hours(24 * days)
}

impl Pair {
    /// Valid since yesterday, for 90 days.
    pub fn new() -> Result<Self> {
        Self::until(in_days(90))
    }

    pub fn until(expires: Timestamp) -> Result<Self> {
        Self::valid(in_days(-1).min(expires), expires)
    }

    pub fn valid(begins: Timestamp, expires: Timestamp) -> Result<Self> {
        let key = KeyPair::generate()?;
        let certificate = params(begins, expires)?.self_signed(&key)?;
        Ok(Self { certificate: certificate.pem().into(), key: key.serialize_pem().into(), expires: second_of(expires) })
    }

    /// What cert-manager writes while it waits for the issuer.
    pub fn temporary() -> Result<Self> {
        let (key, expires) = (KeyPair::generate()?, in_days(90));
        let (mut issuer, mut leaf) = (CertificateParams::default(), params(in_days(-1), expires)?);
        issuer.distinguished_name.push(DnType::CommonName, "cert-manager.local");
        leaf.distinguished_name.push(DnType::CustomDnType(vec![2, 5, 4, 5]), "1234567890");
        let certificate = leaf.signed_by(&key, &Issuer::new(issuer, KeyPair::generate()?))?;
        Ok(Self { certificate: certificate.pem().into(), key: key.serialize_pem().into(), expires })
    }

    pub fn raw(certificate: impl Into<Vec<u8>>, key: impl Into<Vec<u8>>) -> Self {
        Self { certificate: certificate.into(), key: key.into(), expires: Timestamp::MAX }
    }

    /// One certificate with another's key.
    pub fn mismatched() -> Result<Self> {
        Ok(Self::raw(Self::new()?.certificate, Self::new()?.key))
    }

    /// OpenShift's canary hash, worked out apart from the controller's code.
    pub fn hash(&self) -> String {
        sha256_hex([&self.certificate[..], b"|", &self.key].concat())
    }

    /// As a Secret's `data`.
    pub fn data(&self) -> Value {
        json!({"tls.crt": STANDARD.encode(&self.certificate), "tls.key": STANDARD.encode(&self.key)})
    }

    pub fn secret(&self, name: &str) -> Value {
        json!({
            "apiVersion": "v1", "kind": "Secret", "metadata": {"name": name},
            "type": "kubernetes.io/tls", "data": self.data(),
        })
    }
}

fn params(begins: Timestamp, expires: Timestamp) -> Result<CertificateParams> {
    let time =
        |time: Timestamp| rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(time.as_second().unsigned_abs());
    let mut params = CertificateParams::new(["app.example.test".to_owned()])?;
    (params.not_before, params.not_after) = (time(begins), time(expires));
    Ok(params)
}

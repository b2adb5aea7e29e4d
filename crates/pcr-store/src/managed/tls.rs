//! The certificates of a managed Trustee. Nodes carry the CA, so only the server's certificate is ever renewed.

use std::time::SystemTime;

use handover_common::conditions::Because;
use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use rcgen::{Certificate, CertificateParams, ExtendedKeyUsagePurpose, Issuer, KeyUsagePurpose};
use x509_parser::{certificate::X509Certificate, prelude::FromDer};

use super::keys::{Keys, authority, cannot_make, generate, key_pair, named, put};
use crate::{
    api::{Finding, Managed, Reason, Trustee},
    pem,
};

/// The CA's certificate.
pub const CA: &str = "ca.crt";
/// Its key, which stays out of the pod.
pub const CA_KEY: &str = "ca.key";
/// The server's certificate.
pub const CERTIFICATE: &str = "tls.crt";
/// Its key.
pub const KEY: &str = "tls.key";

const CA_NAME: &str = "Trustee server authority";
const LIFETIME: SignedDuration = SignedDuration::from_hours(365 * 24);
const RENEW_BEFORE: SignedDuration = SignedDuration::from_hours(120 * 24);
/// A node that is booting has not set its clock yet.
const BACKDATING: SignedDuration = SignedDuration::from_hours(30 * 24);

/// Adds the CA if there is none, and a server certificate for `names` unless there is a good one.
pub fn complete(mut keys: Keys, names: &[String], now: Timestamp) -> Result<Keys, Finding> {
    if !keys.contains_key(CA) && !keys.contains_key(CA_KEY) {
        let key = generate().map_err(cannot_make)?;
        let certificate = authority(CA_NAME).self_signed(&key).map_err(cannot_make)?;
        put(&mut keys, [(CA, certificate.pem()), (CA_KEY, key.serialize_pem())]);
    }
    let key = key_pair(&keys, CA_KEY).filter(|key| {
        let own = authority(CA_NAME).self_signed(key);
        own.is_ok_and(|own| compare(&keys, CA, &own, is_same_party))
    });
    let issuer = Issuer::new(
        authority(CA_NAME),
        key.ok_or_else(|| {
            Reason::InvalidSecret.because(
                "ca.crt and ca.key are not the CA that pcr-store made: restore them, or remove both for a new CA, \
                 which every node then needs. For a CA of your own, use tlsSecretRef",
            )
        })?,
    );

    let params =
        server(names, now).map_err(|error| Reason::InvalidSecret.because(format!("a server name: {error}")))?;
    // What would be issued now differs from a good certificate only in its dates.
    let is_good = |stored: &X509Certificate, fresh: &X509Certificate| {
        is_same_party(stored, fresh)
            && stored.extensions() == fresh.extensions()
            && stored.validity().not_after.timestamp() > (now + RENEW_BEFORE).as_second()
    };
    let fresh = key_pair(&keys, KEY).and_then(|key| params.signed_by(&key, &issuer).ok());
    if !fresh.is_some_and(|fresh| compare(&keys, CERTIFICATE, &fresh, is_good)) {
        let key = generate().map_err(cannot_make)?;
        let certificate = params.signed_by(&key, &issuer).map_err(cannot_make)?;
        put(&mut keys, [(CERTIFICATE, certificate.pem()), (KEY, key.serialize_pem())]);
    }
    Ok(keys)
}

/// Whether a TLS Secret's key is plainly not that of its certificate. What we cannot read is left to Trustee.
pub fn is_mismatched(secret: &Keys) -> bool {
    let differs = || {
        let (key, chain) = (key_pair(secret, KEY)?, pem::blocks(&secret.get(CERTIFICATE)?.0, "CERTIFICATE").ok()?);
        let (_, leaf) = X509Certificate::from_der(chain.first()?).ok()?;
        let stated = &*leaf.public_key().subject_public_key.data;
        // An elliptic-curve point may be compressed, and then begins with 2 or 3.
        Some(stated != key.public_key_raw() && !matches!(stated, [2 | 3, ..]))
    };
    differs() == Some(true)
}

fn server(names: &[String], now: Timestamp) -> Result<CertificateParams, rcgen::Error> {
    let mut params = named("Trustee", KeyUsagePurpose::DigitalSignature);
    params.subject_alt_names = CertificateParams::new(names)?.subject_alt_names;
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    params.use_authority_key_identifier_extension = true;
    params.not_before = SystemTime::from(now - BACKDATING).into();
    params.not_after = SystemTime::from(now + LIFETIME).into();
    Ok(params)
}

fn is_same_party(one: &X509Certificate, other: &X509Certificate) -> bool {
    (one.subject().as_raw(), one.public_key().raw) == (other.subject().as_raw(), other.public_key().raw)
}

/// Whether the certificate under `name` can be read, and passes `check` against `other`.
fn compare(
    keys: &Keys,
    name: &str,
    other: &Certificate,
    check: impl Fn(&X509Certificate, &X509Certificate) -> bool,
) -> bool {
    let der = keys.get(name).and_then(|text| pem::block(&text.0, "CERTIFICATE").ok()).unwrap_or_default();
    match (X509Certificate::from_der(&der), X509Certificate::from_der(other.der())) {
        (Ok((_, stored)), Ok((_, other))) => check(&stored, &other),
        _ => false,
    }
}

/// The names in the certificate that we make.
pub fn server_names(trustee: &Trustee, spec: &Managed) -> Vec<String> {
    let service = format!("{}.{}", trustee.managed_name(), trustee.namespace().unwrap_or_default());
    let mut names =
        vec![trustee.managed_name(), format!("{service}.svc"), format!("{service}.svc.cluster.local"), service];
    let url = spec.url.as_deref().and_then(|url| reqwest::Url::parse(url).ok());
    names.extend(url.as_ref().and_then(reqwest::Url::host_str).map(|host| host.trim_matches(['[', ']']).to_owned()));
    names.extend(spec.server_names.iter().map(|name| name.trim_end_matches('.').to_ascii_lowercase()));
    names.sort();
    names.dedup();
    names
}

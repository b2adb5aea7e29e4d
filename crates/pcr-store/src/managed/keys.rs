//! The keys of a managed Trustee. They are made once, and kept for as long as they are usable.

use std::collections::BTreeMap;

use aws_lc_rs::signature::Ed25519KeyPair;
use handover_common::conditions::Because;
use k8s_openapi::ByteString;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose,
    PKCS_ECDSA_P256_SHA256,
};

use crate::{
    api::{Finding, Reason},
    trustee::client,
};

/// The administrator's key, which stays out of the pod.
pub const ADMIN_PRIVATE: &str = "private.key";
/// Its public half.
pub const ADMIN_PUBLIC: &str = "public.pub";
/// Trustee signs its attestation results with this key, and believes only results that lead to the authority.
pub const TOKEN_KEY: &str = "token.key";
/// Its certificate, and the authority's.
pub const TOKEN_CHAIN: &str = "token-chain.pem";
/// The authority's certificate.
pub const TOKEN_AUTHORITY: &str = "token-ca.pem";

/// The data of its Secret.
pub type Keys = BTreeMap<String, ByteString>;

/// Adds what is missing. The public admin key always follows the private one, which may be replaced to rotate it.
pub fn complete(mut keys: Keys) -> Result<Keys, Finding> {
    let admin = keys.get(ADMIN_PRIVATE).map_or_else(|| Ed25519KeyPair::generate().ok(), |it| client::admin_key(&it.0));
    // OpenSSL 3.0 reads only version 1 of PKCS#8.
    let admin = admin.and_then(|key| KeyPair::try_from(key.to_pkcs8v1().ok()?.as_ref()).ok()).ok_or_else(|| {
        Reason::InvalidSecret.because("private.key is not an Ed25519 private key in PEM: remove it for a new one")
    })?;
    put(&mut keys, [(ADMIN_PRIVATE, admin.serialize_pem()), (ADMIN_PUBLIC, admin.public_key_pem())]);
    let signs = key_pair(&keys, TOKEN_KEY).is_some_and(|key| has_whole_coordinates(&key));
    if !(signs && keys.contains_key(TOKEN_CHAIN) && keys.contains_key(TOKEN_AUTHORITY)) {
        put(&mut keys, token_signer().map_err(cannot_make)?);
    }
    Ok(keys)
}

pub(super) fn put<const N: usize>(keys: &mut Keys, files: [(&str, String); N]) {
    keys.extend(files.map(|(name, text)| (name.to_owned(), ByteString(text.into()))));
}

/// P-256, as Trustee signs its attestation results with ES256.
pub(super) fn generate() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)
}

pub(super) fn key_pair(keys: &Keys, name: &str) -> Option<KeyPair> {
    // Raw, as the pod gets it.
    KeyPair::from_pem(str::from_utf8(&keys.get(name)?.0).ok()?).ok()
}

pub(super) fn cannot_make(error: rcgen::Error) -> Finding {
    Reason::InvalidSecret.because(format!("cannot make keys: {error}"))
}

pub(super) fn named(name: &str, usage: KeyUsagePurpose) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params.key_usages = vec![usage];
    params
}

/// It does not expire.
pub(super) fn authority(name: &str) -> CertificateParams {
    let mut params = named(name, KeyUsagePurpose::KeyCertSign);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params
}

/// v0.20.0 drops a coordinate's leading zero byte from its attestation results, and then refuses every one of them.
fn has_whole_coordinates(key: &KeyPair) -> bool {
    let point = key.public_key_raw();
    [1, 33].into_iter().all(|start| point.get(start).is_some_and(|byte| *byte != 0))
}

fn token_signer() -> Result<[(&'static str, String); 3], rcgen::Error> {
    let mut key = generate()?;
    while !has_whole_coordinates(&key) {
        key = generate()?;
    }
    let authority = CertifiedIssuer::self_signed(authority("Trustee token authority"), generate()?)?;
    let signer = named("Trustee token signer", KeyUsagePurpose::DigitalSignature).signed_by(&key, &authority)?;
    Ok([
        (TOKEN_KEY, key.serialize_pem()),
        (TOKEN_CHAIN, signer.pem() + &authority.pem()),
        (TOKEN_AUTHORITY, authority.pem()),
    ])
}

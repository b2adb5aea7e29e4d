//! The keys of a managed Trustee. They are made once, and kept for as long as they are usable.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose,
    PKCS_ECDSA_P256_SHA256, PKCS_ED25519,
};

use crate::{
    status::{Reason, Verdict},
    trustee::client,
};

pub const ADMIN_PRIVATE: &str = "private.key";
pub const ADMIN_PUBLIC: &str = "public.pub";
/// Trustee signs its verdicts with this key, and believes only verdicts that lead to the authority.
pub const TOKEN_KEY: &str = "token.key";
pub const TOKEN_CHAIN: &str = "token-chain.pem";
pub const TOKEN_AUTHORITY: &str = "token-ca.pem";

pub type Keys = BTreeMap<String, ByteString>;

/// Adds what is missing. The public admin key always follows the private one, which may be replaced to rotate it.
pub fn complete(mut keys: Keys) -> Result<Keys, Verdict> {
    let invalid =
        || Reason::InvalidSecret.because("private.key is not an Ed25519 private key in PEM: remove it for a new one");
    let admin = match keys.get(ADMIN_PRIVATE) {
        Some(text) => {
            client::admin_key(&text.0).and_then(|key| KeyPair::try_from(key.to_pkcs8v1().ok()?.as_ref()).ok())
        }
        None => KeyPair::generate_for(&PKCS_ED25519).ok(),
    };
    let admin = admin.ok_or_else(invalid)?;
    keys.entry(ADMIN_PRIVATE.to_owned()).or_insert_with(|| ByteString(admin.serialize_pem().into()));
    keys.insert(ADMIN_PUBLIC.to_owned(), ByteString(admin.public_key_pem().into()));
    if ![TOKEN_KEY, TOKEN_CHAIN, TOKEN_AUTHORITY].iter().all(|name| keys.contains_key(*name)) {
        let signer =
            token_signer().map_err(|error| Reason::InvalidSecret.because(format!("cannot make keys: {error}")))?;
        keys.extend(signer.map(|(name, text)| (name.to_owned(), ByteString(text.into()))));
    }
    Ok(keys)
}

fn token_signer() -> Result<[(&'static str, String); 3], rcgen::Error> {
    // Trustee signs with ES256.
    let generate = || KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256);
    let named = |name: &str, usage| {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.key_usages = vec![usage];
        params
    };
    let mut authority = named("Trustee token authority", KeyUsagePurpose::KeyCertSign);
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let (authority, key) = (CertifiedIssuer::self_signed(authority, generate()?)?, generate()?);
    let signer = named("Trustee token signer", KeyUsagePurpose::DigitalSignature).signed_by(&key, &authority)?;
    Ok([
        (TOKEN_KEY, key.serialize_pem()),
        (TOKEN_CHAIN, signer.pem() + &authority.pem()),
        (TOKEN_AUTHORITY, authority.pem()),
    ])
}

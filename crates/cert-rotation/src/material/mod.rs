//! Judges the certificate material in a Secret's values, and reduces it to digests.
//!
//! What Go or OpenSSL loads is never rejected for its form. What we cannot judge rolls, with a warning.

mod digest;
mod key;
mod pem;
mod verdict;

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use x509_parser::{certificate::X509CertificateParser, nom::Parser, prelude::X509Certificate};

use self::key::Pairing;
pub use self::{
    digest::{Digest, canary_hash},
    verdict::{Cause, Verdict},
};

/// The values of a Secret or ConfigMap, by key.
pub type Values = BTreeMap<String, Vec<u8>>;

/// Where a certificate, its key and what they trust are kept.
struct Layout {
    certificate: &'static str,
    key: &'static str,
    trust: &'static [&'static str],
}

const KUBERNETES: Layout = Layout { certificate: "tls.crt", key: "tls.key", trust: &["ca.crt"] };
const ISTIO: [Layout; 2] = [
    Layout { certificate: "cert", key: "key", trust: &["cacert", "crl"] },
    Layout { certificate: "ca-cert.pem", key: "ca-key.pem", trust: &["root-cert.pem", "cert-chain.pem"] },
];

/// cert-manager's other encodings of the pair. Keystores get a new salt at every write.
const FROM_THE_PAIR: [&str; 4] = ["tls-combined.pem", "key.der", "keystore.p12", "keystore.jks"];
/// And of `ca.crt`, if there is one.
const FROM_THE_CA: [&str; 2] = ["truststore.p12", "truststore.jks"];

/// The certificate that a server presents.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Leaf {
    /// The digest of its DER.
    pub id: Digest,
    /// When it expires.
    pub expires: Timestamp,
}

/// What is kept of certificate material. It contains no key.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Material {
    /// Of the decoded material, so that encoding it anew changes nothing. `None` if it is broken: such a value may be
    /// a password in the wrong place, and its digest would let a reader test guesses.
    pub digest: Option<Digest>,
    /// The canary hash, for a pair in `tls.crt` and `tls.key` that is not broken.
    pub canary: Option<String>,
    /// The pair's certificate, and when it becomes valid.
    pub leaf: Option<(Leaf, Timestamp)>,
    /// The verdict as far as it does not depend on the time.
    form: Verdict,
    /// The keys that `digest` speaks for, if it is of a pair.
    covers: Vec<&'static str>,
}

impl Material {
    /// Reads the material in `values`, if they contain any.
    pub fn find(values: &Values) -> Option<Self> {
        let has = |key| values.contains_key(key);
        // Istio's names are also those of ordinary API credentials, so one of the two must be PEM.
        let is_pem = |key| values.get(key).is_some_and(|value| trust_material(value).next().is_some());
        let is_istio = |at: &&Layout| has(at.certificate) && has(at.key) && (is_pem(at.certificate) || is_pem(at.key));
        if has(KUBERNETES.certificate) && has(KUBERNETES.key) {
            Some(Self::pair(values, &KUBERNETES))
        } else if let Some(layout) = ISTIO.iter().find(is_istio) {
            Some(Self::pair(values, layout))
        } else {
            Self::loose(values)
        }
    }

    /// The verdict at a given time.
    pub fn verdict(&self, now: Timestamp) -> Verdict {
        match (&self.form, self.leaf) {
            (Verdict::Rejected(..), _) | (_, None) => self.form.clone(),
            (_, Some((leaf, _))) if leaf.expires < now => {
                Verdict::Rejected(Cause::Expired, format!("the certificate expired at {}", leaf.expires))
            }
            (_, Some((_, begins))) if now < begins => Verdict::NotYetValid(begins),
            _ => self.form.clone(),
        }
    }

    /// Whether a certificate and its key were found together.
    pub fn is_pair(&self) -> bool {
        !self.covers.is_empty()
    }

    /// Whether the digest speaks for the value under this key.
    pub fn covers(&self, key: &str) -> bool {
        self.covers.contains(&key) || (self.is_pair() && FROM_THE_PAIR.contains(&key))
    }

    fn broken(cause: Cause, detail: String) -> Self {
        Self { digest: None, canary: None, leaf: None, form: Verdict::Rejected(cause, detail), covers: Vec::new() }
    }

    /// Like Go, takes the first certificate for the leaf and the first private key for its key.
    fn pair(values: &Values, at: &Layout) -> Self {
        let value = |key| values.get(key).map_or(&[][..], Vec::as_slice);
        let certificates = pem::parse(value(at.certificate));
        let chain: Vec<&[u8]> = certificates.blocks.iter().filter(|b| b.is_certificate()).map(|b| &b.der[..]).collect();
        let Some(first) = chain.first() else {
            let why = pem::diagnose(value(at.certificate));
            return Self::broken(Cause::BadCertificate, format!("{} holds no certificate: {why}", at.certificate));
        };
        let Some(private) = pem::parse(value(at.key)).blocks.into_iter().find(pem::Block::is_private_key) else {
            let why = pem::diagnose(value(at.key));
            return Self::broken(Cause::BadKey, format!("{} holds no private key: {why}", at.key));
        };
        let leaf = certificate(first);
        let pairing = match &leaf {
            _ if private.encrypted => Pairing::Encrypted,
            Some(leaf) => key::pairing(&private.der, leaf.public_key()),
            None if key::sequence(first).is_some_and(|fields| fields.len() == 3) => Pairing::CannotTell,
            None => {
                let detail = format!("the first block of {} is not an X.509 certificate", at.certificate);
                return Self::broken(Cause::BadCertificate, detail);
            }
        };
        let form = match pairing {
            Pairing::NotAKey => {
                return Self::broken(Cause::BadKey, format!("the key in {} is not PKCS#1, PKCS#8 or SEC1", at.key));
            }
            Pairing::Encrypted => return Self::broken(Cause::EncryptedKey, format!("{} needs a passphrase", at.key)),
            Pairing::Differs => return Self::broken(Cause::KeyMismatch, mismatch(at, &private.der, &chain)),
            _ if leaf.as_ref().is_some_and(is_temporary) => {
                Verdict::Rejected(Cause::Temporary, "it is cert-manager's temporary certificate".to_owned())
            }
            Pairing::CannotTell => {
                Verdict::CannotTell(format!("cannot tell whether {} belongs to {}", at.key, at.certificate))
            }
            Pairing::Matches if certificates.damaged || chain.iter().any(|der| certificate(der).is_none()) => {
                Verdict::CannotTell(format!("a certificate of the chain in {} is damaged", at.certificate))
            }
            Pairing::Matches => match at.trust.iter().find(|key| is_opaque(value(key))) {
                Some(key) => Verdict::CannotTell(format!("{key} holds no certificate: {}", pem::diagnose(value(key)))),
                None => Verdict::Good,
            },
        };

        // A key that is proven to match adds nothing to its certificate, and leaving it out ignores its encoding.
        let mut parts: Vec<Digest> = chain.iter().map(|der| certificate_id(der)).collect();
        if pairing != Pairing::Matches {
            parts.push(Digest::of([&private.der]));
        }
        parts.extend(at.trust.iter().map(|key| match value(key) {
            // The private key makes a value that may be guessable unguessable.
            raw if is_opaque(raw) => Digest::of([raw, &private.der]),
            bundle => bundle_digest(bundle),
        }));
        let authority = values.get("ca.crt").map(Vec::as_slice);
        let truststores: &[&str] = if value("ca.crt").is_empty() { &[] } else { &FROM_THE_CA };
        Self {
            digest: Some(Digest::of(parts)),
            canary: (at.key == KUBERNETES.key).then(|| canary_hash(value(at.certificate), value(at.key), authority)),
            leaf: leaf
                .as_ref()
                .and_then(validity)
                .map(|(begins, expires)| (Leaf { id: certificate_id(first), expires }, begins)),
            form,
            covers: [&[at.certificate, at.key], at.trust, truststores].concat(),
        }
    }

    /// Certificates, keys and revocation lists under any names. Nothing says which belong together.
    fn loose(values: &Values) -> Option<Self> {
        let with_pem: Vec<_> = values.iter().filter(|(_, value)| trust_material(value).next().is_some()).collect();
        let parts = with_pem.iter().map(|(key, value)| Digest::of([key.as_bytes(), bundle_digest(value).as_ref()]));
        let form = match with_pem.iter().find(|(_, value)| pem::parse(value).damaged) {
            Some((key, _)) => Verdict::CannotTell(format!("a PEM block in {key} is damaged")),
            None => Verdict::Good,
        };
        let digest = Some(Digest::of(parts));
        (!with_pem.is_empty()).then_some(Self { digest, canary: None, leaf: None, form, covers: Vec::new() })
    }
}

/// The digest of a certificate's DER, without the trust settings that OpenSSL may have appended.
pub fn certificate_id(der: &[u8]) -> Digest {
    Digest::of([certificate(der).as_ref().map_or(der, |certificate| certificate.as_raw())])
}

fn certificate(der: &[u8]) -> Option<X509Certificate<'_>> {
    X509CertificateParser::new().with_deep_parse_extensions(false).parse(der).ok().map(|(_, certificate)| certificate)
}

fn validity(certificate: &X509Certificate<'_>) -> Option<(Timestamp, Timestamp)> {
    // "No expiry" is written as the last second of the year 9999, a day beyond what jiff can represent.
    let time = |seconds: i64| Timestamp::from_second(seconds.min(Timestamp::MAX.as_second())).ok();
    let validity = certificate.validity();
    Some((time(validity.not_before.timestamp())?, time(validity.not_after.timestamp())?))
}

fn is_temporary(leaf: &X509Certificate<'_>) -> bool {
    let serial_number = x509_parser::oid_registry::OID_X509_SERIALNUMBER;
    leaf.issuer().iter_common_name().any(|name| name.as_slice() == b"cert-manager.local")
        && leaf.subject().iter_by_oid(&serial_number).any(|serial| serial.as_slice() == b"1234567890")
}

fn mismatch(at: &Layout, private: &[u8], chain: &[&[u8]]) -> String {
    const LONGEST_CHAIN: usize = 10;
    let fits =
        |der: &&[u8]| certificate(der).is_some_and(|c| key::pairing(private, c.public_key()) == Pairing::Matches);
    match chain.iter().take(LONGEST_CHAIN).position(fits) {
        Some(index) => {
            format!("{} belongs to certificate {} of {}, which must come first", at.key, index + 1, at.certificate)
        }
        None => format!("{} does not belong to the certificate in {}", at.key, at.certificate),
    }
}

fn trust_material(value: &[u8]) -> impl Iterator<Item = pem::Block<'_>> {
    (pem::parse(value).blocks.into_iter())
        .filter(|b| b.is_certificate() || b.is_private_key() || b.is_revocation_list())
}

/// Not empty, and not PEM.
fn is_opaque(value: &[u8]) -> bool {
    !value.trim_ascii().is_empty() && trust_material(value).next().is_none()
}

/// The order of a bundle, and repeats in it, mean nothing.
fn bundle_digest(value: &[u8]) -> Digest {
    Digest::of(trust_material(value).map(|block| Digest::of([block.der])).collect::<std::collections::BTreeSet<_>>())
}

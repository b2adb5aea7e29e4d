//! Authenticode signatures, checked as firmware checks them: by cryptography and not by name, and without a clock.
//!
//! The crate `authenticode` 0.6 is not used to read them, since any tenant's image can bring one. It panics on a
//! signature that carries no certificate, which would abort the controller. And it sorts each DER set in quadratic
//! time: an unoptimized build takes 14 s for one signature of 32 KB, against 46 µs here. Tests compare the two.

use aws_lc_rs::signature::{self as algorithms, UnparsedPublicKey, VerificationAlgorithm};
use serde::{Deserialize, Serialize};
use x509_parser::{
    asn1_rs::{Any, FromDer},
    certificate::X509Certificate,
};

use super::{Cursor, event::Digest};

/// The most signatures on one binary, and the most certificates that are read of one signature.
pub const MAX_SIGNATURES: usize = 16;

const PKCS7: u16 = 2;
const SET: u8 = 0x31;
const TAGGED_0: u8 = 0xa0;
const OID_SHA256: &[u8] = b"\x60\x86\x48\x01\x65\x03\x04\x02\x01";
const OID_MESSAGE_DIGEST: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x09\x04";
const RSA_KEY: &str = "1.2.840.113549.1.1.1";
const MODULE_SIGNING_ONLY: &str = "1.3.6.1.4.1.2312.16.1.2";

/// The signatures of one binary.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signatures {
    /// Those that cover the binary as it is, in file order.
    pub valid: Vec<Signature>,
    /// Whether there is one that we cannot judge, and the firmware might accept.
    pub unreadable: bool,
}

/// A signature that was verified.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signature {
    /// The signer's certificate, then each issuer that the signature carries, in DER.
    pub chain: Vec<Vec<u8>>,
}

impl Signature {
    /// Whether the certificate `anchor` is in the chain, or issued one that is.
    pub fn leads_to(&self, anchor: &[u8]) -> bool {
        let Some(anchor) = certificate(anchor) else { return false };
        (self.chain.iter().filter_map(|der| certificate(der)))
            .any(|own| own.tbs_certificate.as_ref() == anchor.tbs_certificate.as_ref() || issued(&anchor, &own))
    }
}

/// Whether a certificate is reserved for kernel modules, so that shim passes over it.
pub fn signs_only_modules(der: &[u8]) -> bool {
    certificate(der).is_some_and(|certificate| {
        let usage = certificate.extended_key_usage().ok().flatten();
        usage.is_some_and(|usage| usage.value.other.iter().any(|oid| oid.to_id_string() == MODULE_SIGNING_ONLY))
    })
}

/// Checks each signature in a binary's certificate table against its `digest`.
pub fn verify_all(table: &[u8], digest: Digest) -> Signatures {
    let (mut cursor, mut found) = (Cursor(table), Signatures::default());
    for _ in 0..MAX_SIGNATURES {
        if cursor.0.iter().all(|byte| *byte == 0) {
            return found;
        }
        match next_signature(&mut cursor).and_then(|der| verify(der, digest)) {
            Some(signature) => found.valid.extend(signature),
            None => found.unreadable = true,
        }
    }
    found.unreadable |= !cursor.0.is_empty();
    found
}

fn next_signature<'a>(cursor: &mut Cursor<'a>) -> Option<&'a [u8]> {
    let (length, _revision, kind) = (cursor.size()?, cursor.u16()?, cursor.u16()?);
    let content = cursor.bytes(length.checked_sub(8)?)?;
    cursor.bytes((length.next_multiple_of(8) - length).min(cursor.0.len()))?;
    (kind == PKCS7).then_some(content)
}

/// `None` if the signature cannot be read, and `Some(None)` if it is plainly wrong.
fn verify(der: &[u8], digest: Digest) -> Option<Option<Signature>> {
    let signed_data = Der::first(der)?.child(1)?.child(0)?;
    let content = signed_data.child(2)?.child(1)?.child(0)?;
    let claimed = content.child(1)?;
    if claimed.child(0)?.child(0)?.content != OID_SHA256 {
        return None;
    }
    let carried = signed_data.children().find(|field| field.tag() == TAGGED_0)?;
    let carried: Vec<(&[u8], X509Certificate)> =
        carried.children().take(MAX_SIGNATURES).filter_map(|der| Some((der.whole, certificate(der.whole)?))).collect();

    let signer = signed_data.children().last()?.child(0)?;
    let (issuer, serial) = (signer.child(1)?.child(0)?, signer.child(1)?.child(1)?);
    let mut last =
        carried.iter().find(|(_, c)| c.issuer().as_raw() == issuer.whole && c.raw_serial() == serial.content)?;
    let attributes = signer.child(3).filter(|field| field.tag() == TAGGED_0)?;
    let is_digest = |attribute: &Der| attribute.child(0).is_some_and(|oid| oid.content == OID_MESSAGE_DIGEST);
    let content_digest = attributes.children().find(is_digest)?.child(1)?.child(0)?;
    if signer.child(2)?.child(0)?.content != OID_SHA256 {
        return None;
    }
    let algorithm: &dyn VerificationAlgorithm = match last.1.public_key().algorithm.algorithm.to_id_string().as_str() {
        RSA_KEY => &algorithms::RSA_PKCS1_1024_8192_SHA256_FOR_LEGACY_USE_ONLY,
        _ if last.1.public_key().subject_public_key.data.len() == 65 => &algorithms::ECDSA_P256_SHA256_ASN1,
        _ => return None,
    };
    // The attributes are signed as a SET, not under the tag that they are stored with.
    let signed = [&[SET], attributes.whole.get(1..)?].concat();
    let is_valid = claimed.child(1)?.content == digest.0
        && content_digest.content == Digest::of(content.content).0
        && signed_by(&last.1, algorithm, &signed, signer.child(5)?.content);
    if !is_valid {
        return Some(None);
    }

    let mut chain = vec![last.0.to_vec()];
    while let Some(next) = carried.iter().find(|(der, c)| !chain.iter().any(|seen| seen == der) && issued(c, &last.1)) {
        chain.push(next.0.to_vec());
        last = next;
    }
    Some(Some(Signature { chain }))
}

fn certificate(der: &[u8]) -> Option<X509Certificate<'_>> {
    X509Certificate::from_der(der).ok().map(|(_, certificate)| certificate)
}

fn issued(issuer: &X509Certificate, subject: &X509Certificate) -> bool {
    let algorithm: &dyn VerificationAlgorithm = match subject.signature_algorithm.algorithm.to_id_string().as_str() {
        "1.2.840.113549.1.1.5" => &algorithms::RSA_PKCS1_1024_8192_SHA1_FOR_LEGACY_USE_ONLY,
        "1.2.840.113549.1.1.11" => &algorithms::RSA_PKCS1_1024_8192_SHA256_FOR_LEGACY_USE_ONLY,
        "1.2.840.113549.1.1.12" => &algorithms::RSA_PKCS1_2048_8192_SHA384,
        "1.2.840.113549.1.1.13" => &algorithms::RSA_PKCS1_2048_8192_SHA512,
        "1.2.840.10045.4.3.2" => &algorithms::ECDSA_P256_SHA256_ASN1,
        "1.2.840.10045.4.3.3" => &algorithms::ECDSA_P384_SHA384_ASN1,
        _ => return false,
    };
    issuer.subject().to_string() == subject.issuer().to_string()
        && signed_by(issuer, algorithm, subject.tbs_certificate.as_ref(), &subject.signature_value.data)
}

fn signed_by(
    signer: &X509Certificate,
    algorithm: &'static dyn VerificationAlgorithm,
    message: &[u8],
    signature: &[u8],
) -> bool {
    UnparsedPublicKey::new(algorithm, &signer.public_key().subject_public_key.data).verify(message, signature).is_ok()
}

/// One DER value. PKCS #7 is walked by position, since Authenticode's content does not follow CMS.
#[derive(Clone, Copy)]
struct Der<'a> {
    whole: &'a [u8],
    content: &'a [u8],
}

impl<'a> Der<'a> {
    fn first(bytes: &'a [u8]) -> Option<Self> {
        let (rest, value) = Any::from_der(bytes).ok()?;
        Some(Self { whole: &bytes[..bytes.len() - rest.len()], content: value.data })
    }

    fn tag(&self) -> u8 {
        self.whole.first().copied().unwrap_or_default()
    }

    fn children(self) -> impl Iterator<Item = Self> {
        let mut rest = self.content;
        std::iter::from_fn(move || {
            let child = Self::first(rest)?;
            rest = &rest[child.whole.len()..];
            Some(child)
        })
    }

    fn child(self, index: usize) -> Option<Self> {
        self.children().nth(index)
    }
}

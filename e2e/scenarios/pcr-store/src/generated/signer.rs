//! Authenticode signatures.

use anyhow::Result;
use pcr_store::boot::{efi, event::Digest};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, IsCa, KeyPair, SignatureAlgorithm,
    SigningKey,
};

use super::pe::{Pe, SECURITY_ENTRY, put, words};

/// The owner of the entries that [`Signer::list`] makes.
pub const OWNER: efi::Guid = [7; 16];

const SEQUENCE: u8 = 0x30;
const SET: u8 = 0x31;
const SERIAL: u8 = 42;

/// A certificate authority, and a signing certificate that it issued.
pub struct Signer {
    name: String,
    /// The authority's certificate, in DER.
    pub authority: Vec<u8>,
    /// Those that a signature carries.
    pub certificates: Vec<u8>,
    key: KeyPair,
}

impl Signer {
    /// Makes new keys. Two signers of one name have nothing else in common.
    pub fn new(name: &str) -> Result<Self> {
        Self::generate(name, &rcgen::PKCS_ECDSA_P256_SHA256, false)
    }

    /// One like those of real binaries: its keys are RSA, and its signatures carry an intermediate authority.
    pub fn with_intermediate(name: &str) -> Result<Self> {
        Self::generate(name, &rcgen::PKCS_RSA_SHA256, true)
    }

    fn generate(name: &str, algorithm: &'static SignatureAlgorithm, has_intermediate: bool) -> Result<Self> {
        let named = |name: &str, is_ca: IsCa| {
            let mut params = CertificateParams::default();
            params.distinguished_name = DistinguishedName::new();
            params.distinguished_name.push(DnType::CommonName, name);
            (params.serial_number, params.is_ca) = (Some(vec![SERIAL].into()), is_ca);
            params
        };
        let (ca, new_key) = (IsCa::Ca(BasicConstraints::Unconstrained), || KeyPair::generate_for(algorithm));
        let mut issuer =
            CertifiedIssuer::self_signed(named(if has_intermediate { "root" } else { name }, ca), new_key()?)?;
        let (authority, key, mut certificates) = (issuer.der().to_vec(), new_key()?, Vec::new());
        if has_intermediate {
            issuer = CertifiedIssuer::signed_by(named(name, ca), new_key()?, &issuer)?;
            certificates.extend(issuer.der().iter());
        }
        certificates.extend(named("signer", IsCa::NoCa).signed_by(&key, &issuer)?.der().iter());
        Ok(Self { name: name.to_owned(), authority, certificates, key })
    }

    /// A signature list that holds the authority.
    pub fn list(&self) -> Vec<u8> {
        efi::list_of_one(efi::X509, OWNER, &self.authority)
    }

    fn signature(&self, digest: Digest) -> Result<Vec<u8>> {
        let oid = |bytes: &[u8]| der(6, &[bytes]);
        let sha256 = der(SEQUENCE, &[&oid(b"\x60\x86\x48\x01\x65\x03\x04\x02\x01")]);
        let pe_image = der(SEQUENCE, &[&oid(b"\x2b\x06\x01\x04\x01\x82\x37\x02\x01\x0f"), &der(SEQUENCE, &[])]);
        let content = [pe_image, der(SEQUENCE, &[&sha256, &der(4, &[&digest.0])])].concat();
        let message_digest = der(SET, &[&der(4, &[&Digest::of(&content).0])]);
        let attribute = der(SEQUENCE, &[&oid(b"\x2a\x86\x48\x86\xf7\x0d\x01\x09\x04"), &message_digest]);
        let common_name = der(SEQUENCE, &[&oid(b"\x55\x04\x03"), &der(12, &[self.name.as_bytes()])]);
        let issuer = der(SEQUENCE, &[&der(SEQUENCE, &[&der(SET, &[&common_name])]), &der(2, &[&[SERIAL]])]);
        let (version, ecdsa) = (der(2, &[&[1]]), der(SEQUENCE, &[&oid(b"\x2a\x86\x48\xce\x3d\x04\x03\x02")]));
        let signed = der(4, &[&self.key.sign(&der(SET, &[&attribute]))?]);
        let signer = der(SEQUENCE, &[&version, &issuer, &sha256, &der(0xa0, &[&attribute]), &ecdsa, &signed]);
        let indirect = oid(b"\x2b\x06\x01\x04\x01\x82\x37\x02\x01\x04");
        let wrapped = der(SEQUENCE, &[&indirect, &der(0xa0, &[&der(SEQUENCE, &[&content])])]);
        let (algorithms, certificates) = (
            der(SET, &[&sha256]),
            if self.certificates.is_empty() { Vec::new() } else { der(0xa0, &[&self.certificates]) },
        );
        let data = der(SEQUENCE, &[&version, &algorithms, &wrapped, &certificates, &der(SET, &[&signer])]);
        Ok(der(SEQUENCE, &[&oid(b"\x2a\x86\x48\x86\xf7\x0d\x01\x07\x02"), &der(0xa0, &[&data])]))
    }
}

/// The file of `binary`, with a signature by each of `signers`.
pub fn sign(binary: &Pe, signers: &[&Signer]) -> Result<Vec<u8>> {
    let mut file = binary.build();
    let start = file.len();
    for signer in signers {
        let signature = signer.signature(binary.digest())?;
        file.extend(words([8 + signature.len(), 0x0002_0200]));
        file.extend(signature);
        file.resize(file.len().next_multiple_of(8), 0);
    }
    let size = file.len() - start;
    put(&mut file, SECURITY_ENTRY, &words([start, size]));
    Ok(file)
}

fn der(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    let content = parts.concat();
    let length = match content.len() {
        short @ ..0x80 => vec![short as u8],
        one @ ..0x100 => vec![0x81, one as u8],
        two => vec![0x82, (two >> 8) as u8, two as u8],
    };
    [&[tag], &length[..], &content].concat()
}

//! Whether a private key belongs to a certificate, by comparing their public parts.
//!
//! A TLS library would refuse many keys that servers load, so we read the few fields that we need ourselves.

use aws_lc_rs::{
    agreement,
    signature::{Ed25519KeyPair, KeyPair},
};
use x509_parser::{
    asn1_rs::{Any, Class, FromBer, Tag},
    x509::SubjectPublicKeyInfo,
};

const RSA: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x01\x01";
const RSA_PSS: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x01\x0a";
const EC: &[u8] = b"\x2a\x86\x48\xce\x3d\x02\x01";
const ED25519: &[u8] = b"\x2b\x65\x70";

/// The curves on which we can derive a point: their OID, and the size of a scalar.
const CURVES: [(&[u8], &agreement::Algorithm, usize); 3] = [
    (b"\x2a\x86\x48\xce\x3d\x03\x01\x07", &agreement::ECDH_P256, 32),
    (b"\x2b\x81\x04\x00\x22", &agreement::ECDH_P384, 48),
    (b"\x2b\x81\x04\x00\x23", &agreement::ECDH_P521, 66),
];

/// How a private key relates to a public one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pairing {
    Matches,
    Differs,
    /// It is a key, of a kind whose public part we cannot work out.
    CannotTell,
    Encrypted,
    NotAKey,
}

impl From<bool> for Pairing {
    fn from(matches: bool) -> Self {
        if matches { Self::Matches } else { Self::Differs }
    }
}

enum Private<'a> {
    Rsa { modulus: &'a [u8], exponent: &'a [u8] },
    Ec { scalar: &'a [u8], point: Option<&'a [u8]> },
    Ed25519 { seed: &'a [u8] },
    Other,
    Encrypted,
}

/// Compares the key in `der`, whatever its encoding, with a certificate's.
pub fn pairing(der: &[u8], public: &SubjectPublicKeyInfo<'_>) -> Pairing {
    let algorithm = public.algorithm.algorithm.as_bytes();
    let bits = public.subject_public_key.data.as_ref();
    match (private(der), algorithm) {
        (None, _) => Pairing::NotAKey,
        (Some(Private::Encrypted), _) => Pairing::Encrypted,
        (Some(Private::Rsa { modulus, exponent }), RSA | RSA_PSS) => match sequence(bits).as_deref() {
            Some([n, e]) => ((unsigned(n.data), unsigned(e.data)) == (unsigned(modulus), unsigned(exponent))).into(),
            _ => Pairing::CannotTell,
        },
        (Some(Private::Ec { scalar, point }), EC) => {
            let curve = public.algorithm.parameters.as_ref().map(|parameters| parameters.data);
            ec_pairing(scalar, point, curve.unwrap_or_default(), bits)
        }
        (Some(Private::Ed25519 { seed }), ED25519) => match Ed25519KeyPair::from_seed_unchecked(seed) {
            Ok(pair) => (pair.public_key().as_ref() == bits).into(),
            Err(_) => Pairing::NotAKey,
        },
        // Neither is of a kind that we know, so they may be of the same.
        (Some(Private::Other), other) if ![RSA, RSA_PSS, EC, ED25519].contains(&other) => Pairing::CannotTell,
        (Some(_), _) => Pairing::Differs,
    }
}

/// Go derives the point from the scalar, and OpenSSL believes the one that the key states.
fn ec_pairing(scalar: &[u8], stated: Option<&[u8]>, curve: &[u8], wanted: &[u8]) -> Pairing {
    let stated = stated.map(|point| same_point(point, wanted));
    let Some((_, algorithm, size)) = CURVES.iter().find(|(oid, ..)| *oid == curve) else {
        return stated.map_or(Pairing::CannotTell, Pairing::from);
    };
    let mut padded = vec![0; size.saturating_sub(unsigned(scalar).len())];
    padded.extend(unsigned(scalar));
    let derived =
        agreement::PrivateKey::from_private_key(algorithm, &padded).ok().and_then(|key| key.compute_public_key().ok());
    match (derived.is_some_and(|point| same_point(point.as_ref(), wanted)), stated) {
        (true, _) => Pairing::Matches,
        (false, Some(true)) => Pairing::CannotTell,
        (false, _) => Pairing::Differs,
    }
}

/// A point is fixed by x and the parity of y, whether it is compressed or not.
fn same_point(a: &[u8], b: &[u8]) -> bool {
    fn compressed(point: &[u8]) -> Option<(&[u8], u8)> {
        match point.split_first()? {
            (form @ (2 | 3), x) => Some((x, form & 1)),
            (_, both) => Some((&both[..both.len() / 2], both.last()? & 1)),
        }
    }
    compressed(a).is_some() && compressed(a) == compressed(b)
}

/// Tells PKCS#1, SEC1 and PKCS#8 apart by their shapes, since labels are often wrong.
fn private(der: &[u8]) -> Option<Private<'_>> {
    let fields = sequence(der)?;
    let tags: Vec<Tag> = fields.iter().map(Any::tag).collect();
    match tags.as_slice() {
        [Tag::Sequence, Tag::OctetString] => Some(Private::Encrypted),
        [Tag::Integer, Tag::Sequence, Tag::OctetString, ..] => {
            let (algorithm, inner) = (elements(fields[1].data)?.first()?.data, fields[2].data);
            match algorithm {
                RSA | RSA_PSS | EC => bare(&sequence(inner)?),
                ED25519 => Some(Private::Ed25519 { seed: elements(inner)?.first()?.data }),
                _ => Some(Private::Other),
            }
        }
        _ => bare(&fields),
    }
}

/// A key without PKCS#8's wrapping.
fn bare<'a>(fields: &[Any<'a>]) -> Option<Private<'a>> {
    let integers = fields.iter().take_while(|field| field.tag() == Tag::Integer).count();
    match fields {
        [_, modulus, exponent, ..] if integers >= 9 => {
            Some(Private::Rsa { modulus: modulus.data, exponent: exponent.data })
        }
        // DSA.
        _ if integers == 6 => Some(Private::Other),
        [_, scalar, optional @ ..] if integers == 1 && scalar.tag() == Tag::OctetString => {
            let tagged = optional.iter().find(|field| field.class() == Class::ContextSpecific && field.tag() == Tag(1));
            // The first byte of a BIT STRING counts its unused bits.
            let point = tagged.and_then(|field| elements(field.data)?.first()?.data.get(1..));
            Some(Private::Ec { scalar: scalar.data, point })
        }
        _ => None,
    }
}

/// The fields of the SEQUENCE that `der` begins with.
pub fn sequence(der: &[u8]) -> Option<Vec<Any<'_>>> {
    let (_, outer) = Any::from_ber(der).ok()?;
    (outer.tag() == Tag::Sequence).then(|| elements(outer.data))?
}

fn elements(mut rest: &[u8]) -> Option<Vec<Any<'_>>> {
    const MORE_THAN_ANY_KEY_HAS: usize = 32;
    let mut found = Vec::new();
    while !rest.is_empty() && found.len() < MORE_THAN_ANY_KEY_HAS {
        let (tail, element) = Any::from_ber(rest).ok()?;
        found.push(element);
        rest = tail;
    }
    Some(found)
}

fn unsigned(integer: &[u8]) -> &[u8] {
    &integer[integer.iter().take_while(|byte| **byte == 0).count()..]
}

//! What the apiserver stores beside each object: the wrapped key's encoding, and its annotations.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use zeroize::Zeroizing;

use crate::{encoding::Encoding, key::Key};

const VERSION: &str = "version.azure.akv.io";
const ALGORITHM: &str = "algorithm.azure.akv.io";
const KEY_URL: &str = "key-url.kms.handover.dev";
/// The lengths of RSA output at 2048, 3072 and 4096 bits.
const RSA_LENGTHS: [usize; 3] = [256, 384, 512];

/// The annotations of a KMS v2 message.
pub type Annotations = BTreeMap<String, Vec<u8>>;

/// Key material in the clear, wiped when dropped.
pub type Plaintext = Zeroizing<Vec<u8>>;

/// How a key store encrypts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Algorithm {
    /// For RSA keys.
    RsaOaep256,
    /// For RSA keys under KMS v1 only.
    RsaPkcs1,
    /// For AES keys.
    AesKeyWrap,
}

impl Algorithm {
    /// Its name in the annotations, which is Azure's.
    pub fn name(self) -> &'static str {
        match self {
            Self::RsaOaep256 => "RSA-OAEP-256",
            Self::RsaPkcs1 => "RSA1_5",
            Self::AesKeyWrap => "A256KW",
        }
    }
}

impl Encoding {
    /// What the vault should encrypt.
    pub(crate) fn input(self, algorithm: Algorithm, plaintext: &[u8]) -> Plaintext {
        let as_text = self == Self::Openshift && algorithm != Algorithm::AesKeyWrap;
        Zeroizing::new(if as_text { BASE64.encode(plaintext).into_bytes() } else { plaintext.to_vec() })
    }

    /// What the apiserver should store.
    pub(crate) fn stored(self, algorithm: Algorithm, ciphertext: Vec<u8>) -> Vec<u8> {
        let as_text = self == Self::Azure && algorithm != Algorithm::AesKeyWrap;
        if as_text { BASE64.encode(ciphertext).into_bytes() } else { ciphertext }
    }
}

/// Stored ciphertext, taken apart.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Sealed {
    pub algorithm: Algorithm,
    pub ciphertext: Vec<u8>,
    holds_text: bool,
}

impl Sealed {
    /// The length tells the encodings apart, except at 512 bytes. There the alphabet does: raw RSA output passes
    /// for base64url once in 4^512 times.
    pub(crate) fn parse(algorithm: Algorithm, stored: &[u8]) -> Result<Self, String> {
        let (ciphertext, holds_text) = match BASE64.decode(stored) {
            _ if algorithm == Algorithm::AesKeyWrap => (stored.to_vec(), false),
            Ok(decoded) if RSA_LENGTHS.contains(&decoded.len()) => (decoded, false),
            _ if RSA_LENGTHS.contains(&stored.len()) => (stored.to_vec(), true),
            _ => return Err(format!("{} bytes of ciphertext fit neither known encoding", stored.len())),
        };
        Ok(Self { algorithm, ciphertext, holds_text })
    }

    /// Its encoding. Under an AES key there is only one.
    pub(crate) fn encoding(&self) -> Option<Encoding> {
        let encoding = if self.holds_text { Encoding::Openshift } else { Encoding::Azure };
        (self.algorithm != Algorithm::AesKeyWrap).then_some(encoding)
    }

    /// The apiserver's plaintext, from what the vault decrypted.
    pub(crate) fn plaintext(&self, decrypted: Plaintext) -> Option<Plaintext> {
        if self.holds_text { BASE64.decode(&*decrypted).ok().map(Zeroizing::new) } else { Some(decrypted) }
    }
}

/// The two annotations that the existing plugins demand, and the key's URL, which they ignore.
pub(crate) fn annotate(key: &Key, algorithm: Algorithm) -> Annotations {
    [(VERSION, "1".to_owned()), (ALGORITHM, algorithm.name().to_owned()), (KEY_URL, key.to_string())]
        .map(|(name, value)| (name.to_owned(), value.into_bytes()))
        .into()
}

/// The algorithm that the annotations name.
pub(crate) fn algorithm(annotations: &Annotations) -> Result<Algorithm, String> {
    if annotations.get(VERSION).is_some_and(|version| version != b"1") {
        return Err(format!("the annotation {VERSION} is not 1"));
    }
    let Some(name) = annotations.get(ALGORITHM) else { return Ok(Algorithm::RsaOaep256) };
    let known =
        [Algorithm::RsaOaep256, Algorithm::AesKeyWrap].into_iter().find(|known| known.name().as_bytes() == name);
    known.ok_or_else(|| format!("the annotation {ALGORITHM} is neither RSA-OAEP-256 nor A256KW"))
}

/// The key that the annotations name, if its URL hashes to `key_id`. Whether it may be used is for the keyring.
pub fn named_key(key_id: &str, annotations: &Annotations) -> Option<Key> {
    let key: Key = str::from_utf8(annotations.get(KEY_URL)?).ok()?.parse().ok()?;
    key.every_id().any(|id| id == key_id).then_some(key)
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

    use super::*;
    use crate::key::example;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn both_encodings_are_told_apart_at_every_key_size(
            encoding in select(vec![Encoding::Azure, Encoding::Openshift]),
            ciphertext in select(RSA_LENGTHS.to_vec()).prop_flat_map(|length| vec(any::<u8>(), length)),
            plaintext: [u8; 32],
        ) {
            let rsa = Algorithm::RsaOaep256;
            let sealed = Sealed::parse(rsa, &encoding.stored(rsa, ciphertext.clone())).unwrap();
            prop_assert_eq!(&sealed.ciphertext, &ciphertext);
            prop_assert_eq!(sealed.plaintext(encoding.input(rsa, &plaintext)).unwrap().to_vec(), plaintext);
        }
    }

    #[test]
    fn a_url_counts_only_if_it_hashes_to_the_key_id() {
        let annotations = annotate(&example("1"), Algorithm::RsaOaep256);
        assert_eq!(named_key(&example("1").id(), &annotations), Some(example("1")));
        assert_eq!(named_key(&example("2").id(), &annotations), None);
    }

    #[test]
    fn stored_data_cannot_choose_the_weak_padding() {
        assert!(algorithm(&annotate(&example("1"), Algorithm::RsaPkcs1)).is_err());
    }
}

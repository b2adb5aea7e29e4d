//! TPM evidence made in software, under a key that nothing trusts.

use aws_lc_rs::{
    encoding::AsDer,
    error::Unspecified,
    rand::SystemRandom,
    rsa::{KeyPair, KeySize},
    signature::{KeyPair as _, RSA_PKCS1_SHA256},
};
use base64::{
    Engine,
    engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD},
};
use serde_json::{Value, json};
use sha2::{Digest as _, Sha384};
use x509_parser::{prelude::FromDer, public_key::RSAPublicKey};

use crate::{boot::event::Digest, trustee::values::to_json};

/// The SHA-256 bank.
pub type Pcrs = [Digest; 24];

const GENERATED_VALUE: u32 = 0xff54_4347;
const ST_ATTEST_QUOTE: u16 = 0x8018;
const ALG_SHA256: u16 = 0x000b;
const ALG_RSASSA: u16 = 0x0014;

/// It exists only in this process's memory.
pub struct ThrowawayKey(KeyPair);

impl ThrowawayKey {
    /// Makes one, which takes up to a second.
    pub fn generate() -> Result<Self, Unspecified> {
        KeyPair::generate(KeySize::Rsa2048).map(Self)
    }

    /// The key, as Trustee's claim `ak_public`.
    pub fn ak_public(&self) -> Result<String, Unspecified> {
        Ok(STANDARD.encode(self.0.public_key().as_der()?.as_ref()))
    }

    /// The body of `POST attest` that answers `nonce` with these PCRs.
    pub fn evidence(&self, nonce: &str, pcrs: &Pcrs) -> Result<Value, Unspecified> {
        let (_, public) = RSAPublicKey::from_der(self.0.public_key().as_ref()).map_err(|_| Unspecified)?;
        let [n, e] = [public.modulus, public.exponent]
            .map(|number| URL_SAFE_NO_PAD.encode(number.strip_prefix(&[0]).unwrap_or(number)));
        let runtime_data = json!({"nonce": nonce, "tee-pubkey": {"kty": "RSA", "alg": "RSA-OAEP-256", "n": n, "e": e}});
        let mut bound = runtime_data.clone();
        bound["additional-evidence"] = "".into();

        let message = attestation(&Sha384::digest(to_json(&bound))[..32], pcrs);
        let mut signature = vec![0; self.0.public_modulus_len()];
        self.0.sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), &message, &mut signature)?;
        let signature = [&ALG_RSASSA.to_be_bytes()[..], &ALG_SHA256.to_be_bytes(), &sized(&signature)].concat();
        let quote = json!({"message": STANDARD.encode(message), "signature": STANDARD.encode(signature), "pcrs": pcrs});
        let primary = json!({"ak_public": self.ak_public()?, "tpm_quote": quote});
        Ok(
            json!({"runtime-data": runtime_data, "tee-evidence": {"primary_evidence": primary, "additional_evidence": ""}}),
        )
    }
}

/// A TPMS_ATTEST for a quote of the whole bank.
fn attestation(qualifying_data: &[u8], pcrs: &Pcrs) -> Vec<u8> {
    let (no_signer, clock_and_firmware) = (sized(&[]), [0; 25]);
    let selection = [&1_u32.to_be_bytes()[..], &ALG_SHA256.to_be_bytes(), &[3, 0xff, 0xff, 0xff]].concat();
    [
        &GENERATED_VALUE.to_be_bytes()[..],
        &ST_ATTEST_QUOTE.to_be_bytes(),
        &no_signer,
        &sized(qualifying_data),
        &clock_and_firmware,
        &selection,
        &sized(&Digest::of(pcrs.map(|pcr| pcr.0).concat()).0),
    ]
    .concat()
}

/// A TPM2B. None here is longer than a signature.
fn sized(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u16).to_be_bytes(), bytes].concat()
}

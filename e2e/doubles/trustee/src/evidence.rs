//! Checks a TPM's quote, and encrypts a resource for the machine that made it.

use anyhow::{Context, Result, ensure};
use aws_lc_rs::{
    aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey},
    rand,
    rsa::{OAEP_SHA256_MGF1SHA256, OaepPublicEncryptingKey, PublicEncryptingKey, PublicKeyComponents},
    signature::{RSA_PKCS1_2048_8192_SHA256, UnparsedPublicKey},
};
use base64::{
    Engine,
    engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD},
};
use serde_json::{Value, json};
use sha2::{Digest, Sha256, Sha384};

/// How a TPMS_ATTEST of a quote begins.
const QUOTE: [u8; 6] = [0xff, 0x54, 0x43, 0x47, 0x80, 0x18];
/// How an RSASSA signature over SHA-256 begins. Trustee takes no other.
const RSASSA: [u8; 4] = [0x00, 0x14, 0x00, 0x0b];

/// The claims in the body of `POST attest`, if its quote is sound and answers `nonce`. Any key will do.
pub fn claims(body: &Value, nonce: &str) -> Result<Value> {
    let evidence = &body["tee-evidence"]["primary_evidence"];
    let decode = |value: &Value| anyhow::Ok(STANDARD.decode(value.as_str().context("a field is missing")?)?);
    let (quote, key) = (&evidence["tpm_quote"], decode(&evidence["ak_public"])?);
    let (message, signature) = (decode(&quote["message"])?, decode(&quote["signature"])?);
    let signature = sized(&mut signature.strip_prefix(&RSASSA).context("the signature is not RSASSA")?)?;
    UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA256, key).verify(&message, signature).context("the signature")?;

    let mut rest = message.strip_prefix(&QUOTE).context("this is no quote")?;
    let (_signer, qualifying_data) = (sized(&mut rest)?, sized(&mut rest)?);
    // The clock, the firmware's version and the selection of one bank.
    rest.split_off(..35).context("the quote is cut short")?;
    let mut bound = body["runtime-data"].clone();
    bound["additional-evidence"] = body["tee-evidence"]["additional_evidence"].clone();
    bound.sort_all_objects();
    ensure!(
        bound["nonce"] == nonce && *qualifying_data == Sha384::digest(bound.to_string())[..32],
        "the nonce differs"
    );

    let (mut claims, mut bank) = (json!({"ak_public": evidence["ak_public"]}), Sha256::new());
    for (index, pcr) in quote["pcrs"].as_array().context("there are no PCRs")?.iter().enumerate() {
        let pcr = hex::decode(pcr.as_str().context("a PCR is no string")?)?;
        bank.update(&pcr);
        claims[format!("pcr{index:02}")] = hex::encode(pcr).into();
    }
    ensure!(*sized(&mut rest)? == bank.finalize()[..], "the PCRs are not those of the quote");
    Ok(json!({"tpm": claims}))
}

fn sized<'a>(bytes: &mut &'a [u8]) -> Result<&'a [u8]> {
    let length = bytes.split_off(..2).context("a length is missing")?;
    bytes.split_off(..usize::from(u16::from_be_bytes(length.try_into()?))).context("a field is cut short")
}

/// A JWE of `content` for this RSA key.
pub fn encrypt(jwk: &Value, mut content: Vec<u8>) -> Result<Value> {
    let number =
        |name: &str| anyhow::Ok(URL_SAFE_NO_PAD.decode(jwk[name].as_str().context("this is not an RSA key")?)?);
    let public: PublicEncryptingKey = PublicKeyComponents { n: number("n")?, e: number("e")? }.try_into()?;
    let public = OaepPublicEncryptingKey::new(public)?;
    let (mut key, mut iv, mut wrapped) = ([0; 32], [0; 12], vec![0; public.ciphertext_size()]);
    rand::fill(&mut key).and_then(|()| rand::fill(&mut iv))?;
    let wrapped = public.encrypt(&OAEP_SHA256_MGF1SHA256, &key, &mut wrapped, None)?;
    let protected = URL_SAFE_NO_PAD.encode(r#"{"alg":"RSA-OAEP-256","enc":"A256GCM"}"#);
    let cipher = LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &key)?);
    let tag =
        cipher.seal_in_place_separate_tag(Nonce::assume_unique_for_key(iv), Aad::from(&protected), &mut content)?;
    let [wrapped, iv, content, tag] = [&wrapped[..], &iv, &content, tag.as_ref()].map(|it| URL_SAFE_NO_PAD.encode(it));
    Ok(json!({"protected": protected, "encrypted_key": wrapped, "iv": iv, "ciphertext": content, "tag": tag}))
}

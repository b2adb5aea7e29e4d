//! The verdict on each form of certificate material in `forms/`, and on damaged copies of them.
#![cfg(test)]

use cert_rotation::material::{Cause, Material, Values, Verdict};
use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};

fn form(name: &str) -> Values {
    let read = |ending| std::fs::read(format!("{}/tests/forms/{name}.{ending}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    [("tls.crt".to_owned(), read("crt")), ("tls.key".to_owned(), read("key"))].into()
}

fn verdict_at(values: &Values, time: &str) -> Verdict {
    Material::find(values).unwrap().verdict(time.parse().unwrap())
}

fn verdict(values: &Values) -> Verdict {
    verdict_at(values, "2030-01-01T00:00:00Z")
}

macro_rules! loads {
    ($wanted:pat => $($name:ident),+) => {$(
        #[test]
        fn $name() {
            let verdict = verdict(&form(concat!("loads/", stringify!($name))));
            assert!(matches!(verdict, $wanted), "{verdict:?}");
        }
    )+};
}

macro_rules! refused {
    ($($name:ident: $cause:ident $words:literal,)+) => {$(
        #[test]
        fn $name() {
            let verdict = verdict(&form(concat!("refused/", stringify!($name))));
            assert!(matches!(&verdict, Verdict::Rejected(Cause::$cause, why) if why.contains($words)), "{verdict:?}");
        }
    )+};
}

loads! { Verdict::Good =>
    bag_attributes, bom, both_in_one_value, comment_header, compressed_point_in_certificate, crlf,
    ec_parameters_first, ec_point_absent, ec_point_compressed, ed25519, explicit_curve, long_serial,
    negative_serial, no_final_newline, p224, p384, p521, pkcs1, pkcs1_labelled_pkcs8, pkcs8_labelled_rsa,
    pkcs8_p256, pkcs8_rsa, rsa1024, rsa2560, rsa6144, rsa_exponent_3, rsa_pss, rsa_three_primes, sec1,
    secp256k1, sha1_signature, trailing_blanks, trusted_certificate, unknown_critical_extension,
    unwrapped_base64, version_1, zero_serial
}

loads! { Verdict::CannotTell(_) =>
    ed448, p224_point_absent, second_certificate_cut_short, second_certificate_not_der
}

refused! {
    no_newline_between_certificates: BadCertificate "without a newline",
    wrong_ec_key: KeyMismatch "does not belong",
    wrong_rsa_key: KeyMismatch "does not belong",
    wrong_ed25519_key: KeyMismatch "does not belong",
    wrong_kind_of_key: KeyMismatch "does not belong",
    wrong_curve: KeyMismatch "does not belong",
    wrong_p224_key: KeyMismatch "does not belong",
    wrong_key_without_point: KeyMismatch "does not belong",
    leaf_not_first: KeyMismatch "certificate 2 of tls.crt",
    right_key_second: KeyMismatch "does not belong",
    encrypted_pkcs8: EncryptedKey "passphrase",
    encrypted_sec1: EncryptedKey "passphrase",
    raw_der: BadCertificate "raw DER",
    base64_twice: BadCertificate "twice",
    indented: BadCertificate "indented",
}

#[test]
fn the_leaf_counts_only_within_its_dates() {
    let values = form("loads/sec1");
    assert!(matches!(verdict_at(&values, "2020-01-01T00:00:00Z"), Verdict::NotYetValid(_)));
    assert!(matches!(verdict_at(&values, "2200-01-01T00:00:00Z"), Verdict::Rejected(Cause::Expired, _)));
}

#[test]
fn a_certificate_that_never_expires_has_a_leaf() {
    let (key, mut params) = (rcgen::KeyPair::generate().unwrap(), rcgen::CertificateParams::default());
    params.not_after = rcgen::date_time_ymd(9999, 12, 31) + std::time::Duration::from_secs(86_399);
    let pair = [("tls.crt", params.self_signed(&key).unwrap().pem()), ("tls.key", key.serialize_pem())];
    assert!(
        Material::find(&pair.map(|(key, value)| (key.to_owned(), value.into_bytes())).into()).unwrap().leaf.is_some()
    );
}

#[test]
fn the_digest_follows_the_material_and_the_stamp_its_bytes() {
    let (one, other) = (&form("loads/p384")["tls.crt"], &form("loads/p521")["tls.crt"]);
    let with = |authority: &[u8], line_end: &str| {
        let mut values = form("loads/sec1");
        values.insert("ca.crt".to_owned(), authority.to_vec());
        values.values_mut().for_each(|value| *value = String::from_utf8_lossy(value).replace('\n', line_end).into());
        Material::find(&values).unwrap()
    };
    let (plain, reworked) = (with(&[&one[..], other].concat(), "\n"), with(&[&other[..], one].concat(), "\r\n"));
    assert_eq!(plain.digest, reworked.digest);
    assert_ne!(plain.canary, reworked.canary);
    assert_ne!(plain.digest, with(one, "\n").digest);
    assert_eq!(with(b"", "\n").digest, Material::find(&form("loads/sec1")).unwrap().digest);
}

#[test]
fn a_ca_that_is_not_pem_rolls_with_a_warning() {
    let mut values = form("loads/sec1");
    values.insert("ca.crt".to_owned(), b"<no value>".to_vec());
    assert_eq!(verdict(&values), Verdict::CannotTell("ca.crt holds no certificate: it is not PEM".to_owned()));
}

#[test]
fn istios_pairs_are_judged_and_ordinary_credentials_are_no_material() {
    let (good, wrong) = (form("loads/sec1"), form("refused/wrong_ec_key"));
    for names in [["cert", "key"], ["ca-cert.pem", "ca-key.pem"]] {
        let renamed =
            |values: &Values| names.iter().map(|&name| name.to_owned()).zip(values.values().cloned()).collect();
        assert_eq!(verdict(&renamed(&good)), Verdict::Good);
        assert!(matches!(verdict(&renamed(&wrong)), Verdict::Rejected(Cause::KeyMismatch, _)));
    }
    assert_eq!(Material::find(&[("cert".to_owned(), b"id".to_vec()), ("key".to_owned(), b"pw".to_vec())].into()), None);
}

#[test]
fn a_broken_pair_has_no_digest_that_guesses_could_be_tested_against() {
    let mut values = form("loads/sec1");
    values.insert("tls.key".to_owned(), b"hunter2".to_vec());
    let material = Material::find(&values).unwrap();
    assert_eq!((material.digest, material.canary), (None, None));
}

proptest! {
    #![proptest_config(Config { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn damage_gets_a_verdict_that_quotes_nothing(
        name in prop::sample::select(&["sec1", "pkcs1", "ed25519", "explicit_curve", "p521"][..]),
        key in prop::sample::select(&["tls.crt", "tls.key"][..]),
        edits in prop::collection::vec((any::<prop::sample::Index>(), b'/'..=b'z'), 1..4),
    ) {
        let mut values = form(&format!("loads/{name}"));
        let value = values.get_mut(key).unwrap();
        edits.iter().for_each(|(at, byte)| *at.get_mut(value) = *byte);
        let said = format!("{:?}", verdict(&values));
        prop_assert!(!values["tls.key"].windows(16).any(|part| said.as_bytes().windows(16).any(|other| other == part)));
    }
}

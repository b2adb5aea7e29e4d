//! `cert-rotation check` on files, as a user runs it.
#![cfg(test)]

use std::process::Command;

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};

const CERTIFICATE: &str = include_str!("forms/loads/sec1.crt");
const KEY: &str = include_str!("forms/loads/sec1.key");

/// Whether it succeeded, and all that it printed.
fn check(args: &[&str]) -> (bool, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_cert-rotation"));
    let output = command
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/forms"))
        .arg("check")
        .args(args)
        .output()
        .unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn check_manifest(content: impl AsRef<[u8]>) -> (bool, String) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, content).unwrap();
    check(&["-o", "json", "-f", file.path().to_str().unwrap()])
}

fn yaml() -> String {
    let (certificate, key) = (STANDARD.encode(CERTIFICATE), KEY.replace('\n', "\n    "));
    format!(
        "kind: Service\n---\nkind: Secret\nmetadata: {{name: web}}\ndata:\n  tls.crt: {certificate}\nstringData:\n  tls.key: |\n    {key}\n---\n"
    )
}

#[test]
fn pem_files_get_the_controllers_verdict() {
    let (passed, said) = check(&["--cert", "loads/sec1.crt", "--key", "loads/sec1.key", "--ca", "loads/p384.crt"]);
    assert!(passed && said.contains(" good "), "{said}");
    let (passed, said) = check(&["--cert", "loads/sec1.crt", "--key", "loads/p384.key"]);
    assert!(!passed && said.contains(" rejected ") && said.contains("tls.key does not belong"), "{said}");
    let (passed, said) = check(&["--cert", "loads/absent.crt", "--key", "loads/p384.key"]);
    assert!(!passed && said.contains("loads/absent.crt"), "{said}");
}

#[test]
fn a_manifest_means_the_same_however_it_was_saved() {
    let secret =
        json!({"kind": "Secret", "metadata": {"name": "web"}, "stringData": {"tls.crt": CERTIFICATE, "tls.key": KEY}});
    let utf16: Vec<u8> = format!("\u{feff}{}", yaml()).encode_utf16().flat_map(u16::to_le_bytes).collect();
    let windows = format!("\u{feff}{}", yaml().replace('\n', "\r\n"));
    for content in
        [yaml().into_bytes(), windows.into_bytes(), utf16, json!({"items": [secret]}).to_string().into_bytes()]
    {
        let (passed, said) = check_manifest(content);
        assert!(passed, "{said}");
        let hash = cert_rotation::material::canary_hash(CERTIFICATE.as_bytes(), KEY.as_bytes(), None);
        let judgement = &serde_json::from_str::<Value>(&said).unwrap()[0];
        assert_eq!([&judgement["name"], &judgement["verdict"], &judgement["hash"]], ["secret/web", "good", &hash]);
    }
}

#[test]
fn a_bad_manifest_is_explained_without_quoting_the_key() {
    for (content, cause) in [
        (yaml().replace("stringData:\n", ""), "data.tls.key is not base64"),
        (yaml().replace("tls.key: |", "tls.key: ["), "not valid YAML or JSON at line"),
        ("kind: ConfigMap".to_owned(), "only {\"ConfigMap\"}"),
        ("kind: Secret".to_owned(), "no certificate material"),
        (KEY.to_owned(), "pass it as --cert"),
        (format!("\u{feff}{KEY}"), "pass it as --cert"),
        (
            yaml().replace("tls.key", "tls.kye").replace("metadata", "type: kubernetes.io/tls\nmetadata"),
            "a TLS Secret without tls.key",
        ),
    ] {
        let (passed, said) = check_manifest(content);
        assert!(!passed && said.contains(cause) && KEY.lines().all(|line| !said.contains(line)), "{said}");
    }
}

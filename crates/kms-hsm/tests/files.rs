//! The committed files that the program generates, and the set-up script.

#![cfg(test)]

use std::{
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Command, Output},
};

const EXAMPLE_KEY: &str = "https://example.vault.azure.net/keys/etcd/0123456789abcdef0123456789abcdef";

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

fn assert_generated(path: &str, args: &[&str], document: usize) {
    let output = Command::new(env!("CARGO_BIN_EXE_kms-hsm")).args(args).output().unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    let expected = printed.split("---\n").nth(document).unwrap();
    if std::env::var_os("UPDATE_GENERATED").is_some() {
        fs_err::write(in_repository(path), expected).unwrap();
    }
    let committed = fs_err::read_to_string(in_repository(path)).unwrap();
    assert!(committed == expected, "{path} is stale: run this test with UPDATE_GENERATED=1");
}

#[test]
fn the_charts_crds_and_the_examples_are_current() {
    assert_generated("charts/kms-hsm/crd/etcdencryptions.yaml", &["crds"], 0);
    assert_generated("charts/kms-hsm/crd/keyringreports.yaml", &["crds"], 1);
    for file in ["static-pod.yaml", "encryption-config.yaml", "kube-apiserver+json.yaml", "etcd-encryption.yaml"] {
        assert_generated(&format!("deploy/kms-hsm/{file}"), &["config", EXAMPLE_KEY, "--only", file], 0);
    }
}

/// A double of `az` that records its arguments. `$FOUND` is what every look-up finds.
const AZ: &str = r#"#!/bin/sh
echo "$*" >> "$(dirname "$0")/calls"
case "$*" in
  *" list "*) echo "$FOUND" ;;
  *activationStatus*) [ -z "$FOUND" ] || echo Active ;;
  *key.kid*) echo KEY_URL ;;
  *" show "*) echo ID ;;
esac
"#;

fn set_up(flags: &str, found: &str) -> (Output, String) {
    let folder = tempfile::tempdir().unwrap();
    fs_err::write(folder.path().join("az"), AZ).unwrap();
    fs_err::set_permissions(folder.path().join("az"), PermissionsExt::from_mode(0o755)).unwrap();
    let output = Command::new(in_repository("deploy/kms-hsm/setup-vault.sh"))
        .args(format!("--name prod --resource-group g --location l --principal plugin {flags}").split_whitespace())
        .env("PATH", format!("{}:/usr/bin:/bin", folder.path().display()))
        .env("FOUND", found)
        .current_dir(folder.path())
        .output()
        .unwrap();
    (output, fs_err::read_to_string(folder.path().join("calls")).unwrap_or_default())
}

#[test]
fn the_script_makes_a_vault_or_an_hsm_once_and_scopes_the_role_to_the_key() {
    let hsm = "--managed-hsm --aes --security-domain sd --wrapping-cert 1 --wrapping-cert 2 --wrapping-cert 3";
    for (flags, expected) in [
        ("", ["keyvault create --name prod", "--kty RSA-HSM", "Key Vault Crypto User --scope ID/keys/etcd"]),
        (
            hsm,
            ["--sd-wrapping-keys 1 2 3", "--kty oct-HSM", "plugin --role Managed HSM Crypto User --scope /keys/etcd"],
        ),
    ] {
        let (output, calls) = set_up(flags, "");
        assert_eq!(output.stdout, b"KEY_URL\n", "{output:?}");
        assert!(expected.iter().all(|call| calls.contains(call)), "{calls}");
        let (output, calls) = set_up(flags, "something");
        assert!(output.status.success(), "{output:?}");
        assert!(!["keyvault create", "key create", "download"].iter().any(|call| calls.contains(call)), "{calls}");
    }
    // An HSM is billed from its creation, so what would leave it unusable is refused before that.
    let (output, calls) = set_up("--managed-hsm", "");
    assert!(!output.status.success() && !calls.contains("create"), "{calls}");
}

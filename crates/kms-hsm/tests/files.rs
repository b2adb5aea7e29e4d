//! The set-up script.

#![cfg(test)]

use std::{
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Command, Output},
};

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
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

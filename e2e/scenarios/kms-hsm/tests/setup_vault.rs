//! The set-up script.

#![cfg(test)]

use std::{
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Command, Output},
};

use serde_json::{Value, json};

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../..").join(path)
}

/// A double of `az` that records its arguments. `$FOUND` is what every look-up finds, but that of a role's `$ACTIONS`.
/// It ends its lines as on Windows.
const AZ: &str = r#"#!/bin/sh
echo $* >> "$(dirname "$0")/calls"
case "$*" in
  *"definition list "*) for action in $ACTIONS; do echo "$action"; done ;;
  *" list "*) echo "$FOUND" ;;
  *activationStatus*) [ -z "$FOUND" ] || echo Active ;;
  *key.kid*) echo KEY_URL ;;
  *signed-in-user*) echo ADMIN ;;
  *" show "*) echo GROUP/providers/VAULT ;;
esac | sed '/./s/$/\r/'
"#;
const HSM: &str = "--managed-hsm --aes --security-domain sd --wrapping-cert 1 --wrapping-cert 2 --wrapping-cert 3";

fn set_up(flags: &str, found: &str, actions: &str) -> (Output, String) {
    let folder = tempfile::tempdir().unwrap();
    fs_err::write(folder.path().join("az"), AZ).unwrap();
    fs_err::set_permissions(folder.path().join("az"), PermissionsExt::from_mode(0o755)).unwrap();
    let output = Command::new(in_repository("deploy/kms-hsm/setup-vault.sh"))
        .args(format!("--name prod --resource-group g --location l --principal plugin {flags}").split_whitespace())
        .env("PATH", format!("{}:/usr/bin:/bin", folder.path().display()))
        .env("FOUND", found)
        .env("ACTIONS", actions)
        .current_dir(folder.path())
        .output()
        .unwrap();
    (output, fs_err::read_to_string(folder.path().join("calls")).unwrap_or_default())
}

#[test]
fn the_script_makes_a_vault_or_an_hsm_once() {
    for (flags, expected) in
        [("", ["keyvault create --name prod", "--kty RSA-HSM"]), (HSM, ["--sd-wrapping-keys 1 2 3", "--kty oct-HSM"])]
    {
        let (output, calls) = set_up(flags, "", "");
        assert!(
            output.stdout == b"KEY_URL\n" && !String::from_utf8_lossy(&output.stderr).contains("warning"),
            "{output:?}"
        );
        assert!(expected.iter().all(|call| calls.contains(call)), "{calls}");
        let (output, calls) = set_up(flags, "something", "");
        assert!(output.status.success(), "{output:?}");
        assert!(!["keyvault create", "key create", "download"].iter().any(|call| calls.contains(call)), "{calls}");
    }
    // An HSM is billed from its creation, so what would leave it unusable is refused before that.
    for flags in ["--managed-hsm", "--admin PLUGIN"] {
        let (output, calls) = set_up(flags, "", "");
        assert!(!output.status.success() && !calls.contains("create"), "{calls}");
    }
}

#[test]
fn the_plugin_may_use_its_key_and_no_more() {
    let in_vault =
        ["read", "encrypt/action", "decrypt/action"].map(|it| format!("Microsoft.KeyVault/vaults/keys/{it}"));
    let in_hsm = ["read", "encrypt", "decrypt", "wrap", "unwrap"]
        .map(|it| format!("Microsoft.KeyVault/managedHsm/keys/{it}/action"));
    for (flags, fields, actions, scope) in [
        ("", ["Name", "Actions", "DataActions"], &in_vault[..], "GROUP/providers/VAULT/keys/etcd"),
        (HSM, ["roleName", "actions", "dataActions"], &in_hsm, "/keys/etcd"),
    ] {
        let (_, calls) = set_up(flags, "", "");
        let role =
            calls.lines().find_map(|call| call.split_once("--role-definition ")?.1.strip_suffix(" --output none"));
        let role: Value = serde_json::from_str(role.unwrap()).unwrap();
        assert_eq!([&role[fields[1]], &role[fields[2]]], [&json!([]), &json!(actions)]);
        let grants = Vec::from_iter(
            calls.lines().filter(|call| call.contains("assignment create") && call.contains("id plugin")),
        );
        let wanted = format!("--role {} --scope {scope} ", role[fields[0]].as_str().unwrap());
        assert!(grants.len() == 1 && grants[0].contains(&wanted), "{grants:?}");

        // The former role stays until the new one is in force, and the script says how to remove it.
        let (output, calls) = set_up(flags, "something", &actions.join(" "));
        assert!(
            output.status.success() && !calls.contains("definition create") && !calls.contains("delete"),
            "{calls}"
        );
        assert!(String::from_utf8_lossy(&output.stderr).contains("role assignment delete"), "{output:?}");

        let (output, calls) = set_up(flags, "", &(actions.join(" ") + " keys/delete"));
        assert!(
            !output.status.success() && !calls.contains("id plugin"),
            "a wider role of that name is granted: {calls}"
        );
    }
}

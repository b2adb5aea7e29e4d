//! What `check-revert` learns from the vault, and how it words its output.

use handover_lab::{cluster::Etcd, output, programs};
use kms_hsm::{files::store_keyring, keyring::Keyring};
use serde_json::json;

use super::*;

#[tokio::test]
async fn the_peers_key_must_be_rsa_usable_and_spelled_as_the_vault_does() -> Result<()> {
    let vault = TestVault::double(MANAGED_HSM).await?;
    let ((_etcd, [_, endpoints, file]), rsa) = (cluster(&vault).await?, vault.new_version().await?.to_string());
    let aes = vault.create(&json!({"kty": "oct-HSM", "key_size": 256})).await?.to_string();
    let config = format!("--config-file-path={}", vault.config.display());
    let check =
        async |flags: &[&str]| vault.cli(&[&["check-revert", &endpoints, &file, &config], flags].concat()).await;

    vault.inspect(|vault| vault.denied.insert("get"))?;
    let printed = check(&[&rsa, "--to=Azure"]).await?;
    assert!(printed.contains("  --listen-addr=unix:///run/azure.socket\n") && printed.contains("  --managed-hsm\n"));
    assert!(printed.contains("stays as it is") && !printed.contains("c2VjcmV0"), "{printed}");
    assert_fails(check(&[&aes, "--to=azure"]).await, "KeyNotRsa: ");
    assert_fails(check(&[&rsa.replace("prod", "Prod"), "--to=azure"]).await, &format!("as {rsa}, and"));
    assert_fails(check(&[&rsa, "--to=openshift", "--release=4.20"]).await, "VaultNotSupported: ");
    let lowering = ["--to=openshift", "--release=4.22", "--reaches-managed-hsm", "--lower-case-key-id"];
    check(&[&[rsa.as_str()][..], &lowering].concat()).await?;
    assert_fails(check(&[&[rsa.replace("prod", "Prod").as_str()][..], &lowering].concat()).await, "in lower case");
    assert_fails(check(&[&rsa, "--to=openshift"]).await, "pass --release");
    assert_fails(check(&["--to=azure"]).await, "or the KEY_URL");
    let mistyped = format!("--keyring={}/no/keyring.json", vault.sandbox.dir().display());
    assert_fails(check(&[&rsa, "--to=azure", &mistyped]).await, "the folder of");
    vault.inspect(|vault| vault.denied.insert("decrypt"))?;
    assert_fails(check(&[&rsa, "--to=azure"]).await, "KeyNotUsable: ");
    Ok(())
}

/// A cluster with no encrypted value yet, and the flags that lead `check-revert` to it.
async fn cluster(vault: &TestVault) -> Result<(Etcd, [String; 3])> {
    let etcd = Etcd::start(&vault.sandbox).await?;
    let endpoints = format!("--endpoints={}", etcd.url());
    let mut put = vault.sandbox.command(programs::path("etcdctl").await?);
    put.args([&endpoints, "put", "/registry/pods/a/web", "plain"]);
    output(put, "").await?;
    let kms = json!({"kms": {"apiVersion": "v2", "name": "azure", "endpoint": "unix:///run/azure.socket"}});
    let local = json!({"aescbc": {"keys": [{"name": "first", "secret": "c2VjcmV0"}]}});
    let entry = json!({"resources": ["secrets"], "providers": [kms, local]});
    let file = json!({"kind": "EncryptionConfiguration", "resources": [entry]});
    let file = format!("--encryption-config={}", vault.sandbox.write("encryption.json", file.to_string())?.display());
    Ok((etcd, ["check-revert".to_owned(), endpoints, file]))
}

#[tokio::test]
async fn the_plugins_arguments_are_judged_before_it_runs_with_them() -> Result<()> {
    let vault = TestVault::double(KEY_VAULT).await?;
    let ((_etcd, revert), key, next) = (cluster(&vault).await?, vault.new_version().await?, vault.new_version().await?);
    let (path, revert) = (vault.sandbox.dir().join("keyring.json"), revert.join(" "));
    let ours = format!(
        "-keyvault-name prod {} --config-file-path={} --keyring={}",
        key_flags(&key).join(" "),
        vault.config.display(),
        path.display()
    );
    let run = async |command: &str, more: &str| {
        vault.cli(&Vec::from_iter(format!("{command} -- {ours} {more}").split_whitespace())).await
    };
    let (azure, fork) = (&format!("{revert} --to=azure"), &format!("{revert} --to=openshift --release=4.19"));

    assert!(run("check -o json", "").await?.contains(&format!(r#""key": "{key}""#)));
    for (more, why) in [
        ("--metrics-addr=http", "--metrics-addr takes"),
        ("--ciphertext-encoding=opneshift", "invalid value 'opneshift'"),
        ("-logtostderr", "--logtostderr"),
        ("--require-keyring", "would wait"),
        ("--key-version=0", "KeyNotFound"),
    ] {
        assert_fails(run("check", more).await, why);
    }
    assert_fails(run("check --proxy-mode", "").await, "cannot be used with");
    assert_fails(run(fork, "").await, "give kms-hsm's plugin --ciphertext-encoding=openshift");
    run(fork, "--ciphertext-encoding=openshift").await?;

    let port = format!("--proxy-port={}", vault.azure()?.relay_address().port());
    let proxy = ["--proxy-mode", "--proxy-address=127.0.0.1", &port];
    let printed = run(azure, &proxy.join(" ")).await?;
    assert!(proxy.iter().all(|flag| printed.contains(&format!("  {flag}\n"))), "{printed}");
    assert_fails(run(fork, &proxy.join(" ")).await, "cannot reach a vault in proxy mode");

    let mut keyring = Keyring::new(1, next.clone());
    store_keyring(&keyring, &path)?;
    assert_fails(run(azure, "").await, "NotSettled: ");
    keyring.supersede(&key);
    store_keyring(&keyring, &path)?;
    assert!(run(azure, "").await?.contains(&format!("--key-version={}\n", next.azure().version())));
    store_keyring(&Keyring::new(1, "https://other.vault.azure.net/keys/etcd/1".parse()?), &path)?;
    assert_fails(run("check", "").await, "--allow-vault");
    Ok(())
}

#[tokio::test]
async fn only_a_peer_that_reads_the_clouds_file_reaches_azure_stack() -> Result<()> {
    let cloud = vault_double::CLOUDS[4];
    let vault = TestVault::double(&format!("prod.vault.{}", cloud.domain)).await?;
    let ((_etcd, revert), key) = (cluster(&vault).await?, vault.new_version().await?);
    let config = vault.azure()?.azure_json(vault_double::Cloud { name: "AzureStackCloud", ..cloud });
    fs_err::write(&vault.config, config.to_string())?;
    let environment = json!({
        "activeDirectoryEndpoint": format!("https://{}/", cloud.authority),
        "keyVaultDNSSuffix": format!("vault.{}", cloud.domain),
    });
    let check = async |to: &[&str]| {
        let mut command = vault.command(Profile::Debug).await?;
        command.env("AZURE_ENVIRONMENT_FILEPATH", vault.sandbox.write("cloud.json", environment.to_string())?);
        command.args(&revert).arg(key.to_string()).args(to).arg("--config-file-path").arg(&vault.config);
        output(command, "").await
    };
    check(&["--to=azure"]).await?;
    assert_fails(check(&["--to=openshift", "--release=4.19"]).await, "cannot reach a KeyVault in AzureStackCloud");
    Ok(())
}

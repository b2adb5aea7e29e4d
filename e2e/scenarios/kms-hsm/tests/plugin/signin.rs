//! Signing in. Managed identity only ever meets the double's endpoint on loopback.

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use handover_lab::until;
use kms_hsm_scenarios::plugin::DATA_KEY;
use p12_keystore::{Certificate, EncryptionAlgorithm, KeyStore, KeyStoreEntry, PrivateKey, PrivateKeyChain};
use serde_json::{Value, json};
use vault_double::{CLIENT, CLOUDS, SignIn, TENANT};

use super::*;

fn certificate() -> Result<(rcgen::Certificate, rcgen::KeyPair)> {
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256)?;
    Ok((rcgen::CertificateParams::default().self_signed(&key)?, key))
}

fn pkcs12(identity: &(rcgen::Certificate, rcgen::KeyPair), cipher: EncryptionAlgorithm) -> Result<Vec<u8>> {
    pkcs12_with(identity, cipher, "password")
}

fn pkcs12_with(
    (certificate, key): &(rcgen::Certificate, rcgen::KeyPair),
    cipher: EncryptionAlgorithm,
    password: &str,
) -> Result<Vec<u8>> {
    let chain = [Certificate::from_der(certificate.der())?];
    let chain = PrivateKeyChain::new(vec![1], PrivateKey::from_der(&key.serialize_der())?, chain);
    let mut store = KeyStore::new();
    store.add_entry("plugin", KeyStoreEntry::PrivateKeyChain(chain));
    Ok(store.writer(password).encryption_algorithm(cipher).encryption_iterations(16).mac_iterations(16).write()?)
}

/// Starts a plugin with these fields in its `azure.json`, and returns the sign-ins that it made.
async fn sign_ins(vault: &TestVault, key: &Key, cloud: &str, mut fields: Value) -> Result<Vec<SignIn>> {
    (fields["cloud"], fields["tenantId"], fields["aadClientId"]) = (cloud.into(), TENANT.into(), CLIENT.into());
    fs_err::write(&vault.config, fields.to_string())?;
    vault.azure()?.directory(|directory| directory.tokens.clear());
    let plugin = start(vault, key, &[]).await?;
    for _ in 0..3 {
        let stored = plugin.encrypt().await.map_err(|status| anyhow::anyhow!("{status}: {}", plugin.process.log()))?;
        assert_eq!(plugin.decrypt(&stored).await?, DATA_KEY);
    }
    Ok(vault.azure()?.directory(|directory| directory.tokens.values().cloned().collect()))
}

#[tokio::test]
async fn every_credential_gets_one_token_for_the_right_audience_in_every_cloud() -> Result<()> {
    let identity = certificate()?;
    let bundle = pkcs12(&identity, EncryptionAlgorithm::PbeWithHmacSha256AndAes256)?;
    for (cloud, service) in CLOUDS.into_iter().flat_map(|cloud| [(cloud, "vault"), (cloud, "managedhsm")]) {
        let vault = TestVault::double(&format!("prod.{service}.{}", cloud.domain)).await?;
        let key = vault.new_version().await?;
        let (secret, token) = vault.azure()?.directory(|directory| {
            directory.certificate = identity.0.der().to_vec();
            (directory.secret.clone(), directory.federated_token.clone())
        });
        let (bundle, token) = (vault.sandbox.write("client.pfx", &bundle)?, vault.sandbox.write("token", token)?);
        for (method, fields) in [
            ("secret", json!({"aadClientSecret": secret})),
            ("certificate", json!({"aadClientCertPath": bundle, "aadClientCertPassword": "password"})),
            ("federated", json!({"useWorkloadIdentityExtension": true, "aadFederatedTokenFile": token})),
            ("managed", json!({"useManagedIdentityExtension": true, "userAssignedIdentityID": CLIENT})),
        ] {
            let authority = (method != "managed").then(|| cloud.authority.to_owned());
            let expected = SignIn { method, audience: format!("https://{service}.{}", cloud.domain), authority };
            assert_eq!(sign_ins(&vault, &key, cloud.name, fields).await?, [expected]);
        }
        assert!(vault.azure()?.tunnels().iter().all(|host| *host == vault.host || host == cloud.authority));
    }
    Ok(())
}

#[tokio::test]
async fn a_certificate_may_be_pem_or_old_style_pkcs12() -> Result<()> {
    let (vault, identity) = (TestVault::double(KEY_VAULT).await?, certificate()?);
    let key = vault.new_version().await?;
    vault.azure()?.directory(|directory| directory.certificate = identity.0.der().to_vec());
    let pem = (identity.1.serialize_pem() + &identity.0.pem()).replace('\n', "\r\n").into_bytes();
    for file in [pem, pkcs12(&identity, EncryptionAlgorithm::PbeWithShaAnd3KeyTripleDesCbc)?] {
        let fields =
            json!({"aadClientCertPath": vault.sandbox.write("client", file)?, "aadClientCertPassword": "password"});
        assert_eq!(sign_ins(&vault, &key, "", fields).await?[0].method, "certificate");
    }
    let wrong = json!({"aadClientCertPath": vault.sandbox.dir().join("client"), "aadClientCertPassword": "no"});
    assert_fails(sign_ins(&vault, &key, "", wrong).await, "aadClientCertPassword is wrong");
    Ok(())
}

/// The file of a managed identity's data plane, which signs in at another cloud's host if it says so.
fn data_plane(secret: &[u8], authority: &str, not_before: &str) -> String {
    let file = json!({
        "client_id": CLIENT, "tenant_id": TENANT, "client_secret": BASE64_STANDARD.encode(secret),
        "authentication_endpoint": format!("https://{authority}/"), "not_before": not_before, "object_id": "x",
    });
    file.to_string()
}

#[tokio::test]
async fn a_data_plane_identity_signs_in_with_its_chain_and_follows_its_file_forward() -> Result<()> {
    let (vault, first, second, issuer) =
        (TestVault::double(KEY_VAULT).await?, certificate()?, certificate()?, certificate()?);
    let key = vault.new_version().await?;
    let trust = |identity: &(rcgen::Certificate, _)| {
        vault.azure().map(|azure| {
            azure.directory(|directory| {
                (directory.certificate, directory.needs_chain) = (identity.0.der().to_vec(), true);
                directory.tokens.clear();
            });
        })
    };
    let pem = |identity: &(rcgen::Certificate, rcgen::KeyPair)| {
        (issuer.0.pem() + &identity.1.serialize_pem() + &identity.0.pem()).into_bytes()
    };
    let file = vault.sandbox.dir().join("identity.json");
    let write = |secret: &[u8], authority, year| {
        fs_err::write(&file, data_plane(secret, authority, &format!("{year}-01-01T00:00:00Z")))
    };
    let (url, config) = (key.to_string(), vault.config.to_string_lossy());
    let check = async || vault.cli(&["check", &url, "--config-file-path", &config]).await;
    fs_err::write(&vault.config, json!({"aadMSIDataPlaneIdentityPath": file}).to_string())?;
    assert_fails(check().await, "in aadMSIDataPlaneIdentityPath");
    fs_err::write(&file, "{}")?;
    assert_fails(check().await, "authentication_endpoint is missing");
    trust(&first)?;
    write(&pem(&first), CLOUDS[1].authority, 2020)?;
    assert_fails(check().await, "SignInFailed");
    assert!(vault.azure()?.tunnels().iter().any(|host| host == CLOUDS[1].authority));
    write(&pkcs12_with(&first, EncryptionAlgorithm::PbeWithShaAnd3KeyTripleDesCbc, "")?, CLOUDS[0].authority, 2020)?;
    check().await?;

    let plugin = start(&vault, &key, &["--health-cache=0"]).await?;
    let stored = plugin.encrypt().await?;
    write(&pem(&second), CLOUDS[0].authority, 2021)?;
    trust(&second)?;
    assert_eq!(until("the new certificate", async || Ok(plugin.decrypt(&stored).await?)).await?, DATA_KEY);
    write(&pem(&first), CLOUDS[0].authority, 2020)?;
    trust(&first)?;
    until("the older certificate to be passed over", async || {
        assert_fails(plugin.decrypt(&stored).await, "SignInFailed");
        anyhow::ensure!(plugin.process.log().contains("holds an older one"), "not yet");
        Ok(())
    })
    .await?;
    Ok(())
}

#[tokio::test]
async fn with_no_credential_it_does_not_try_managed_identity() -> Result<()> {
    let vault = TestVault::double(KEY_VAULT).await?;
    assert_fails(sign_ins(&vault, &vault.new_version().await?, "", json!({})).await, "no credential is configured");
    assert!(vault.azure()?.directory(|directory| directory.tokens.is_empty()));
    Ok(())
}

#[tokio::test]
async fn calls_share_one_token_and_one_connection() -> Result<()> {
    let (vault, _, plugin) = healthy(&[]).await?;
    let azure = vault.azure()?;
    let before = (azure.tunnels().len(), azure.directory(|directory| directory.tokens.len()));
    for _ in 0..20 {
        plugin.decrypt(&plugin.encrypt().await?).await?;
    }
    assert_eq!(azure.directory(|directory| directory.tokens.len()), before.1);
    // A call that begins before the last one's connection is back in the pool opens a spare.
    assert!(azure.tunnels().len() <= before.0 + 2, "{:?}", azure.tunnels());
    Ok(())
}

#[tokio::test]
async fn a_new_secret_is_taken_up_with_no_restart_and_nothing_secret_is_logged() -> Result<()> {
    let (vault, _, plugin) = healthy(&["--health-cache=100ms", "--log-level=trace", "-v=9"]).await?;
    let stored = plugin.encrypt().await?;
    let mut secrets = vault.azure()?.directory(|directory| {
        let old = std::mem::replace(&mut directory.secret, "the-next-client-secret".to_owned());
        std::mem::take(&mut directory.tokens).into_keys().chain([old, directory.secret.clone()]).collect::<Vec<_>>()
    });
    until("the old secret to be refused", async || {
        let refusal = plugin.status().await.err().map(|status| status.message().to_owned()).unwrap_or_default();
        anyhow::ensure!(refusal == "SignInFailed" && plugin.process.log().contains("AADSTS7000215"), "{refusal}");
        Ok(())
    })
    .await?;
    fs_err::write(&vault.config, vault.azure()?.azure_json(CLOUDS[0]).to_string())?;
    assert_eq!(until("the new secret", async || Ok(plugin.decrypt(&stored).await?)).await?, DATA_KEY);

    secrets.extend([BASE64_STANDARD.encode(DATA_KEY), BASE64_URL_SAFE_NO_PAD.encode(DATA_KEY)]);
    secrets.extend([String::from_utf8(DATA_KEY.into())?, format!("{DATA_KEY:?}")]);
    let published = plugin.process.log() + &plugin.metrics().await?;
    assert!(published.contains("served"), "the log is not at its most verbose");
    assert!(secrets.iter().all(|secret| !published.contains(&secret[..12])), "{published}");
    Ok(())
}

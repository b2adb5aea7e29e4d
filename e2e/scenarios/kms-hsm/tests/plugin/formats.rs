//! What is stored, judged against the existing plugins' formats with the vault's own cryptography.

use anyhow::Result;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use handover_common::hash::sha256_hex;
use handover_lab::workspace::Profile;
use kms_hsm::{
    keyring::Keyring,
    proto::{self, v1, v2::DecryptRequest},
};
use kms_hsm_scenarios::plugin::{DATA_KEY, key_flags, request};
use serde_json::json;

use super::*;

const OAEP: &str = "RSA-OAEP-256";

/// What Azure's plugin and OpenShift's would each have stored.
async fn as_the_old_plugins_store(vault: &TestVault, key: &Key, algorithm: &str) -> Result<[Vec<u8>; 2]> {
    Ok([
        BASE64.encode(vault.operate(key, "encrypt", algorithm, DATA_KEY).await?).into(),
        vault.operate(key, "encrypt", algorithm, BASE64.encode(DATA_KEY).as_bytes()).await?,
    ])
}

#[tokio::test]
async fn both_encodings_are_read_and_written_at_every_key_size() -> Result<()> {
    let vault = TestVault::any(KEY_VAULT).await?;
    for (bits, text_length) in [(2048, 342), (3072, 512), (4096, 683)] {
        let key = vault.create(&json!({"kty": "RSA-HSM", "key_size": bits})).await?;
        let plugin = start(&vault, &key, &[]).await?;
        let stored = plugin.encrypt().await?;
        assert_eq!((stored.ciphertext.len(), &stored.key_id), (text_length, &sha256_hex(key.to_string())));
        assert_eq!(stored.annotations["version.azure.akv.io"], b"1");
        assert_eq!(stored.annotations["algorithm.azure.akv.io"], OAEP.as_bytes());
        assert_eq!(vault.operate(&key, "decrypt", OAEP, &BASE64.decode(&stored.ciphertext)?).await?, DATA_KEY);

        let mut annotations = stored.annotations.clone();
        annotations.retain(|name, _| name.ends_with(".azure.akv.io"));
        annotations.insert("date.azure.akv.io".into(), "whenever".into());
        for ciphertext in as_the_old_plugins_store(&vault, &key, OAEP).await? {
            let old = DecryptRequest { ciphertext, annotations: annotations.clone(), ..stored.clone() };
            assert_eq!(plugin.decrypt(&old).await?, DATA_KEY);
        }

        drop(plugin);
        let stored = start(&vault, &key, &["--ciphertext-encoding=openshift"]).await?.encrypt().await?;
        assert_eq!(vault.operate(&key, "decrypt", OAEP, &stored.ciphertext).await?, BASE64.encode(DATA_KEY).as_bytes());
    }
    Ok(())
}

#[tokio::test]
async fn the_key_id_follows_the_flags_spelling_and_the_lowered_one_is_read_too() -> Result<()> {
    let vault = TestVault::any(KEY_VAULT).await?;
    let key = vault.new_version().await?;
    let shouted: Key =
        key.azure().vault.key(&key.azure().name().to_uppercase(), &key.azure().version().to_uppercase())?.into();
    let plugin = start(&vault, &shouted, &[]).await?;
    let status = plugin.status().await?;
    assert_eq!((status.version.as_str(), status.healthz.as_str()), ("v2beta1", "ok"));
    assert_eq!(status.key_id, sha256_hex(shouted.to_string()));
    let lowered =
        DecryptRequest { key_id: sha256_hex(key.to_string()), annotations: [].into(), ..plugin.encrypt().await? };
    assert_eq!(plugin.decrypt(&lowered).await?, DATA_KEY);
    Ok(())
}

#[tokio::test]
async fn kms_v1_is_read_in_both_encodings_under_any_key_of_the_keyring() -> Result<()> {
    let vault = TestVault::any(KEY_VAULT).await?;
    let keys = [vault.new_version().await?, vault.new_version().await?, vault.new_version().await?];
    let keyring = Keyring { superseded: keys[..2].into(), ..Keyring::new(1, keys[2].clone()) };
    let file = format!("--keyring={}", vault.sandbox.write("keyring.json", keyring.to_json()?)?.display());
    let plugin = Plugin::start(&vault, "v1", &[key_flags(&keys[2]), vec![file]].concat(), Profile::Debug).await?;
    let mut client = v1::key_management_service_client::KeyManagementServiceClient::new(proto::channel(&plugin.socket));
    let version = client.version(request(v1::VersionRequest::default())).await?.into_inner();
    assert_eq!((version.version.as_str(), version.runtime_name.as_str()), ("v1beta1", "Microsoft AzureKMS"));

    let unreadable = as_the_old_plugins_store(&vault, &keys[0], "RSA1_5").await?;
    vault.update(&keys[0], json!({"enabled": false})).await?;
    let mut decrypt = async |cipher| client.decrypt(request(v1::DecryptRequest { cipher, ..Default::default() })).await;
    for key in &keys[1..] {
        for cipher in as_the_old_plugins_store(&vault, key, "RSA1_5").await? {
            assert_eq!(decrypt(cipher).await?.into_inner().plain, DATA_KEY);
        }
    }
    assert_refused(
        &plugin,
        decrypt(unreadable[0].clone()).await,
        "NoKeyDecrypts",
        &format!("{}: KeyDisabled", keys[0]),
    );
    Ok(())
}

#[tokio::test]
async fn an_aes_key_on_a_managed_hsm_works_with_or_without_the_right_to_read_it() -> Result<()> {
    let vault = TestVault::double(MANAGED_HSM).await?;
    for denied in [vec![], vec!["get"]] {
        let key = vault.create(&json!({"kty": "oct-HSM"})).await?;
        vault.inspect(|vault| vault.denied.extend(denied))?;
        let plugin = start(&vault, &key, &["--ciphertext-encoding=openshift"]).await?;
        let stored = plugin.encrypt().await?;
        assert_eq!(vault.operate(&key, "unwrapkey", "A256KW", &stored.ciphertext).await?, DATA_KEY);
        assert_eq!(plugin.decrypt(&stored).await?, DATA_KEY);
    }
    Ok(())
}

#[tokio::test]
async fn damaged_input_is_refused_and_the_plugin_goes_on() -> Result<()> {
    let vault = TestVault::any(KEY_VAULT).await?;
    let key = vault.new_version().await?;
    let plugin = start(&vault, &key, &[]).await?;
    let stored = plugin.encrypt().await?;
    for (ciphertext, mention) in [(vec![], "neither known encoding"), (vec![7; 256], "BadRequest")] {
        assert_refused(
            &plugin,
            plugin.decrypt(&DecryptRequest { ciphertext, ..stored.clone() }).await,
            "BadRequest",
            mention,
        );
    }
    let unknown = DecryptRequest { key_id: "é".repeat(500), ..stored.clone() };
    assert_refused(&plugin, plugin.decrypt(&unknown).await, "KeyNotInKeyring", "no key in the keyring");
    assert_eq!(plugin.decrypt(&stored).await?, DATA_KEY);
    Ok(())
}

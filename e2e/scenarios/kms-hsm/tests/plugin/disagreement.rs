//! Flags that disagree with the keyring file, or with the data.

use anyhow::Result;
use kms_hsm::{encoding::Encoding, keyring::Keyring, proto::v2::DecryptRequest};
use kms_hsm_scenarios::plugin::DATA_KEY;

use super::*;

fn file(vault: &TestVault, keyring: &Keyring) -> Result<String> {
    Ok(format!("--keyring={}", vault.sandbox.write("keyring.json", keyring.to_json()?)?.display()))
}

#[tokio::test]
async fn the_key_in_the_flags_decrypts_whatever_the_file_says() -> Result<()> {
    let vault = TestVault::any(KEY_VAULT).await?;
    let (flagged, other) = (vault.new_version().await?, vault.new_version().await?);
    let plugin = start(&vault, &flagged, &[]).await?;
    let stored = DecryptRequest { annotations: [].into(), ..plugin.encrypt().await? };
    let cipher = plugin.encrypt_v1(DATA_KEY).await?;
    drop(plugin);

    let stale = Keyring::new(4, other.clone());
    let lagging = Keyring { superseded: vec![flagged.clone()], ..stale.clone() };
    for (keyring, required, disagrees) in [(&lagging, true, false), (&stale, false, true), (&stale, true, true)] {
        let plugin =
            start(&vault, &flagged, &[&file(&vault, keyring)?, &format!("--require-keyring={required}")]).await?;
        assert_eq!(plugin.decrypt(&stored).await?, DATA_KEY);
        assert_eq!(plugin.decrypt_v1(&cipher).await?, DATA_KEY);
        assert_eq!(plugin.encrypt().await?.key_id, other.id());
        assert!(plugin.metrics().await?.contains(&format!("handover_kms_flags_disagree {}", u8::from(disagrees))));
        assert_eq!(plugin.process.log().contains("the flags and the keyring file disagree"), disagrees);
    }
    Ok(())
}

#[tokio::test]
async fn the_keyrings_encoding_overrules_the_flag_aloud_and_noise_decides_nothing() -> Result<()> {
    let vault = TestVault::any(KEY_VAULT).await?;
    let key = vault.new_version().await?;
    let plugin = start(&vault, &key, &[]).await?;
    let noise = DecryptRequest { ciphertext: vec![7; 256], ..plugin.encrypt().await? };
    assert_fails(plugin.decrypt(&noise).await, "BadRequest");
    assert_eq!(plugin.encrypt().await?.ciphertext.len(), 342);
    drop(plugin);

    let keyring = Keyring { encoding: Some(Encoding::Openshift), interim: true, ..Keyring::new(1, key.clone()) };
    let plugin = start(&vault, &key, &[&file(&vault, &keyring)?, "--ciphertext-encoding=azure"]).await?;
    let stored = plugin.encrypt().await?;
    assert_eq!((stored.ciphertext.len(), &stored.key_id), (256, &format!("{}-openshift", key.id())));
    assert_eq!(plugin.status().await?.key_id, stored.key_id);
    assert!(plugin.process.log().contains("not that of --ciphertext-encoding"));
    assert!(plugin.metrics().await?.contains(r#"encoding="openshift",source="Keyring"} 1"#));
    drop(plugin);
    // As when a backup from that moment is restored.
    assert_eq!(start(&vault, &key, &[]).await?.decrypt(&stored).await?, DATA_KEY);
    Ok(())
}

#[tokio::test]
async fn a_kms_v1_write_has_the_encoding_that_was_read_or_names_the_flag() -> Result<()> {
    const WARNING: &str = "before any stored data has shown its encoding";
    let vault = TestVault::any(KEY_VAULT).await?;
    let key = vault.new_version().await?;
    // Each on a socket of its own, beside which it keeps what it has found.
    let unflagged = async |name: &str| Plugin::start(&vault, name, &key_flags(&key), Profile::Debug).await;
    for (encoding, length) in [("azure", 342), ("openshift", 256)] {
        let told = start(&vault, &key, &[&format!("--ciphertext-encoding={encoding}")]).await?;
        let stored = told.encrypt_v1(DATA_KEY).await?;
        assert!(!told.process.log().contains(WARNING));

        let reader = unflagged(encoding).await?;
        reader.encrypt_v1(b"ping").await?;
        assert_eq!(reader.decrypt_v1(&stored).await?, DATA_KEY);
        assert_eq!(reader.encrypt_v1(DATA_KEY).await?.len(), length);
        assert!(!reader.process.log().contains(WARNING));
    }
    let guesser = unflagged("guesser").await?;
    for _ in 0..2 {
        guesser.encrypt_v1(DATA_KEY).await?;
    }
    assert_eq!(guesser.process.log().matches(WARNING).count(), 1);
    Ok(())
}

//! Huge input, under a cap on memory.

use anyhow::{Result, ensure};
use handover_lab::{memory_limit, until};
use kms_hsm::{files::store_keyring, keyring::Keyring};
use kms_hsm_scenarios::plugin::DATA_KEY;

use super::*;

#[tokio::test]
async fn huge_input_is_refused_by_name_and_stops_nothing() -> Result<()> {
    let vault = TestVault::double(KEY_VAULT).await?;
    let (key, path) = (vault.new_version().await?, vault.sandbox.dir().join("keyring.json"));
    store_keyring(&Keyring::new(1, key.clone()), &path)?;
    let plugin = start(&vault, &key, &[&format!("--keyring={}", path.display()), "--health-cache=1h"]).await?;
    let stored = plugin.encrypt().await?;
    memory_limit::survives(&plugin.process, async {
        let mut request = stored.clone();
        request.ciphertext = vec![0; 1 << 20];
        assert_fails(plugin.decrypt(&request).await, "131072");

        vault.azure()?.flood(Some(KEY_VAULT));
        assert_refused(&plugin, plugin.decrypt(&stored).await, "BadAnswer", "over 1 MiB");
        vault.azure()?.flood(None);

        fs_err::OpenOptions::new().write(true).open(&path)?.set_len(1 << 30)?;
        until("the keyring file to be refused", async || {
            ensure!(plugin.process.log().contains("over 4 MiB"), "{}", plugin.process.tail());
            Ok(())
        })
        .await?;
        assert_eq!(plugin.decrypt(&stored).await?, DATA_KEY);
        Ok(())
    })
    .await
}

//! The keyring file.

use std::path::Path;

use anyhow::{Result, ensure};
use handover_lab::until;
use kms_hsm::{
    cause::Cause,
    files::store_keyring,
    keyring::Keyring,
    proto::{
        self,
        report::{ReportRequest, reporter_client::ReporterClient},
        v2::DecryptRequest,
    },
    report::PluginReport,
};
use kms_hsm_scenarios::plugin::{DATA_KEY, request};

use super::*;

fn flag(path: &Path) -> String {
    format!("--keyring={}", path.display())
}

/// Asking for a report also makes the plugin read its file.
async fn report(plugin: &Plugin, keys: &[&Key]) -> Result<PluginReport> {
    let question = ReportRequest { keys: keys.iter().map(ToString::to_string).collect(), follow_versions: false };
    let reply = ReporterClient::new(proto::channel(&plugin.socket)).report(request(question)).await?;
    Ok(serde_json::from_str(&reply.get_ref().json)?)
}

#[tokio::test]
async fn one_socket_serves_every_key_and_a_bad_file_changes_nothing() -> Result<()> {
    let vault = TestVault::any(KEY_VAULT).await?;
    let (old, new, path) =
        (vault.new_version().await?, vault.new_version().await?, vault.sandbox.dir().join("keyring"));
    let plugin = start(&vault, &old, &[&flag(&path)]).await?;
    let under_old = plugin.encrypt().await?;
    let rotated = Keyring { superseded: vec![old.clone()], ..Keyring::new(2, new.clone()) };
    store_keyring(&rotated, &path)?;
    until("the switch", async || {
        ensure!(plugin.status().await?.key_id == new.id(), "the old key is in use");
        Ok(())
    })
    .await?;
    let under_new = plugin.encrypt().await?;

    let back = Keyring { read: vec![new.clone()], ..Keyring::new(3, old.clone()) };
    for (file, problem) in [
        (Some("{\"version\": 1, \"epo".to_owned()), "is not a keyring"),
        (Some(Keyring { epoch: 1, ..rotated.clone() }.to_json()?), "is not above 2"),
        (Some(Keyring::new(3, new.clone()).to_json()?), "it lacks"),
        (Some(back.to_json()?), "goes back"),
        (None, "does not exist"),
    ] {
        file.map_or_else(|| fs_err::remove_file(&path), |text| fs_err::write(&path, text))?;
        let report = report(&plugin, &[]).await?;
        assert!(report.keyring_problem.as_ref().is_some_and(|why| why.contains(problem)), "{report:?}");
        assert_eq!((report.keyring.as_ref(), report.fallback.as_ref()), (Some(&rotated), Some(&old)));
        assert_eq!([plugin.decrypt(&under_old).await?, plugin.decrypt(&under_new).await?], [DATA_KEY; 2]);
    }
    assert!(plugin.metrics().await?.contains("handover_kms_keyring_file_ignored 1"));
    Ok(())
}

#[tokio::test]
async fn it_does_not_fall_back_to_its_flags_when_told_not_to_or_when_the_file_is_damaged() -> Result<()> {
    let vault = TestVault::any(KEY_VAULT).await?;
    let (key, path) = (vault.new_version().await?, vault.sandbox.dir().join("keyring"));
    let plugin = start(&vault, &key, &[&flag(&path), "--require-keyring"]).await?;
    assert_refused(&plugin, plugin.encrypt().await, "NoKeyring", "waiting for a keyring");
    assert_eq!(report(&plugin, &[]).await?.fallback, None);
    drop(plugin);

    fs_err::write(&path, "")?;
    let plugin = start(&vault, &key, &[&flag(&path)]).await?;
    assert_refused(&plugin, plugin.status().await, "NoKeyring", "waiting for a keyring");
    store_keyring(&Keyring::new(1, key), &path)?;
    until("the file to be read", async || plugin.probe("/readyz").await).await.map(drop)
}

#[tokio::test]
async fn neither_a_keyring_nor_an_annotation_leads_it_to_another_vault_or_key() -> Result<()> {
    let vault = TestVault::double(KEY_VAULT).await?;
    let (key, sibling, path) =
        (vault.new_version().await?, vault.new_version().await?, vault.sandbox.dir().join("keyring"));
    let foreign: Key = "https://other.vault.azure.net/keys/etcd/1".parse()?;
    vault.azure()?.vault("other.vault.azure.net", |_| ());
    let plugin = start(&vault, &key, &[&flag(&path)]).await?;
    let stored = plugin.encrypt().await?;
    let naming = |key: &Key| {
        let annotations = [("key-url.kms.handover.dev".to_owned(), key.to_string().into())].into();
        DecryptRequest { key_id: key.id(), annotations, ..stored.clone() }
    };
    for other in [&sibling, &foreign] {
        assert_refused(&plugin, plugin.decrypt(&naming(other)).await, "KeyNotInKeyring", "is not in the keyring");
    }

    store_keyring(&Keyring { read: vec![foreign.clone()], ..Keyring::new(1, key.clone()) }, &path)?;
    let check = report(&plugin, &[&foreign]).await?.key_check(&foreign).cloned();
    assert_eq!(check.and_then(|check| check.failure).map(|failure| failure.cause), Some(Cause::VaultNotAllowed));
    assert_fails(plugin.decrypt(&naming(&foreign)).await, "VaultNotAllowed");
    store_keyring(&Keyring { read: vec![key.clone()], ..Keyring::new(2, foreign.clone()) }, &path)?;
    assert_eq!(report(&plugin, &[]).await?.keyring.map(|keyring| keyring.write), Some(key.clone()));
    assert!(!vault.azure()?.tunnels().contains(&foreign.azure().vault.host()));

    drop(plugin);
    let plugin = start(&vault, &key, &[&flag(&path), "--allow-vault=OTHER"]).await?;
    assert_refused(&plugin, plugin.status().await, "KeyNotFound", &format!("{foreign}: KeyNotFound"));
    Ok(())
}

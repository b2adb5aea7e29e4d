//! KMS v1 on a vault that answers a wrong key with noise.

use std::ops::RangeInclusive;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use futures::{StreamExt, TryStreamExt, stream};
use kms_hsm::{
    keyring::Keyring,
    proto::{self, report},
    report::PluginReport,
};
use kms_hsm_scenarios::plugin::DATA_KEY;
use serde_json::json;

use super::*;

/// Noise that often has the length of a data key.
const NEAR_32: RangeInclusive<usize> = 31..=33;

struct Rotated {
    vault: TestVault,
    old: Key,
    new: Key,
}

impl Rotated {
    async fn new(noise: RangeInclusive<usize>) -> Result<Self> {
        let vault = TestVault::double(KEY_VAULT).await?;
        vault.inspect(|vault| vault.noise = Some(noise))?;
        Ok(Self { old: vault.new_version().await?, new: vault.new_version().await?, vault })
    }

    /// A plugin whose keyring has moved on from the old key to the new.
    async fn plugin(&self, flagged: &Key, flags: &[&str]) -> Result<Plugin> {
        let keyring = Keyring { superseded: vec![self.old.clone()], ..Keyring::new(1, self.new.clone()) };
        let file = format!("--keyring={}", self.vault.sandbox.write("keyring.json", keyring.to_json()?)?.display());
        start(&self.vault, flagged, &[&[file.as_str()], flags].concat()).await
    }

    /// As Azure's plugin stores it.
    async fn azure(&self, key: &Key, plain: &[u8]) -> Result<Vec<u8>> {
        Ok(BASE64.encode(self.vault.operate(key, "encrypt", "RSA1_5", plain).await?).into())
    }

    /// As OpenShift's stores it.
    async fn openshift(&self, key: &Key, plain: &[u8]) -> Result<Vec<u8>> {
        self.vault.operate(key, "encrypt", "RSA1_5", BASE64.encode(plain).as_bytes()).await
    }

    /// A value under `key` that the other key answers with noise of this length.
    async fn with_noise(&self, key: &Key, plain: &[u8], length: usize) -> Result<Vec<u8>> {
        let other = if *key == self.old { &self.new } else { &self.old };
        loop {
            let stored = self.azure(key, plain).await?;
            let noise = self.vault.operate(other, "decrypt", "RSA1_5", &BASE64.decode(&stored)?).await;
            if noise.is_ok_and(|noise| noise.len() == length) {
                return Ok(stored);
            }
        }
    }

    /// Reads enough unambiguous values for the plugin to know that something else than itself wrote with `key`.
    async fn acquaint(&self, plugin: &Plugin, key: &Key) -> Result<()> {
        for _ in 0..60 {
            assert_eq!(plugin.decrypt_v1(&self.with_noise(key, DATA_KEY, 31).await?).await?, DATA_KEY);
        }
        Ok(())
    }
}

async fn readable(plugin: &Plugin, values: &[Vec<u8>]) -> usize {
    let reads = stream::iter(values).map(|stored| plugin.decrypt_v1(stored)).buffered(8);
    reads.filter(|plain| std::future::ready(plain.as_ref().is_ok_and(|plain| plain == DATA_KEY))).count().await
}

async fn thousand<F: Future<Output = Result<Vec<u8>>>>(make: impl Fn() -> F) -> Result<Vec<Vec<u8>>> {
    stream::iter(0..1000).map(|_| make()).buffered(8).try_collect().await
}

/// The keys beside the write key that the plugin says were used.
async fn used(plugin: &Plugin) -> Result<Vec<Key>> {
    let mut client = report::reporter_client::ReporterClient::new(proto::channel(&plugin.socket));
    let json = client.report(report::ReportRequest::default()).await?.into_inner().json;
    Ok(serde_json::from_str::<PluginReport>(&json)?.uses.into_iter().flatten().map(|used| used.key).collect())
}

#[tokio::test]
async fn a_thousand_values_of_either_peer_are_read_with_two_keys_in_the_keyring() -> Result<()> {
    let keys = Rotated::new(0..=245).await?;
    let mut read = Vec::new();
    for values in
        [thousand(|| keys.azure(&keys.new, DATA_KEY)).await?, thousand(|| keys.openshift(&keys.new, DATA_KEY)).await?]
    {
        let plugin = keys.plugin(&keys.new, &[]).await?;
        read.push((readable(&plugin, &values).await, used(&plugin).await?.len()));
    }
    assert_eq!(read, [(1000, 0); 2], "values read, and other keys used");
    Ok(())
}

#[tokio::test]
async fn empty_or_short_noise_ends_no_search_and_a_ping_uses_no_key() -> Result<()> {
    let keys = Rotated::new(0..=4).await?;
    let plugin = keys.plugin(&keys.old, &[]).await?;
    for _ in 0..20 {
        for key in [&keys.old, &keys.new] {
            assert_eq!(plugin.decrypt_v1(&keys.azure(key, b"ping").await?).await?, b"ping");
        }
        assert_eq!(plugin.decrypt_v1(&keys.openshift(&keys.new, DATA_KEY).await?).await?, DATA_KEY);
    }
    assert_eq!(used(&plugin).await?, []);
    Ok(())
}

#[tokio::test]
async fn what_the_peer_wrote_and_what_we_write_after_a_rotation_is_all_read_after_a_restart() -> Result<()> {
    let keys = Rotated::new(NEAR_32).await?;
    let (plugin, mut values) = (keys.plugin(&keys.old, &[]).await?, Vec::new());
    for _ in 0..30 {
        let ours = plugin.encrypt_v1(DATA_KEY).await?;
        // A peer that is given the write key reads it.
        assert_eq!(keys.vault.operate(&keys.new, "decrypt", "RSA1_5", &BASE64.decode(&ours)?).await?, DATA_KEY);
        values.extend([ours, keys.with_noise(&keys.old, DATA_KEY, 32).await?]);
    }
    assert_eq!(readable(&plugin, &values).await, 60);
    drop(plugin);
    assert_eq!(readable(&keys.plugin(&keys.old, &[]).await?, &values).await, 60);
    Ok(())
}

#[tokio::test]
async fn the_key_that_is_seen_to_hold_data_wins_whatever_the_flags_name() -> Result<()> {
    let keys = Rotated::new(NEAR_32).await?;
    for (writer, flagged) in [(&keys.old, &keys.new), (&keys.new, &keys.old)] {
        let plugin = keys.plugin(flagged, &[]).await?;
        keys.acquaint(&plugin, writer).await?;
        assert_eq!(plugin.decrypt_v1(&keys.with_noise(writer, DATA_KEY, 32).await?).await?, DATA_KEY);
    }
    Ok(())
}

#[tokio::test]
async fn a_value_that_either_key_may_have_written_is_refused_until_a_flag_settles_it() -> Result<()> {
    let keys = Rotated::new(NEAR_32).await?;
    let plugin = keys.plugin(&keys.old, &[]).await?;
    keys.acquaint(&plugin, &keys.new).await?;
    keys.acquaint(&plugin, &keys.old).await?;
    let mut tied = Vec::new();
    for key in [&keys.old, &keys.new] {
        let value = keys.with_noise(key, DATA_KEY, 32).await?;
        assert_refused(&plugin, plugin.decrypt_v1(&value).await, "AmbiguousKey", "--v1-key");
        tied.push((key, value));
    }
    drop(plugin);
    for (key, value) in tied {
        let plugin = keys.plugin(&keys.old, &[&format!("--v1-key={key}")]).await?;
        assert_eq!(plugin.decrypt_v1(&value).await?, DATA_KEY);
    }
    Ok(())
}

#[tokio::test]
async fn noise_does_not_stand_in_for_a_key_that_is_missing_or_disabled() -> Result<()> {
    let keys = Rotated::new(NEAR_32).await?;
    let mut lost = Vec::new();
    for length in [31, 32, 33, 32] {
        lost.push(keys.with_noise(&keys.old, DATA_KEY, length).await?);
    }
    keys.vault.update(&keys.old, json!({"enabled": false})).await?;
    for with_keyring in [false, true] {
        let plugin =
            if with_keyring { keys.plugin(&keys.new, &[]).await? } else { start(&keys.vault, &keys.new, &[]).await? };
        for value in &lost {
            assert_fails(plugin.decrypt_v1(value).await, "NoKeyDecrypts");
        }
        // Two data keys in a row are no noise.
        plugin.decrypt_v1(&keys.azure(&keys.new, DATA_KEY).await?).await.ok();
        assert_eq!(plugin.decrypt_v1(&keys.azure(&keys.new, DATA_KEY).await?).await?, DATA_KEY);
    }
    Ok(())
}

#[tokio::test]
async fn other_lengths_are_served_only_where_they_can_be_told_from_noise() -> Result<()> {
    let (vault, _, plugin) = healthy(&[]).await?;
    assert_eq!(plugin.decrypt_v1(&plugin.encrypt_v1(b"healthcheck").await?).await?, b"healthcheck");
    vault.inspect(|vault| vault.noise = Some(0..=245))?;
    assert_refused(&plugin, plugin.encrypt_v1(b"healthcheck").await, "BadRequest", "could not be told from noise");
    Ok(())
}

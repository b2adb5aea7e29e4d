//! A vault that is busy, broken or says no.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use handover_lab::until;
use kms_hsm_scenarios::plugin::DATA_KEY;
use serde_json::{Value, json};
use tonic::Code;

use super::*;

#[tokio::test]
async fn health_is_one_cached_round_trip() -> Result<()> {
    let (site, _, plugin) = healthy(&["--health-cache=1h"]).await?;
    for _ in 0..20 {
        plugin.status().await?;
        assert_eq!([plugin.probe("/healthz").await?, plugin.probe("/readyz").await?], ["ok", "ok"]);
    }
    assert_eq!([calls(&site, "encrypt", 200), calls(&site, "decrypt", 200), calls(&site, "get", 200)], [1, 1, 0]);
    Ok(())
}

#[tokio::test]
async fn a_flood_of_decryptions_is_merged_and_bounded() -> Result<()> {
    let (site, _, plugin) = healthy(&["--health-cache=1h"]).await?;
    let distinct = try_join_all((0..12).map(|_| plugin.encrypt())).await?;
    site.vault(|vault| {
        vault.calls.clear();
        vault.hold(true);
    })?;
    let flood = try_join_all(distinct.iter().cycle().take(96).map(|stored| plugin.decrypt(stored)));
    let release = async {
        until("calls to pile up", async || {
            (site.vault(|vault| vault.waiting())? >= 8).then_some(()).context("too few")
        })
        .await?;
        // This call shares the flood's connection, so once it is answered the flood has arrived.
        plugin.status().await?;
        site.vault(|vault| {
            assert_eq!(vault.waiting(), 8);
            vault.hold(false);
        })
    };
    let (answers, released) = tokio::join!(flood, release);
    released?;
    assert!(answers?.iter().all(|plaintext| plaintext == DATA_KEY));
    assert_eq!(calls(&site, "decrypt", 200), 12);
    Ok(())
}

#[tokio::test]
async fn throttling_is_waited_out_with_or_without_retry_after() -> Result<()> {
    let (site, _, plugin) = healthy(&["--health-cache=1h"]).await?;
    let stored = plugin.encrypt().await?;
    for (retry_after, least_pauses) in [(None, [125, 250, 500]), (Some(1), [1000; 3])] {
        site.vault(|vault| (vault.throttled, vault.retry_after, vault.calls) = (3, retry_after, Vec::new()))?;
        assert_eq!(plugin.decrypt(&stored).await?, DATA_KEY);
        let made = site.vault(|vault| vault.calls.clone())?;
        assert!(made.iter().map(|call| call.status).eq([429, 429, 429, 200]), "{made:?}");
        for (pair, least) in made.windows(2).zip(least_pauses) {
            assert!(pair[1].at - pair[0].at >= Duration::from_millis(least), "{made:?}");
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_pause_beyond_the_deadline_is_reported_and_binds_the_next_caller() -> Result<()> {
    let (site, _, plugin) = healthy(&["--health-cache=1h"]).await?;
    let mut request = tonic::Request::new(plugin.encrypt().await?);
    site.vault(|vault| (vault.throttled, vault.retry_after) = (1, Some(60)))?;
    for _ in 0..2 {
        request.set_timeout(Duration::from_secs(20));
        let again = tonic::Request::new(request.get_ref().clone());
        let refusal =
            plugin.client.clone().decrypt(std::mem::replace(&mut request, again)).await.err().context("no refusal")?;
        assert!(refusal.code() == Code::Unavailable && refusal.message().contains("Throttled"), "{refusal}");
    }
    assert_eq!([calls(&site, "decrypt", 429), calls(&site, "decrypt", 200)], [1, 1]);
    Ok(())
}

#[tokio::test]
async fn an_outage_lets_writes_go_on_and_a_refusal_stops_them() -> Result<()> {
    let (site, key, plugin) = healthy(&["--health-cache=0", "--healthz-timeout=5s"]).await?;
    let stored = plugin.encrypt().await?;
    site.vault(|vault| vault.down = true)?;
    let status = plugin.status().await?;
    assert!(status.healthz == "Unreachable" && status.key_id == key.id(), "{status:?}");
    assert!(plugin.metrics().await?.contains("handover_kms_plugin_healthy 0"));

    site.vault(|vault| vault.down = false)?;
    site.update(&key, json!({"enabled": false})).await?;
    until("the refusal", async || plugin.status().await.err().context("there is none")).await?;
    assert_refused(&plugin, plugin.decrypt(&stored).await, "KeyDisabled", &format!("{key}: KeyDisabled"));
    assert_eq!(
        plugin.probe("/readyz").await.unwrap_err().to_string(),
        "/readyz answered 503 Service Unavailable: KeyDisabled"
    );
    assert!(!plugin.metrics().await?.contains(&site.host));
    assert_eq!(plugin.probe("/healthz").await?, "ok");
    site.vault(|vault| vault.down = true)?;
    assert_fails(plugin.status().await, "KeyDisabled");

    site.vault(|vault| vault.down = false)?;
    site.update(&key, json!({"enabled": true})).await?;
    until("recovery", async || plugin.probe("/readyz").await).await?;
    assert!(plugin.metrics().await?.contains("handover_kms_plugin_healthy 1"));
    assert_eq!(plugin.decrypt(&stored).await?, DATA_KEY);
    Ok(())
}

#[tokio::test]
async fn nothing_is_encrypted_that_could_not_be_decrypted() -> Result<()> {
    let (site, _, plugin) = healthy(&["--health-cache=0"]).await?;
    site.vault(|vault| vault.denied.insert("decrypt"))?;
    assert_fails(plugin.status().await, "AccessDenied");
    assert_fails(plugin.encrypt().await, "AccessDenied");

    let (site, _, plugin) = healthy(&["--health-cache=1h"]).await?;
    site.vault(|vault| vault.misattributes = true)?;
    assert_refused(&plugin, plugin.encrypt().await, "BadAnswer", "answered for another key");
    Ok(())
}

#[tokio::test]
async fn an_expired_key_still_decrypts() -> Result<()> {
    let (site, key, plugin) = healthy(&["--health-cache=0"]).await?;
    let stored = plugin.encrypt().await?;
    site.update(&key, json!({"exp": 1})).await?;
    assert_fails(plugin.encrypt().await, "KeyExpired");
    assert_eq!(plugin.decrypt(&stored).await?, DATA_KEY);
    Ok(())
}

async fn check(site: &Site, key: &Key) -> Result<String> {
    site.cli(&["check", &key.to_string(), "--config-file-path", &site.config.to_string_lossy(), "-o", "json"]).await
}

#[tokio::test]
async fn check_names_what_is_wrong_with_a_key() -> Result<()> {
    let site = Site::any(KEY_VAULT).await?;
    let soon = jiff::Timestamp::now().as_second() + 86_400;
    let good = site.create(&json!({"kty": "RSA-HSM", "attributes": {"exp": soon}})).await?;
    let verdict: Value = serde_json::from_str(&check(&site, &good).await?)?;
    ensure!(verdict["usable"] == true && verdict["checks"][2]["result"] == "warning", "{verdict}");
    for (parameters, cause) in [
        (json!({"kty": "EC-HSM"}), "UnsupportedKeyType: its type is EC-HSM"),
        (json!({"kty": "RSA-HSM", "key_ops": ["encrypt"]}), "OperationNotPermitted: its operations lack decrypt"),
        (json!({"kty": "RSA-HSM", "attributes": {"enabled": false}}), "KeyDisabled"),
        (json!({"kty": "RSA-HSM", "attributes": {"exp": 1_000_000}}), "KeyExpired"),
        (json!({"kty": "RSA-HSM", "attributes": {"nbf": soon}}), "KeyNotYetValid"),
    ] {
        assert_fails(check(&site, &site.create(&parameters).await?).await, cause);
    }
    assert_fails(check(&site, &good.vault.key(good.name(), &"0".repeat(32))?).await, "KeyNotFound");
    Ok(())
}

#[tokio::test]
async fn check_names_a_missing_role_a_firewall_and_the_wrong_cloud() -> Result<()> {
    let site = Site::double(MANAGED_HSM).await?;
    let key = site.new_version().await?;
    site.vault(|vault| vault.denied.extend(["encrypt", "get", "wrapkey"]))?;
    assert_fails(check(&site, &key).await, "grant the identity the role");
    site.vault(|vault| vault.firewall = true)?;
    assert_fails(check(&site, &key).await, "BlockedByFirewall");
    let abroad = key.to_string().replace("azure.net", "azure.cn").parse()?;
    assert_fails(check(&site, &abroad).await, "the key is in AzureChinaCloud");
    Ok(())
}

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
    let (vault, _, plugin) = healthy(&["--health-cache=1h"]).await?;
    for _ in 0..20 {
        plugin.status().await?;
        assert_eq!([plugin.probe("/healthz").await?, plugin.probe("/readyz").await?], ["ok", "ok"]);
    }
    assert_eq!([calls(&vault, "encrypt", 200), calls(&vault, "decrypt", 200), calls(&vault, "get", 200)], [1, 1, 0]);
    Ok(())
}

#[tokio::test]
async fn a_flood_of_decryptions_is_merged_and_bounded() -> Result<()> {
    let (vault, _, plugin) = healthy(&["--health-cache=1h"]).await?;
    let distinct = try_join_all((0..12).map(|_| plugin.encrypt())).await?;
    vault.inspect(|vault| {
        vault.calls.clear();
        vault.hold(true);
    })?;
    let flood = try_join_all(distinct.iter().cycle().take(96).map(|stored| plugin.decrypt(stored)));
    let release = async {
        until("calls to pile up", async || {
            (vault.inspect(|vault| vault.waiting())? >= 8).then_some(()).context("too few")
        })
        .await?;
        // This call shares the flood's connection, so once it is answered the flood has arrived.
        plugin.status().await?;
        vault.inspect(|vault| {
            assert_eq!(vault.waiting(), 8);
            vault.hold(false);
        })
    };
    let (answers, released) = tokio::join!(flood, release);
    released?;
    assert!(answers?.iter().all(|plaintext| plaintext == DATA_KEY));
    assert_eq!(calls(&vault, "decrypt", 200), 12);
    Ok(())
}

#[tokio::test]
async fn throttling_is_waited_out_with_or_without_retry_after() -> Result<()> {
    let (vault, _, plugin) = healthy(&["--health-cache=1h"]).await?;
    let stored = plugin.encrypt().await?;
    for (retry_after, least_pauses) in [(None, [125, 250, 500]), (Some(1), [1000; 3])] {
        vault.inspect(|vault| (vault.throttled, vault.retry_after, vault.calls) = (3, retry_after, Vec::new()))?;
        assert_eq!(plugin.decrypt(&stored).await?, DATA_KEY);
        let made = vault.inspect(|vault| vault.calls.clone())?;
        assert!(made.iter().map(|call| call.status).eq([429, 429, 429, 200]), "{made:?}");
        for (pair, least) in made.windows(2).zip(least_pauses) {
            assert!(pair[1].at - pair[0].at >= Duration::from_millis(least), "{made:?}");
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_pause_beyond_the_deadline_is_reported_and_binds_the_next_caller() -> Result<()> {
    let (vault, _, plugin) = healthy(&["--health-cache=1h"]).await?;
    let mut request = tonic::Request::new(plugin.encrypt().await?);
    vault.inspect(|vault| (vault.throttled, vault.retry_after) = (1, Some(60)))?;
    for _ in 0..2 {
        request.set_timeout(Duration::from_secs(20));
        let again = tonic::Request::new(request.get_ref().clone());
        let refusal =
            plugin.client.clone().decrypt(std::mem::replace(&mut request, again)).await.err().context("no refusal")?;
        assert!(refusal.code() == Code::Unavailable && refusal.message().contains("Throttled"), "{refusal}");
    }
    assert_eq!([calls(&vault, "decrypt", 429), calls(&vault, "decrypt", 200)], [1, 1]);
    Ok(())
}

#[tokio::test]
async fn an_outage_lets_writes_go_on_and_a_refusal_stops_them() -> Result<()> {
    let (vault, key, plugin) = healthy(&["--health-cache=0", "--healthz-timeout=5s"]).await?;
    let stored = plugin.encrypt().await?;
    vault.inspect(|vault| vault.down = true)?;
    let status = plugin.status().await?;
    assert!(status.healthz == "Unreachable" && status.key_id == key.id(), "{status:?}");
    assert!(plugin.metrics().await?.contains("handover_kms_plugin_healthy 0"));

    vault.inspect(|vault| vault.down = false)?;
    vault.update(&key, json!({"enabled": false})).await?;
    until("the refusal", async || plugin.status().await.err().context("there is none")).await?;
    assert_refused(&plugin, plugin.decrypt(&stored).await, "KeyDisabled", &format!("{key}: KeyDisabled"));
    assert_eq!(
        plugin.probe("/readyz").await.unwrap_err().to_string(),
        "/readyz answered 503 Service Unavailable: KeyDisabled"
    );
    assert!(!plugin.metrics().await?.contains(&vault.host));
    assert_eq!(plugin.probe("/healthz").await?, "ok");
    vault.inspect(|vault| vault.down = true)?;
    assert_fails(plugin.status().await, "KeyDisabled");

    vault.inspect(|vault| vault.down = false)?;
    vault.update(&key, json!({"enabled": true})).await?;
    until("recovery", async || plugin.probe("/readyz").await).await?;
    assert!(plugin.metrics().await?.contains("handover_kms_plugin_healthy 1"));
    assert_eq!(plugin.decrypt(&stored).await?, DATA_KEY);
    Ok(())
}

#[tokio::test]
async fn nothing_is_encrypted_that_could_not_be_decrypted() -> Result<()> {
    let (vault, _, plugin) = healthy(&["--health-cache=0"]).await?;
    vault.inspect(|vault| vault.denied.insert("decrypt"))?;
    assert_fails(plugin.status().await, "AccessDenied");
    assert_fails(plugin.encrypt().await, "AccessDenied");

    let (vault, _, plugin) = healthy(&["--health-cache=1h"]).await?;
    vault.inspect(|vault| vault.misattributes = true)?;
    assert_refused(&plugin, plugin.encrypt().await, "BadAnswer", "answered for another key");
    Ok(())
}

#[tokio::test]
async fn an_expired_key_still_decrypts() -> Result<()> {
    let (vault, key, plugin) = healthy(&["--health-cache=0"]).await?;
    let stored = plugin.encrypt().await?;
    vault.update(&key, json!({"exp": 1})).await?;
    assert_fails(plugin.encrypt().await, "KeyExpired");
    assert_eq!(plugin.decrypt(&stored).await?, DATA_KEY);
    Ok(())
}

async fn check(vault: &TestVault, key: &Key) -> Result<String> {
    vault.cli(&["check", &key.to_string(), "--config-file-path", &vault.config.to_string_lossy(), "-o", "json"]).await
}

#[tokio::test]
async fn check_names_what_is_wrong_with_a_key() -> Result<()> {
    let vault = TestVault::any(KEY_VAULT).await?;
    let soon = jiff::Timestamp::now().as_second() + 86_400;
    let good = vault.create(&json!({"kty": "RSA-HSM", "attributes": {"exp": soon}})).await?;
    let result: Value = serde_json::from_str(&check(&vault, &good).await?)?;
    ensure!(result["usable"] == true && result["checks"][2]["result"] == "warning", "{result}");
    for (parameters, cause) in [
        (json!({"kty": "EC-HSM"}), "UnsupportedKeyType: its type is EC-HSM"),
        (json!({"kty": "RSA-HSM", "key_ops": ["encrypt"]}), "OperationNotPermitted: its operations lack decrypt"),
        (json!({"kty": "RSA-HSM", "attributes": {"enabled": false}}), "KeyDisabled"),
        (json!({"kty": "RSA-HSM", "attributes": {"exp": 1_000_000}}), "KeyExpired"),
        (json!({"kty": "RSA-HSM", "attributes": {"nbf": soon}}), "KeyNotYetValid"),
    ] {
        assert_fails(check(&vault, &vault.create(&parameters).await?).await, cause);
    }
    assert_fails(
        check(&vault, &good.azure().vault.key(good.azure().name(), &"0".repeat(32))?.into()).await,
        "KeyNotFound",
    );
    Ok(())
}

#[tokio::test]
async fn check_names_a_missing_role_a_firewall_and_the_wrong_cloud() -> Result<()> {
    let vault = TestVault::double(MANAGED_HSM).await?;
    let key = vault.new_version().await?;
    vault.inspect(|vault| vault.denied.extend(["encrypt", "get", "wrapkey"]))?;
    assert_fails(check(&vault, &key).await, "grant the identity the role");
    vault.inspect(|vault| vault.firewall = true)?;
    assert_fails(check(&vault, &key).await, "BlockedByFirewall");
    let abroad = key.to_string().replace("azure.net", "azure.cn").parse()?;
    assert_fails(check(&vault, &abroad).await, "the key is in AzureChinaCloud");
    Ok(())
}

//! How much the plugin asks of a vault.

use std::time::Duration;

use anyhow::{Context, ensure};
use futures::future::try_join_all;
use handover_lab::until;
use kms_hsm::{
    proto::{self, report},
    report::PluginReport,
};
use kms_hsm_scenarios::plugin::DATA_KEY;

use super::*;

/// Has `writers` write at once while the vault holds its answers, and returns how many calls it then holds.
async fn in_flight(vault: &TestVault, plugin: &Plugin, writers: usize, at_least: usize) -> Result<usize> {
    vault.inspect(|vault| vault.hold(true))?;
    let count = async {
        let enough = async || (vault.inspect(|vault| vault.waiting())? >= at_least).then_some(()).context("too few");
        let piled = until("calls to pile up", enough).await;
        plugin.encrypt_v1(b"").await.ok();
        let waiting = vault.inspect(|vault| vault.waiting());
        vault.inspect(|vault| vault.hold(false))?;
        piled.and(waiting)
    };
    let (written, count) = tokio::join!(try_join_all((0..writers).map(|_| plugin.encrypt_v1(DATA_KEY))), count);
    written?;
    count
}

#[tokio::test]
async fn calls_in_flight_start_few_grow_with_demand_and_fall_when_the_vault_throttles() -> Result<()> {
    let (vault, _, plugin) = healthy(&["--health-cache=1h"]).await?;
    assert_eq!(in_flight(&vault, &plugin, 32, 8).await?, 8);
    assert_eq!(in_flight(&vault, &plugin, 32, 32).await?, 32);
    vault.inspect(|vault| vault.throttled = 2)?;
    plugin.encrypt_v1(DATA_KEY).await?;
    assert_eq!(in_flight(&vault, &plugin, 32, 8).await?, 8);
    Ok(())
}

#[tokio::test]
async fn a_refused_read_of_the_key_is_seldom_repeated_and_a_later_grant_is_noticed() -> Result<()> {
    let (vault, _, plugin) = healthy(&["--attribute-cache=500ms", "--health-cache=1h"]).await?;
    vault.inspect(|vault| vault.denied.insert("get"))?;
    let mut client = report::reporter_client::ReporterClient::new(proto::channel(&plugin.socket));
    let mut knows_expiry = async || {
        let json = client.report(report::ReportRequest::default()).await?.into_inner().json;
        ensure!(!serde_json::from_str::<PluginReport>(&json)?.trials[0].expiry_unknown, "it is unknown");
        Ok(())
    };
    assert_fails(knows_expiry().await, "unknown");
    vault.inspect(|vault| vault.denied.clear())?;
    until("the grant to be noticed", knows_expiry).await?;
    let mut reads = vault.inspect(|vault| vault.calls.clone())?;
    reads.retain(|call| call.operation == "get");
    assert!(reads.len() == 2 && reads[1].at - reads[0].at >= Duration::from_secs(3), "{reads:?}");
    Ok(())
}

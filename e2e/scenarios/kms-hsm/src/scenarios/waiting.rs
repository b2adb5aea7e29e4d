//! A rotation that cannot go on.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use handover_lab::{Controller, TestEnv, until, until_within};
use serde_json::json;

use crate::{
    handover::Handover,
    traffic,
    widgets::{self, WIDGETS},
};

const REQUESTS: &str = "handover_api_requests_total";

pub(super) async fn a_blocked_rotation_is_cheap_and_is_still_reported_on(env: &TestEnv) -> Result<()> {
    traffic::seed(env, 0..5).await?;
    let widgets = widgets::encrypt_one(env).await?;
    let handover = &Handover::install(env, &["secrets", WIDGETS]).await?;
    let (fixture, mut resource) = (&handover.fixture, handover.manifest().await?);
    resource["spec"]["resources"] = json!(["secrets", WIDGETS]);
    handover.resources.create(&resource).await?;
    handover.verified(&fixture.first_key).await?;
    every_write_passes_the_check_of_the_lease(env, &handover.controller).await?;

    env.say("A webhook that is down guards the widget.");
    traffic::guard_among(env, &widgets, "w").await?;
    let new = &fixture.vault.new_version().await?;
    handover.want(new).await?;
    handover.ready_says("ObjectsRefused", WIDGETS).await?;
    waiting_is_cheap(env, handover).await?;

    env.say("Its CRD is deleted, so each retry fails. Then the write key is disabled.");
    let definitions = env.cluster().objects("apiextensions.k8s.io/v1/customresourcedefinitions");
    definitions.delete(WIDGETS).await?;
    until("the CRD to go", async || definitions.find(WIDGETS).await?.is_none().then_some(()).context("it is there"))
        .await?;
    handover.edit(json!({"rewritesPerSecond": 50})).await?;
    handover.ready_says("ListFailed", WIDGETS).await?;
    fixture.vault.update(new, json!({"enabled": false})).await?;
    handover.ready_says("KeyUnusable", "KeyDisabled").await.map(drop)
}

/// The client that checks the Lease is also the one that counts requests, so a write that bypasses it is missing there.
async fn every_write_passes_the_check_of_the_lease(env: &TestEnv, controller: &Controller) -> Result<()> {
    until("the controller's count to match the apiserver's", async || {
        let mut patches = env.requests()?;
        patches.retain(|request| request.verb == "patch" && request.resource != "keyringreports");
        ensure!(patches.iter().any(|patch| patch.uri.contains("canary") && patch.uri.contains("force")), "no canary");
        let checked = controller.metric(REQUESTS, &[("method", "PATCH")]).await?;
        ensure!(checked == Some(patches.len() as f64), "{checked:?} of {} patches were checked", patches.len());
        Ok(())
    })
    .await
}

/// Once the pauses have grown, a whole reconcile with its pause stays under 10 requests a minute, and so does the agent.
async fn waiting_is_cheap(env: &TestEnv, handover: &Handover) -> Result<()> {
    let roles = [&handover.controller, &handover.agents[0]];
    let reconciles = async || handover.controller.metric("handover_kms_reconciles_total", &[]).await;
    let end_of_a_reconcile = async || {
        let before = reconciles().await?;
        until("a reconcile", async || (reconciles().await? > before).then_some(()).context("none has ended")).await?;
        let requests = [roles[0].metric(REQUESTS, &[]).await?, roles[1].metric(REQUESTS, &[]).await?];
        anyhow::Ok((Instant::now(), requests.map(Option::unwrap_or_default)))
    };
    let mut last = end_of_a_reconcile().await?;
    until_within(Duration::from_secs(300), "the requests to thin out", async || {
        let (then, before) = std::mem::replace(&mut last, end_of_a_reconcile().await?);
        let minutes = (last.0 - then).as_secs_f64() / 60.0;
        let rates = [0, 1].map(|role| (last.1[role] - before[role]) / minutes);
        env.say(format!("Requests a minute, of the controller and the agent: {rates:.1?}"));
        ensure!(rates.iter().all(|rate| *rate < 10.0), "they are {rates:?}");
        Ok(())
    })
    .await
}

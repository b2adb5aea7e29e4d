//! A controller whose own clock is wrong, beside an apiserver and a Keystone whose clocks are right.

use anyhow::{Result, ensure};
use handover_lab::{Scenario, TestEnv, scenarios};
use jiff::Timestamp;
use serde_json::json;

use crate::{
    cloud::{Cloud, TARGET, nothing_in_use_is_revoked},
    fixture::{Fixture, text},
    service::Heat,
};

pub fn scenarios() -> Vec<Scenario> {
    scenarios![nothing_in_use_is_revoked => a_clock_that_is_behind_changes_nothing, a_clock_that_is_ahead_changes_nothing]
}

async fn a_clock_that_is_behind_changes_nothing(env: &TestEnv) -> Result<()> {
    rotate(env, -1200).await
}

async fn a_clock_that_is_ahead_changes_nothing(env: &TestEnv) -> Result<()> {
    rotate(env, 1200).await
}

async fn rotate(env: &TestEnv, error: i64) -> Result<()> {
    let fixture = Fixture::of(env);
    fixture.launch().value("issuer", json!({"enabled": true})).wrong_clock(error).start().await?;
    let (cloud, began) = (Cloud::new(&fixture).await?, Timestamp::now());
    let old = cloud.issue(json!({"lifetime": "15m"})).await?;
    let end: Timestamp = text(&cloud.status("its end", |_| true).await?["current"]["expiresAt"]).parse()?;
    let life = |from| end.duration_since(from).as_secs();
    ensure!(life(began) >= 897 && life(Timestamp::now()) <= 902, "a credential of 15 minutes ends at {end}");
    fixture.run_pod("early", TARGET).await?;
    let new = cloud.renew(&old).await?;
    cloud.kept(&old, "Pod/early").await?;
    fixture.released_by(&[TARGET], fixture.pods().delete("early")).await?;
    cloud.keystone_has(&[&new]).await?;

    env.say("The apiserver does not date the removal of a reference, so the guard has to.");
    Heat::install(env).await?;
    let heat = Heat::guarded(&fixture).await?;
    heat.names(json!(null)).await?;
    heat.report(true).await?;
    fixture.blocked("heat", "from before the change").await?;
    super::copies::next_second().await?;
    fixture.released_by(&["a"], heat.deploy()).await
}

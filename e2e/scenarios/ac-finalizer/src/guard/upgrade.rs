//! A record that the last release stored, and that is larger than today's program would make one.

use anyhow::{Result, ensure};
use handover_lab::{Scenario, TestEnv, scenarios, upgrade, workspace::Profile};

use super::scale::{expect_holds, name_all, report_all};
use crate::{
    fixture::{Fixture, HOLDS, expect, expect_metric, holders, nothing_in_use_is_exposed, text},
    service::Heat,
};

const OTHERS: usize = 250;

pub fn scenarios() -> Vec<Scenario> {
    let all = scenarios![nothing_in_use_is_exposed => an_upgrade_opens_a_large_record_and_loses_no_hold_when_it_grows];
    all.into_iter().map(Scenario::upgrading).collect()
}

async fn an_upgrade_opens_a_large_record_and_loses_no_hold_when_it_grows(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    fixture.launch().profile(Profile::LastRelease).start().await?;
    Heat::install(env).await?;
    let heat = Heat::guarded(&fixture).await?;
    name_all(&fixture, 0..OTHERS, "a").await?;
    heat.names("b").await?;
    heat.report(true).await?;
    fixture.blocked("heat", "is from before the change").await?;
    expect_holds(&fixture, OTHERS + 2).await?;
    let size = text(&fixture.secrets().get("a").await?["metadata"]["annotations"][HOLDS]).len();
    ensure!(size > 64 << 10, "the record has only {size} bytes");
    let stored = upgrade::stop(env, [fixture.secrets(), fixture.guards()]).await?;

    fixture.launch().start().await?;
    expect_metric(env, "handover_ac_holds", &[], |holds| holds == (OTHERS + 2) as f64).await?;
    stored.ensure_kept(&[]).await?;

    env.say("One more consumer turns the others' holds into a summary.");
    name_all(&fixture, OTHERS..OTHERS + 1, "a").await?;
    expect(&fixture.secrets(), "a", "a summary", |a| holders(a).len() == 2 && holders(a).contains("Heat/heat")).await?;
    expect_holds(&fixture, OTHERS + 3).await?;
    name_all(&fixture, 0..OTHERS + 1, "b").await?;
    report_all(&fixture, 0..OTHERS + 1).await?;
    fixture.blocked("heat", "is from before the change").await?;
    fixture.released_by(&["a"], heat.roll()).await
}

//! A record that the last release stored, and that is larger than today's program would make one.

use anyhow::{Result, ensure};
use handover_lab::{Scenario, Stage, scenarios, upgrade, workspace::Profile};

use super::crowds::{expect_holds, name_all, report_all};
use crate::{
    service::Heat,
    site::{HOLDS, Site, expect, expect_metric, holders, nothing_in_use_is_exposed, text},
};

const OTHERS: usize = 250;

pub fn scenarios() -> Vec<Scenario> {
    let all = scenarios![nothing_in_use_is_exposed => an_upgrade_opens_a_large_record_and_loses_no_hold_when_it_grows];
    all.into_iter().map(Scenario::upgrading).collect()
}

async fn an_upgrade_opens_a_large_record_and_loses_no_hold_when_it_grows(stage: &Stage) -> Result<()> {
    let site = Site::of(stage);
    site.launch().profile(Profile::LastRelease).start().await?;
    Heat::install(stage).await?;
    let heat = Heat::guarded(&site).await?;
    name_all(&site, 0..OTHERS, "a").await?;
    heat.names("b").await?;
    heat.report(true).await?;
    site.blocked("heat", "is from before the change").await?;
    expect_holds(&site, OTHERS + 2).await?;
    let size = text(&site.secrets().get("a").await?["metadata"]["annotations"][HOLDS]).len();
    ensure!(size > 64 << 10, "the record has only {size} bytes");
    let stored = upgrade::stop(stage, [site.secrets(), site.guards()]).await?;

    site.launch().start().await?;
    expect_metric(stage, "handover_ac_holds", &[], |holds| holds == (OTHERS + 2) as f64).await?;
    stored.ensure_kept(&[]).await?;

    stage.say("One more consumer turns the others' holds into a summary.");
    name_all(&site, OTHERS..OTHERS + 1, "a").await?;
    expect(&site.secrets(), "a", "a summary", |a| holders(a).len() == 2 && holders(a).contains("Heat/heat")).await?;
    expect_holds(&site, OTHERS + 3).await?;
    name_all(&site, 0..OTHERS + 1, "b").await?;
    report_all(&site, 0..OTHERS + 1).await?;
    site.blocked("heat", "is from before the change").await?;
    site.released_by(&["a"], heat.roll()).await
}

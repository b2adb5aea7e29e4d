//! From an earlier commit to this one, a chart at a time.

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use serde_json::Value;

use crate::{
    chart::Installed,
    fixture::{Fixture, names},
    jobs,
    plan::Plan,
    release::Release,
    suite::{self, Jobs},
};

pub async fn run(fixture: &Fixture, plan: &Plan, former: &Release) -> Result<()> {
    fixture.say("== The earlier commit, with a handover behind each controller");
    let mut jobs = jobs::all(fixture).await?;
    let mut charts = suite::set_up(fixture, &plan.helm_4, former, &mut jobs, "upgrade", 1).await?;
    hand_over(&mut jobs).await?;
    let before = states(&jobs).await?;

    fixture.say("== One chart at a time");
    for index in 0..charts.len() {
        let (name, mut others) = (jobs[index].name(), pods(&charts).await?);
        charts[index].upgrade(plan.release.component(name)).await?;
        let now = pods(&charts).await?;
        others[index].clone_from(&now[index]);
        ensure!(others == now, "upgrading {name} replaced another chart's pods: {others:?} became {now:?}");
        for ((job, was), is) in jobs.iter().zip(&before).zip(states(&jobs).await?) {
            ensure!(is == *was, "upgrading {name} changed the state of {}\nfrom {was}\n  to {is}", job.name());
        }
        fixture.say(format!("{name}: upgraded. No workload rolled, no hold was lost, and no value changed."));
    }

    // Each handover counts all rolls so far, so it also finds one that the upgrade caused late.
    fixture.say("== The new controllers on the old state, with the KMS plugin a version behind");
    hand_over(&mut jobs).await?;
    suite::check_invariants(&charts).await?;
    suite::tear_down(fixture, &mut jobs[1..], &charts[1..]).await?;

    fixture.say("== What no chart installs");
    for job in &mut jobs {
        job.upgrade_the_rest(&plan.release).await?;
    }
    suite::tear_down(fixture, &mut jobs[..1], &charts[..1]).await
}

async fn hand_over(jobs: &mut Jobs<'_>) -> Result<()> {
    try_join_all(jobs.iter_mut().map(|job| job.hand_over(None))).await.map(drop)
}

async fn states(jobs: &Jobs<'_>) -> Result<Vec<Value>> {
    try_join_all(jobs.iter().map(|job| job.state())).await
}

async fn pods(charts: &[Installed<'_>]) -> Result<Vec<Vec<String>>> {
    try_join_all(charts.iter().map(async |chart| Ok(names(&chart.pods().await?)))).await
}

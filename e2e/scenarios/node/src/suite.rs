//! Each chart alone, and then all four together.

use std::path::Path;

use anyhow::{Context, Result};
use futures::future::try_join_all;
use serde_json::json;

use crate::{
    chart::Installed,
    fixture::Fixture,
    jobs::{self, Job},
    plan::Plan,
    prometheus::Prometheus,
    release::Release,
};

/// The name of the part in which all four run.
pub const TOGETHER: &str = "together";

pub type Jobs<'a> = [Box<dyn Job + 'a>];

pub async fn run(fixture: &Fixture, plan: &Plan) -> Result<()> {
    let is_wanted = |part: &str| plan.parts.iter().any(|wanted| wanted == part);
    let mut jobs = jobs::all(fixture).await?;
    for job in jobs.chunks_mut(1).filter(|job| is_wanted(job[0].name())) {
        let name = job[0].name();
        fixture.say(format!("== {name} alone, with Helm 3"));
        alone(fixture, plan, job).await.with_context(|| format!("{name} alone"))?;
    }
    if is_wanted(TOGETHER) {
        fixture.say("== All four together, two replicas each, with Helm 4");
        together(fixture, plan, &mut jobs).await.context("all four together")?;
    }
    Ok(())
}

async fn alone(fixture: &Fixture, plan: &Plan, job: &mut Jobs<'_>) -> Result<()> {
    let charts = set_up(fixture, &plan.helm_3, &plan.release, job, "alone", 1).await?;
    job[0].hand_over(None).await?;
    check_invariants(&charts).await?;
    tear_down(fixture, job, &charts).await
}

async fn together(fixture: &Fixture, plan: &Plan, jobs: &mut Jobs<'_>) -> Result<()> {
    let charts = set_up(fixture, &plan.helm_4, &plan.release, jobs, TOGETHER, 2).await?;
    let deploy = plan.release.deploy.as_deref().context("the alerts and dashboards need a checkout")?;
    let prometheus = Prometheus::start(fixture, deploy, jobs, &charts).await?;
    try_join_all(jobs.iter_mut().zip(&charts).map(|(job, chart)| job.hand_over(Some(chart)))).await?;
    prometheus.check().await?;
    check_invariants(&charts).await?;
    tear_down(fixture, jobs, &charts).await
}

/// Installs the charts of `jobs`, and gives each controller objects to manage.
pub async fn set_up<'a>(
    fixture: &'a Fixture,
    helm: &'a Path,
    release: &'a Release,
    jobs: &mut Jobs<'_>,
    part: &str,
    replicas: u32,
) -> Result<Vec<Installed<'a>>> {
    for job in jobs.iter_mut() {
        let namespace = format!("{}-{part}", job.name());
        fixture.create_namespace(&namespace).await?;
        job.prepare(&namespace, release).await?;
    }
    let start = async |job: &mut Box<dyn Job + '_>| {
        let (component, mut values) = (release.component(job.name()), job.values());
        if replicas > 1 {
            (values["replicaCount"], values["podDisruptionBudget"]) = (json!(replicas), json!({"enabled": true}));
        }
        let chart = Installed::install(fixture, helm, component, job.namespace(), values).await?;
        job.begin().await.with_context(|| job.name())?;
        fixture.say(format!("{}: installed with --wait, and at work.", job.name()));
        anyhow::Ok(chart)
    };
    try_join_all(jobs.iter_mut().map(start)).await
}

pub async fn check_invariants(charts: &[Installed<'_>]) -> Result<()> {
    try_join_all(charts.iter().map(Installed::check_invariants)).await.map(drop)
}

/// Uninstalls by the steps of the controller's guide.
pub async fn tear_down(fixture: &Fixture, jobs: &mut Jobs<'_>, charts: &[Installed<'_>]) -> Result<()> {
    let end = async |(job, chart): (&mut Box<dyn Job + '_>, &Installed<'_>)| {
        job.before_uninstall().await?;
        chart.uninstall().await?;
        job.check_after_uninstall().await.with_context(|| job.name())?;
        fixture.say(format!("{}: uninstalled.", job.name()));
        anyhow::Ok(())
    };
    try_join_all(jobs.iter_mut().zip(charts).map(end)).await.map(drop)
}

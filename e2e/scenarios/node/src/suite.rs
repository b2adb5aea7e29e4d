//! Each chart alone, and then all four together.

use std::path::Path;

use anyhow::{Context, Result};
use futures::future::try_join_all;
use serde_json::json;

use crate::{
    chart::Installed,
    jobs::{self, Job},
    plan::Plan,
    release::Release,
    venue::Venue,
    watching::Prometheus,
};

/// The name of the part in which all four run.
pub const TOGETHER: &str = "together";

pub type Jobs<'a> = [Box<dyn Job + 'a>];

pub async fn play(venue: &Venue, plan: &Plan) -> Result<()> {
    let is_wanted = |part: &str| plan.parts.iter().any(|wanted| wanted == part);
    let mut jobs = jobs::all(venue).await?;
    for job in jobs.chunks_mut(1).filter(|job| is_wanted(job[0].name())) {
        let name = job[0].name();
        venue.say(format!("== {name} alone, with Helm 3"));
        alone(venue, plan, job).await.with_context(|| format!("{name} alone"))?;
    }
    if is_wanted(TOGETHER) {
        venue.say("== All four together, two replicas each, with Helm 4");
        together(venue, plan, &mut jobs).await.context("all four together")?;
    }
    Ok(())
}

async fn alone(venue: &Venue, plan: &Plan, job: &mut Jobs<'_>) -> Result<()> {
    let charts = set_up(venue, &plan.helm_3, &plan.release, job, "alone", 1).await?;
    job[0].hand_over(None).await?;
    inspect(&charts).await?;
    take_down(venue, job, &charts).await
}

async fn together(venue: &Venue, plan: &Plan, jobs: &mut Jobs<'_>) -> Result<()> {
    let charts = set_up(venue, &plan.helm_4, &plan.release, jobs, TOGETHER, 2).await?;
    let deploy = plan.release.deploy.as_deref().context("the alerts and dashboards need a checkout")?;
    let prometheus = Prometheus::start(venue, deploy, jobs, &charts).await?;
    try_join_all(jobs.iter_mut().zip(&charts).map(|(job, chart)| job.hand_over(Some(chart)))).await?;
    prometheus.check().await?;
    inspect(&charts).await?;
    take_down(venue, jobs, &charts).await
}

/// Installs the charts of `jobs`, and gives each controller something to look after.
pub async fn set_up<'a>(
    venue: &'a Venue,
    helm: &'a Path,
    release: &'a Release,
    jobs: &mut Jobs<'_>,
    part: &str,
    replicas: u32,
) -> Result<Vec<Installed<'a>>> {
    for job in jobs.iter_mut() {
        let site = format!("{}-{part}", job.name());
        venue.create_namespace(&site).await?;
        job.prepare(&site, release).await?;
    }
    let start = async |job: &mut Box<dyn Job + '_>| {
        let (component, mut values) = (release.component(job.name()), job.values());
        if replicas > 1 {
            (values["replicaCount"], values["podDisruptionBudget"]) = (json!(replicas), json!({"enabled": true}));
        }
        let chart = Installed::install(venue, helm, component, job.namespace(), values).await?;
        job.begin().await.with_context(|| job.name())?;
        venue.say(format!("{}: installed with --wait, and at work.", job.name()));
        anyhow::Ok(chart)
    };
    try_join_all(jobs.iter_mut().map(start)).await
}

pub async fn inspect(charts: &[Installed<'_>]) -> Result<()> {
    try_join_all(charts.iter().map(Installed::inspect)).await.map(drop)
}

/// Uninstalls by the steps of docs/install.md.
pub async fn take_down(venue: &Venue, jobs: &mut Jobs<'_>, charts: &[Installed<'_>]) -> Result<()> {
    let end = async |(job, chart): (&mut Box<dyn Job + '_>, &Installed<'_>)| {
        job.wind_down().await?;
        chart.uninstall().await?;
        job.outlives().await.with_context(|| job.name())?;
        venue.say(format!("{}: uninstalled.", job.name()));
        anyhow::Ok(())
    };
    try_join_all(jobs.iter_mut().zip(charts).map(end)).await.map(drop)
}

//! The soak: all four controllers under steady change, which none may grow by, and then at rest, when none may write.

mod trend;

use std::{
    collections::BTreeMap,
    process::ExitCode,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use handover_lab::{Cluster, Launch, Scenario, Stage, churn::Churn, cluster::audit::Request, harness, route::Direct};
use serde_json::json;
use tokio::time::{MissedTickBehavior, interval, sleep};

use self::trend::Sample;

const SAMPLE_INTERVAL: Duration = Duration::from_secs(5);
/// For the last round's aftermath, such as a status that follows a release.
const SETTLING: Duration = Duration::from_secs(15);
/// Longer than a watch lasts. An HTTP client closes a connection 90 to 180 s after its last use.
const REST: Duration = Duration::from_secs(180);
/// Before the first rest, so that all that is opened on first use is open.
const WARM_UP: Duration = Duration::from_secs(60);
/// How many more descriptors a process may have in the second rest. A watch's renewal can leave a spare connection.
const SPARE_DESCRIPTORS: usize = 2;

/// Runs the debug binaries, or those in the folder that HANDOVER_BINARIES names.
#[derive(Parser)]
struct Args {
    /// How long the change goes on.
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u64).range(1..))]
    minutes: u64,
}

fn main() -> ExitCode {
    let span = Duration::from_secs(Args::parse().minutes.saturating_mul(60));
    harness::main(async move {
        let (plain, encrypted) = tokio::try_join!(Cluster::start(), kms_hsm_scenarios::churn::cluster())?;
        let (plain, encrypted) = (Arc::new(plain), Arc::new(encrypted));
        println!("{} minutes of change, between two rests of {} s.", span.as_secs() / 60, REST.as_secs());
        let results = tokio::join!(
            play::<cert_rotation_scenarios::churn::Renewals>(plain.clone(), span),
            play::<ac_finalizer_scenarios::churn::Rotations>(plain.clone(), span),
            play::<pcr_store_scenarios::churn::Upgrades>(plain, span),
            play::<kms_hsm_scenarios::churn::Rotations>(encrypted, span),
        );
        ensure!(<[bool; 4]>::from(results) == [true; 4], "the soak failed");
        println!("Nothing grew, and nothing was written at rest.");
        Ok(())
    })
}

/// Whether the controller passes. One that fails does not end the others' run.
async fn play<C: Churn>(cluster: Arc<Cluster>, span: Duration) -> bool {
    let run = async {
        let stage = Stage::new(cluster, C::NAME, Arc::new(Direct), false).await?;
        let script = async move |stage: &Stage| soak::<C>(stage, span).await;
        // Each round checks the safety rule.
        let result = Scenario::new(C::NAME, script, async |_| Ok(())).play(&stage).await;
        stage.strike();
        result
    };
    run.await.inspect_err(|error| println!("{} FAILED: {error:#}", C::NAME)).is_ok()
}

async fn soak<C: Churn>(stage: &Stage, span: Duration) -> Result<()> {
    let dress = |launch: Launch| launch.value("leaderElection", json!({"enabled": true}));
    let mut churn = C::start(stage, dress).await?;
    let warm_rounds = change(&mut churn, 0, WARM_UP).await?;
    let before = rest(stage, &churn).await?;
    let mut samples = BTreeMap::new();
    let rounds = tokio::select! {
        rounds = change(&mut churn, warm_rounds, span) => rounds?,
        failure = measure::<C>(stage, &mut samples) => return failure,
    };
    println!("{}: {rounds} rounds, {} writes", C::NAME, writes(stage)?.len());
    let mut grown = Vec::new();
    for (name, samples) in &samples {
        let trend = trend::of(samples).context("there are too few samples")?;
        println!("  {name}: {trend}");
        grown.extend(trend.growth().map(|what| format!("the {what} of {name}")));
    }
    for (name, after) in rest(stage, &churn).await? {
        let before = before.get(&name).context("a process has appeared")?;
        println!("  {} {name}: descriptors at rest {before} {after}", C::NAME);
        grown.extend((after > before + SPARE_DESCRIPTORS).then(|| format!("the descriptors of {name}")));
    }
    ensure!(grown.is_empty(), "there is growth in {}", grown.join(", "));
    Ok(())
}

async fn change<C: Churn>(churn: &mut C, mut rounds: u32, span: Duration) -> Result<u32> {
    let (began, mut ticks) = (Instant::now(), interval(C::PACE));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    while began.elapsed() < span {
        ticks.tick().await;
        rounds += 1;
        churn.round(rounds).await.with_context(|| format!("in round {rounds}"))?;
    }
    Ok(rounds)
}

/// Returns only if it fails.
async fn measure<C: Churn>(stage: &Stage, samples: &mut BTreeMap<String, Vec<Sample>>) -> Result<()> {
    loop {
        for (name, pid, metrics) in processes::<C>(stage).await? {
            samples.entry(name).or_default().push(Sample::take(pid, &metrics)?);
        }
        sleep(SAMPLE_INTERVAL).await;
    }
}

/// The name, process id and metrics of each of our processes.
async fn processes<C: Churn>(stage: &Stage) -> Result<Vec<(String, u32, String)>> {
    let mut processes = C::other_processes(stage).await?;
    for (index, controller) in stage.controllers().iter().enumerate() {
        let role = if index == 0 { "controller" } else { "agent" };
        processes.push((role.to_owned(), controller.process().pid(), controller.get("/metrics").await?));
    }
    Ok(processes)
}

/// Checks that nothing is written, and returns each process's descriptors at the end. Here time itself is what is tested.
async fn rest<C: Churn>(stage: &Stage, churn: &C) -> Result<BTreeMap<String, usize>> {
    let processes = processes::<C>(stage).await?;
    sleep(SETTLING).await;
    let (before, outside) = (writes(stage)?.len(), churn.outside_writes().await?);
    sleep(REST).await;
    let is_heartbeat = |write: &Request| write.is_upkeep() || write.resource == "keyringreports";
    let (heartbeats, others): (Vec<_>, Vec<_>) = writes(stage)?.into_iter().skip(before).partition(is_heartbeat);
    println!("{} at rest: {} leases and heartbeats, {} other writes", C::NAME, heartbeats.len(), others.len());
    ensure!(others.is_empty(), "at rest it wrote {others:#?}");
    ensure!(!heartbeats.is_empty(), "not even a Lease was renewed, so the audit log proves nothing");
    ensure!(churn.outside_writes().await? == outside, "at rest it wrote to another server");
    processes.into_iter().map(|(name, pid, _)| Ok((name, trend::descriptors(pid)?))).collect()
}

fn writes(stage: &Stage) -> Result<Vec<Request>> {
    Ok(stage.requests()?.into_iter().filter(Request::is_write).collect())
}

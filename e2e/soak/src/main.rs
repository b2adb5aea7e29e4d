//! The soak test: all four controllers run under steady change, in which none may grow, and then at rest, in which none
//! may write.

mod trend;

use std::{
    collections::BTreeMap,
    process::ExitCode,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use handover_lab::{Cluster, Launch, Scenario, TestEnv, churn::Churn, cluster::audit::Request, harness, route::Direct};
use serde_json::json;
use tokio::time::{MissedTickBehavior, interval, sleep};

use self::trend::Sample;

const SAMPLE_INTERVAL: Duration = Duration::from_secs(5);
/// How long to wait for the last round's late writes, such as a status that follows a release.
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
            run::<cert_rotation_scenarios::churn::Renewals>(plain.clone(), span),
            run::<ac_finalizer_scenarios::churn::Rotations>(plain.clone(), span),
            run::<pcr_store_scenarios::churn::Upgrades>(plain, span),
            run::<kms_hsm_scenarios::churn::Rotations>(encrypted, span),
        );
        ensure!(<[bool; 4]>::from(results) == [true; 4], "the soak failed");
        println!("Nothing grew, and nothing was written at rest.");
        Ok(())
    })
}

/// Whether the controller passes. One that fails does not end the others' run.
async fn run<C: Churn>(cluster: Arc<Cluster>, span: Duration) -> bool {
    let outcome = async {
        let env = TestEnv::new(cluster, C::NAME, Arc::new(Direct), false).await?;
        let script = async move |env: &TestEnv| soak::<C>(env, span).await;
        // Each round checks the safety rule.
        let result = Scenario::new(C::NAME, script, async |_| Ok(())).run(&env).await;
        env.tear_down();
        result
    };
    outcome.await.inspect_err(|error| println!("{} FAILED: {error:#}", C::NAME)).is_ok()
}

async fn soak<C: Churn>(env: &TestEnv, span: Duration) -> Result<()> {
    let configure = |launch: Launch| launch.value("leaderElection", json!({"enabled": true}));
    let mut churn = C::start(env, configure).await?;
    let warm_rounds = change(&mut churn, 0, WARM_UP).await?;
    let before = rest(env, &churn).await?;
    let mut samples = BTreeMap::new();
    let rounds = tokio::select! {
        rounds = change(&mut churn, warm_rounds, span) => rounds?,
        failure = measure::<C>(env, &mut samples) => return failure,
    };
    println!("{}: {rounds} rounds, {} writes", C::NAME, writes(env)?.len());
    let mut grown = Vec::new();
    for (name, samples) in &samples {
        let trend = trend::of(samples).context("there are too few samples")?;
        println!("  {name}: {trend}");
        grown.extend(trend.growth().map(|what| format!("the {what} of {name}")));
    }
    for (name, after) in rest(env, &churn).await? {
        let before = before.get(&name).context("a process has appeared")?;
        println!("  {} {name}: descriptors at rest {before} {after}", C::NAME);
        grown.extend((after > before + SPARE_DESCRIPTORS).then(|| format!("the descriptors of {name}")));
    }
    ensure!(grown.is_empty(), "there is growth in {}", grown.join(", "));
    Ok(())
}

async fn change<C: Churn>(churn: &mut C, mut rounds: u32, span: Duration) -> Result<u32> {
    let (began, mut ticks) = (Instant::now(), interval(C::INTERVAL));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    while began.elapsed() < span {
        ticks.tick().await;
        rounds += 1;
        churn.round(rounds).await.with_context(|| format!("in round {rounds}"))?;
    }
    Ok(rounds)
}

/// Samples every process periodically. Returns only if that fails.
async fn measure<C: Churn>(env: &TestEnv, samples: &mut BTreeMap<String, Vec<Sample>>) -> Result<()> {
    loop {
        for (name, pid, metrics) in processes::<C>(env).await? {
            samples.entry(name).or_default().push(Sample::take(pid, &metrics)?);
        }
        sleep(SAMPLE_INTERVAL).await;
    }
}

/// The name, process id and metrics of each of our processes.
async fn processes<C: Churn>(env: &TestEnv) -> Result<Vec<(String, u32, String)>> {
    let mut processes = C::other_processes(env).await?;
    for (index, controller) in env.controllers().iter().enumerate() {
        let role = if index == 0 { "controller" } else { "agent" };
        processes.push((role.to_owned(), controller.process().pid(), controller.get("/metrics").await?));
    }
    Ok(processes)
}

/// Checks that nothing is written, and returns each process's descriptors at the end. It sleeps, because the test is
/// that nothing happens over time.
async fn rest<C: Churn>(env: &TestEnv, churn: &C) -> Result<BTreeMap<String, usize>> {
    let processes = processes::<C>(env).await?;
    sleep(SETTLING).await;
    let (before, outside) = (writes(env)?.len(), churn.outside_writes().await?);
    sleep(REST).await;
    let is_heartbeat = |write: &Request| write.is_upkeep() || write.resource == "keyringreports";
    let (heartbeats, others): (Vec<_>, Vec<_>) = writes(env)?.into_iter().skip(before).partition(is_heartbeat);
    println!("{} at rest: {} leases and heartbeats, {} other writes", C::NAME, heartbeats.len(), others.len());
    ensure!(others.is_empty(), "at rest it wrote {others:#?}");
    ensure!(!heartbeats.is_empty(), "not even a Lease was renewed, so the audit log proves nothing");
    ensure!(churn.outside_writes().await? == outside, "at rest it wrote to another server");
    processes.into_iter().map(|(name, pid, _)| Ok((name, trend::descriptors(pid)?))).collect()
}

fn writes(env: &TestEnv) -> Result<Vec<Request>> {
    Ok(env.requests()?.into_iter().filter(Request::is_write).collect())
}

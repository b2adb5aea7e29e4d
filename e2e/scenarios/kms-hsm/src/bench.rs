//! The benchmark: the plugin's memory, vault calls and delay, and the rewrite pass beside `kubectl replace`.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use handover_lab::{TestEnv, output, programs, route::Direct, until_within, workspace::Profile};
use kms_hsm::{api::EncryptionStatus, key::Key};
use serde_json::json;

use crate::{
    fixture::Fixture,
    handover::Handover,
    plugin::{DATA_KEY, Plugin, key_flags},
    traffic,
    vault::TestVault,
};

const HOST: &str = "prod.vault.azure.net";
const CALLS: usize = 2000;
const WRITERS: usize = 32;
const WRITES: usize = 100;
const TIMEOUT: Duration = Duration::from_secs(3600);

/// The benchmark's flags.
#[derive(Debug, clap::Args)]
pub struct BenchArgs {
    /// How many Secrets to time the rewrite on. 0 leaves it out.
    #[arg(long, default_value_t = 10_000)]
    secrets: usize,
    /// How many times to time it.
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// How many Secrets to measure the controller's memory at, as well. 0 leaves it out.
    #[arg(long, default_value_t = 100_000)]
    large: usize,
}

/// Runs it, and prints each figure beside its target.
pub async fn run(args: &BenchArgs) -> Result<()> {
    plugin().await?;
    if args.secrets > 0 {
        rewrite(args).await?;
    }
    Ok(())
}

fn show(what: &str, figure: String) {
    let load = fs_err::read_to_string("/proc/loadavg").unwrap_or_default();
    println!("{what:<58} {figure}   [load {}]", load.split(' ').next().unwrap_or_default());
}

async fn plugin() -> Result<()> {
    let vault = TestVault::double(HOST).await?;
    let key = vault.new_version().await?;
    vault.inspect(|vault| vault.calls.clear())?;
    let plugin = Plugin::start(&vault, "bench", &key_flags(&key), Profile::Release).await?;
    for _ in 0..20 {
        ensure!(plugin.status().await?.healthz == "ok", "the plugin is unhealthy");
        plugin.probe("/healthz").await?;
        plugin.probe("/readyz").await?;
    }
    let (challenges, calls): (Vec<_>, Vec<_>) =
        vault.inspect(|vault| vault.calls.iter().map(|call| call.status).partition(|status| *status == 401))?;
    let figure = format!("{}, and {} sign-in challenge (target 2)", calls.len(), challenges.len());
    show("vault calls from start, for 20 Status calls and 20 probes", figure);

    let stored = plugin.encrypt().await?;
    let raw = vault.operate(&key, "encrypt", "RSA-OAEP-256", DATA_KEY).await?;
    let (mut direct, mut through) = (Vec::new(), Vec::new());
    for _ in 0..CALLS {
        direct.push(timed(vault.operate(&key, "decrypt", "RSA-OAEP-256", &raw)).await?);
        through.push(timed(async { Ok(plugin.decrypt(&stored).await?) }).await?);
    }
    let [direct, through] = [direct, through].map(|mut times| {
        times.sort();
        times[CALLS / 2].as_secs_f64() * 1000.0
    });
    let figure = format!("{:.2} ms: {through:.2} against {direct:.2} direct (target 0.5)", through - direct);
    show("added to a vault call, median", figure);
    show("plugin's peak memory", format!("{:.1} MiB (target 12)", plugin.process.usage()?.peak_mib));

    vault.inspect(|vault| vault.delay = Duration::from_millis(100))?;
    let writer = async |_| {
        for _ in 0..WRITES {
            plugin.encrypt_v1(DATA_KEY).await?;
        }
        anyhow::Ok(())
    };
    let rate = (WRITERS * WRITES) as f64 / timed(try_join_all((0..WRITERS).map(writer))).await?.as_secs_f64();
    show("32 writers under KMS v1, a vault that takes 100 ms", format!("{rate:.0} a second (target 290)"));
    show("plugin's peak memory after that", format!("{:.1} MiB (target 12)", plugin.process.usage()?.peak_mib));
    Ok(())
}

async fn timed<T>(work: impl Future<Output = Result<T>>) -> Result<Duration> {
    let began = Instant::now();
    work.await.map(|_| began.elapsed())
}

async fn rewrite(args: &BenchArgs) -> Result<()> {
    let cluster = Fixture::encrypted(TestVault::double(HOST).await?, 1, Profile::Release).await?;
    let env = &TestEnv::new(cluster.into(), "bench", std::sync::Arc::new(Direct), false).await?;
    let handover = &Handover::adopt(env).await?;
    handover.edit(json!({"rewritesPerSecond": 0})).await?;
    traffic::seed(env, 0..args.secrets).await?;
    let kubeconfig = env.cluster_admin_kubeconfig("kubectl").await?;
    let (mut ours, mut theirs) = (Duration::MAX, Duration::MAX);
    for _ in 0..args.rounds {
        // Each side starts with every Secret stale, and is checked to have left none.
        let key = switch_key(handover).await?;
        theirs = theirs.min(timed(kubectl_replace(env, &kubeconfig)).await?);
        handover.fixture.all_under("secrets", &key).await?;
        ours = ours.min(our_pass(env, handover).await?);
    }
    let (ours, theirs) = (ours.as_secs_f64(), theirs.as_secs_f64());
    let figure = format!("{ours:.1} s against kubectl's {theirs:.1} s: {:.1} times (target 3)", theirs / ours);
    show(&format!("rewriting {} Secrets, best of {}", args.secrets, args.rounds), figure);
    let peak = || anyhow::Ok(handover.controller.process().usage()?.peak_mib);
    show("controller's peak memory", format!("{:.1} MiB", peak()?));
    if args.large > args.secrets {
        traffic::seed(env, args.secrets..args.large).await?;
        let time = our_pass(env, handover).await?.as_secs_f64();
        show(&format!("the same at {} Secrets", args.large), format!("{:.1} MiB, in {time:.0} s", peak()?));
    }
    Ok(())
}

/// Rotates up to the moment when the apiserver writes with a new key, and kills the controller before it rewrites.
async fn switch_key(handover: &Handover) -> Result<Key> {
    let key = handover.fixture.vault.new_version().await?;
    // One object a second is next to none, should the controller get that far.
    handover.edit(json!({"rewritesPerSecond": 1})).await?;
    handover.want(&key).await?;
    let writes = |status: &EncryptionStatus| status.keyring.as_ref().is_some_and(|keyring| keyring.write == key);
    handover.until("the new key to be written with", |status| writes(status) && status.proof.is_some()).await?;
    handover.controller.process().kill();
    handover.edit(json!({"rewritesPerSecond": 0})).await?;
    Ok(key)
}

/// Under a service account, so that the apiserver authorises and audits its requests as it does ours.
async fn kubectl_replace(env: &TestEnv, kubeconfig: &Path) -> Result<()> {
    let mut shell = env.cluster().command("sh", "default")?;
    shell.env("KUBECONFIG", kubeconfig);
    shell.args(["-c", r#""$0" get secrets -A -o json | "$0" replace -f -"#]).arg(programs::path("kubectl").await?);
    output(shell, "").await.map(drop)
}

/// Times the real controller from its start to the end of the rewriting pass, as its status shows that.
async fn our_pass(env: &TestEnv, handover: &Handover) -> Result<Duration> {
    // The rotation in hand has nothing left to rewrite, and is let finish.
    handover.controller.restart(env).await?;
    completed(handover).await?;
    let key = switch_key(handover).await?;
    let began = Instant::now();
    handover.controller.restart(env).await?;
    let ended = |status: &EncryptionStatus| {
        let passes = status.proof.as_ref().map_or(0, |proof| proof.passes);
        passes > 1 || status.progress.as_ref().is_none_or(|progress| progress.pending.is_empty())
    };
    until_within(TIMEOUT, "the pass", async || handover.until("its end", ended).await).await?;
    let time = began.elapsed();
    completed(handover).await?;
    let audit = handover.fixture.vault.cli(&["audit", "--endpoints", &handover.fixture.etcd_url()]).await?;
    let only_row = audit.lines().nth(1).filter(|_| audit.lines().count() == 2);
    ensure!(only_row.context("several keys are in use")?.contains(key.azure().version()), "{audit}");
    Ok(time)
}

async fn completed(handover: &Handover) -> Result<()> {
    until_within(TIMEOUT, "the rotation", async || handover.ready_says("Verified", "").await).await.map(drop)
}

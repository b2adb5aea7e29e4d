//! `cargo xtask bench cert-rotation`: one load, and each contender measured under it in turn.

mod load;
pub mod reference;

use std::{
    ffi::OsString,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use handover_lab::{
    Process, free_port, harness, until_within,
    workspace::{self, Profile},
};
use handover_runtime::output::OutputArgs;
use serde_json::{Map, Value, json};

use self::load::{Load, PATIENCE};
use crate::fixture::NAME;

const SINGLES: usize = 30;
const BURST: usize = 200;
const UNRELATED: usize = 50;
/// A contender is done when it has made no request and used next to no processor time for this long.
const QUIET: Duration = Duration::from_secs(3);
const REST_BETWEEN_SINGLES: Duration = Duration::from_millis(600);

/// The benchmark's flags.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The size of the load. 1 is 1,000 Deployments among 10,000 Secrets.
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
    /// Measure this shell command too. It gets KUBECONFIG, and the Deployments also carry Reloader's opt-in.
    #[arg(long, value_name = "COMMAND")]
    peer: Option<String>,
    /// The flags of our `run`.
    #[arg(long, default_value = "--settle 0s --max-rollouts 0", allow_hyphen_values = true)]
    flags: String,
    #[command(flatten)]
    output: OutputArgs,
}

/// Runs the benchmark and prints its figures.
pub async fn run(args: Args) -> Result<()> {
    let ours = workspace::binary(NAME, Profile::Release).await?;
    let words = |text: &str| text.split_whitespace().map(OsString::from).collect::<Vec<_>>();
    let mut contenders = vec![
        (NAME, [vec![ours.into(), "run".into()], words(&args.flags)].concat()),
        ("reference", vec![std::env::current_exe()?.into(), "reference".into()]),
    ];
    // With `exec`, the process that we measure is the peer's own.
    contenders.extend(args.peer.map(|peer| ("peer", vec!["sh".into(), "-c".into(), format!("exec {peer}").into()])));

    eprintln!("Filling a cluster at scale {}.", args.scale);
    let load = Load::populate(harness::bench_env().await?, args.scale).await?;
    // A peer's needs are not known, so all have every right.
    let kubeconfig = load.env.cluster_admin_kubeconfig("contender").await?;
    let mut results = Map::new();
    for (name, command) in contenders {
        eprintln!("Measuring {name}.");
        let sandbox = &load.env.cluster().sandbox;
        let mut launch = sandbox.command(&command[0]);
        launch.args(&command[1..]).env("KUBECONFIG", &kubeconfig);
        let process = sandbox.start(name, launch.env("HANDOVER_ADMIN_ADDR", format!("127.0.0.1:{}", free_port()?)))?;
        let figures = Trial { load: &load, process: &process }.measure().await.with_context(|| process.tail())?;
        results.insert(name.to_owned(), figures);
    }
    let cell =
        |name: &str, figure: &str| results.get(name).map(|figures| figures[figure].to_string()).unwrap_or_default();
    let figures = results[NAME].as_object().into_iter().flat_map(Map::keys);
    let rows =
        figures.map(|figure| [figure.clone(), cell(NAME, figure), cell("reference", figure), cell("peer", figure)]);
    Ok(args.output.print(&results, ["FIGURE", NAME, "reference", "peer"], rows)?)
}

struct Trial<'a> {
    load: &'a Load,
    process: &'a Process,
}

/// What a contender has used so far.
#[derive(Clone, Copy)]
struct Mark {
    requests: usize,
    lists: usize,
    cpu: Duration,
}

impl Trial<'_> {
    async fn measure(&self) -> Result<Value> {
        let (load, rolls_before) = (self.load, self.load.rolls());
        let mut figures = Map::new();
        let mut note =
            |name: &str, value: f64| _ = figures.insert(name.to_owned(), json!((value * 100.0).round() / 100.0));
        let (began, first) = (Instant::now(), self.mark()?);
        let (mut mark, quiet_since) = self.quiet().await?;
        note("start_seconds", (quiet_since - began).as_secs_f64());
        note("start_cpu_seconds", mark.cpu.as_secs_f64());
        note("start_requests", (mark.requests - first.requests) as f64);
        note("start_rolls", (load.rolls() - rolls_before) as f64);

        for (phase, count) in [("single", SINGLES), ("burst", BURST), ("unrelated", UNRELATED)] {
            match phase {
                "single" => note("single_median_ms", self.singles().await?.as_secs_f64() * 1000.0),
                "burst" => note("burst_seconds", load.renew(&load.apps[SINGLES..SINGLES + BURST]).await?.as_secs_f64()),
                _ => load.disturb(UNRELATED).await?,
            }
            let before = std::mem::replace(&mut mark, self.quiet().await?.0);
            note(&format!("{phase}_requests_each"), (mark.requests - before.requests) as f64 / count as f64);
            note(&format!("{phase}_lists"), (mark.lists - before.lists) as f64);
            note(&format!("{phase}_cpu_ms_each"), (mark.cpu - before.cpu).as_secs_f64() * 1000.0 / count as f64);
        }
        note("peak_mib", self.process.usage()?.peak_mib);
        note("needless_rolls", (load.rolls() - rolls_before) as f64 - (SINGLES + BURST) as f64);
        Ok(figures.into())
    }

    async fn singles(&self) -> Result<Duration> {
        let mut delays = Vec::new();
        for app in self.load.apps[..SINGLES].chunks(1) {
            delays.push(self.load.renew(app).await?);
            self.load.settled().await?;
            tokio::time::sleep(REST_BETWEEN_SINGLES).await;
        }
        delays.sort();
        Ok(delays[SINGLES / 2])
    }

    fn mark(&self) -> Result<Mark> {
        let requests: Vec<_> = self.load.env.requests()?.into_iter().filter(|request| !request.is_upkeep()).collect();
        let lists = requests.iter().filter(|request| request.verb == "list").count();
        Ok(Mark { requests: requests.len(), lists, cpu: self.process.usage().context("the contender has ended")?.cpu })
    }

    /// Waits until the cluster and the contender are both still, and says since when.
    async fn quiet(&self) -> Result<(Mark, Instant)> {
        let still = until_within(PATIENCE, "quiet", async || {
            self.load.settled().await?;
            let Ok(before) = self.mark() else { return Ok(None) };
            let since = Instant::now();
            tokio::time::sleep(QUIET).await;
            let Ok(after) = self.mark() else { return Ok(None) };
            let is_still = after.requests == before.requests && after.cpu - before.cpu < Duration::from_millis(50);
            is_still.then_some(Some((after, since))).context("it is still busy")
        });
        still.await?.context("the contender has ended")
    }
}

//! Runs scenarios as tests, or one as the demo.

use std::{
    process::ExitCode,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use anyhow::Result;
use handover_runtime::process;
use libtest_mimic::Arguments;
use tokio::{runtime::Runtime, sync::OnceCell};

use crate::{Cluster, Scenario, TestEnv, history, manual, need, route::Direct, workspace::NAMES};

/// Scenarios mostly wait, so more of them run at once than there are cores.
const SIDE_BY_SIDE: usize = 6;

/// The last line of a demo that keeps running. `cargo xtask demo` waits for the same text.
const KEPT: &str = "Press Ctrl-C to stop it all.";

/// Runs `main` on a runtime, and turns its error into a message and an exit code.
pub fn main(main: impl Future<Output = Result<()>>) -> ExitCode {
    process::install_tls_provider();
    exit(Runtime::new().map_err(Into::into).and_then(|runtime| runtime.block_on(main)))
}

/// Unlike a controller's, these errors keep their lines: they quote logs.
fn exit(result: Result<()>) -> ExitCode {
    result.inspect_err(|error| eprintln!("error: {error:#}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// The `main` of a test target. It takes the usual filters and flags of `cargo test`.
pub fn test(scenarios: Vec<Scenario>) -> ExitCode {
    process::install_tls_provider();
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(SIDE_BY_SIDE);
    let runtime = match Runtime::new() {
        Ok(runtime) => runtime,
        Err(error) => return exit(Err(error.into())),
    };
    let shared = Arc::new(Shared::default());
    let (mut trials, mut needs_release) = (Vec::new(), false);
    for scenario in scenarios {
        let (runtime, shared, upgrades) = (runtime.handle().clone(), shared.clone(), scenario.upgrades);
        let trial =
            need::test(scenario.name, &scenario.needs.clone(), move || runtime.block_on(shared.test(&scenario)));
        needs_release |= upgrades && !arguments.list && !arguments.is_filtered_out(&trial);
        trials.push(trial);
    }
    if needs_release {
        // Built before any scenario starts, so that none competes with the compiler. If the build fails, the scenarios
        // that need it report that.
        _ = runtime.block_on(history::last_release());
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}

#[derive(Default)]
struct Shared {
    cluster: OnceCell<Arc<Cluster>>,
    namespaces: AtomicUsize,
}

impl Shared {
    async fn cluster_for(&self, scenario: &Scenario) -> Result<Arc<Cluster>> {
        match &scenario.own_cluster {
            Some(start) => start().await.map(Arc::new),
            None => self.cluster.get_or_try_init(async || Cluster::start().await.map(Arc::new)).await.cloned(),
        }
    }

    async fn test(&self, scenario: &Scenario) -> Result<()> {
        let namespace = format!("test-{}", self.namespaces.fetch_add(1, Ordering::Relaxed));
        let env = TestEnv::new(self.cluster_for(scenario).await?, &namespace, Arc::new(Direct), false).await?;
        let result = scenario.run(&env).await;
        env.tear_down();
        result
    }
}

/// The flags of a demo.
#[derive(Debug, clap::Args)]
pub struct DemoArgs {
    /// Leave everything running, until Ctrl-C.
    #[arg(long)]
    pub keep: bool,
}

/// Runs one scenario on a cluster of its own, and prints its steps. The title begins with the controller's name.
pub async fn demo(title: &str, scenario: Scenario, args: &DemoArgs) -> Result<()> {
    println!("\n{title}\n  Starting a real Kubernetes control plane on this machine. Its pods are simulated.");
    let cluster = Shared::default().cluster_for(&scenario).await?;
    let env = TestEnv::new(cluster, "demo", Arc::new(Direct), true).await?;
    scenario.run(&env).await?;
    println!("  The demo checked every statement above.");
    if args.keep {
        let stop = process::termination()?;
        let path = manual::tool_path(NAMES.into_iter().filter(|name| title.starts_with(name))).await?;
        println!("\nTo use this cluster, paste these lines into another terminal:");
        println!("  export KUBECONFIG={}", env.cluster().admin_kubeconfig(env.namespace())?.display());
        println!("  export PATH={}:$PATH", path.display());
        env.exports().iter().for_each(|(name, value)| println!("  export {name}={value}"));
        println!("\nThen follow \"Try it\" in the controller's README, or try these:");
        env.suggestions().iter().for_each(|line| println!("  {line}"));
        println!("{KEPT}");
        stop.await;
    }
    env.tear_down();
    Ok(())
}

/// A test environment on a new cluster, for a benchmark.
pub async fn bench_env() -> Result<TestEnv> {
    TestEnv::new(Arc::new(Cluster::start().await?), "bench", Arc::new(Direct), true).await
}

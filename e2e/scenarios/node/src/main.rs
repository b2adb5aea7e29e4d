//! The images, and the charts on a real node, behind `cargo xtask image`, `test --node` and `node`.
//!
//! A run has two halves. The first builds and downloads, and writes a [`Plan`]. The second runs it: on our own node in
//! a second process, inside namespaces that have no network, or on an existing cluster.

mod chart;
mod fixture;
mod images;
mod jobs;
mod plan;
mod prometheus;
mod relay;
mod release;
mod suite;
mod upgrade;

use std::{
    env,
    path::PathBuf,
    process::{Command, ExitCode},
};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use fs_err as fs;
use handover_lab::{
    Sandbox, harness,
    node::{self, Node},
    programs,
    workspace::NAMES,
};

use crate::{
    fixture::Fixture,
    plan::{Plan, TestArgs},
};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build image archives that ctr, podman and docker can load.
    Image(images::ImageArgs),
    /// Install the images and charts on a real node, and test them.
    Test(TestArgs),
    /// Start a real node, and run a command beside it with KUBECONFIG, kubectl and helm. It has no terminal or network.
    Node {
        /// The command and its arguments.
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<String>,
    },
    #[command(hide = true)]
    IsolatedTest { plan: PathBuf },
    #[command(hide = true)]
    IsolatedNode {
        dir: PathBuf,
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<String>,
    },
}

async fn test(args: TestArgs) -> Result<()> {
    let sandbox = Sandbox::new()?;
    if let Some(existing) = args.existing()? {
        let fixture = Fixture::existing(existing).await?;
        return Plan::prepare(&args, &sandbox).await?.run(&fixture).await;
    }
    node::check_machine().context("this machine cannot run a node; --existing-cluster uses one such as kind")?;
    let plan = sandbox.write("plan.json", serde_json::to_string(&Plan::prepare(&args, &sandbox).await?)?)?;
    run_isolated(&sandbox, &["isolated-test", &plan.to_string_lossy()]).await
}

async fn run_isolated(sandbox: &Sandbox, args: &[&str]) -> Result<()> {
    clients().await?;
    node::run_isolated(sandbox, &env::current_exe()?, args).await
}

/// The folders of kubectl and Helm.
async fn clients() -> Result<[PathBuf; 2]> {
    Ok([programs::path("kubectl").await?, programs::path("helm").await?].map(|path| path.with_file_name("")))
}

async fn beside_node(dir: PathBuf, command: &[String]) -> Result<()> {
    let (program, args) = command.split_first().context("there is no command")?;
    let node = Node::start().await?;
    let inherited = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths(clients().await?.into_iter().chain(env::split_paths(&inherited)))?;
    let mut command = Command::new(program);
    command.args(args).current_dir(dir).env("KUBECONFIG", &node.kubeconfig).env("PATH", path);
    let status = command.status().with_context(|| format!("cannot run {program}"))?;
    ensure!(status.success(), "{program} ended with {status}");
    Ok(())
}

fn main() -> ExitCode {
    harness::main(async {
        match Task::parse() {
            Task::Image(args) => images::run(args).await,
            Task::Test(args) => test(args).await,
            Task::Node { command } => {
                let dir = env::current_dir()?.display().to_string();
                let args = ["isolated-node", &dir].into_iter().chain(command.iter().map(String::as_str));
                run_isolated(&Sandbox::new()?, &Vec::from_iter(args)).await
            }
            Task::IsolatedTest { plan } => {
                let plan: Plan = serde_json::from_str(&fs::read_to_string(plan)?)?;
                plan.run(&Fixture::own().await?).await
            }
            Task::IsolatedNode { dir, command } => beside_node(dir, &command).await,
        }
    })
}

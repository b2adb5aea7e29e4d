//! Calls to cargo.

use std::{
    env,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::Controller;

/// The top folder of the checkout.
pub fn root() -> &'static Path {
    let xtask = Path::new(env!("CARGO_MANIFEST_DIR"));
    xtask.parent().unwrap_or(xtask)
}

/// The cargo that runs us.
pub fn command() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(root());
    cargo
}

/// Runs a command, and fails if it does.
pub fn finish(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    let status = command.status().with_context(|| format!("cannot run {program}"))?;
    ensure!(status.success(), "{program} ended with {status}");
    Ok(())
}

/// Has a build print what it made as JSON, and its errors as usual.
pub const JSON: &str = "--message-format=json-render-diagnostics";

/// The JSON that a cargo command prints.
pub fn messages(args: &[&str]) -> Result<Vec<Value>> {
    let output = command().args(args).stderr(Stdio::inherit()).output().context("cannot run cargo")?;
    ensure!(output.status.success(), "cargo {} ended with {}", args.join(" "), output.status);
    Ok(serde_json::Deserializer::from_slice(&output.stdout).into_iter().collect::<Result<_, _>>()?)
}

/// Builds a binary with the features of the whole workspace, so that it shares its dependencies with the tests.
pub fn build(name: &str) -> Result<PathBuf> {
    (messages(&["build", "--workspace", JSON, "--bin", name])?.iter())
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .with_context(|| format!("cargo built no binary named {name}"))
}

/// The program that holds a controller's demo and other tasks.
pub fn scenarios(controller: Controller) -> Result<Command> {
    build(controller.name())?;
    Ok(Command::new(build(&format!("{}-scenarios", controller.name()))?))
}

/// The same, optimised, so that a benchmark's own load does not crowd out what it measures.
pub fn optimised_scenarios(controller: Controller) -> Command {
    let mut cargo = command();
    cargo.args(["run", "--profile=load", "--package", &format!("{}-scenarios", controller.name()), "--"]);
    cargo
}

//! The checkout that the lab runs from, and the binaries built from it.

use std::{
    collections::BTreeMap,
    env,
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tokio::{process::Command, sync::Mutex};

use crate::history;

/// The four controllers: the names of their crates, binaries and charts.
pub const NAMES: [&str; 4] = ["cert-rotation", "ac-finalizer", "kms-hsm", "pcr-store"];

/// The top folder of the checkout.
pub fn root() -> &'static Path {
    let lab = Path::new(env!("CARGO_MANIFEST_DIR"));
    lab.ancestors().nth(2).unwrap_or(lab)
}

/// How a binary is built.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Profile {
    /// Quickly, sharing dependencies with the tests.
    Debug,
    /// As it ships: optimised, static, and with its own crate's features alone.
    Release,
    /// Quickly, from the commit [`history::LAST_RELEASE`].
    LastRelease,
}

impl Profile {
    /// The top folder of the source, which has the chart that goes with the binary.
    pub async fn root(self) -> Result<&'static Path> {
        Ok(if self == Self::LastRelease { &history::last_release().await?.root } else { root() })
    }
}

/// The cargo that runs us.
pub fn cargo() -> std::process::Command {
    let mut cargo = std::process::Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    // Some build scripts watch the variables that cargo set for us, and would run again.
    for (variable, _) in env::vars_os() {
        if variable.to_str().is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")) {
            cargo.env_remove(variable);
        }
    }
    cargo
}

/// Runs a command whose progress the user should see.
pub async fn finish(command: std::process::Command) -> Result<()> {
    let shown = format!("{command:?}");
    let status = Command::from(command).kill_on_drop(true).status().await;
    let status = status.with_context(|| format!("cannot run {shown}"))?;
    ensure!(status.success(), "{shown} ended with {status}");
    Ok(())
}

/// The path of one of our binaries, built first so that no scenario runs a stale one.
///
/// `HANDOVER_BINARIES` can name a folder of binaries that were built already, to be run in place of today's.
pub async fn binary(name: &str, profile: Profile) -> Result<PathBuf> {
    static BUILT: Mutex<BTreeMap<(String, Profile), PathBuf>> = Mutex::const_new(BTreeMap::new());
    if profile == Profile::LastRelease {
        return Ok(history::last_release().await?.binaries.join(name));
    }
    let mut built = BUILT.lock().await;
    if let Some(path) = built.get(&(name.to_owned(), profile)) {
        return Ok(path.clone());
    }
    if let Some(dir) = env::var_os("HANDOVER_BINARIES") {
        let path = std::path::absolute(dir)?.join(name);
        ensure!(path.is_file(), "HANDOVER_BINARIES is set, and there is no {}", path.display());
        return Ok(path);
    }
    let mut cargo = Command::from(cargo());
    let target = ["--quiet", "--message-format=json-render-diagnostics", "--bin", name];
    cargo.current_dir(root());
    if profile == Profile::Release {
        cargo.args(["rustc", "--release", "--package", name]).args(target).args(["--", "-Ctarget-feature=+crt-static"]);
    } else {
        cargo.args(["build", "--workspace"]).args(target);
    }
    let child = cargo.stdout(Stdio::piped()).kill_on_drop(true).spawn().context("cannot run cargo")?;
    let output = child.wait_with_output().await?;
    ensure!(output.status.success(), "{name} does not build");
    let path = (serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>().flatten())
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .with_context(|| format!("cargo built no binary named {name}"))?;
    built.insert((name.to_owned(), profile), path.clone());
    Ok(path)
}

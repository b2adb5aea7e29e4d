//! Earlier commits of this repository, exported and built under the target folder.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use fs_err as fs;
use serde::Deserialize;
use tokio::sync::OnceCell;

use crate::{
    output, programs,
    workspace::{self, NAMES},
};

/// The commit that users are taken to run, and whose state today's programs must take over.
pub const LAST_RELEASE: &str = "e8e3835800c7520eb21d559d8d467bdc9f893981";

/// A commit that was built.
#[derive(Debug)]
pub struct Export {
    /// Its top folder.
    pub root: PathBuf,
    /// The folder of its four binaries.
    pub binaries: PathBuf,
}

/// The export of [`LAST_RELEASE`].
pub async fn last_release() -> Result<&'static Export> {
    static EXPORT: OnceCell<Export> = OnceCell::const_new();
    EXPORT.get_or_try_init(|| export(LAST_RELEASE)).await.context("cannot build the last release")
}

/// The full hash of a revision.
pub async fn resolve(revision: &str) -> Result<String> {
    resolve_in(workspace::root(), revision).await
}

async fn resolve_in(checkout: &Path, revision: &str) -> Result<String> {
    let commit = format!("{revision}^{{commit}}");
    let found = git(checkout, &["rev-parse", "--verify", "--end-of-options", &commit]).await;
    ensure!(
        found.is_ok() || git(checkout, &["rev-parse", "--is-shallow-repository"]).await? != "true",
        "this checkout is shallow and lacks {revision}: run `git fetch --unshallow`, or check out with `fetch-depth: 0`"
    );
    found.with_context(|| format!("{revision} is no commit of this repository"))
}

/// Exports and builds the commit with this full hash, unless that was done before.
pub async fn export(hash: &str) -> Result<Export> {
    let folders = Folders::ask().await?;
    let exports = folders.target_directory.join("upgrade");
    let dir = exports.join(hash);
    let export = Export { root: dir.join("source"), binaries: dir.join("bin") };
    fs::create_dir_all(&exports)?;
    // One lock for all commits, because their crates have the same files in the build folder.
    let _guard = programs::exclusive(&exports.join("lock")).await?;
    if export.binaries.exists() {
        return Ok(export);
    }
    resolve(hash).await?;
    eprintln!("Building commit {hash:.7}");
    let (archive, partial) = (dir.join("source.tar"), dir.join("partial"));
    fs::create_dir_all(&export.root)?;
    git(workspace::root(), &["archive", &format!("--output={}", archive.display()), hash]).await?;
    let mut tar = Command::new("tar");
    // With the present time on its files, so that cargo takes no other commit's build for this one's.
    tar.args(["--extract", "--touch", "--file"]).arg(&archive).current_dir(&export.root);
    output(tar, "").await?;
    fs::remove_file(archive)?;

    let mut build = workspace::cargo();
    // The checkout's build folder has the dependencies. A target folder of its own keeps the binaries apart.
    build.current_dir(&export.root).env("CARGO_BUILD_BUILD_DIR", folders.build_directory);
    build.args(["build", "--locked", "--workspace", "--target-dir"]).arg(&partial);
    build.args(NAMES.map(|name| format!("--bin={name}")));
    // Cargo keys a crate's build by its path in the workspace and its profile. With the same profile, it would confuse
    // the export's crates with the checkout's.
    let shared = ["common", "runtime"].into_iter().filter(|name| export.root.join("crates").join(name).exists());
    for name in NAMES.map(String::from).into_iter().chain(shared.map(|name| format!("handover-{name}"))) {
        build.arg(format!("--config=profile.dev.package.{name}.codegen-units=17"));
        build.arg(format!("--config=profile.dev.package.{name}.incremental=false"));
    }
    workspace::finish(build).await?;
    // Only a whole build ever has the final name.
    fs::rename(partial.join("debug"), &export.binaries)?;
    Ok(export)
}

/// The folders in which cargo builds the checkout.
#[derive(Deserialize)]
pub struct Folders {
    /// For the binaries.
    pub target_directory: PathBuf,
    /// For intermediate artefacts. It is the same folder, unless the user has moved it.
    pub build_directory: PathBuf,
}

impl Folders {
    /// Reads them from `cargo metadata`.
    pub async fn ask() -> Result<Self> {
        let mut cargo = workspace::cargo();
        cargo.current_dir(workspace::root()).args(["metadata", "--no-deps", "--format-version=1"]);
        Ok(serde_json::from_str(&output(cargo, "").await?)?)
    }
}

async fn git(checkout: &Path, args: &[&str]) -> Result<String> {
    let mut git = Command::new("git");
    git.arg("-C").arg(checkout).args(args);
    Ok(output(git, "").await?.trim().to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_shallow_checkout_is_told_to_fetch_the_history() {
        let dir = tempfile::tempdir().unwrap();
        let (whole, shallow) = (dir.path().join("whole"), dir.path().join("shallow"));
        git(dir.path(), &["init", "whole"]).await.unwrap();
        let settings = ["-c", "user.name=lab", "-c", "user.email=lab@example.test", "-c", "commit.gpgSign=false"];
        for message in ["released", "today"] {
            git(&whole, &[&settings[..], &["commit", "--allow-empty", "-m", message]].concat()).await.unwrap();
        }
        git(dir.path(), &["clone", "--depth=1", "--no-local", "whole", "shallow"]).await.unwrap();

        let released = resolve_in(&whole, "HEAD~").await.unwrap();
        let refusal = async |checkout, revision| resolve_in(checkout, revision).await.unwrap_err().to_string();
        assert!(refusal(&shallow, &released).await.contains("git fetch --unshallow"));
        assert_eq!(refusal(&whole, "v9").await, "v9 is no commit of this repository");
    }
}

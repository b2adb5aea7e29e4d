//! Builds from git. Both kinds use the checkout's target folder, so that they share its dependencies.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use fs_err as fs;
use handover_lab::{output, workspace};

use crate::NAMES;

/// The full hash of a revision.
pub async fn resolve(revision: &str) -> Result<String> {
    let mut git = git();
    git.args(["rev-parse", "--verify", "--end-of-options", &format!("{revision}^{{commit}}")]);
    let hash = output(git, "").await.with_context(|| format!("{revision} is no commit of this repository"))?;
    Ok(hash.trim().to_owned())
}

/// Exports and builds a commit unless that was done before, and returns its top folder and that of its binaries.
pub async fn commit(hash: &str) -> Result<(PathBuf, PathBuf)> {
    let dir = target()?.join("upgrade").join(hash);
    let (export, binaries, archive) = (dir.join("source"), dir.join("bin"), dir.join("source.tar"));
    if binaries.exists() {
        return Ok((export, binaries));
    }
    fs::create_dir_all(&export)?;
    finish(git().args(["archive", "--output"]).arg(&archive).arg(hash))?;
    // With the present time on its files, so that cargo takes no other commit's build for this one's.
    finish(Command::new("tar").args(["--extract", "--touch", "--file"]).arg(&archive).current_dir(&export))?;
    fs::remove_file(archive)?;

    let mut build = workspace::cargo();
    build.current_dir(&export).args(["build", "--locked", "--workspace", "--target-dir"]).arg(target()?);
    for name in NAMES {
        build.args(["--bin", name]);
    }
    // Cargo files a crate by its place in the workspace and its profile. With the same profile, the export's crates
    // and the checkout's would pass for each other.
    for name in NAMES.into_iter().chain(["handover-common"]) {
        build.arg(format!("--config=profile.dev.package.{name}.codegen-units=17"));
        build.arg(format!("--config=profile.dev.package.{name}.incremental=false"));
    }
    finish(&mut build)?;
    let partial = dir.join("partial");
    fs::create_dir_all(&partial)?;
    for name in NAMES {
        // Moved, so that nobody takes it for the checkout's.
        fs::rename(target()?.join("debug").join(name), partial.join(name))?;
    }
    fs::rename(partial, &binaries)?;
    Ok((export, binaries))
}

/// Installs the last commit's binaries under `root`, as a user would, and returns their folder.
pub async fn install(root: &Path) -> Result<PathBuf> {
    let mut install = workspace::cargo();
    install.current_dir(root).args(["install", "--locked", "--debug", "--rev", &resolve("HEAD").await?]);
    install.arg(format!("--git=file://{}", workspace::root().display()));
    finish(install.arg("--root").arg(root).arg("--target-dir").arg(target()?).args(NAMES))?;
    Ok(root.join("bin"))
}

/// The target folder that this program was built in.
fn target() -> Result<PathBuf> {
    Ok(env::current_exe()?.ancestors().nth(2).context("this program is in no target folder")?.to_owned())
}

fn git() -> Command {
    let mut git = Command::new("git");
    git.current_dir(workspace::root());
    git
}

/// Runs a command whose progress the user should see.
fn finish(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(status.success(), "{command:?} ended with {status}");
    Ok(())
}

//! The linters that no system package has, in pinned versions.

use std::process::Command;

use anyhow::{Result, ensure};
use handover_lab::{programs::Package, workspace::root};

const ACTIONLINT: Package = Package {
    file: "actionlint-1.7.12-h8bc977c_0.conda",
    sha256: "1fff5ee0d83045ef90104ca83f52b4c44feb4ab2036fc7903fe9733f50721209",
    programs: &["actionlint"],
};

const CARGO_DENY: Package = Package {
    file: "cargo-deny-0.19.0-hb17b654_0.conda",
    sha256: "2fde7b941f0dbffabd1bbf73bd28bc7f68b122b3aa096fb8da26feca76000ce8",
    programs: &["cargo-deny"],
};

/// Checks the workflows, and the dependencies' licences, bans and sources.
pub async fn run() -> Result<()> {
    // Without names, actionlint needs a git repository to find them.
    let workflows = fs_err::read_dir(root().join(".github/workflows"))?.map(|entry| Ok(entry?.path()));
    check(ACTIONLINT, workflows.collect::<Result<Vec<_>>>()?).await?;
    check(CARGO_DENY, ["--locked", "check", "--hide-inclusion-graph", "licenses", "bans", "sources"]).await
}

async fn check(package: Package, args: impl IntoIterator<Item = impl AsRef<std::ffi::OsStr>>) -> Result<()> {
    let name = package.programs[0];
    let status = Command::new(package.install().await?.join(name)).args(args).current_dir(root()).status()?;
    ensure!(status.success(), "{name} ended with {status}");
    Ok(())
}

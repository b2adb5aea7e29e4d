//! Writes the generated files, or checks them.

use std::path::Path;

use anyhow::{Result, ensure};
use fs_err as fs;
use handover_lab::workspace::root;

use crate::{Files, NAMES, bundle, dashboard, manifests, manual, printed, read, schema};

/// What generated files come from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Source {
    /// The controllers, which are built for it: the CRDs and kms-hsm's examples.
    Programs,
    /// The charts, the dashboards' panels and the doc comments: all the rest.
    Charts,
}

/// Writes the generated files or, with `check`, fails if any differs from what would be written.
pub async fn run(check: bool, only: Option<Source>) -> Result<()> {
    let settle = |files| if check { compare(root(), &files) } else { write(root(), files) };
    // Each step reads what the one before it wrote.
    if only != Some(Source::Charts) {
        settle(printed::files().await?)?;
    }
    if only != Some(Source::Programs) {
        settle(inside_charts()?)?;
        settle(from_charts().await?)?;
    }
    Ok(())
}

fn inside_charts() -> Result<Files> {
    let mut files = manual::files()?;
    for name in NAMES {
        files.insert(format!("charts/{name}/templates/_handover.tpl").into(), read("charts/_handover.tpl")?);
        files.insert(format!("charts/{name}/values.schema.json").into(), format!("{:#}\n", schema::of_chart(name)?));
    }
    Ok(files)
}

async fn from_charts() -> Result<Files> {
    let bundle = bundle::files(&bundle::Images::placeholders()?).await?;
    let mut files: Files = bundle.into_iter().map(|(path, text)| (Path::new(bundle::DIR).join(path), text)).collect();
    for name in NAMES {
        files.extend(manifests::files(name).await?);
        files.insert(format!("deploy/{name}/dashboard.json").into(), format!("{:#}\n", dashboard::of(name)?));
    }
    Ok(files)
}

fn is_current(path: &Path, content: &str) -> bool {
    fs::read_to_string(path).is_ok_and(|present| present == content)
}

/// Writes those of the files that differ, under `dir`.
pub fn write(dir: &Path, files: Files) -> Result<()> {
    for (path, content) in files {
        let path = dir.join(path);
        if !is_current(&path, &content) {
            fs::create_dir_all(path.parent().unwrap_or(dir))?;
            fs::write(path, content)?;
        }
    }
    Ok(())
}

fn compare(dir: &Path, files: &Files) -> Result<()> {
    let stale: Vec<_> = files.iter().filter(|(path, content)| !is_current(&dir.join(path), content)).collect();
    let stale: Vec<_> = stale.iter().map(|(path, _)| path.display().to_string()).collect();
    ensure!(stale.is_empty(), "run `cargo xtask gen`, as these are stale: {}", stale.join(", "));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn nothing_generated_is_stale() -> Result<()> {
        run(true, None).await
    }

    #[test]
    fn a_changed_or_missing_file_is_stale() {
        let files = Files::from([("LICENSE".into(), read("LICENSE").unwrap()), ("README.md".into(), String::new())]);
        assert!(compare(root(), &files).unwrap_err().to_string().ends_with("stale: README.md"));
        assert!(compare(&root().join("docs"), &files).unwrap_err().to_string().ends_with("LICENSE, README.md"));
    }
}

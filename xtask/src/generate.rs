//! The files that are generated and committed.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result, ensure};

use crate::{cargo::root, schema};

/// Writes the generated files or, with `check`, fails if any differs from what would be written.
pub fn all(check: bool) -> Result<()> {
    for (path, content) in files()? {
        if fs::read_to_string(&path).is_ok_and(|present| present == content) {
            continue;
        }
        ensure!(!check, "{} is stale: run `cargo xtask gen`", path.display());
        fs::write(&path, content).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

fn files() -> Result<Vec<(PathBuf, String)>> {
    let charts = root().join("charts");
    let shared = fs::read_to_string(charts.join("_handover.tpl"))?;
    let mut files = Vec::new();
    for chart in fs::read_dir(charts)? {
        let chart = chart?.path();
        let values = chart.join("values.yaml");
        if !values.is_file() {
            continue;
        }
        let defaults = serde_saphyr::from_str(&fs::read_to_string(&values)?)
            .with_context(|| format!("cannot read {}", values.display()))?;
        files.push((chart.join("values.schema.json"), format!("{:#}\n", schema::of_values(&defaults))));
        files.push((chart.join("templates/_handover.tpl"), shared.clone()));
    }
    Ok(files)
}

#[cfg(test)]
mod tests {
    #[test]
    fn nothing_generated_is_stale() {
        super::all(true).unwrap();
    }
}

//! Runs the tests of some packages.
//!
//! `cargo test --package` would build every dependency again, with that package's features alone. So we build with the
//! workspace's, as the scenarios do, and run the test programs ourselves.

use std::{collections::BTreeSet, path::PathBuf, process::Command};

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::cargo;

/// Which of the ordinary tests to run.
#[derive(clap::Args)]
#[group(conflicts_with_all = ["faults", "soak", "node", "upgrade_from"])]
pub struct Selection {
    /// Run only the tests whose names contain this.
    filter: Option<String>,
    /// Run only the unit tests, which take seconds and start no cluster.
    #[arg(long)]
    unit: bool,
    /// Run only this controller's tests, or the charts'.
    #[arg(short, long, value_name = "NAME", value_parser = ["cert-rotation", "ac-finalizer", "kms-hsm", "pcr-store", "charts"])]
    package: Option<String>,
    /// Run the scenarios on this minor version of Kubernetes, such as 1.29.
    #[arg(long, value_name = "VERSION", conflicts_with = "unit")]
    kubernetes: Option<String>,
}

impl Selection {
    /// The folders whose packages are tested.
    fn folders(&self) -> Vec<PathBuf> {
        let folders = match (&self.package, self.unit) {
            (Some(name), true) => vec![format!("crates/{name}")],
            (Some(name), false) => vec![format!("crates/{name}"), format!("e2e/scenarios/{name}")],
            (None, true) => vec!["crates".to_owned(), "xtask/Cargo.toml".to_owned()],
            (None, false) => vec![String::new()],
        };
        folders.into_iter().map(|folder| cargo::root().join(folder)).collect()
    }

    fn includes(&self, package: &Value) -> bool {
        manifest(package).is_some_and(|manifest| self.folders().iter().any(|folder| manifest.starts_with(folder)))
    }

    /// Cargo's flags for the targets that have the tests.
    fn targets(&self) -> Result<Vec<String>> {
        let metadata = cargo::messages(&["metadata", "--no-deps", "--format-version=1"])?;
        let packages = metadata.iter().filter_map(|metadata| metadata["packages"].as_array()).flatten();
        let targets =
            packages.filter(|package| self.includes(package)).filter_map(|p| p["targets"].as_array()).flatten();
        let flag = |target: &Value| match target["kind"][0].as_str()? {
            "lib" => Some("--lib".to_owned()),
            kind => Some(format!("--{kind}={}", target["name"].as_str()?)),
        };
        let flags: BTreeSet<String> = targets.filter(|target| target["test"] == true).filter_map(flag).collect();
        Ok(flags.into_iter().collect())
    }

    pub fn run(&self) -> Result<()> {
        let targets = self.targets()?;
        let mut build = vec!["test", "--workspace", "--no-run", cargo::JSON];
        build.extend(targets.iter().map(String::as_str));
        let (mut ran, mut failed) = (0, Vec::new());
        let mut built = cargo::messages(&build)?;
        built.sort_by_key(|built| built["target"]["src_path"].to_string());
        for built in built.iter().filter(|built| built["profile"]["test"] == true && self.includes(built)) {
            let (Some(program), Some(manifest)) = (built["executable"].as_str(), manifest(built)) else { continue };
            let source = PathBuf::from(built["target"]["src_path"].as_str().unwrap_or(program));
            let source = source.strip_prefix(cargo::root()).unwrap_or(&source).display().to_string();
            eprintln!("     Running {source}");
            ran += 1;
            let mut test = Command::new(program);
            test.current_dir(manifest.with_file_name("")).args(&self.filter);
            test.envs(self.kubernetes.iter().map(|version| ("K8S_VERSION", version)));
            failed.extend(cargo::finish(&mut test).err().map(|error| format!("{source}: {error:#}")));
        }
        ensure!(ran > 0, "no test program is selected");
        ensure!(failed.is_empty(), "tests failed:\n{}", failed.join("\n"));
        Ok(())
    }
}

fn manifest(package: &Value) -> Option<PathBuf> {
    package["manifest_path"].as_str().map(PathBuf::from)
}

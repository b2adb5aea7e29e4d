//! A version of the four controllers as a user gets it: binaries, images and charts.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::Result;
use fs_err as fs;
use handover_lab::{
    Sandbox, chart,
    history::{self, Export, Folders},
    image::Containerfile,
    output,
    workspace::{self, Profile},
};
use serde::{Deserialize, Serialize};

use crate::{
    NAMES,
    images::{self, REGISTRY},
};

#[derive(Serialize, Deserialize)]
pub struct Release {
    components: BTreeMap<String, Component>,
    /// The folder `deploy`, if the release comes from a checkout.
    pub deploy: Option<PathBuf>,
}

/// One controller of a release.
#[derive(Clone, Serialize, Deserialize)]
pub struct Component {
    pub name: String,
    pub binary: PathBuf,
    /// A folder, or an archive from `helm package`.
    pub chart: PathBuf,
    pub tag: String,
    /// Whether that is the tag which the chart uses unless told otherwise.
    pub has_default_tag: bool,
    archive: PathBuf,
}

impl Component {
    /// One whose image is yet to be written. Without a tag it has the chart's.
    fn new(sandbox: &Sandbox, checkout: &Path, name: &str, binary: &Path, tag: Option<&str>) -> Result<Self> {
        let (chart, has_default_tag) = (chart::dir_in(checkout, name), tag.is_none());
        let tag = tag.map_or_else(|| chart::app_version(&chart), |tag| Ok(tag.to_owned()))?;
        let dir = sandbox.dir().join(&tag);
        fs::create_dir_all(&dir)?;
        // A copy, which no later build replaces.
        fs::copy(binary, dir.join(name))?;
        Ok(Self {
            name: name.to_owned(),
            binary: dir.join(name),
            chart,
            tag,
            has_default_tag,
            archive: dir.join(format!("{name}.tar")),
        })
    }

    /// Writes the image without compression, which would take a debug binary a long time.
    fn with_plain_image(self, checkout: &Path) -> Result<Self> {
        Containerfile::read(checkout, &self.name)?.image(&self.image(), &self.binary)?.write(&self.archive, false)?;
        Ok(self)
    }

    pub fn image(&self) -> String {
        format!("{REGISTRY}/{}:{}", self.name, self.tag)
    }
}

impl Release {
    /// These controllers of the checkout as it is, from debug builds or from the optimised binaries in a folder.
    pub async fn of_checkout(sandbox: &Sandbox, names: &[&str], binaries: Option<&Path>) -> Result<Self> {
        let (root, mut components) = (workspace::root(), BTreeMap::new());
        for &name in names {
            let component = if let Some(dir) = binaries {
                let component = Component::new(sandbox, root, name, &dir.join(name), None)?;
                images::shipped(name, &component.binary, &component.image(), &component.archive)?;
                component
            } else {
                let binary = workspace::binary(name, Profile::Debug).await?;
                Component::new(sandbox, root, name, &binary, None)?.with_plain_image(root)?
            };
            components.insert(name.to_owned(), component);
        }
        Ok(Self { components, deploy: Some(root.join("deploy")) })
    }

    /// A commit of this repository. Its images are tagged with its hash.
    pub async fn of_commit(sandbox: &Sandbox, revision: &str) -> Result<Self> {
        let commit = history::resolve(revision).await?;
        let Export { root: export, binaries } = history::export(&commit).await?;
        let mut components = BTreeMap::new();
        for name in NAMES {
            let component = Component::new(sandbox, &export, name, &binaries.join(name), Some(&commit))?;
            components.insert(name.to_owned(), component.with_plain_image(&export)?);
        }
        Ok(Self { components, deploy: Some(export.join("deploy")) })
    }

    /// What someone without a checkout has: binaries from `cargo install --git`, and charts from `helm package`.
    pub async fn packaged(sandbox: &Sandbox, helm: &Path) -> Result<Self> {
        let (root, binaries) = (workspace::root(), install(sandbox.dir()).await?);
        let mut components = BTreeMap::new();
        for name in NAMES {
            let mut component = Component::new(sandbox, root, name, &binaries.join(name), None)?;
            let mut package = sandbox.command(helm);
            package.arg("package").arg(&component.chart).arg("--destination").arg(sandbox.dir());
            let said = output(package, "").await?;
            component.chart = said.rsplit(": ").next().unwrap_or_default().trim().into();
            components.insert(name.to_owned(), component.with_plain_image(root)?);
        }
        Ok(Self { components, deploy: None })
    }

    pub fn component(&self, name: &str) -> &Component {
        &self.components[name]
    }

    pub fn archives(&self) -> impl Iterator<Item = &PathBuf> {
        self.components.values().map(|component| &component.archive)
    }
}

/// Installs the last commit's binaries under `root`, as a user would, and returns their folder.
async fn install(root: &Path) -> Result<PathBuf> {
    let mut install = workspace::cargo();
    install.current_dir(root).args(["install", "--locked", "--debug", "--rev", &history::resolve("HEAD").await?]);
    install.arg(format!("--git=file://{}", workspace::root().display()));
    // The checkout's target folder has some of the dependencies.
    install.arg("--root").arg(root).arg("--target-dir").arg(Folders::ask().await?.target_directory).args(NAMES);
    workspace::finish(install).await?;
    Ok(root.join("bin"))
}

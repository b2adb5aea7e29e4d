//! Where the scenarios' images come from, and where they go.

use std::path::Path;

use anyhow::{Context, Result};
use fs_err as fs;
use handover_lab::registry::Registry;
use serde_json::Value;

use crate::generated::image::{CONFIG, GRUB, Image, KERNEL, SHIM, Tar};

impl Image {
    /// The binaries of the recorded boot in the folder `case`, where a bootable image has them.
    pub fn recorded(case: &Path) -> Result<Self> {
        let description: Value = serde_json::from_slice(&fs::read(case.join("case.json"))?)?;
        let paths = [("shim", SHIM), ("grub", GRUB), ("kernel", KERNEL), ("uki", "boot/EFI/Linux/6.12.efi")];
        let layer = |step: &Value| {
            let (_, path) = paths.into_iter().find(|(role, _)| step["role"] == *role).context("an unknown role")?;
            let file = case.with_file_name("files").join(step["file"].as_str().context("a step has no file")?);
            Tar::default().file(path, fs::read(file)?).plain()
        };
        description["chain"].as_array().into_iter().flatten().map(layer).collect::<Result<_>>().map(Self)
    }

    /// Pushes it as `os:latest`, and returns its reference by digest.
    pub async fn push(&self, registry: &Registry) -> Result<String> {
        for blob in self.0.iter().cloned().chain([CONFIG.to_vec()]) {
            registry.push_blob("os", blob).await?;
        }
        registry.push_manifest("os", "latest", &self.manifest()).await?;
        Ok(format!("{}/{}", registry.address, self.name()))
    }
}

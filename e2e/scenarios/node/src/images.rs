//! `cargo xtask image`.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use fs_err as fs;
use handover_lab::{
    chart,
    image::Containerfile,
    workspace::{self, Profile},
};

use crate::NAMES;

/// Where the charts look for their images unless told otherwise.
pub const REGISTRY: &str = "localhost/handover";
/// The largest compressed size of a shipped image, in bytes.
const LIMIT: usize = 15_000_000;

#[derive(clap::Args)]
pub struct ImageArgs {
    /// The controllers to build [default: all].
    #[arg(value_parser = NAMES)]
    names: Vec<String>,
    /// Take the binaries from this folder, and build none. They may be for amd64 or arm64.
    #[arg(long, value_name = "DIR")]
    binaries: Option<PathBuf>,
    /// Name each image REGISTRY/NAME.
    #[arg(long, default_value = REGISTRY)]
    registry: String,
    /// The images' tag [default: each chart's appVersion].
    #[arg(long)]
    tag: Option<String>,
    /// Where to write NAME.tar [default: target/images].
    #[arg(long, value_name = "DIR")]
    out_dir: Option<PathBuf>,
}

pub async fn run(args: ImageArgs) -> Result<()> {
    let out_dir = args.out_dir.unwrap_or_else(|| workspace::root().join("target/images"));
    for name in NAMES.into_iter().filter(|name| args.names.is_empty() || args.names.iter().any(|it| it == name)) {
        let tag = args.tag.clone().map_or_else(|| chart::app_version(&chart::dir(name)), Ok)?;
        let reference = format!("{}/{name}:{tag}", args.registry.trim_end_matches('/'));
        check_reference(&reference)?;
        let binary = match &args.binaries {
            Some(dir) => dir.join(name),
            None => workspace::binary(name, Profile::Release).await?,
        };
        fs::create_dir_all(&out_dir)?;
        let archive = out_dir.join(format!("{name}.tar"));
        let size = shipped(name, &binary, &reference, &archive)?;
        println!("{reference:45} {:5.1} MB  {}", megabytes(size), archive.display());
    }
    Ok(())
}

/// Writes an image as it ships, and returns its compressed size. One that is too large is not left behind.
pub fn shipped(name: &str, binary: &Path, reference: &str, archive: &Path) -> Result<usize> {
    let size = Containerfile::read(workspace::root(), name)?.image(reference, binary)?.write(archive, true)?;
    if size > LIMIT {
        fs::remove_file(archive)?;
    }
    let (found, limit) = (megabytes(size), megabytes(LIMIT));
    ensure!(size <= LIMIT, "the image of {name} is {found:.1} MB, above {limit} MB: is its binary optimised?");
    Ok(size)
}

fn megabytes(bytes: usize) -> f64 {
    bytes as f64 / 1e6
}

fn check_reference(reference: &str) -> Result<()> {
    let form = regex_lite::Regex::new(r"^[\w.-]+(:\d+)?(/[a-z0-9]+([._-]+[a-z0-9]+)*)+:\w[\w.-]{0,127}$")?;
    ensure!(form.is_match(reference), "{reference} is no name for an image: check --registry and --tag");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::check_reference;

    #[test]
    fn a_name_that_no_runtime_would_load_is_refused() {
        assert!(check_reference("registry.example:5000/team/kms-hsm:0.1.0-rc.1").is_ok());
        for bad in ["https://registry.example/kms-hsm:1", "example/Team/kms-hsm:1", "example/kms-hsm:1+2", "/x:1"] {
            assert!(check_reference(bad).is_err(), "{bad}");
        }
    }
}

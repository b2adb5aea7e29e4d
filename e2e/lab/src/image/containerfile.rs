//! The last stage of one of our Containerfiles. Reading it keeps the offline image the same as the built one.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use fs_err as fs;
use serde_json::{Value, json};

use super::Image;

/// Where Debian, Fedora and SUSE keep the public authorities. The first is also the path in our images.
const CA_BUNDLES: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"];

/// What `deploy/NAME/Containerfile` puts into its image.
#[derive(Debug, Clone)]
pub struct Containerfile {
    config: Value,
    /// Each file's path in the image, and where it comes from.
    copies: Vec<(PathBuf, Source)>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Source {
    Program,
    CaBundle,
    Checkout(PathBuf),
}

impl Containerfile {
    /// Reads that of the controller `name` in a checkout.
    pub fn read(checkout: &Path, name: &str) -> Result<Self> {
        let path = checkout.join("deploy").join(name).join("Containerfile");
        Self::parse(&fs::read_to_string(&path)?, checkout, name).with_context(|| path.display().to_string())
    }

    fn parse(text: &str, checkout: &Path, name: &str) -> Result<Self> {
        let (_, instructions) = text.rsplit_once("\nFROM scratch\n").context("its last stage is not FROM scratch")?;
        let (mut config, mut copies) = (json!({}), Vec::new());
        for line in instructions.replace("\\\n", " ").lines().filter(|line| !line.is_empty() && !line.starts_with('#'))
        {
            match line.split_once(' ').unwrap_or((line, "")) {
                ("USER", user) => config["User"] = user.into(),
                ("ENV", variable) if config["Env"].is_null() => config["Env"] = json!([variable]),
                ("ENTRYPOINT", list) => config["Entrypoint"] = serde_json::from_str(list)?,
                ("CMD", list) => config["Cmd"] = serde_json::from_str(list)?,
                ("LABEL", pairs) => {
                    for pair in pairs.split('"').collect::<Vec<_>>().chunks_exact(2) {
                        config["Labels"][pair[0].trim().trim_end_matches('=')] = pair[1].into();
                    }
                }
                ("COPY", paths) => copies.push(match paths.split_whitespace().collect::<Vec<_>>()[..] {
                    ["--from=build", from, to] if from == CA_BUNDLES[0] => (to.into(), Source::CaBundle),
                    ["--from=build", from, to] if Path::new(from).ends_with(name) => (to.into(), Source::Program),
                    [from, to] => (to.into(), Source::Checkout(checkout.join(from))),
                    _ => bail!("there is no local file for `{line}`"),
                }),
                _ => bail!("`{line}` cannot be followed offline"),
            }
        }
        Ok(Self { config, copies })
    }

    /// The image, with `program` in place of what the first stage would build, and this machine's CA bundle.
    pub fn image(&self, reference: &str, program: &Path) -> Result<Image> {
        let at = self.copies.iter().find(|(_, source)| *source == Source::Program).context("it copies no program")?;
        ensure!(program.is_file(), "there is no program {}", program.display());
        let mut image = Image::of_program(reference, program, &at.0)?;
        image.config = self.config.clone();
        for (path, source) in &self.copies {
            let source = match source {
                Source::Program => program,
                Source::Checkout(file) => file,
                Source::CaBundle => (CA_BUNDLES.iter().map(Path::new).find(|bundle| bundle.is_file()))
                    .context("this machine has no CA bundle: install ca-certificates")?,
            };
            image.files.insert(path.clone(), source.to_owned());
        }
        Ok(image)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{chart, workspace::root};

    #[test]
    fn each_builds_its_own_crate_into_a_labelled_image_with_no_root_and_no_shell() {
        for name in ["cert-rotation", "ac-finalizer", "kms-hsm", "pcr-store"] {
            let text = |path: String| fs::read_to_string(root().join(path)).unwrap();
            let build = format!("--release --package {name} --bin {name} -- -C target-feature=+crt-static");
            assert!(text(format!("deploy/{name}/Containerfile")).contains(&build), "{name}");

            let Containerfile { config, copies } = Containerfile::read(root(), name).unwrap();
            let program = format!("/usr/local/bin/{name}");
            let paths: Vec<_> = copies.iter().map(|(path, _)| path.to_str().unwrap()).collect();
            assert_eq!(paths, ["/licenses/LICENSE", CA_BUNDLES[0], &program]);
            assert_eq!((&config["User"], &config["Entrypoint"]), (&json!("65532:65532"), &json!([program])));

            let label = |key: &str| &config["Labels"][format!("org.opencontainers.image.{key}")];
            assert_eq!((label("title"), label("licenses")), (&json!(name), &json!(env!("CARGO_PKG_LICENSE"))));
            assert_eq!(*label("version"), chart::app_version(&chart::dir(name)).unwrap());
            assert!(
                text(format!("crates/{name}/Cargo.toml")).contains(&format!("description = {}", label("description")))
            );
        }
    }

    #[test]
    fn what_cannot_be_followed_is_refused() {
        for line in ["RUN true", "WORKDIR /data", "COPY --from=build /bin/sh /bin/sh"] {
            let text = format!("FROM rust AS build\nFROM scratch\n{line}\n");
            assert!(Containerfile::parse(&text, root(), "x").unwrap_err().to_string().contains(line));
        }
    }
}

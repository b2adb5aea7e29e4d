//! What a run is to do, with all that it needs built and downloaded.

use std::{
    env,
    net::Ipv4Addr,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use handover_lab::{
    Sandbox,
    image::Image,
    keystone, node,
    programs::{self, HELM_3, Package},
};
use serde::{Deserialize, Serialize};

use crate::{
    NAMES,
    fixture::{Existing, Fixture},
    jobs, prometheus,
    release::Release,
    suite, upgrade,
};

const PROMETHEUS: Package = Package {
    file: "prometheus-2.34.0-ha8f183a_0.tar.bz2",
    sha256: "8fa3d0b91d722c2e98ce9f74f497f9e5a7134f60cd9454766a84bd887b948954",
    programs: &["prometheus"],
};

#[derive(clap::Args)]
pub struct TestArgs {
    /// Ship the optimised binaries in this folder [default: debug builds].
    #[arg(long, value_name = "DIR")]
    binaries: Option<PathBuf>,
    /// Run one part of the suite: a chart alone, or all four together.
    #[arg(long, value_name = "PART", value_parser = [&NAMES[..], &[suite::TOGETHER]].concat())]
    only: Option<String>,
    /// Install this commit, and upgrade from it.
    #[arg(long, value_name = "REV", conflicts_with = "only")]
    upgrade_from: Option<String>,
    /// Run each chart alone, from `helm package` and from `cargo install --git` of the last commit.
    #[arg(long, conflicts_with_all = ["binaries", "upgrade_from"])]
    packaged: bool,
    /// Use the throw-away cluster that KUBECONFIG names, and not a node of our own.
    #[arg(long, requires_all = ["load", "host_address"])]
    existing_cluster: bool,
    /// The command that gives that cluster an image, such as `kind load image-archive`. The archive is appended.
    #[arg(long, value_name = "COMMAND", requires = "existing_cluster")]
    load: Option<String>,
    /// The address of this machine that its pods can reach. Keystone, a registry and a Trustee double listen there.
    #[arg(long, value_name = "IP", requires = "existing_cluster")]
    host_address: Option<Ipv4Addr>,
}

impl TestArgs {
    /// The user's cluster, if that was asked for.
    pub fn existing(&self) -> Result<Option<Existing>> {
        let (Some(load), Some(host)) = (self.load.clone(), self.host_address) else { return Ok(None) };
        let kubeconfig = env::var_os("KUBECONFIG").filter(|path| !path.is_empty());
        let kubeconfig = kubeconfig.context("--existing-cluster needs KUBECONFIG: it never uses ~/.kube/config")?;
        Ok(Some(Existing { kubeconfig: std::path::absolute(kubeconfig)?, load, host }))
    }
}

#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub release: Release,
    /// The release to upgrade from.
    pub former: Option<Release>,
    /// The parts of the suite to run.
    pub parts: Vec<String>,
    pub helm_3: PathBuf,
    pub helm_4: PathBuf,
    /// The archives of images that are not ours.
    test_images: Vec<PathBuf>,
}

impl Plan {
    pub async fn prepare(args: &TestArgs, sandbox: &Sandbox) -> Result<Self> {
        let (helm_3, helm_4) = (HELM_3.install().await?.join("helm"), programs::path("helm").await?);
        keystone::install().await?;
        let former = match &args.upgrade_from {
            Some(revision) => Some(Release::of_commit(sandbox, revision).await?),
            None => None,
        };
        let alone = args.only.as_deref().filter(|part| *part != suite::TOGETHER);
        let names = alone.map_or(NAMES.to_vec(), |name| vec![name]);
        let release = match args.packaged {
            true => Release::packaged(sandbox, &helm_4).await?,
            false => Release::of_checkout(sandbox, &names, args.binaries.as_deref()).await?,
        };
        let all = NAMES.into_iter().chain((!args.packaged).then_some(suite::TOGETHER)).map(str::to_owned);
        let parts = args.only.clone().map_or_else(|| all.collect(), |part| vec![part]);

        let test_image = |reference: &str, program: &Path, name: &str| {
            let archive = sandbox.dir().join(name).with_extension("tar");
            Image::of_program(reference, program, &Path::new("/").join(name))?.write(&archive, false)?;
            anyhow::Ok(archive)
        };
        let mut test_images = vec![test_image(jobs::OPENSSL, &node::which("openssl")?, "openssl")?];
        if former.is_none() && parts.iter().any(|part| part == suite::TOGETHER) {
            test_images.push(test_image(
                prometheus::IMAGE,
                &PROMETHEUS.install().await?.join("prometheus"),
                "prometheus",
            )?);
        }
        Ok(Self { release, former, parts, helm_3, helm_4, test_images })
    }

    pub async fn run(&self, fixture: &Fixture) -> Result<()> {
        let ours = self.former.iter().chain([&self.release]).flat_map(Release::archives);
        for archive in ours.chain(&self.test_images) {
            fixture.load(archive).await?;
        }
        fixture.say("The cluster is ready, and has the images.");
        let result = async {
            fixture.create_namespace(jobs::CONTROLLERS).await?;
            match &self.former {
                Some(former) => upgrade::run(fixture, self, former).await?,
                None => suite::run(fixture, self).await?,
            }
            fixture.clear().await
        };
        if let Err(error) = result.await {
            eprintln!("{}", fixture.diagnostics().await);
            return Err(error);
        }
        fixture.say("Passed. No namespace, definition or finalizer of ours is left.");
        Ok(())
    }
}

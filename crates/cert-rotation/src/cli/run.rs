//! `cert-rotation run`: starts the reconcilers.

use std::sync::Mutex;

use anyhow::{Result, bail};
use futures::future::join;
use handover_runtime::process::{self, Component, Manager, RunArgs};

use crate::{
    NAME,
    cluster::{Cluster, Coverage, Index, KeyStore, contents::Contents, releases::Releases},
    presence,
    rotation::{self, Settings},
};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    process: RunArgs,
}

/// Runs until the process is told to stop.
pub async fn run(Args { settings, process }: Args) -> Result<()> {
    let component = Component { name: NAME, version: env!("CARGO_PKG_VERSION") };
    process::run(component, &process, async |manager| {
        let cluster = cluster(manager, &settings);
        let (rotation, presence) = (rotation::Context::new(&cluster, &settings)?, presence::Context::new(&cluster));
        tokio::select! {
            _ = join(rotation::watch(&rotation), presence::watch(&presence)) => bail!("the watches ended"),
            _ = join(rotation::run(&rotation), presence::run(&presence)) => Ok(()),
        }
    })
    .await
}

fn cluster(manager: Manager, settings: &Settings) -> Cluster {
    let selects_sources = settings.rules.reloader.resource_label_selector.is_some();
    let keys = KeyStore::new(manager.client(), &settings.key_secret);
    Cluster {
        index: Mutex::new(Index::new(selects_sources, settings.namespace_selector.is_some())),
        coverage: Coverage::new(manager.clone()),
        contents: Contents::default(),
        releases: Releases::new(manager.client(), keys.secret.to_string(), settings.takeover_after),
        keys,
        manager,
    }
}

//! Each controller's main job, as its user sees it.

mod ac_finalizer;
mod cert_rotation;
mod kms_hsm;
mod pcr_store;
mod workload;

use anyhow::Result;
use async_trait::async_trait;
use serde_json::{Value, json};

pub use self::workload::{OPENSSL, restricted};
use crate::{chart::Installed, release::Release, venue::Venue};

/// The namespace of the releases.
pub const CONTROLLERS: &str = "handover-suite";

/// A job goes through `prepare`, `begin`, any number of `hand_over`s, `wind_down` and `outlives`, and may then start
/// again.
#[async_trait(?Send)]
pub trait Job {
    /// The controller's name.
    fn name(&self) -> &'static str;

    /// Where its chart is installed.
    fn namespace(&self) -> &'static str {
        CONTROLLERS
    }

    /// The chart's values.
    fn values(&self) -> Value {
        json!({})
    }

    /// What comes before the chart. `site` is a new namespace for the job's objects.
    async fn prepare(&mut self, site: &str, release: &Release) -> Result<()>;

    /// Gives the controller something to look after, and waits until it does.
    async fn begin(&mut self) -> Result<()>;

    /// Goes from the old to the new, and checks that this happened exactly once. With a `victim`, its leader is
    /// killed while the work is seen to be unfinished.
    async fn hand_over(&mut self, victim: Option<&Installed<'_>>) -> Result<()>;

    /// All that an upgrade must leave as it is.
    async fn state(&self) -> Result<Value>;

    /// Upgrades what the chart does not install.
    async fn upgrade_the_rest(&mut self, _to: &Release) -> Result<()> {
        Ok(())
    }

    /// The steps of docs/install.md that come before `helm uninstall`.
    async fn wind_down(&mut self) -> Result<()> {
        Ok(())
    }

    /// Checks what docs/install.md promises after `helm uninstall`.
    async fn outlives(&self) -> Result<()>;
}

/// The four jobs. kms-hsm's is first, as it restarts the apiserver.
pub async fn all(venue: &Venue) -> Result<Vec<Box<dyn Job + '_>>> {
    Ok(vec![
        kms_hsm::job(venue).await?,
        Box::new(cert_rotation::Certificates::new(venue)?),
        Box::new(ac_finalizer::Credentials::new(venue).await?),
        Box::new(pcr_store::Measurements::new(venue).await?),
    ])
}

/// Where a job is at work, and with which binary for its commands.
#[derive(Default)]
struct Site {
    namespace: String,
    binary: std::path::PathBuf,
    /// How many handovers there have been here.
    round: u32,
}

impl Site {
    fn new(namespace: &str, release: &Release, name: &str) -> Self {
        Self { namespace: namespace.to_owned(), binary: release.component(name).binary.clone(), round: 0 }
    }

    /// Runs one of the controller's commands for people, and parses what it prints with `-o json`.
    async fn ask(&self, venue: &Venue, args: &[&str]) -> Result<Value> {
        Ok(serde_json::from_str(&venue.run(&self.binary, &[args, &["-o", "json"]].concat(), "").await?)?)
    }
}

fn object(api_version: &str, kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

fn secret(name: &str, data: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data})
}

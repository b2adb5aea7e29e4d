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
use crate::{chart::Installed, fixture::Fixture, release::Release};

/// The namespace of the releases.
pub const CONTROLLERS: &str = "handover-suite";

/// One controller's test on the node. It goes through `prepare`, `begin`, any number of `hand_over`s,
/// `before_uninstall` and `check_after_uninstall`, and may then start again.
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

    /// Sets up what must exist before the chart is installed. `namespace` is a new one for the job's objects.
    async fn prepare(&mut self, namespace: &str, release: &Release) -> Result<()>;

    /// Creates objects for the controller to manage, and waits until it has reconciled them.
    async fn begin(&mut self) -> Result<()>;

    /// Goes from the old to the new, and checks that this happened exactly once. With `disrupted`, that release's
    /// leader is killed while the work is seen to be unfinished.
    async fn hand_over(&mut self, disrupted: Option<&Installed<'_>>) -> Result<()>;

    /// All that an upgrade must leave as it is.
    async fn state(&self) -> Result<Value>;

    /// Upgrades what the chart does not install.
    async fn upgrade_the_rest(&mut self, _to: &Release) -> Result<()> {
        Ok(())
    }

    /// The steps of the controller's guide that come before `helm uninstall`.
    async fn before_uninstall(&mut self) -> Result<()> {
        Ok(())
    }

    /// Checks what the controller's guide promises after `helm uninstall`.
    async fn check_after_uninstall(&self) -> Result<()>;
}

/// The four jobs. kms-hsm's is first, as it restarts the apiserver.
pub async fn all(fixture: &Fixture) -> Result<Vec<Box<dyn Job + '_>>> {
    Ok(vec![
        kms_hsm::job(fixture).await?,
        Box::new(cert_rotation::Certificates::new(fixture)?),
        Box::new(ac_finalizer::Credentials::new(fixture).await?),
        Box::new(pcr_store::Measurements::new(fixture).await?),
    ])
}

/// The namespace that a job uses now, and the binary for its commands.
#[derive(Default)]
struct Scope {
    namespace: String,
    binary: std::path::PathBuf,
    /// How many handovers there have been here.
    round: u32,
}

impl Scope {
    fn new(namespace: &str, release: &Release, name: &str) -> Self {
        Self { namespace: namespace.to_owned(), binary: release.component(name).binary.clone(), round: 0 }
    }

    /// Runs one of the controller's CLI commands, and parses what it prints with `-o json`.
    async fn cli_json(&self, fixture: &Fixture, args: &[&str]) -> Result<Value> {
        Ok(serde_json::from_str(&fixture.run(&self.binary, &[args, &["-o", "json"]].concat(), "").await?)?)
    }
}

fn object(api_version: &str, kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

fn secret(name: &str, data: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data})
}

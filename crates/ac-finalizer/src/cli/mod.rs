//! The command line.

mod holds;
mod release;
mod run;
mod scope;

use clap::{Parser, Subcommand};
use handover_runtime::output;

use crate::{NAME, api};

/// Keeps an OpenStack application credential valid while something still uses it.
#[derive(Debug, Parser)]
#[command(name = NAME, version)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Run the controller.
    Run(run::Args),
    /// List each hold, its state (InUse, Blocked or Releasable) and the reason. It reads all namespaces by default, and
    /// needs no running controller.
    Holds(holds::Args),
    /// Remove ac-finalizer's finalizers without checking whether the Secrets are in use. It works in the kubeconfig
    /// context's namespace by default or, in a pod, in the pod's own.
    Release(release::Args),
    /// Print the CustomResourceDefinitions as YAML.
    Crds,
}

impl Cli {
    /// Carries the command out.
    pub async fn execute(self) -> anyhow::Result<()> {
        match self.command {
            Command::Run(args) => run::execute(args).await,
            Command::Holds(args) => holds::execute(args).await,
            Command::Release(args) => release::execute(args).await,
            Command::Crds => api::crds()
                .iter()
                .try_for_each(|crd| Ok(output::print(&format!("---\n{}", serde_saphyr::to_string(crd)?))?)),
        }
    }
}

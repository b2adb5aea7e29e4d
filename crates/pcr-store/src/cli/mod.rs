//! The command line.

pub mod import;
mod machine;
mod platform;
mod predict;
mod run;

use anyhow::Result;
use clap::{Parser, Subcommand, ValueEnum};
use handover_runtime::{
    output,
    process::{self, Component, RunArgs},
};

use crate::{api, trustee};

pub use self::machine::read_efivars;

/// Predicts the TPM PCR values of bootable images, and has Trustee enforce them.
#[derive(Debug, Parser)]
#[command(name = crate::NAME, version)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Run the controller.
    Run {
        #[command(flatten)]
        settings: run::Settings,
        #[command(flatten)]
        process: RunArgs,
    },
    /// Print the PCR values that a machine has after it boots an image.
    Predict(predict::PredictArgs),
    /// Compare a prediction with a machine's event log. If they differ, name the first different event and exit with 1.
    Explain(predict::ExplainArgs),
    /// Print a BootPlatform, from this machine or from files.
    Platform(platform::PlatformArgs),
    /// Import the images, values and keys of the trusted-execution-clusters operator, and print a Trustee resource.
    Import(import::ImportArgs),
    /// List the nodes that would lose or gain access if you went back to the trusted-execution-clusters operator, and
    /// fail if there are any. It changes nothing.
    CheckRevert(import::Args),
    /// Print a policy, for a Trustee whose policies you install yourself.
    Policy {
        /// The policy to print: attestation or resource.
        #[arg(value_enum, ignore_case = true, default_value = "attestation")]
        which: Policy,
    },
    /// Print the CustomResourceDefinitions.
    Crds,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Policy {
    Attestation,
    Resource,
}

impl Cli {
    /// Carries out the command.
    pub async fn run(self) -> Result<()> {
        match self.command {
            Command::Run { settings, process } => {
                let component = Component { name: crate::NAME, version: crate::VERSION };
                process::run(component, &process, async |manager| run::run(manager, settings).await).await
            }
            Command::Predict(args) => predict::predict(&args).await,
            Command::Explain(args) => predict::explain(&args).await,
            Command::Platform(args) => platform::print(&args),
            Command::Import(args) => import::import(args).await,
            Command::CheckRevert(args) => import::check_revert(args).await,
            Command::Policy { which: Policy::Attestation } => Ok(output::print(&trustee::policy::attestation())?),
            Command::Policy { which: Policy::Resource } => {
                Ok(output::print(&trustee::policy::ResourcePolicy::printed().text)?)
            }
            Command::Crds => api::crds()
                .iter()
                .try_for_each(|crd| Ok(output::print(&format!("---\n{}", serde_saphyr::to_string(crd)?))?)),
        }
    }
}

//! The command line.

mod machine;
mod platform;
mod predict;

use anyhow::{Result, ensure};
use clap::{Parser, Subcommand, ValueEnum};
use handover_common::{
    output::{self, OutputArgs},
    process::{self, ClusterArgs, Component, RunArgs},
};
use serde_json::json;

pub use self::machine::read_efivars;
use crate::{
    api, controller,
    import::{Action, Import, Row},
    trustee,
};

/// Predicts the PCR values of bootable images, and keeps Trustee in step.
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
        settings: controller::Settings,
        #[command(flatten)]
        process: RunArgs,
    },
    /// Print the PCR values that booting an image leads to.
    Predict(predict::PredictArgs),
    /// Compare a prediction with a machine's event log, and name the first event that differs.
    Explain(predict::ExplainArgs),
    /// Print a BootPlatform, from this machine or from files.
    Platform(platform::PlatformArgs),
    /// Bring in the images, values and keys of the trusted-execution-clusters operator.
    Import(ImportArgs),
    /// Print a policy, for a Trustee whose policies you install yourself.
    Policy {
        /// Which one.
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

#[derive(Debug, clap::Args)]
struct ImportArgs {
    /// The operator's namespace [default: the kubeconfig's].
    #[arg(short, long, value_name = "NAMESPACE")]
    namespace: Option<String>,
    /// Say what would be done, and write nothing.
    #[arg(long)]
    dry_run: bool,
    /// Import nothing, and delete the old ConfigMaps and Jobs, provided that all was imported and is Ready.
    #[arg(long)]
    delete_old: bool,
    #[command(flatten)]
    cluster: ClusterArgs,
    #[command(flatten)]
    output: OutputArgs,
}

impl Cli {
    /// Carries out the command.
    pub async fn run(self) -> Result<()> {
        match self.command {
            Command::Run { settings, process } => {
                let component = Component { name: crate::NAME, version: crate::VERSION };
                process::run(component, &process, async |shell| controller::run(shell, settings).await).await
            }
            Command::Predict(args) => predict::predict(&args).await,
            Command::Explain(args) => predict::explain(&args).await,
            Command::Platform(args) => platform::print(&args),
            Command::Import(args) => import(args).await,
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

async fn import(args: ImportArgs) -> Result<()> {
    let client = process::connect(&args.cluster).await?;
    let namespace = args.namespace.unwrap_or_else(|| client.default_namespace().to_owned());
    let mut import = Import::new(client, namespace, args.dry_run);
    let result = if args.delete_old { import.delete_old().await } else { import.run().await };
    // What was done before a failure is shown too.
    let cells = |row: &Row| [row.kind.to_owned(), row.name.clone(), format!("{:?}", row.action), row.detail.clone()];
    let action = if args.dry_run { "WOULD" } else { "ACTION" };
    let document = json!({"dryRun": args.dry_run, "objects": import.rows});
    args.output.print(&document, ["KIND", "NAME", action, "DETAIL"], import.rows.iter().map(cells))?;
    result?;
    let failed = import.rows.iter().filter(|row| row.action == Action::Fail).count();
    ensure!(failed == 0, "{failed} of the objects cannot be imported: mend them and run this again");
    Ok(())
}

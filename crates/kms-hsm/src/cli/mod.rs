//! The command line.

mod agent;
mod audit;
mod check;
mod config;
mod keyring;
mod plugin;
mod revert;
mod run;
mod source;
mod subject;

use std::ffi::OsString;

use clap::Parser;
use handover_runtime::output::print;

use crate::api;

/// Encrypts etcd with Azure Key Vault or Managed HSM, and rotates the key without restarting an apiserver.
#[derive(Debug, Parser)]
#[command(name = "kms-hsm", version, propagate_version = true)]
pub enum Command {
    /// Serve KMS to the apiserver on this node. Takes the flags of Azure/kubernetes-kms.
    Plugin(Box<plugin::PluginArgs>),
    /// Keep this node's keyring file current, and report the state of its plugin.
    Agent(agent::AgentArgs),
    /// Run the controller, which drives rotations.
    Run(run::ControllerArgs),
    /// Test a key with this machine's credential, and say what is wrong.
    Check(check::CheckArgs),
    /// Print the files that set up a cluster to use a key.
    Config(config::ConfigArgs),
    /// Print the cluster's keyring, or with -o table the state of each key.
    Keyring(keyring::KeyringArgs),
    /// Count the values in etcd or in a backup, by key. It only reads, and decrypts nothing.
    Audit(audit::AuditArgs),
    /// Check that Azure's plugin, OpenShift's or HyperShift could read all stored data, and print its settings.
    CheckRevert(revert::RevertArgs),
    /// Print the CustomResourceDefinitions.
    Crds,
}

impl Command {
    /// Parses this process's arguments, or exits.
    pub fn from_env() -> Self {
        Self::parse_from(plugin::from_go_syntax(std::env::args_os().collect()))
    }

    /// Runs the command.
    pub async fn run(self) -> anyhow::Result<()> {
        // Boxed, so that the plugin does not carry the state of the largest command.
        match self {
            Self::Plugin(args) => Box::pin(plugin::run(&args)).await,
            Self::Agent(args) => Box::pin(agent::run(&args)).await,
            Self::Run(args) => Box::pin(run::run(&args)).await,
            Self::Check(args) => Box::pin(check::run(&args, parse_plugin)).await,
            Self::Config(args) => config::run(&args),
            Self::Keyring(args) => Box::pin(keyring::run(&args)).await,
            Self::Audit(args) => Box::pin(audit::run(&args)).await,
            Self::CheckRevert(args) => Box::pin(revert::run(&args, parse_plugin)).await,
            Self::Crds => {
                let documents: Result<Vec<_>, _> = api::crds().iter().map(serde_saphyr::to_string).collect();
                Ok(print(&documents?.join("---\n"))?)
            }
        }
    }
}

fn parse_plugin(words: Vec<OsString>) -> Result<Option<Box<plugin::PluginArgs>>, clap::Error> {
    Ok(if let Command::Plugin(args) = Command::try_parse_from(words)? { Some(args) } else { None })
}

//! `kms-hsm agent`.

use std::path::PathBuf;

use handover_runtime::process::{self, Component, RunArgs};

use crate::{
    agent::{self, Node},
    proto,
};

/// The flags of `agent`.
#[derive(Debug, Clone, clap::Args)]
#[command(mut_arg("namespaces", |arg| arg.hide(true)))]
pub struct AgentArgs {
    /// The keyring file that the plugin reads.
    #[arg(long, value_name = "FILE")]
    keyring: PathBuf,
    /// The plugin's socket.
    #[arg(long, value_name = "unix://PATH", value_parser = proto::socket_path)]
    plugin_addr: PathBuf,
    /// The EncryptionConfiguration that this node's apiserver runs with. No key is retired without it. Only the names
    /// of its resources and providers, its hash and the time of its last change are reported.
    #[arg(long, value_name = "FILE")]
    encryption_config: Option<PathBuf>,
    /// The name of this agent's report, usually the apiserver's host name. It need not be a Node's name.
    #[arg(long, env = "NODE_NAME", value_name = "NAME", value_parser = node_name)]
    node_name: String,
    #[command(flatten)]
    process: RunArgs,
}

fn node_name(text: &str) -> Result<String, &'static str> {
    let name = text.trim().to_ascii_lowercase();
    let is_label = |label: &str| {
        let inner = label.trim_matches('-');
        !label.is_empty() && inner == label && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    (name.len() <= 253 && name.split('.').all(is_label)).then_some(name).ok_or("use letters, digits, dashes and dots")
}

pub(super) async fn run(args: &AgentArgs) -> anyhow::Result<()> {
    let AgentArgs { keyring, plugin_addr, encryption_config, node_name, mut process } = args.clone();
    // Agents elect only among those of one node.
    process.lease_name.get_or_insert_with(|| format!("kms-hsm-agent-{node_name}"));
    let node =
        Node { name: node_name, keyring, socket: plugin_addr, encryption_config, has_lease: process.leader_elect };
    let component = Component { name: "kms-hsm-agent", version: crate::VERSION };
    process::run(component, &process, async |manager| Ok(agent::run(&manager, node).await?)).await
}

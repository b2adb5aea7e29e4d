//! `kms-hsm run`: the controller.

use std::time::Duration;

use handover_common::duration;
use handover_runtime::process::{self, Component, RunArgs};

use crate::rotation::{self, Settings};

const COMPONENT: Component = Component { name: "kms-hsm", version: crate::VERSION };

/// The flags of `run`.
#[derive(Debug, Clone, clap::Args)]
#[command(mut_arg("namespaces", |arg| arg.hide(true)))]
pub struct ControllerArgs {
    /// How long to wait for writes with the old key to finish. Keep it above the apiservers' --request-timeout.
    #[arg(long, env = "HANDOVER_WRITE_DRAIN", default_value = "65s", value_name = "DURATION", value_parser = duration::parse)]
    write_drain: Duration,
    /// Where to keep the canary Secret or ConfigMap [default: the pod's own namespace, or the kubeconfig's].
    #[arg(long, env = "HANDOVER_CANARY_NAMESPACE", value_name = "NAMESPACE")]
    canary_namespace: Option<String>,
    #[command(flatten)]
    process: RunArgs,
}

pub(super) async fn run(args: &ControllerArgs) -> anyhow::Result<()> {
    let process = &args.process;
    anyhow::ensure!(
        process.namespaces().is_empty(),
        "--namespaces is not supported: a key is unused only if no object in any namespace needs it"
    );
    process::run(COMPONENT, process, async |manager| {
        let or_own =
            |named: &Option<String>| named.as_deref().unwrap_or(manager.client().default_namespace()).to_owned();
        let lease_name = process.lease_name.as_deref().unwrap_or(COMPONENT.name);
        let settings = Settings {
            write_drain: args.write_drain,
            canary_namespace: or_own(&args.canary_namespace),
            cluster: process.cluster.clone(),
            own_lease: process.leader_elect.then(|| format!("{}/{lease_name}", or_own(&process.lease_namespace))),
        };
        Ok(rotation::run(&manager, settings).await?)
    })
    .await
}

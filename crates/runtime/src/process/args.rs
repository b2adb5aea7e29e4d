//! The flags that every controller takes.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use clap::builder::BoolishValueParser;

use super::logs::LogArgs;

/// Which cluster to talk to.
#[derive(Debug, Clone, Default, clap::Args)]
pub struct ClusterArgs {
    /// A kubeconfig file [default: KUBECONFIG, ~/.kube/config, then the pod's own identity].
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// A context of the kubeconfig [default: its current one].
    #[arg(long, env = "HANDOVER_CONTEXT", value_name = "NAME")]
    pub context: Option<String>,
}

/// The flags of `run`.
#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "Process")]
pub struct RunArgs {
    /// Which cluster to talk to.
    #[command(flatten)]
    pub cluster: ClusterArgs,
    /// Work in these namespaces only, so that Roles suffice [default: all].
    #[arg(long, env = "HANDOVER_NAMESPACES", value_delimiter = ',', value_name = "A,B", value_parser = namespace)]
    namespaces: Vec<String>,
    /// Where to serve /metrics, /healthz and /readyz.
    #[arg(long, env = "HANDOVER_ADMIN_ADDR", default_value = "[::]:8080", value_name = "IP:PORT")]
    pub admin_addr: SocketAddr,
    /// Work only while holding a Lease, so that several replicas can run.
    #[arg(long, env = "HANDOVER_LEADER_ELECT", value_parser = BoolishValueParser::new())]
    pub leader_elect: bool,
    /// The name of the leader's Lease [default: the program's name].
    #[arg(long, env = "HANDOVER_LEASE_NAME", value_name = "NAME")]
    pub lease_name: Option<String>,
    /// The namespace of the leader's Lease [default: the pod's own, or the kubeconfig's].
    #[arg(long, env = "HANDOVER_LEASE_NAMESPACE", value_name = "NAMESPACE")]
    pub lease_namespace: Option<String>,
    /// How long other replicas wait for a leader that has stopped renewing its Lease.
    #[arg(long, env = "HANDOVER_LEASE_DURATION", default_value = "15s", value_name = "DURATION", value_parser = lease)]
    pub lease_duration: Duration,
    /// How to log.
    #[command(flatten)]
    pub logs: LogArgs,
}

impl RunArgs {
    /// The listed namespaces, each once. Empty means all.
    pub fn namespaces(&self) -> Vec<String> {
        let mut names: Vec<String> = self.namespaces.iter().filter(|name| !name.is_empty()).cloned().collect();
        names.sort();
        names.dedup();
        names
    }
}

fn namespace(text: &str) -> Result<String, String> {
    let name = text.trim().to_ascii_lowercase();
    if name.len() <= 63 && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
        Ok(name)
    } else {
        Err("a namespace's name has up to 63 letters, digits and dashes; separate several by commas".to_owned())
    }
}

fn lease(text: &str) -> Result<Duration, String> {
    let duration = handover_common::duration::parse(text).map_err(|error| error.to_string())?;
    if (3..=3600).contains(&duration.as_secs()) && duration.subsec_nanos() == 0 {
        Ok(duration)
    } else {
        Err("a Lease lasts a whole number of seconds, from 3s to 1h".to_owned())
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Cli {
        #[command(flatten)]
        run: RunArgs,
    }

    #[test]
    fn namespaces_are_trimmed_and_counted_once() {
        let cli = Cli::try_parse_from(["x", "--namespaces", "b, A,,b"]).unwrap();
        assert_eq!(cli.run.namespaces(), ["a", "b"]);
    }

    #[test]
    fn bad_values_are_refused() {
        for flag in ["--namespaces=a b", "--lease-duration=1s", "--lease-duration=4.5s", "--admin-addr=8080"] {
            assert!(Cli::try_parse_from(["x", flag]).is_err(), "{flag}");
        }
    }
}

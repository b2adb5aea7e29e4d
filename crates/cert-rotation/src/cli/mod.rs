//! The command line.

mod check;
mod manifest;
mod run;
mod status;

use crate::NAME;

/// Rolls workloads when their certificates change, and shows which pods still have an old one.
#[derive(Debug, clap::Parser)]
#[command(name = NAME, version, args_override_self = true)]
pub struct Command {
    #[command(subcommand)]
    subcommand: Subcommand,
}

#[derive(Debug, clap::Subcommand)]
enum Subcommand {
    /// Run the controller.
    ///
    /// Each flag can also be set in the environment: `--settle-max` is `HANDOVER_SETTLE_MAX`.
    Run(Box<run::Args>),
    /// List the workloads that have opted in, and whether their pods have the current certificates.
    ///
    /// It also works while the controller is down. You need permission to list workloads and pods, and to read the
    /// followed sources. If you may not list one kind, it shows the others and then fails.
    Status(status::Args),
    /// Check a certificate and its key as the controller would.
    ///
    /// It fails if they would be rejected, or if it finds no certificate material.
    Check(check::Args),
}

impl Command {
    /// Does what the command line says.
    pub async fn run(self) -> anyhow::Result<()> {
        match self.subcommand {
            Subcommand::Run(args) => run::run(*args).await,
            Subcommand::Status(args) => status::run(args).await,
            Subcommand::Check(args) => check::run(args).await,
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::{CommandFactory, Parser};

    use super::*;

    #[test]
    fn every_flag_of_run_has_an_environment_form() {
        Command::command().debug_assert();
        let command = Command::command();
        let run = command.find_subcommand("run").unwrap();
        let without: Vec<_> =
            run.get_arguments().filter(|arg| arg.get_env().is_none()).map(|arg| arg.get_id()).collect();
        // Its form is KUBECONFIG, which may list several files.
        assert_eq!(without, ["kubeconfig"]);
    }

    #[test]
    fn flags_that_cannot_work_are_refused_at_the_start() {
        for flag in [
            "--hash-annotation=a b",
            "--hash-annotation=a/b/c",
            "--settle=2",
            "--rollout-timeout=0",
            "--takeover-after=0",
            "--key-secret=a_b",
            "--auto-reload-all",
        ] {
            assert!(Command::try_parse_from(["x", "run", flag]).is_err(), "{flag}");
        }
    }
}

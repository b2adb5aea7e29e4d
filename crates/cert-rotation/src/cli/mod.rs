//! The command line.

mod check;
mod manifest;
mod status;

use std::time::Duration;

use handover_common::duration;
use handover_runtime::process::{self, Component};

use crate::{NAME, controller};

/// Rolls workloads when their certificates change, and shows that the rotation landed.
#[derive(Debug, clap::Parser)]
#[command(name = NAME, version, args_override_self = true)]
pub struct Command {
    #[command(subcommand)]
    action: Action,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Run the controller.
    Run(Box<controller::Args>),
    /// List the followed workloads, and whether their pods have the present certificates.
    Status(status::Args),
    /// Judge a Secret as the controller would. Fails if it would be rejected.
    Check(check::Args),
}

impl Command {
    /// Does what the command line says.
    pub async fn run(self) -> anyhow::Result<()> {
        match self.action {
            Action::Run(args) => {
                let component = Component { name: NAME, version: env!("CARGO_PKG_VERSION") };
                process::run(component, &args.process.clone(), async |manager| controller::run(manager, *args).await)
                    .await
            }
            Action::Status(args) => status::run(args).await,
            Action::Check(args) => check::run(args).await,
        }
    }
}

/// A label selector. Reloader's old forms `key:value` and `key:*` are taken too.
pub(crate) fn selector(text: &str) -> Result<String, std::convert::Infallible> {
    let terms: Vec<String> = text.split(',').map(|term| term.trim().trim_end_matches(":*").replace(':', "=")).collect();
    Ok(terms.join(","))
}

/// A time that something gets to make progress in.
pub(crate) fn seconds_or_more(text: &str) -> Result<Duration, String> {
    let time = duration::parse(text).map_err(|error| error.to_string())?;
    (time.as_secs() > 0).then_some(time).ok_or_else(|| "it must be 1s or more, or nothing is ever in time".to_owned())
}

/// A name that the apiserver takes for a Secret.
pub(crate) fn object_name(text: &str) -> Result<String, &'static str> {
    let name = text.trim().to_ascii_lowercase();
    crate::optin::is_name(&name).then_some(name).ok_or("a Secret's name is made of letters, digits, dashes and dots")
}

/// A key that the apiserver takes for an annotation. It would otherwise refuse us only at the first rotation.
pub(crate) fn annotation_key(text: &str) -> Result<String, &'static str> {
    let is_made_of = |part: &str, limit: usize, marks: &str| {
        part.len() <= limit
            && [part.chars().next(), part.chars().last()]
                .iter()
                .all(|end| end.is_some_and(|c| c.is_ascii_alphanumeric()))
            && part.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
    };
    let text = text.trim();
    let is_key = match text.split_once('/') {
        Some((domain, name)) => is_made_of(domain, 253, "-.") && is_made_of(name, 63, "-._"),
        None => is_made_of(text, 63, "-._"),
    };
    is_key.then(|| text.to_owned()).ok_or("write an annotation key, such as example.com/cert-hash")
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
    fn reloaders_old_selectors_are_translated() {
        assert_eq!(selector("team:a, tier:*,zone in (x,y)").unwrap(), "team=a,tier,zone in (x,y)");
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

//! `cargo xtask`: it only dispatches. Each controller's demo and benchmark live in `e2e/scenarios/NAME`.

mod cargo;
mod controller;
mod demo;
mod test;

use std::process::{Command, ExitCode};

use anyhow::Result;
use clap::Parser;

use self::controller::Controller;

/// The project's tasks.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Show the controllers at work on a real control plane. Needs no root, Docker or cluster.
    Demo {
        /// Run only this controller's demo.
        name: Option<Controller>,
        /// Leave everything running, until Ctrl-C.
        #[arg(long)]
        keep: bool,
    },
    /// Run the unit and scenario tests.
    Test {
        #[command(flatten)]
        selection: test::Selection,
        /// In their place, inject every fault at every write, which takes hours. `--faults --help` lists its flags.
        #[arg(long, num_args = 0.., allow_hyphen_values = true, value_name = "FLAGS")]
        faults: Option<Vec<String>>,
        /// In their place, keep all four under steady change, and then at rest. `--soak --help` lists its flags.
        #[arg(long, num_args = 0.., allow_hyphen_values = true, value_name = "FLAGS")]
        soak: Option<Vec<String>>,
        /// In their place, install the images and charts on a real node. Needs root; `--node --help` lists its flags.
        #[arg(long, num_args = 0.., allow_hyphen_values = true, value_name = "FLAGS")]
        node: Option<Vec<String>>,
        /// In their place, install this commit on a real node and upgrade from it. The flags of `--node` may follow.
        #[arg(long, num_args = 1.., allow_hyphen_values = true, value_name = "REV")]
        upgrade_from: Option<Vec<String>>,
    },
    /// Build the container images, with no daemon and no base image.
    #[command(disable_help_flag = true)]
    Image {
        /// See `cargo xtask image --help`.
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<String>,
    },
    /// Start a real node, and run a command beside it. Needs root.
    #[command(disable_help_flag = true)]
    Node {
        /// See `cargo xtask node --help`.
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<String>,
    },
    /// Measure optimised builds.
    Bench {
        /// Measure this controller alone.
        name: Option<Controller>,
        /// Flags for its benchmark; `cargo xtask bench NAME -- --help` lists them.
        #[arg(trailing_var_arg = true, allow_hyphen_values = true, requires = "name")]
        args: Vec<String>,
    },
    /// Write the generated files.
    #[command(disable_help_flag = true)]
    Gen {
        /// See `cargo xtask gen --help`.
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<String>,
    },
    /// Write pcr-store's OLM bundle for your own images.
    #[command(disable_help_flag = true)]
    Bundle {
        /// See `cargo xtask bundle --help`.
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<String>,
    },
    /// Check the workflows, and the dependencies' licences, bans and sources.
    Lint,
    /// Record a boot under QEMU, to check pcr-store's predictions against.
    #[command(disable_help_flag = true)]
    RecordBoot {
        /// See `cargo xtask record-boot --help`.
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<String>,
    },
}

/// Runs the program that holds the images and the real node.
fn on_node(task: &[&str], args: Vec<String>) -> Result<()> {
    cargo::finish(Command::new(cargo::build("node-scenarios")?).args(task).args(args))
}

/// Runs the program that holds the generators and the linters.
fn packaging(task: &str, args: &[String]) -> Result<()> {
    cargo::finish(Command::new(cargo::build("handover-packaging")?).arg(task).args(args))
}

fn run(task: Task) -> Result<()> {
    match task {
        Task::Demo { name, keep } => demo::run(&Controller::one_or_all(name), keep),
        Task::Test { faults: Some(flags), .. } => {
            cargo::finish(Command::new(cargo::build("handover-faults")?).args(flags))
        }
        Task::Test { soak: Some(flags), .. } => cargo::finish(Command::new(cargo::build("handover-soak")?).args(flags)),
        Task::Test { node: Some(flags), .. } => on_node(&["test"], flags),
        Task::Test { upgrade_from: Some(flags), .. } => on_node(&["test", "--upgrade-from"], flags),
        Task::Image { args } => on_node(&["image"], args),
        Task::Node { args } => on_node(&["node"], args),
        Task::Test { selection, .. } => selection.run(),
        Task::Bench { name, args } => (Controller::one_or_all(name).into_iter())
            .try_for_each(|name| cargo::finish(cargo::optimised_scenarios(name).arg("bench").args(&args))),
        Task::Gen { args } => packaging("gen", &args),
        Task::Bundle { args } => packaging("bundle", &args),
        Task::Lint => packaging("lint", &[]),
        Task::RecordBoot { args } => {
            cargo::finish(cargo::scenarios(Controller::PcrStore)?.arg("record-boot").args(args))
        }
    }
}

fn main() -> ExitCode {
    let Err(error) = run(Task::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

//! `cargo xtask`: it only dispatches. Each controller's demo and benchmark live in `e2e/scenarios/NAME`.

mod cargo;
mod demo;
mod generate;
mod schema;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, ValueEnum};

/// The project's tasks.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Show the controllers at work on a real control plane. Needs no root, Docker or cluster.
    Demo {
        /// Play this controller's act alone.
        name: Option<Controller>,
        /// Leave everything running, until Ctrl-C.
        #[arg(long)]
        keep: bool,
    },
    /// Run the unit and scenario tests.
    Test {
        /// Run only the tests whose names contain this.
        filter: Option<String>,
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
    Gen {
        /// Write nothing, and fail if one is stale.
        #[arg(long)]
        check: bool,
    },
    /// Record a boot under QEMU, to check pcr-store's predictions against.
    #[command(disable_help_flag = true)]
    RecordBoot {
        /// See `cargo xtask record-boot --help`.
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<String>,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Controller {
    CertRotation,
    AcFinalizer,
    KmsHsm,
    PcrStore,
}

impl Controller {
    fn name(self) -> &'static str {
        match self {
            Self::CertRotation => "cert-rotation",
            Self::AcFinalizer => "ac-finalizer",
            Self::KmsHsm => "kms-hsm",
            Self::PcrStore => "pcr-store",
        }
    }

    fn one_or_all(name: Option<Self>) -> Vec<Self> {
        name.map_or_else(|| Self::value_variants().to_vec(), |name| vec![name])
    }
}

fn run(task: Task) -> Result<()> {
    match task {
        Task::Demo { name, keep } => demo::play(&Controller::one_or_all(name), keep),
        Task::Test { filter } => {
            cargo::finish(cargo::command().args(["test", "--workspace", "--no-fail-fast"]).args(filter))
        }
        Task::Bench { name, args } => (Controller::one_or_all(name).into_iter())
            .try_for_each(|name| cargo::finish(cargo::optimised_scenarios(name).arg("bench").args(&args))),
        Task::Gen { check } => generate::all(check),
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

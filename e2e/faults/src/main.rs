//! Runs each controller's main scenarios through a fault proxy, and checks the results.
//!
//! `plan` picks the faults, `campaign` schedules the runs, `pool` gives each a cluster, and `proxy` injects the fault.
//! `run` has the oracle, which checks the safety rule after every write, and compares the end state with that of an
//! undisturbed run.

mod barrier;
mod campaign;
mod fault;
mod normal;
mod plan;
mod pool;
mod proxy;
mod recreate;
mod results;
mod run;

use std::{fmt, num::NonZeroU8, process::ExitCode, time::Duration};

use anyhow::Result;
use clap::{Parser, ValueEnum};
use handover_common::duration;
use handover_lab::{FaultScenario, harness};

/// Inject every fault at every write and kind of read, or a part of that.
#[derive(Parser)]
#[command(bin_name = "cargo xtask test --faults")]
struct Args {
    /// Only these controllers.
    controllers: Vec<Controller>,
    #[command(flatten)]
    selection: plan::Selection,
    /// Only a few faults of each scenario, as `cargo xtask test` does with the seed 0.
    #[arg(long, conflicts_with_all = ["fault", "writes", "read", "shard"])]
    sample: bool,
    /// Begin no run after this long, and count the rest as not run.
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    stop_after: Option<Duration>,
    /// How many runs share a cluster at a time.
    #[arg(long, default_value = "8", value_name = "N")]
    jobs: NonZeroU8,
    /// How many clusters there may be for runs that need one to themselves, as kms-hsm's do.
    #[arg(long, default_value = "1", value_name = "N")]
    clusters: NonZeroU8,
    /// Print the writes, the reads and the end state of each undisturbed run.
    #[arg(long)]
    verbose: bool,
}

impl Args {
    fn controllers(&self) -> Vec<Controller> {
        let is_wanted = |controller: &Controller| self.controllers.is_empty() || self.controllers.contains(controller);
        Controller::value_variants().iter().copied().filter(is_wanted).collect()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
enum Controller {
    CertRotation,
    AcFinalizer,
    KmsHsm,
    PcrStore,
}

impl Controller {
    fn cases(self) -> Result<Vec<FaultScenario>> {
        Ok(match self {
            Self::CertRotation => cert_rotation_scenarios::subjects(),
            Self::AcFinalizer => ac_finalizer_scenarios::subjects()?,
            Self::KmsHsm => kms_hsm_scenarios::subjects(),
            Self::PcrStore => pcr_store_scenarios::subjects(),
        })
    }
}

impl fmt::Display for Controller {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| out.pad(value.get_name()))
    }
}

fn main() -> ExitCode {
    harness::main(campaign::run(&Args::parse()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_controller_comes_through_a_sample_of_faults() {
        assert_eq!(harness::main(campaign::run(&Args::parse_from(["faults", "--sample"]))), ExitCode::SUCCESS);
    }
}

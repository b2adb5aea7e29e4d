//! Runs kms-hsm's scenarios as tests.

use kms_hsm_scenarios::{all, netns, with_peer};

fn main() -> std::process::ExitCode {
    netns::relay().unwrap_or_else(|| handover_lab::harness::test([all(), with_peer()].concat()))
}

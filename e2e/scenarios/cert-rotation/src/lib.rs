//! Scenarios, demo act and benchmark of cert-rotation.

pub mod bench;
mod cases;
pub mod churn;
pub mod demo;
mod faults;
mod fixture;
mod upgrade;

use handover_lab::Scenario;

pub use self::faults::subjects;

/// Every scenario, the slow ones first.
pub fn all() -> Vec<Scenario> {
    use cases::*;
    let groups = [
        process::all,
        upgrade::all,
        chains::all,
        releases::all,
        manual::all,
        throttling::all,
        clocks::all,
        tenants::all,
        admission::all,
        storms::all,
        neighbours::all,
        following::all,
        probes::all,
        switching::all,
        material::all,
        limits::all,
        basics::all,
    ];
    groups.into_iter().flat_map(|group| group()).collect()
}

//! Scenarios, demo act and benchmark of cert-rotation.

pub mod bench;
mod cases;
pub mod demo;
mod scene;

use handover_lab::Scenario;

/// Every scenario, the slow ones first.
pub fn all() -> Vec<Scenario> {
    use cases::*;
    let groups = [
        process::all,
        storms::all,
        neighbours::all,
        following::all,
        wire::all,
        switching::all,
        material::all,
        basics::all,
    ];
    groups.into_iter().flat_map(|group| group()).chain([demo::act()]).collect()
}

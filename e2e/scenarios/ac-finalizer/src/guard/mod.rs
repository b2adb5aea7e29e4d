//! The guard's scenarios.

mod crowds;
mod edits;
mod exits;
pub mod profiles;
mod rotation;
pub mod rule;
mod unseen;
mod upgrade;
mod waiting;
mod workloads;

use handover_lab::Scenario;

pub fn scenarios() -> Vec<Scenario> {
    [
        waiting::scenarios(),
        upgrade::scenarios(),
        crowds::scenarios(),
        profiles::scenarios(),
        unseen::scenarios(),
        edits::scenarios(),
        exits::scenarios(),
        rotation::scenarios(),
        workloads::scenarios(),
    ]
    .concat()
}

//! The guard's scenarios.

mod edits;
mod exits;
pub mod profiles;
mod rotation;
pub mod rule;
mod scale;
mod unreadable;
mod upgrade;
mod waiting;
mod workloads;

use handover_lab::Scenario;

pub fn scenarios() -> Vec<Scenario> {
    [
        waiting::scenarios(),
        upgrade::scenarios(),
        scale::scenarios(),
        profiles::scenarios(),
        unreadable::scenarios(),
        edits::scenarios(),
        exits::scenarios(),
        rotation::scenarios(),
        workloads::scenarios(),
    ]
    .concat()
}

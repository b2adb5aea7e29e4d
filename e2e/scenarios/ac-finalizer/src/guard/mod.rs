//! The guard's scenarios.

mod exits;
mod profiles;
mod rotation;
mod workloads;

use handover_lab::Scenario;

pub fn scenarios() -> Vec<Scenario> {
    [profiles::scenarios(), exits::scenarios(), rotation::scenarios(), workloads::scenarios()].concat()
}

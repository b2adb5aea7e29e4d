//! The issuer's scenarios.

mod addresses;
mod adopting;
mod clocks;
mod copies;
mod failures;
mod issuing;
mod logins;
mod owning;
mod revoking;
mod waiting;

use handover_lab::Scenario;

pub fn scenarios() -> Vec<Scenario> {
    [
        waiting::scenarios(),
        revoking::scenarios(),
        failures::scenarios(),
        logins::scenarios(),
        owning::scenarios(),
        copies::scenarios(),
        addresses::scenarios(),
        clocks::scenarios(),
        adopting::scenarios(),
        issuing::scenarios(),
    ]
    .concat()
}

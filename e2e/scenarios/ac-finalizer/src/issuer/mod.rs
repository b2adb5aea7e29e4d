//! The issuer's scenarios.

mod adopting;
mod copies;
mod failures;
mod issuing;
mod logins;
mod owning;
mod retiring;
mod waiting;

use handover_lab::Scenario;

pub fn scenarios() -> Vec<Scenario> {
    [
        waiting::scenarios(),
        retiring::scenarios(),
        failures::scenarios(),
        logins::scenarios(),
        owning::scenarios(),
        copies::scenarios(),
        adopting::scenarios(),
        issuing::scenarios(),
    ]
    .concat()
}

//! The issuer's scenarios.

mod failures;
mod issuing;
mod retiring;

use handover_lab::Scenario;

pub fn scenarios() -> Vec<Scenario> {
    [retiring::scenarios(), failures::scenarios(), issuing::scenarios()].concat()
}

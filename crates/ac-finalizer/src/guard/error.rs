//! Why a write did not take effect.

use handover_runtime::{
    calls::{is_lost_race, is_refusal, status_code},
    process::lost_lease,
};

use crate::{api::GuardReason, cluster::Failure};

pub enum Error {
    /// A race was lost, or the Lease. Neither is anything for users to hear of.
    Lost,
    /// Admission, validation or RBAC will say the same until someone changes something.
    Refused(Failure),
    Failed(Failure),
}

impl Error {
    /// `what` says what could not be done.
    pub fn of(what: &str, error: &(dyn std::error::Error + 'static)) -> Self {
        let failure = Failure::of_call(GuardReason::WriteFailed, what, error);
        match status_code(error) {
            Some(404) => Self::Lost,
            _ if is_lost_race(error) || lost_lease(error) => Self::Lost,
            _ if is_refusal(error) => Self::Refused(failure),
            _ => Self::Failed(failure),
        }
    }
}

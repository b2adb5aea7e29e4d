//! Why a reconcile must be tried again.

use handover_runtime::{
    calls::{is_lost_race, is_refusal, status_code, throttled_for},
    output::causes,
    process::lost_lease,
};

use crate::{api::Reason, cluster::ReadError};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error("cannot patch the workload")]
    Write(#[source] kube::Error),
}

impl Error {
    /// What to report. `None` for a lost race, which the next try resolves.
    pub fn reason(&self) -> Option<Reason> {
        match self {
            Self::Write(_) if is_lost_race(self) || status_code(self) == Some(404) => None,
            _ if lost_lease(self) => None,
            _ if throttled_for(self).is_some() => Some(Reason::Throttled),
            Self::Write(_) if self.is_lasting() => Some(Reason::WriteRefused),
            Self::Write(_) => Some(Reason::WriteFailed),
            _ => Some(Reason::SourceUnreadable),
        }
    }

    /// What an Event may say of it. Those who read a workload's Events have no business in our namespace.
    pub fn note(&self) -> String {
        match self {
            Self::Read(ReadError::Key(..) | ReadError::BadKey(_)) => {
                "the controller cannot get its key; its log says why".to_owned()
            }
            _ => causes(self),
        }
    }

    /// Whether it will recur until someone changes something.
    pub fn is_lasting(&self) -> bool {
        is_refusal(self) || matches!(self, Self::Read(ReadError::BadKey(_)))
    }
}

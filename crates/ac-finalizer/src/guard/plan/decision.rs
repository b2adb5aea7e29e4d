//! What the plan says of one hold.

use crate::api::Hold;

#[derive(Debug)]
pub struct PlannedHold {
    pub hold: Hold,
    pub decision: Decision,
    pub origin: Origin,
}

/// How the Secret's record has a hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Own,
    /// As a member of a summary.
    Summary,
    /// Not yet.
    New,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Decision {
    /// The holder names the Secret.
    InUse,
    /// It does not, or we cannot tell, and this stands in the way of a release.
    Blocked(String),
    Release,
    /// It goes without proof, as the user has stopped guarding.
    Waived,
}

impl Decision {
    pub fn is_released(&self) -> bool {
        matches!(self, Self::Release | Self::Waived)
    }
}

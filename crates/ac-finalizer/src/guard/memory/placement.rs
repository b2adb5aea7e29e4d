//! How far the placing of holds on one Secret has got.

use std::sync::Arc;

use handover_runtime::backoff::Retry;

use crate::{cluster::Failure, guard::plan::SecretPlan};

/// A Secret that lacks holds.
pub struct Placement {
    pub planned: Arc<SecretPlan>,
    pub attempts: Attempts,
}

#[derive(Default)]
pub struct Attempts {
    /// The version of the Secret that was last written to or, after a lost race, tried. The cache may still have it.
    pub tried: Option<Box<str>>,
    pub is_written: bool,
    pub failure: Option<Failure>,
    pub retry: Retry,
}

impl Placement {
    /// Whether it has something to write that has not been tried, and no failure to wait out.
    pub fn is_fresh(&self) -> bool {
        self.attempts.failure.is_none() && self.attempts.tried.as_deref() != Some(self.planned.secret.version())
    }
}

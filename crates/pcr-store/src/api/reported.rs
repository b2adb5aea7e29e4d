//! The kinds that have conditions.

use handover_common::conditions::Condition;
use kube::{Resource, core::object::HasStatus};
use serde::Serialize;

use super::{ApprovedImage, AttestationKey, Trustee};

/// A kind of ours that has conditions.
pub trait Reported: Resource + HasStatus<Status: Clone + Default + PartialEq> + Serialize {
    /// Those of a status.
    fn conditions(status: &Self::Status) -> &[Condition];
    /// The same to edit, and the status's `observedGeneration`.
    fn parts(status: &mut Self::Status) -> (&mut Vec<Condition>, &mut Option<i64>);
}

macro_rules! reported {
    ($($kind:ty),+) => {$(
        impl Reported for $kind {
            fn conditions(status: &Self::Status) -> &[Condition] {
                &status.conditions
            }

            fn parts(status: &mut Self::Status) -> (&mut Vec<Condition>, &mut Option<i64>) {
                (&mut status.conditions, &mut status.observed_generation)
            }
        }
    )+};
}
reported!(ApprovedImage, AttestationKey, Trustee);

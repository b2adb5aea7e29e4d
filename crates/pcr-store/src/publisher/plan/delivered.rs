//! What a delivery has shown, and what is remembered of it so that nothing is read or written while nothing changes.

use std::{collections::BTreeSet, time::Instant};

use handover_runtime::backoff::Retry;

use super::Desired;
use crate::{
    api::{Finding, Outcome},
    boot::event::Digest,
    managed::rollout::Rollout,
    trustee::{
        record::Record,
        selftest::{Expectation, Observation},
    },
};

/// What a reconcile has done about its Trustee.
pub(crate) struct Delivery {
    pub delivered: Delivered,
    /// If it is a managed one.
    pub rollout: Option<Rollout>,
    /// Why one of upstream's nodes did not get our finalizer, if so.
    pub unprotected: Option<Finding>,
}

/// What a delivery has shown.
#[derive(Debug, Clone)]
pub struct Delivered {
    /// What Trustee should hold.
    pub desired: Desired,
    /// Whether it holds exactly those PCR values.
    pub pcrs: Result<(), Finding>,
    /// Whether it holds exactly those keys.
    pub keys: Result<(), Finding>,
    /// Whether we have installed our policies.
    pub policy: Outcome,
    /// Whether it judges as they and the values say.
    pub enforcing: Enforcing,
    /// Whether our attestation policy has taken the place of any other.
    pub is_in_force: bool,
    /// Whose values it holds, if that was found out.
    pub owner: Option<String>,
    /// The record that goes with them, if they are ours.
    pub record: Option<Record>,
    /// The images that it had when that was last proven, if this process has ever seen it proven.
    pub known_images: Option<BTreeSet<String>>,
    /// How many reference values were written.
    pub writes: usize,
    /// What had to be put back.
    pub repair: Option<Repair>,
    /// Why the import's record may lack one of the images, if so.
    pub unrecorded: Option<Finding>,
}

/// The condition `Enforcing`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Enforcing {
    True(Finding),
    False(Finding),
    Unknown(Finding),
}

impl Enforcing {
    /// Why it is not proven, if so.
    pub fn doubt(&self) -> Option<&Finding> {
        match self {
            Self::True(_) => None,
            Self::False(why) | Self::Unknown(why) => Some(why),
        }
    }
}

/// What Trustee had lost.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Repair {
    /// Its values, or the use of a value or policy that was damaged.
    Content,
    /// One of our policies, to another.
    Policy,
}

impl Delivered {
    /// Nothing is proven.
    pub fn nothing(desired: Desired, why: Finding) -> Self {
        Self {
            desired,
            pcrs: Err(why.clone()),
            keys: Err(why.clone()),
            policy: Err(why.clone()),
            enforcing: Enforcing::Unknown(why),
            is_in_force: false,
            owner: None,
            record: None,
            known_images: None,
            writes: 0,
            repair: None,
            unrecorded: None,
        }
    }

    /// Why Trustee is not proven to have the approved PCR values and no others, if so.
    pub fn doubt_on_pcrs(&self) -> Option<&Finding> {
        self.pcrs.as_ref().err().or(self.desired.keep_pcrs.as_ref())
    }

    /// The same for the keys.
    pub fn doubt_on_keys(&self) -> Option<&Finding> {
        self.keys.as_ref().err().or(self.desired.keep_keys.as_ref())
    }

    /// What Trustee trusts, for a message.
    pub fn summary(&self) -> String {
        let Self { desired, pcrs, keys, .. } = self;
        if pcrs.is_ok() && keys.is_ok() {
            format!("what it has (combinations of PCR values: {}, keys: {})", desired.combinations, desired.keys)
        } else {
            "what it was last given".to_owned()
        }
    }
}

/// A self-test, and what it saw.
#[derive(Clone)]
pub(crate) struct Test {
    pub expectation: Expectation,
    pub seen: Observation,
}

/// What a delivery depends on besides the values.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Circumstances {
    pub generation: Option<i64>,
    pub is_claiming: bool,
    pub is_alone: bool,
    /// While a takeover is pending, a digest of all in the cluster that it may wait for.
    pub takeover: Option<Digest>,
}

/// The last delivery that Trustee answered.
pub(crate) struct LastDelivery {
    pub delivered: Delivered,
    pub test: Test,
    pub circumstances: Circumstances,
    /// Counts the deliveries in a row that were left unfinished.
    pub retry: Retry,
    /// Whether Trustee has failed to answer since.
    pub may_have_restarted: bool,
}

impl LastDelivery {
    /// Whether a new test shows that no new delivery is needed.
    pub fn is_confirmed_by(&self, seen: &Observation, now: Instant) -> bool {
        !self.may_have_restarted && self.test.seen == *seen && self.retry.due().is_none_or(|at| now < at)
    }
}

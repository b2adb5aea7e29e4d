//! What all the decisions of one delivery start from.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::{
    Desired, Inherited,
    delivered::{Circumstances, LastDelivery},
    takeover,
};
use crate::{
    api::Trustee,
    publisher::{plan, snapshot::Approved},
    trustee::{
        policy::{CLOSED_REVISION, ResourcePolicy},
        record::Owner,
        selftest::Expectation,
        values::{KEYS, is_upstreams},
    },
    upstream::operator::Operator,
};

/// The inputs of one delivery.
pub struct Planner<'a> {
    pub trustee: &'a Trustee,
    /// The same, as the owner of the values.
    pub owner: &'a Owner,
    pub approved: &'a Approved,
    pub last: Option<&'a LastDelivery>,
    /// What Trustee has if nothing has changed since `last`. The first test asks for this.
    pub presumed: Desired,
    pub circumstances: Circumstances,
    now: Timestamp,
}

impl<'a> Planner<'a> {
    pub fn new(
        trustee: &'a Trustee,
        owner: &'a Owner,
        approved: &'a Approved,
        last: Option<&'a LastDelivery>,
        now: Timestamp,
    ) -> Self {
        let circumstances = Circumstances {
            generation: trustee.metadata.generation,
            is_claiming: owner.is_claiming(),
            is_alone: approved.operator == Operator::Absent,
            takeover: None,
        };
        let mut planner = Self { trustee, owner, approved, last, presumed: Desired::default(), circumstances, now };
        let afresh = || planner.desired(&Inherited::default());
        let takeover = trustee.awaits_takeover().then(|| takeover::fingerprint(trustee, approved, &afresh()));
        // With nothing to remember, the best guess is that a predecessor has written what is approved now.
        planner.presumed = last.map_or_else(afresh, |last| planner.presume(&last.delivered.desired));
        planner.circumstances.takeover = takeover;
        planner
    }

    /// Whether the names that upstream's operator uses are ours to write.
    pub fn is_alone(&self) -> bool {
        self.circumstances.is_alone
    }

    /// The desired values, but for those that are not ours to write.
    pub fn desired(&self, inherited: &Inherited) -> Desired {
        plan::our_share(plan::desired(self.approved, self.trustee, inherited, self.now), self.is_alone())
    }

    /// The last delivery, if it was made in the same circumstances. What a takeover waits for may differ.
    pub fn comparable(&self) -> Option<&'a LastDelivery> {
        let now = self.circumstances;
        self.last.filter(|last| Circumstances { takeover: now.takeover, ..last.circumstances } == now)
    }

    /// The test that shows whether Trustee has and enforces `desired`.
    pub fn expectation(&self, desired: &Desired) -> Expectation {
        let revision = if self.trustee.takes_our_resource_policy() {
            ResourcePolicy::reserving(&desired.reserved).revision.to_string()
        } else if self.trustee.spec.keep_resource_policy {
            CLOSED_REVISION.to_owned()
        } else {
            ResourcePolicy::printed().revision.to_string()
        };
        Expectation::new(&desired.values, self.owner.digest(), revision)
    }

    /// The images that Trustee had when that was last proven.
    pub fn known_images(&self) -> Option<BTreeSet<String>> {
        self.last?.delivered.known_images.clone()
    }

    /// Names that are ours again are taken to be in step, so that one list that failed leads to no read.
    fn presume(&self, last: &Desired) -> Desired {
        let mut presumed = plan::our_share(last.clone(), self.is_alone());
        if self.is_alone() && !last.values.contains_key(KEYS) {
            let all = self.desired(&Inherited { values: last.values.clone(), is_recorded: true });
            presumed.values.extend(all.values.into_iter().filter(|(name, _)| is_upstreams(name)));
        }
        presumed
    }
}

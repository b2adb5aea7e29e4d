//! What a delivery has shown. No I/O happens here.

use std::collections::BTreeSet;

use super::{Delivery, Failures, Test};
use crate::{
    status::{Outcome, Reason, Verdict},
    trustee::{
        plan::{Held, Plan},
        record::RECORD,
        selftest::{
            Observation,
            judge::{self, Enforcing},
        },
        values::is_about_keys,
        wanted::Wanted,
    },
};

/// What a delivery has shown.
#[derive(Debug, Clone)]
pub struct Delivered {
    /// What Trustee should hold.
    pub wanted: Wanted,
    /// Whether it holds exactly those PCR values.
    pub pcrs: Result<(), Verdict>,
    /// Whether it holds exactly those keys.
    pub keys: Result<(), Verdict>,
    /// Whether we have installed our policies.
    pub policy: Outcome,
    /// Whether it judges as they and the values say.
    pub enforcing: Enforcing,
    /// Whose values it holds, if that was found out.
    pub owner: Option<String>,
    /// The images that it held when that was last proven, if this process has ever seen it proven.
    pub known_images: Option<BTreeSet<String>>,
    /// How many reference values were written.
    pub writes: usize,
    /// What had to be put back.
    pub repair: Option<Repair>,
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
    pub fn nothing(wanted: Wanted, why: Verdict) -> Self {
        Self {
            wanted,
            pcrs: Err(why.clone()),
            keys: Err(why.clone()),
            policy: Err(why.clone()),
            enforcing: Enforcing::Unknown(why),
            owner: None,
            known_images: None,
            writes: 0,
            repair: None,
        }
    }
}

/// One try at a delivery, with the test that it ended on.
pub(super) struct Attempt {
    pub delivered: Delivered,
    pub test: Test,
    /// Whether another might get further.
    pub is_unfinished: bool,
}

impl Attempt {
    pub fn failed(presumed: &Wanted, test: Test, why: Verdict) -> Self {
        Self { delivered: Delivered::nothing(presumed.clone(), why), test, is_unfinished: true }
    }
}

/// What an attempt did.
pub(super) struct Done {
    pub wanted: Wanted,
    pub plan: Plan,
    pub failures: Failures,
    pub installed: Result<bool, Verdict>,
    pub repair: Option<Repair>,
}

impl Delivery<'_> {
    pub(super) fn yield_to(&self, rival: String, presumed: &Wanted, test: &Test) -> Attempt {
        let why = self.owner.claim_required(&rival);
        let mut delivered = Delivered { owner: Some(rival), ..Delivered::nothing(presumed.clone(), why.clone()) };
        if test.seen.admits_strangers() {
            let message = format!("Trustee releases secrets to a machine with an unknown key, and {}", why.message);
            delivered.enforcing = Enforcing::False(Reason::AdmitsStrangers.because(message));
        }
        Attempt { delivered, test: test.clone(), is_unfinished: false }
    }

    pub(super) fn conclude(&self, done: Done, before: &Observation, after: Test) -> Attempt {
        let Done { wanted, plan, mut failures, installed, repair } = done;
        let (enforcing, trustee) = (judge::enforcing(&after.seen, self.trustee), self.trustee);
        let may_be_mended = match enforcing.doubt().map(|why| why.reason) {
            Some(Reason::ValuesDiffer) => plan.foreign.is_empty(),
            Some(Reason::PolicyDiffers | Reason::AdmitsStrangers) => {
                trustee.takes_our_resource_policy()
                    || (trustee.is_ours_alone() && !after.seen.proves_attestation_policy())
            }
            // A Trustee that can never be tested must not be read and written for ever.
            Some(Reason::TestInconclusive) => after.seen != *before,
            _ => false,
        };
        let is_unfinished = may_be_mended || !failures.is_empty() || installed.is_err();

        failures.extend(plan.foreign.iter().map(|name| (*name, not_ours(name))));
        let proof = |keys: bool| {
            let failure = failures.iter().find(|(name, _)| **name == RECORD || is_about_keys(name) == keys);
            failure.map_or(Ok(()), |(_, why)| Err(why.clone()))
        };
        let policy = match installed {
            _ if !trustee.is_ours_alone() => {
                Err(Reason::NotOurs.because("the policies are left alone, as takeOver is not set"))
            }
            Ok(_) => {
                Ok(Reason::Installed.because("Trustee accepted the policies; Enforcing says whether it uses them"))
            }
            Err(why) => Err(why),
        };
        let delivered = Delivered {
            pcrs: proof(false),
            keys: proof(true),
            policy,
            owner: Some(self.owner.id.clone()),
            known_images: (proof(false).is_ok() && wanted.keep_pcrs.is_none()).then(|| wanted.images.clone()),
            writes: plan.values.len(),
            repair: repair.filter(|_| !is_unfinished && failures.is_empty() && after.seen.findings.is_ok()),
            enforcing,
            wanted,
        };
        Attempt { delivered, test: after, is_unfinished }
    }

    /// What had gone from a Trustee that was in step at the `last` test.
    pub(super) fn repair(&self, last: Option<&Observation>, now: &Observation, held: &Held) -> Option<Repair> {
        if !held.is_recorded && self.trustee.status.as_ref().is_some_and(|status| status.published) {
            return Some(Repair::Content);
        }
        let lost = |holds: fn(&Observation) -> bool| last.is_some_and(holds) && !holds(now);
        if lost(Observation::proves_values) && (now.recognises_policy() || now.findings.is_err()) {
            return Some(Repair::Content);
        }
        let is_replaced = (self.trustee.is_ours_alone() && lost(Observation::proves_attestation_policy))
            || (self.trustee.takes_our_resource_policy() && lost(Observation::proves_resource_policy));
        is_replaced.then_some(Repair::Policy)
    }
}

fn not_ours(name: &str) -> Verdict {
    Reason::NotOurs.because(format!("someone else wrote {name}: stop that writer, then set the Trustee's takeOver"))
}

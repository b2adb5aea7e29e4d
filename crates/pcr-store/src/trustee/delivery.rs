//! Writes the values and policies to Trustee, and believes only what a test or a read-back shows.
//!
//! A read that meets an attestation hangs Trustee v0.21.0 for good. So a value is read only when a test shows that
//! something has changed, and cannot show what Trustee holds.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use handover_common::process::backoff;
use jiff::Timestamp;

use super::{
    client::{Kbs, Stored},
    plan::{self, Held, Plan},
    policy::{self, CLOSED_REVISION, ResourcePolicy},
    record::{Owner, RECORD, Record},
    selftest::{
        self, Expectation, Observation,
        judge::{self, Enforcing},
    },
    values::{self, NAMES, is_about_keys, is_private, to_json},
    wanted::{self, Approved, Inherited, Wanted},
};
use crate::{
    api::Trustee,
    boot::event::Digest,
    status::{Outcome, Reason, Verdict},
};

const LONGEST_RETRY: Duration = Duration::from_secs(60);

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
    /// How many reference values were written.
    pub writes: usize,
    /// What had to be put back.
    pub repair: Option<Repair>,
}

/// What Trustee had lost.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Repair {
    /// Its values, or some of them.
    Values,
    /// One of our policies.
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
            writes: 0,
            repair: None,
        }
    }
}

/// How the last delivery that Trustee answered left it.
pub struct Left {
    delivered: Delivered,
    inherited: Inherited,
    expectation: Expectation,
    seen: Observation,
    /// The generation of the resource, and whether it was claiming.
    terms: (Option<i64>, bool),
    /// How often a write has come to nothing, and when to try it again.
    retry: Option<(u32, Instant)>,
    /// Whether Trustee has failed to answer since, and so may have restarted.
    lost_sight: bool,
}

impl Left {
    /// Tests Trustee, and tells whether it needs no new delivery.
    pub async fn still_stands(&mut self, kbs: &Kbs) -> bool {
        let seen = selftest::run(kbs, &self.expectation).await;
        self.lost_sight |= seen.is_err();
        seen.is_ok_and(|seen| self.is_confirmed_by(&seen))
    }

    fn is_confirmed_by(&self, seen: &Observation) -> bool {
        !self.lost_sight && self.seen == *seen && self.retry.is_none_or(|(_, at)| Instant::now() < at)
    }
}

/// One delivery.
pub struct Delivery<'a> {
    /// The connection.
    pub kbs: &'a Kbs,
    /// The resource.
    pub trustee: &'a Trustee,
    /// The same, as the owner of the values.
    pub owner: &'a Owner,
    /// What its namespace approves.
    pub approved: &'a Approved,
    /// The time.
    pub now: Timestamp,
}

impl Delivery<'_> {
    /// Brings Trustee in step as far as it can be.
    pub async fn run(&self, left: &mut Option<Left>) -> Delivered {
        let presumed =
            left.as_ref().map_or_else(|| self.wanted(&Inherited::default()), |it| it.delivered.wanted.clone());
        match self.try_run(left.as_ref(), &presumed).await {
            Ok(now) => left.insert(now).delivered.clone(),
            Err(why) => {
                left.iter_mut().for_each(|left| left.lost_sight = true);
                Delivered::nothing(presumed, why)
            }
        }
    }

    async fn try_run(&self, left: Option<&Left>, presumed: &Wanted) -> Result<Left, Verdict> {
        let expectation = self.expectation(presumed);
        let before = selftest::run(self.kbs, &expectation).await?;
        let terms = (self.trustee.metadata.generation, self.owner.is_claiming());
        if let Some(left) = left.filter(|left| left.terms == terms && left.is_confirmed_by(&before)) {
            let wanted = self.wanted(&left.inherited);
            let is_rivals = left.delivered.owner.as_ref() != Some(&self.owner.id);
            if is_rivals || wanted.values == presumed.values {
                let wanted = if is_rivals { presumed.clone() } else { wanted };
                let delivered = Delivered { wanted, writes: 0, repair: None, ..left.delivered.clone() };
                return Ok(Left { delivered, inherited: left.inherited.clone(), expectation, seen: before, ..*left });
            }
        }

        let (held, wanted) = if before.proves_values() && before.takes_token {
            let held = Held::proven(&presumed.values, self.owner);
            let wanted = self.wanted(&held.inherited());
            (held, wanted)
        } else {
            let record = self.kbs.read(RECORD).await?;
            if let Some(rival) = self.owner.rival(&record) {
                let why = self.owner.claim_required(&rival);
                let delivered = Delivered { owner: Some(rival), ..Delivered::nothing(presumed.clone(), why) };
                let inherited = Inherited::default();
                return Ok(Left {
                    delivered,
                    inherited,
                    expectation,
                    seen: before,
                    terms,
                    retry: None,
                    lost_sight: false,
                });
            }
            self.inspect(&record, presumed).await?
        };

        let plan = plan::plan(&wanted.values, &held, self.owner, self.trustee.is_ours_alone());
        let mut failures = self.write(&plan, &wanted).await?;
        let (was_expected, expectation) = (expectation, self.expectation(&wanted));
        let keeps_resource_policy = before.proves_resource_policy() && presumed.reserved == wanted.reserved;
        let installed = self.install_policies(&before, keeps_resource_policy, &wanted, failures.values().next()).await;
        let seen = match installed {
            Ok(false) if plan.copies.is_empty() && was_expected == expectation => before.clone(),
            _ => selftest::run(self.kbs, &expectation).await?,
        };
        if seen.proves_values() {
            failures.clear();
        } else {
            self.read_back(&plan, &wanted, &mut failures).await?;
        }

        let enforcing = judge::enforcing(&seen, self.trustee);
        let may_be_mended = match enforcing.doubt().map(|why| why.reason) {
            Some(Reason::ValuesDiffer) => plan.foreign.is_empty(),
            Some(Reason::PolicyDiffers) => self.trustee.is_ours_alone(),
            Some(Reason::AdmitsStrangers) => self.installs_resource_policy(),
            // A Trustee that can never be tested must not be read and written for ever.
            Some(Reason::TestInconclusive) => seen != before,
            _ => false,
        };
        let is_unfinished = may_be_mended || !failures.is_empty() || installed.is_err();
        let attempts = left.and_then(|left| left.retry).map_or(0, |(attempts, _)| attempts.saturating_add(1));
        let retry = is_unfinished.then(|| (attempts, Instant::now() + backoff(attempts, LONGEST_RETRY)));

        failures.extend(plan.foreign.iter().map(|name| (*name, not_ours(name))));
        let proof = |keys: bool| {
            let failure = failures.iter().find(|(name, _)| **name == RECORD || is_about_keys(name) == keys);
            failure.map_or(Ok(()), |(_, why)| Err(why.clone()))
        };
        let inherited = Inherited { values: wanted.values.clone(), is_recorded: true };
        let delivered = Delivered {
            pcrs: proof(false),
            keys: proof(true),
            policy: self.policy_outcome(installed),
            repair: self.repair(left, &before, &held).filter(|_| !is_unfinished && plan.foreign.is_empty()),
            enforcing,
            owner: Some(self.owner.id.clone()),
            writes: plan.values.len(),
            wanted,
        };
        Ok(Left { delivered, inherited, expectation, seen, terms, retry, lost_sight: false })
    }

    fn wanted(&self, inherited: &Inherited) -> Wanted {
        wanted::wanted(self.approved, self.trustee, inherited, self.now)
    }

    fn installs_resource_policy(&self) -> bool {
        self.trustee.is_ours_alone() && !self.trustee.spec.keep_resource_policy
    }

    fn expectation(&self, wanted: &Wanted) -> Expectation {
        let revision = if self.installs_resource_policy() {
            ResourcePolicy::reserving(&wanted.reserved).revision.to_string()
        } else if self.trustee.spec.keep_resource_policy {
            CLOSED_REVISION.to_owned()
        } else {
            ResourcePolicy::printed().revision.to_string()
        };
        Expectation::new(&wanted.values, self.owner.digest(), revision)
    }

    /// Reads what decides the writes, and no more.
    async fn inspect(&self, stored: &Stored, presumed: &Wanted) -> Result<(Held, Wanted), Verdict> {
        let (record, is_recorded) = (Record::of(stored), *stored != Stored::Absent);
        let take_over = self.trustee.is_ours_alone();
        let mut held = Held { values: BTreeMap::new(), record, is_recorded, is_proven: false };
        if let Some(record) = held.record.as_ref().filter(|_| take_over) {
            // What we wrote last is what we mean to keep, whatever has become of it.
            let known =
                presumed.values.iter().filter(|(name, it)| record.digests(name).last() == Some(&Digest::of(it)));
            held.values.extend(known.map(|(name, value)| (*name, Stored::Value(value.clone()))));
        }
        self.read(&mut held, |name| if is_private(name) { is_recorded } else { !take_over }).await?;
        let mut wanted = self.wanted(&held.inherited());
        let (keys, pcrs) = (wanted.keep_keys.is_some(), wanted.keep_pcrs.is_some());
        if keys || pcrs {
            self.read(&mut held, |name| if is_about_keys(name) { keys } else { pcrs }).await?;
            wanted = self.wanted(&held.inherited());
        }
        Ok((held, wanted))
    }

    async fn read(&self, held: &mut Held, is_needed: impl Fn(&str) -> bool) -> Result<(), Verdict> {
        for name in NAMES {
            if is_needed(name) && !held.values.contains_key(name) {
                held.values.insert(name, self.kbs.read(name).await?);
            }
        }
        Ok(())
    }

    /// Names go one by one, so that each has the whole limit, and one that is refused does not hold up a withdrawal.
    async fn write(&self, plan: &Plan, wanted: &Wanted) -> Result<BTreeMap<&'static str, Verdict>, Verdict> {
        let mut failures = BTreeMap::new();
        if !plan.copies.is_empty() {
            self.kbs.write(RECORD, &to_json(&plan.record)).await?;
        }
        for (name, value) in plan.copies.iter().filter_map(|name| wanted.values.get_key_value(name)) {
            let write = async {
                if plan.values.contains(name) {
                    self.kbs.write(name, value).await?;
                }
                let (name, value) = values::copy(name, value);
                self.kbs.write(&name, &value).await
            };
            match write.await {
                Err(why) if why.reason == Reason::TrusteeHung => return Err(why),
                result => failures.extend(result.err().map(|why| (*name, why))),
            }
        }
        Ok(failures)
    }

    /// Returns whether anything was sent.
    async fn install_policies(
        &self,
        before: &Observation,
        keeps_resource_policy: bool,
        wanted: &Wanted,
        failure: Option<&Verdict>,
    ) -> Result<bool, Verdict> {
        let attestation = self.trustee.is_ours_alone() && !before.proves_attestation_policy();
        let resource = self.installs_resource_policy() && !keeps_resource_policy;
        // A new policy that came before its values would refuse every node. Even that is better than serving anyone.
        if let Some(why) = failure.filter(|_| attestation && !before.recognises_policy() && !before.admits_strangers())
        {
            return Err(why.clone());
        }
        // This one first, as it serves nothing under any other attestation policy.
        if resource {
            self.kbs.set_resource_policy(&ResourcePolicy::reserving(&wanted.reserved).text).await?;
        }
        if attestation {
            self.kbs.set_attestation_policy(&policy::attestation()).await?;
        }
        Ok(attestation || resource)
    }

    /// Where the test cannot prove the values, reads those that were just written.
    async fn read_back(
        &self,
        plan: &Plan,
        wanted: &Wanted,
        failures: &mut BTreeMap<&'static str, Verdict>,
    ) -> Result<(), Verdict> {
        let record = to_json(&plan.record);
        let written = plan.values.iter().filter_map(|name| Some((*name, wanted.values.get(name)?)));
        for (name, value) in written.chain((!plan.values.is_empty()).then_some((RECORD, &record))) {
            if !failures.contains_key(name) && self.kbs.read(name).await?.text() != Some(value) {
                failures.insert(name, dropped(name));
            }
        }
        Ok(())
    }

    fn policy_outcome(&self, installed: Result<bool, Verdict>) -> Outcome {
        if !self.trustee.is_ours_alone() {
            return Err(Reason::NotOurs.because("the policies are left alone, as takeOver is not set"));
        }
        installed
            .map(|_| Reason::Installed.because("Trustee accepted the policies; Enforcing says whether it uses them"))
    }

    /// What had gone from a Trustee that was in step.
    fn repair(&self, left: Option<&Left>, before: &Observation, held: &Held) -> Option<Repair> {
        let was_published = self.trustee.status.as_ref().is_some_and(|status| status.published);
        if was_published && !held.is_recorded {
            return Some(Repair::Values);
        }
        let last = &left.filter(|left| left.terms.0 == self.trustee.metadata.generation)?.seen;
        let lost = |holds: fn(&Observation) -> bool| before.findings.is_ok() && holds(last) && !holds(before);
        if lost(Observation::proves_values) && before.recognises_policy() {
            return Some(Repair::Values);
        }
        let is_replaced = (self.trustee.is_ours_alone() && lost(Observation::proves_attestation_policy))
            || (self.installs_resource_policy() && lost(Observation::proves_resource_policy));
        is_replaced.then_some(Repair::Policy)
    }
}

fn dropped(name: &str) -> Verdict {
    Reason::WriteDropped.because(format!(
        "Trustee accepted a new {name} but does not hold it: v0.20.0 does that with LocalJson storage, and so do \
         replicas that share no storage"
    ))
}

fn not_ours(name: &str) -> Verdict {
    Reason::NotOurs.because(format!("someone else wrote {name}: stop that writer, then set the Trustee's takeOver"))
}

//! Which holds each Secret should have, and what each guard has to tell. No I/O.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;

use super::{
    holds::{Hold, can_carry},
    planner::Planner,
    policy::Policy,
    summary::fit,
};
use crate::cluster::{Failure, Holder, Inquiry, SecretInfo, Snapshot};

#[derive(Debug, Default)]
pub struct Plan {
    /// Every Secret that has or needs a hold, by name.
    pub secrets: BTreeMap<Box<str>, SecretPlan>,
    /// What each guard has to tell, by its name.
    pub reports: BTreeMap<String, Report>,
    /// By Secret, the failures that concern no guard in force.
    pub unreported: BTreeMap<Box<str>, Failure>,
    /// Some consumer may be out of sight.
    pub is_blind: bool,
    /// Kinds that must be looked up before their holds can be judged. No watch shows them.
    pub inquiries: BTreeSet<Inquiry>,
    /// Some verdict depends on whether the namespace is being deleted, which no watch shows either.
    pub asks_after_namespace: bool,
    /// Some verdict changes within seconds, by the clock alone.
    pub counts_down: bool,
}

type Identity = (Holder, Option<String>, Option<String>);

#[derive(Debug)]
pub struct SecretPlan {
    pub secret: Arc<SecretInfo>,
    /// Boxed, as most Secrets have one entry and a node of the map has room for eleven.
    pub(super) entries: BTreeMap<Box<Identity>, Box<Entry>>,
    /// The default finalizer or a garbled record is left over, with no guard that could still want it.
    pub abandoned: bool,
    /// The Secret lacks a hold, a detail of one, or a finalizer.
    pub adds: bool,
    pub releases: bool,
}

#[derive(Debug)]
pub struct Entry {
    pub hold: Hold,
    pub verdict: Verdict,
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
pub enum Verdict {
    /// The holder names the Secret.
    InUse,
    /// It does not, or we cannot tell, and this stands in the way of a release.
    Blocked(String),
    Release,
    /// It goes without proof, as the user has stopped guarding.
    Waived,
}

#[derive(Debug, Default)]
pub struct Report {
    pub failures: Vec<Failure>,
    pub consumers: BTreeMap<ConsumerKey, Standing>,
}

/// A holder, and the profile by which it is read.
pub type ConsumerKey = (Holder, Option<String>);

#[derive(Debug, Default)]
pub struct Standing {
    /// The Secret that it names first, once it is ready with it.
    pub ready_with: Option<String>,
    pub unprotected: Vec<String>,
}

/// `awaits_heir` says that a guard went only a moment ago, so that another may be about to take its place.
pub fn plan(snapshot: &Snapshot, now: Timestamp, awaits_heir: bool) -> Plan {
    let policies = Policy::all(snapshot);
    let mut plan = Planner::new(snapshot, &policies, now, awaits_heir).plan();
    plan.secrets.values_mut().for_each(SecretPlan::compare);
    plan
}

impl Verdict {
    pub fn lifts(&self) -> bool {
        matches!(self, Self::Release | Self::Waived)
    }
}

impl SecretPlan {
    /// In the order of the record.
    pub fn entries(&self) -> impl Iterator<Item = &Entry> + Clone {
        self.entries.values().map(Box::as_ref)
    }

    /// The record, with nothing released.
    pub fn all(&self) -> Vec<Cow<'_, Hold>> {
        fit(&self.secret, &Vec::from_iter(self.entries()))
    }

    /// The record that is left after the releases.
    pub fn kept(&self) -> Vec<Cow<'_, Hold>> {
        fit(&self.secret, &Vec::from_iter(self.entries().filter(|entry| !entry.verdict.lifts())))
    }

    pub(super) fn has(&self, hold: &Hold) -> bool {
        self.entries.contains_key(&key(hold))
    }

    /// The first entry for an identity stands.
    pub(super) fn add(&mut self, hold: Hold, verdict: Verdict, origin: Origin) -> &mut Entry {
        self.entries.entry(key(&hold).into()).or_insert_with(|| Entry { hold, verdict, origin }.into())
    }

    fn compare(&mut self) {
        let is_missing = |name: &str| !self.secret.has_finalizer(name) && can_carry(&self.secret, name);
        let all = self.all();
        let adds = !all.iter().map(AsRef::as_ref).eq(self.secret.holds())
            || self.entries().any(|entry| !entry.verdict.lifts() && is_missing(&entry.hold.finalizer));
        // A summary is lifted in every plan, and made again of the members that stay.
        let releases = self.abandoned || (self.entries().any(|entry| entry.verdict.lifts()) && self.kept() != all);
        (self.adds, self.releases) = (adds, releases);
    }
}

fn key(hold: &Hold) -> Identity {
    (hold.holder.clone(), hold.guard.clone(), hold.profile().map(str::to_owned))
}

impl Plan {
    pub(super) fn of(&mut self, secret: &Arc<SecretInfo>) -> &mut SecretPlan {
        self.secrets.entry(secret.name.clone()).or_insert_with(|| SecretPlan {
            secret: secret.clone(),
            entries: BTreeMap::new(),
            abandoned: false,
            adds: false,
            releases: false,
        })
    }

    /// Takes back the holds that could not be placed on this Secret.
    pub fn unplace(&mut self, name: &str, failure: &Failure) {
        self.blame(name, failure);
        let Some(SecretPlan { secret, entries, .. }) = self.secrets.get_mut(name) else { return };
        entries.retain(|identity, entry| {
            let (holder, guard, profile) = &**identity;
            let is_placed = entry.origin != Origin::New && secret.has_finalizer(&entry.hold.finalizer);
            let report = guard.as_ref().and_then(|guard| self.reports.get_mut(guard)).filter(|_| !is_placed);
            let standing = report.and_then(|report| report.consumers.get_mut(&(holder.clone(), profile.clone())));
            standing.into_iter().for_each(|standing| standing.unprotected.push(name.to_owned()));
            is_placed
        });
    }

    /// Takes back the releases of this Secret.
    pub fn withhold(&mut self, name: &str, why: &str) {
        let entries = self.secrets.get_mut(name).into_iter().flat_map(|planned| planned.entries.values_mut());
        entries.filter(|entry| entry.verdict.lifts()).for_each(|entry| entry.verdict = Verdict::Blocked(why.into()));
    }

    /// Has each guard that holds this Secret report the failure.
    pub fn blame(&mut self, name: &str, failure: &Failure) {
        let entries = self.secrets.get(name).into_iter().flat_map(SecretPlan::entries);
        let guards = entries.filter_map(|entry| entry.hold.guard.as_ref());
        let guards = BTreeSet::from_iter(guards.filter(|guard| self.reports.contains_key(*guard)));
        if guards.is_empty() {
            self.unreported.insert(name.into(), failure.clone());
        }
        for (_, report) in self.reports.iter_mut().filter(|(guard, _)| guards.contains(guard)) {
            report.failures.push(failure.clone());
        }
    }
}

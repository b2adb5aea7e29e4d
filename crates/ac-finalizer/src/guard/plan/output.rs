//! The result of planning: the holds of each Secret, and what each guard has to report.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    decision::{Decision, Origin, PlannedHold},
    fit::fit,
};
use crate::{
    api::{Hold, Holder},
    cluster::{Failure, Lookup, SecretInfo},
};

#[derive(Debug, Default)]
pub struct Plan {
    /// Every Secret that has or needs a hold, by name.
    pub secrets: BTreeMap<Box<str>, SecretPlan>,
    /// What each guard has to tell, by its name.
    pub reports: BTreeMap<String, Report>,
    /// By Secret, the failures that concern no guard in force.
    pub unreported: BTreeMap<Box<str>, Failure>,
    /// Some consumer could not be read.
    pub is_incomplete: bool,
    /// Kinds that must be looked up before their holds can be judged. No watch shows them.
    pub lookups: BTreeSet<Lookup>,
    /// Some decision depends on whether the namespace is being deleted, which no watch shows either.
    pub needs_namespace: bool,
    /// Some decision changes within seconds, by the clock alone.
    pub has_timer: bool,
}

pub type HoldKey = (Holder, Option<String>, Option<String>);

#[derive(Debug)]
pub struct SecretPlan {
    pub secret: Arc<SecretInfo>,
    /// Boxed, as most Secrets have one entry and a node of the map has room for eleven.
    pub entries: BTreeMap<Box<HoldKey>, Box<PlannedHold>>,
    /// The default finalizer or a garbled record is left over, with no guard that could still want it.
    pub abandoned: bool,
    /// The Secret lacks a hold, a detail of one, or a finalizer.
    pub adds: bool,
    pub releases: bool,
}

#[derive(Debug, Default)]
pub struct Report {
    pub failures: Vec<Failure>,
    pub consumers: BTreeMap<ConsumerKey, ConsumerState>,
}

/// A holder, and the profile by which it is read.
pub type ConsumerKey = (Holder, Option<String>);

#[derive(Debug, Default)]
pub struct ConsumerState {
    /// The Secret that it names first, once it is ready with it.
    pub ready_with: Option<String>,
    pub unprotected: Vec<String>,
}

impl SecretPlan {
    /// In the order of the record.
    pub fn entries(&self) -> impl Iterator<Item = &PlannedHold> + Clone {
        self.entries.values().map(Box::as_ref)
    }

    /// The record, with nothing released.
    pub fn all(&self) -> Vec<Cow<'_, Hold>> {
        fit(&self.secret, &Vec::from_iter(self.entries()))
    }

    /// The record that is left after the releases.
    pub fn kept(&self) -> Vec<Cow<'_, Hold>> {
        fit(&self.secret, &Vec::from_iter(self.entries().filter(|entry| !entry.decision.is_released())))
    }

    pub(super) fn has(&self, hold: &Hold) -> bool {
        self.entries.contains_key(&key(hold))
    }

    /// Of several entries with one identity, the first is kept.
    pub(super) fn add(&mut self, hold: Hold, decision: Decision, origin: Origin) -> &mut PlannedHold {
        self.entries.entry(key(&hold).into()).or_insert_with(|| PlannedHold { hold, decision, origin }.into())
    }

    /// Notes how the planned holds differ from the stored ones.
    pub(super) fn compare(&mut self) {
        let is_missing = |name: &str| !self.secret.has_finalizer(name) && self.secret.can_carry(name);
        let all = self.all();
        let adds = !all.iter().map(AsRef::as_ref).eq(self.secret.holds())
            || self.entries().any(|entry| !entry.decision.is_released() && is_missing(&entry.hold.finalizer));
        // A summary is released in every plan, and made again of the members that stay.
        let releases =
            self.abandoned || (self.entries().any(|entry| entry.decision.is_released()) && self.kept() != all);
        (self.adds, self.releases) = (adds, releases);
    }
}

fn key(hold: &Hold) -> HoldKey {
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

    /// For the report: the holds that were planned for this Secret could not be placed.
    pub fn mark_unplaced(&mut self, name: &str, failure: &Failure) {
        self.report_failure(name, failure);
        let Some(SecretPlan { secret, entries, .. }) = self.secrets.get_mut(name) else { return };
        entries.retain(|identity, entry| {
            let (holder, guard, profile) = &**identity;
            let is_placed = entry.origin != Origin::New && secret.has_finalizer(&entry.hold.finalizer);
            let report = guard.as_ref().and_then(|guard| self.reports.get_mut(guard)).filter(|_| !is_placed);
            let state = report.and_then(|report| report.consumers.get_mut(&(holder.clone(), profile.clone())));
            state.into_iter().for_each(|state| state.unprotected.push(name.to_owned()));
            is_placed
        });
    }

    /// For the report: the releases that were planned for this Secret have not happened.
    pub fn mark_unreleased(&mut self, name: &str, why: &str) {
        let entries = self.secrets.get_mut(name).into_iter().flat_map(|planned| planned.entries.values_mut());
        entries
            .filter(|entry| entry.decision.is_released())
            .for_each(|entry| entry.decision = Decision::Blocked(why.into()));
    }

    /// Has each guard that holds this Secret report the failure.
    pub fn report_failure(&mut self, name: &str, failure: &Failure) {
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

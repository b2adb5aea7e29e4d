//! Decides which holds each Secret should have. No I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use handover_common::whole_second;
use jiff::Timestamp;

use super::{
    evidence::{self, Group, Groups, Use},
    holds::{Basis, Claim, Hold, can_carry},
    policy::Policy,
};
use crate::{
    api::{Cutoff, DEFAULT_FINALIZER},
    cluster::{Consumer, Consumers, Failure, Holder, Inquiry, Reason, SecretInfo, Snapshot},
};

#[derive(Debug, Default)]
pub struct Plan {
    /// Every Secret that has or needs a hold, by name.
    pub secrets: BTreeMap<Box<str>, SecretPlan>,
    /// What each guard has to tell, by its name.
    pub reports: BTreeMap<String, Report>,
    /// Holders that must be looked up before their holds can be judged.
    pub inquiries: BTreeSet<Inquiry>,
    /// Some verdict depends on a thing that no watch shows.
    pub must_poll: bool,
}

#[derive(Debug)]
pub struct SecretPlan {
    pub secret: Arc<SecretInfo>,
    /// In the order of the record.
    pub entries: Vec<Entry>,
    /// The default finalizer or a garbled record is left over, with no guard that could still want it.
    pub abandoned: bool,
}

#[derive(Debug)]
pub struct Entry {
    pub hold: Hold,
    pub verdict: Verdict,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Verdict {
    /// The holder names the Secret.
    InUse,
    /// It does not, or we cannot tell, and this stands in the way of a release.
    Blocked(String),
    Release,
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

impl SecretPlan {
    pub fn releases(&self) -> bool {
        self.abandoned || self.entries.iter().any(|entry| entry.verdict == Verdict::Release)
    }

    /// The holds, with nothing released.
    pub fn all(&self) -> Vec<&Hold> {
        self.entries.iter().map(|entry| &entry.hold).collect()
    }

    /// The holds that are left after the releases.
    pub fn kept(&self) -> Vec<&Hold> {
        self.entries.iter().filter(|entry| entry.verdict != Verdict::Release).map(|entry| &entry.hold).collect()
    }

    /// Whether the Secret lacks a hold, a detail of one, or a finalizer.
    pub fn adds(&self) -> bool {
        let missing = |name: &str| !self.secret.has_finalizer(name) && can_carry(&self.secret, name);
        !self.all().into_iter().eq(self.secret.holds()) || self.kept().iter().any(|hold| missing(&hold.finalizer))
    }
}

/// What the steps of one plan share.
pub(super) struct Planner<'a> {
    pub snapshot: &'a Snapshot,
    pub now: Timestamp,
    pub policies: &'a [Policy<'a>],
    /// By profile. Empty if pods cannot be read.
    groups: BTreeMap<&'a str, Groups<'a>>,
    pub uses: BTreeMap<(&'a str, Holder), Use<'a>>,
}

pub fn plan(snapshot: &Snapshot, now: Timestamp) -> Plan {
    let policies = Policy::all(snapshot);
    let planner = Planner::new(snapshot, &policies, now);
    let mut plan = Plan::default();
    for policy in &policies {
        let mut report = Report { failures: policy.failures.clone(), ..Report::default() };
        for source in &policy.sources {
            source.items.iter().for_each(|item| planner.hold_named(&mut plan, &mut report, policy, source, item));
        }
        planner.hold_referenced(&mut plan, &mut report, policy);
        plan.reports.extend(policy.name().map(|name| (name.to_owned(), report)));
    }
    for secret in snapshot.secrets.iter().filter(|secret| secret.is_marked()) {
        planner.review(&mut plan, secret);
    }
    for secret in plan.secrets.values_mut() {
        secret.entries.sort_by(|a, b| a.hold.identity().cmp(&b.hold.identity()));
    }
    plan
}

impl Plan {
    /// Falls back to the holds that the Secrets had, since writing the planned ones failed.
    pub fn abandon_writes(&mut self, failure: &Failure) {
        for SecretPlan { secret, entries, .. } in self.secrets.values_mut() {
            entries.retain(|entry| recorded(secret, entry.hold.identity()).is_some());
            for entry in entries.iter_mut().filter(|entry| entry.verdict == Verdict::Release) {
                entry.verdict = Verdict::Blocked(failure.to_string());
            }
        }
        self.reports.values_mut().for_each(|report| report.failures.push(failure.clone()));
    }

    fn of(&mut self, secret: &Arc<SecretInfo>) -> &mut SecretPlan {
        let fresh = || SecretPlan { secret: secret.clone(), entries: Vec::new(), abandoned: false };
        self.secrets.entry(secret.name.clone()).or_insert_with(fresh)
    }

    fn has(&self, secret: &SecretInfo, hold: &Hold) -> bool {
        let entries = self.secrets.get(&secret.name).into_iter().flat_map(|secret| &secret.entries);
        entries.into_iter().any(|entry| entry.hold.identity() == hold.identity())
    }

    /// Adds a hold that is in use, carrying over what its record knows. False if the Secret cannot take it.
    fn place(&mut self, secret: &Arc<SecretInfo>, mut hold: Hold, recorded: Option<&Hold>) -> bool {
        if let Some(recorded) = recorded {
            hold.since = recorded.since;
            if !can_carry(secret, &hold.finalizer) {
                hold.finalizer.clone_from(&recorded.finalizer);
            }
        }
        let possible = can_carry(secret, &hold.finalizer) && secret.unreadable().is_none();
        if possible && !self.has(secret, &hold) {
            self.of(secret).entries.push(Entry { hold, verdict: Verdict::InUse });
        }
        possible
    }
}

/// The hold that the Secret's record has under this identity.
pub(super) fn recorded<'a>(
    secret: &'a SecretInfo,
    identity: (&Holder, Option<&str>, Option<&str>),
) -> Option<&'a Hold> {
    secret.holds().iter().find(|hold| hold.identity() == identity)
}

impl<'a> Planner<'a> {
    fn new(snapshot: &'a Snapshot, policies: &'a [Policy<'a>], now: Timestamp) -> Self {
        let mut planner = Self { snapshot, now, policies, groups: BTreeMap::new(), uses: BTreeMap::new() };
        let Ok(runtime) = &snapshot.runtime else { return planner };
        let sources = snapshot.profiles.iter().flatten().filter_map(|(_, source)| source.as_ref().ok());
        for Consumers { profile, .. } in sources.filter(|source| source.profile.finds_pods()) {
            planner.groups.insert(&profile.name, Groups::new(profile, runtime));
        }
        let guarded = |secret: &Arc<SecretInfo>| secret.is_marked() || policies.iter().any(|p| p.selects(secret));
        planner.uses = evidence::uses(runtime, |name| snapshot.secret(name).is_some_and(guarded));
        planner
    }

    /// The consumer's pods. `None` if its profile finds none, or if pods cannot be read.
    pub fn group(&self, source: &Consumers, consumer: &str) -> Option<&Group<'a>> {
        Some(self.groups.get(source.profile.name.as_str())?.of(&source.profile, consumer))
    }

    fn hold(&self, policy: &Policy, holder: &Holder, basis: Basis) -> Hold {
        let (guard, finalizer) = (policy.name().map(str::to_owned), policy.finalizer().to_owned());
        Hold { holder: holder.clone(), guard, finalizer, since: whole_second(self.now), basis }
    }

    /// The first phase: whatever a consumer names is held, however the consumer is doing.
    fn hold_named(&self, plan: &mut Plan, report: &mut Report, policy: &Policy, source: &Consumers, item: &Consumer) {
        let Consumers { profile, resource, .. } = source;
        let holder = Holder::new(&profile.spec.kind, &item.name);
        let identity = (&holder, policy.name(), Some(profile.name.as_str()));
        let group = self.group(source, &item.name);
        let claim = |path: usize, generation, from| {
            let path = profile.secret_paths.get(path).map(|path| path.as_str().to_owned()).unwrap_or_default();
            let (profile, group, resource) = (profile.name.clone(), profile.spec.group.clone(), resource.clone());
            let claim = Claim { profile, resource, group, uid: item.uid.clone(), path, generation, from, until: None };
            self.hold(policy, &holder, Basis::Claim(Box::new(claim)))
        };
        let Some(first) = item.named.first() else { return };
        let mut standing = Standing::default();
        if item.unready.is_none() && group.is_none_or(|group| group.unsettled().is_none()) {
            standing.ready_with = Some(first.secret.clone());
        }
        for reference in &item.named {
            let placed =
                self.snapshot.secret(&reference.secret).filter(|s| policy.applies_to(s)).is_some_and(|secret| {
                    let recorded = recorded(secret, identity);
                    let (generation, from) = match recorded.and_then(Hold::claim).filter(|old| old.uid == item.uid) {
                        Some(old) => (old.generation, old.from.clone()),
                        None => {
                            let from =
                                |group: &Group| Cutoff::new(reference.written_at, self.now, group.pods.iter().copied());
                            (item.generation, group.map(from))
                        }
                    };
                    plan.place(secret, claim(reference.path, generation, from), recorded)
                });
            if !placed && !standing.unprotected.contains(&reference.secret) {
                standing.unprotected.push(reference.secret.clone());
            }
        }
        // A rotation that began before we looked shows only in the consumer's status.
        let remembered = item.remembered.iter().filter(|name| !item.names(name));
        for secret in remembered.filter_map(|name| self.snapshot.secret(name)).filter(|s| policy.applies_to(s)) {
            let mut hold = claim(first.path, 0, None);
            let is_new = recorded(secret, identity).is_none() && !plan.has(secret, &hold);
            if is_new && secret.unreadable().is_none() && can_carry(secret, &hold.finalizer) {
                let verdict = self.judge_superseded(secret, &mut hold, source, item);
                plan.of(secret).entries.extend((verdict != Verdict::Release).then_some(Entry { hold, verdict }));
            }
        }
        report.consumers.insert((holder.clone(), Some(profile.name.clone())), standing);
    }

    fn hold_referenced(&self, plan: &mut Plan, report: &mut Report, policy: &Policy) {
        let Ok(runtime) = &self.snapshot.runtime else { return };
        for ((name, holder), used) in &self.uses {
            let Some(secret) = self.snapshot.secret(name).filter(|secret| policy.selects(secret)) else { continue };
            let standing = report.consumers.entry((holder.clone(), None)).or_default();
            let recorded = recorded(secret, (holder, policy.name(), None));
            if !plan.place(secret, self.hold(policy, holder, Basis::Workload), recorded) {
                standing.unprotected.push((*name).to_owned());
            } else if let Some(entry) = plan.of(secret).entries.last_mut().filter(|_| !used.current) {
                let user = used.pod.map_or("an earlier revision".to_owned(), |pod| format!("Pod/{}", pod.name));
                entry.verdict = Verdict::Blocked(format!("{user} still refers to it"));
            }
            if used.current && !runtime.workload(holder).is_some_and(|workload| workload.rolling) {
                standing.ready_with.get_or_insert_with(|| (*name).to_owned());
            }
        }
    }

    /// The second phase: judges each recorded hold that the first did not renew.
    fn review(&self, plan: &mut Plan, secret: &Arc<SecretInfo>) {
        for hold in secret.holds() {
            if !plan.has(secret, hold) {
                let mut hold = hold.clone();
                let verdict = self.judge(plan, secret, &mut hold);
                plan.of(secret).entries.push(Entry { hold, verdict });
            }
        }
        if !plan.of(secret).entries.is_empty() {
            return;
        }
        // Someone erased or garbled the record, so there is no telling whom the finalizer is for.
        plan.of(secret).abandoned = !self.policies.iter().any(|policy| policy.applies_to(secret));
        let why =
            secret.unreadable().map_or(format!("it has {DEFAULT_FINALIZER} but no record of holds"), str::to_owned);
        let message = format!("Secret {}: {why}; `ac-finalizer release` frees it", secret.name);
        for report in plan.reports.values_mut() {
            report.failures.push(Failure::new(Reason::UnreadableRecord, &message));
        }
    }
}

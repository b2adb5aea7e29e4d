//! The steps of one plan: hold what is in use, then judge every other recorded hold. No I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use handover_runtime::whole_second;
use jiff::Timestamp;

use super::{
    evidence::{self, Group, Groups, Use},
    holds::{self, Basis, Claim, Hold, Identity, can_carry},
    inherit::{Inheritance, inherit},
    plan::{Entry, Origin, Plan, Report, SecretPlan, Standing, Verdict},
    policy::Policy,
    summary,
    verdict::{RELEASE, with_way_out},
};
use crate::{
    api::{Cutoff, DEFAULT_FINALIZER},
    cluster::{Consumer, Consumers, Failure, Holder, Reason, Runtime, SecretInfo, Snapshot},
};

pub(super) struct Planner<'a> {
    pub snapshot: &'a Snapshot,
    pub now: Timestamp,
    pub awaits_heir: bool,
    pub policies: &'a [Policy<'a>],
    /// By profile. Empty if pods cannot be read.
    groups: BTreeMap<&'a str, Groups<'a>>,
    pub uses: BTreeMap<(&'a str, Holder), Use<'a>>,
    /// The holders that were seen to be leaving some Secret.
    pub leaving: BTreeSet<Identity<'a>>,
    /// By Secret.
    inherited: BTreeMap<&'a str, Inheritance>,
}

impl<'a> Planner<'a> {
    pub fn new(snapshot: &'a Snapshot, policies: &'a [Policy<'a>], now: Timestamp, awaits_heir: bool) -> Self {
        let inherited = snapshot.secrets.iter().filter_map(|secret| Some((&*secret.name, inherit(secret, policies)?)));
        let (groups, uses) = Default::default();
        let holds = snapshot.secrets.iter().flat_map(|secret| secret.holds());
        let (leaving, inherited) =
            (holds.filter(|hold| hold.until().is_some()).map(Hold::identity).collect(), inherited.collect());
        let mut planner = Self { snapshot, now, awaits_heir, policies, groups, uses, leaving, inherited };
        let Ok(runtime) = &snapshot.runtime else { return planner };
        let sources = snapshot.profiles.iter().flatten().filter_map(|(_, source)| source.as_ref().ok());
        let sources = sources.filter(|source| source.profile.finds_pods() && runtime.gap_in_pods().is_none());
        for Consumers { profile, .. } in sources {
            planner.groups.insert(&profile.name, Groups::new(profile, runtime));
        }
        let guarded = |secret: &Arc<SecretInfo>| secret.is_marked() || policies.iter().any(|p| p.selects(secret));
        planner.uses = evidence::uses(runtime, |name| snapshot.secret(name).is_some_and(guarded));
        planner
    }

    pub fn plan(&self) -> Plan {
        let mut plan = Plan::default();
        for policy in self.policies {
            let mut report = Report { failures: policy.failures.clone(), ..Report::default() };
            for source in &policy.sources {
                source.items.iter().for_each(|item| self.hold_named(&mut plan, &mut report, policy, source, item));
            }
            self.hold_referenced(&mut plan, &mut report, policy);
            plan.is_blind |= policy.blindness().is_some();
            plan.reports.extend(policy.name().map(|name| (name.to_owned(), report)));
        }
        for secret in self.snapshot.secrets.iter().filter(|secret| secret.is_marked()) {
            self.review(&mut plan, secret);
        }
        let mut users = BTreeMap::new();
        for pod in self.snapshot.runtime.iter().flat_map(|runtime| &runtime.pods) {
            pod.secrets.iter().for_each(|secret| _ = users.entry(secret).or_insert(&*pod.name));
        }
        for (name, planned) in &mut plan.secrets {
            self.keep_for_pods(planned, users.get(name).copied());
            planned.entries.retain(|_, entry| entry.origin == Origin::Own || !entry.verdict.lifts());
            for hold in self.inherited.get(&**name).into_iter().flat_map(|inherited| &inherited.replaced) {
                planned.add(hold.clone(), Verdict::Waived, Origin::Own);
            }
        }
        plan
    }

    /// The pods and workloads, if every kind of them could be read.
    pub fn whole_runtime(&self) -> Result<&'a Runtime, &'a Failure> {
        let runtime = self.snapshot.runtime.as_ref()?;
        runtime.gaps().next().map_or(Ok(runtime), Err)
    }

    /// The consumer's pods. `None` if its profile finds none, or if pods cannot be read.
    pub fn group(&self, source: &Consumers, consumer: &str) -> Option<&Group<'a>> {
        Some(self.groups.get(source.profile.name.as_str())?.of(&source.profile, consumer))
    }

    /// The Secret's recorded holds, each under the guard that has it now.
    fn holds<'s>(&'s self, secret: &'s SecretInfo) -> &'s [Hold] {
        self.inherited.get(&*secret.name).map_or(secret.holds(), |inherited| &inherited.holds)
    }

    pub fn recorded<'s>(&'s self, secret: &'s SecretInfo, identity: Identity) -> Option<&'s Hold> {
        holds::find(self.holds(secret), identity)
    }

    /// The recorded summary that has this hold as a member.
    pub fn summary_with<'s>(&'s self, secret: &'s SecretInfo, hold: &Hold) -> Option<&'s Hold> {
        let summary = self.recorded(secret, (&summary::holder_for(hold), hold.guard.as_deref(), hold.profile()))?;
        summary.stands_for(&hold.holder.name).then_some(summary)
    }

    fn hold(&self, policy: &Policy, holder: &Holder, basis: Basis) -> Hold {
        let (guard, finalizer) = (policy.name().map(str::to_owned), policy.finalizer().to_owned());
        Hold { holder: holder.clone(), guard, finalizer, since: whole_second(self.now), basis }
    }

    /// Adds a hold that is in use, carrying over what its record knows. `None` if the Secret cannot take it.
    fn place<'p>(&self, plan: &'p mut Plan, secret: &Arc<SecretInfo>, mut hold: Hold) -> Option<&'p mut Entry> {
        let own = self.recorded(secret, hold.identity()).map(|own| (own, Origin::Own));
        let earlier = own.or_else(|| Some((self.summary_with(secret, &hold)?, Origin::Summary)));
        if let Some((earlier, _)) = earlier {
            hold.since = earlier.since;
            if !can_carry(secret, &hold.finalizer) {
                hold.finalizer.clone_from(&earlier.finalizer);
            }
        }
        let possible = can_carry(secret, &hold.finalizer) && secret.unreadable().is_none();
        possible.then(|| plan.of(secret).add(hold, Verdict::InUse, earlier.map_or(Origin::New, |(_, origin)| origin)))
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
        let is_settled = || group.is_some_and(|group| group.unsettled().is_none()) && self.whole_runtime().is_ok();
        if item.unready.is_none() && (!profile.finds_pods() || is_settled()) {
            standing.ready_with = Some(first.secret.clone());
        }
        let mut unprotected = BTreeSet::new();
        for reference in &item.named {
            let secret = self.snapshot.secret(&reference.secret).filter(|secret| policy.applies_to(secret));
            let placed = secret.is_some_and(|secret| {
                let recorded = self.recorded(secret, identity).and_then(Hold::claim);
                let (generation, from) = match recorded.filter(|old| old.uid == item.uid) {
                    Some(old) => (old.generation, old.from.clone()),
                    // A summary has forgotten when each member began.
                    None if self.summary_with(secret, &claim(reference.path, 0, None)).is_some() => {
                        (item.generation, None)
                    }
                    None => {
                        let from =
                            |group: &Group| Cutoff::new(reference.written_at, self.now, group.pods.iter().copied());
                        (item.generation, group.map(from))
                    }
                };
                self.place(plan, secret, claim(reference.path, generation, from)).is_some()
            });
            if !placed && unprotected.insert(&reference.secret) {
                standing.unprotected.push(reference.secret.clone());
            }
        }
        // A rotation that began before we looked shows only in the consumer's status.
        let remembered = item.remembered.iter().filter(|name| !item.names(name));
        for secret in remembered.filter_map(|name| self.snapshot.secret(name)).filter(|s| policy.applies_to(s)) {
            let mut hold = claim(first.path, 0, None);
            let is_new = self.recorded(secret, identity).or_else(|| self.summary_with(secret, &hold)).is_none();
            let is_loading = self.snapshot.runtime.is_err();
            if is_new && !is_loading && secret.unreadable().is_none() && can_carry(secret, &hold.finalizer) {
                let verdict = self.judge_superseded(secret, &mut hold, source, item);
                plan.of(secret).add(hold, verdict, Origin::New);
            }
        }
        report.consumers.insert((holder.clone(), Some(profile.name.clone())), standing);
    }

    fn hold_referenced(&self, plan: &mut Plan, report: &mut Report, policy: &Policy) {
        let Ok(runtime) = &self.snapshot.runtime else { return };
        for ((name, holder), used) in &self.uses {
            let Some(secret) = self.snapshot.secret(name).filter(|secret| policy.selects(secret)) else { continue };
            let standing = report.consumers.entry((holder.clone(), None)).or_default();
            match self.place(plan, secret, self.hold(policy, holder, Basis::Workload)) {
                Some(entry) => entry.verdict = used.remnant().map_or(Verdict::InUse, Verdict::Blocked),
                None => standing.unprotected.push((*name).to_owned()),
            }
            if used.current && !runtime.workload(holder).is_some_and(|workload| workload.rolling) {
                standing.ready_with.get_or_insert_with(|| (*name).to_owned());
            }
        }
    }

    /// The second phase: judges each recorded hold that the first did not renew.
    fn review(&self, plan: &mut Plan, secret: &Arc<SecretInfo>) {
        let own = self.holds(secret).iter().map(|hold| (hold.clone(), Origin::Own));
        let members = self.holds(secret).iter().flat_map(|hold| self.members(secret, hold));
        for (mut hold, origin) in own.chain(members.map(|hold| (hold, Origin::Summary))) {
            if !plan.of(secret).has(&hold) {
                let verdict = self.judge(plan, secret, &mut hold);
                plan.of(secret).add(hold, verdict, origin);
            }
        }
        if !self.holds(secret).is_empty() || plan.of(secret).entries().any(|entry| !entry.verdict.lifts()) {
            return;
        }
        // Someone erased or garbled the record, so there is no telling whom the finalizer is for.
        let is_unwanted = !self.policies.iter().any(|policy| policy.applies_to(secret));
        plan.of(secret).abandoned = is_unwanted && !self.awaits_heir && !self.snapshot.guards_undefined;
        plan.counts_down |= is_unwanted && self.awaits_heir;
        let why =
            secret.unreadable().map_or(format!("it has {DEFAULT_FINALIZER} but no record of holds"), str::to_owned);
        let message = format!("Secret {}: {why}; {RELEASE} frees it", secret.name);
        for report in plan.reports.values_mut() {
            report.failures.push(Failure::new(Reason::UnreadableRecord, &message));
        }
    }

    /// The holds of whichever members of a summary have left a trace. The summary's own verdict is for the others.
    fn members(&self, secret: &SecretInfo, hold: &Hold) -> Vec<Hold> {
        let mut names = BTreeSet::<&str>::new();
        let source = self.source(hold);
        match (hold.summary().map(|summary| &summary.claim), source) {
            (None, _) | (Some(Some(_)), None) => {}
            (Some(Some(_)), Some(source)) if source.profile.finds_pods() && self.group(source, "").is_none() => {}
            (Some(Some(claim)), Some(source)) => {
                names.extend(source.items.iter().map(|item| item.name.as_str()));
                names.extend(self.groups.get(claim.profile.as_str()).into_iter().flat_map(Groups::names));
            }
            (Some(None), _) => {
                let users = self.uses.keys().filter(|(used, _)| **used == *secret.name).map(|(_, holder)| holder);
                let workloads = self.snapshot.runtime.iter().flat_map(Runtime::workloads);
                let holders = users.chain(workloads.filter(|workload| workload.rolling).map(|workload| &workload.id));
                names.extend(holders.filter(|holder| holder.kind == hold.holder.kind).map(|holder| &*holder.name));
            }
        }
        let member = |name| {
            let mut member = summary::member(hold, name);
            let Some((source, consumer)) = source.and_then(|source| Some((source, source.get(name)?))) else {
                return member;
            };
            if let Some(claim) = member.claim_mut() {
                (claim.uid, claim.generation) = (consumer.uid.clone(), consumer.generation);
            }
            let until = (!consumer.names(&secret.name)).then(|| self.left_by(&member, source, consumer)).flatten();
            if let Some(claim) = member.claim_mut() {
                claim.until = until;
            }
            member
        };
        names.into_iter().filter(|name| hold.stands_for(name)).map(member).collect()
    }

    /// The last word: whatever profiles and selectors say, a guard keeps a hold while a pod refers to the Secret.
    ///
    /// One hold is enough. Otherwise the pods of each consumer of a shared Secret would block all the others.
    fn keep_for_pods(&self, planned: &mut SecretPlan, pod: Option<&str>) {
        let unknown = self.snapshot.runtime.as_ref().map_or_else(Some, Runtime::gap_in_pods);
        let Some(why) = pod.map(|pod| format!("Pod/{pod} still refers to it")).or(unknown.map(Failure::to_string))
        else {
            return;
        };
        let answers = |entry: &&Entry| entry.verdict != Verdict::Release && !entry.hold.is_login();
        let answered: BTreeSet<_> = planned.entries().filter(answers).map(|entry| entry.hold.guard.clone()).collect();
        let released = planned.entries.values_mut().filter(|entry| entry.verdict == Verdict::Release);
        for entry in released.filter(|entry| !entry.hold.is_login()) {
            if !answered.contains(&entry.hold.guard) && (pod.is_some() || entry.origin != Origin::New) {
                let is_asked_for = self.policies.iter().any(|policy| policy.covers(&planned.secret, &entry.hold));
                let verdict = Verdict::Blocked(why.clone());
                entry.verdict = if is_asked_for { verdict } else { with_way_out(verdict) };
            }
        }
    }
}

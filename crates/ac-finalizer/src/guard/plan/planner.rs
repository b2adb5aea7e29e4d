//! A snapshot with its indexes, and the questions that the rules ask of it.

use std::{
    cmp::Ordering,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use handover_runtime::whole_second;
use jiff::Timestamp;

use super::{
    inherit::{Inheritance, inherit},
    output::Plan,
    policy::Policy,
};
use crate::{
    api::{Claim, Cutoff, GuardReason, Hold, HoldId, Holder},
    cluster::{
        Consumer, Consumers, Failure, Group, Groups, Known, Listing, Lookup, Presence, Reference, SecretInfo,
        SecretUse, Workloads, rollout,
    },
    guard::snapshot::Snapshot,
};

pub struct Planner<'a> {
    pub snapshot: &'a Snapshot,
    pub now: Timestamp,
    pub policies: &'a [Policy<'a>],
    /// By profile. Empty if pods cannot be read.
    groups: BTreeMap<&'a str, Groups<'a>>,
    pub uses: BTreeMap<(&'a str, Holder), SecretUse<'a>>,
    /// The holders that were seen to be leaving some Secret.
    pub leaving: BTreeSet<HoldId<'a>>,
    /// By Secret.
    pub inherited: BTreeMap<&'a str, Inheritance>,
}

impl<'a> Planner<'a> {
    pub fn new(snapshot: &'a Snapshot, policies: &'a [Policy<'a>], now: Timestamp) -> Self {
        let inherited =
            snapshot.view.secrets.iter().filter_map(|secret| Some((&*secret.name, inherit(secret, policies)?)));
        let (groups, uses) = Default::default();
        let holds = snapshot.view.secrets.iter().flat_map(|secret| secret.holds());
        let (leaving, inherited) =
            (holds.filter(|hold| hold.until().is_some()).map(Hold::identity).collect(), inherited.collect());
        let mut planner = Self { snapshot, now, policies, groups, uses, leaving, inherited };
        let Ok(workloads) = &snapshot.view.workloads else { return planner };
        let sources = snapshot.view.readable_consumers();
        let sources = sources.filter(|source| source.profile.finds_pods() && workloads.pods_failure().is_none());
        for Consumers { profile, .. } in sources {
            planner.groups.insert(&profile.name, Groups::new(profile, workloads));
        }
        let guarded = |secret: &Arc<SecretInfo>| secret.is_marked() || policies.iter().any(|p| p.selects(secret));
        planner.uses = rollout::uses(workloads, |name| snapshot.view.secret(name).is_some_and(guarded));
        planner
    }

    /// The pods and workloads, if every kind of them could be read.
    pub fn complete_workloads(&self) -> Result<&'a Workloads, &'a Failure> {
        let workloads = self.snapshot.view.workloads.as_ref()?;
        workloads.failures().next().map_or(Ok(workloads), Err)
    }

    /// The consumer's pods. `None` if its profile finds none, or if pods cannot be read.
    pub fn group(&self, source: &Consumers, consumer: &str) -> Option<&Group<'a>> {
        Some(self.groups.get(source.profile.name.as_str())?.of(&source.profile, consumer))
    }

    /// The Secret's recorded holds, each under the guard that has it now.
    pub fn holds<'s>(&'s self, secret: &'s SecretInfo) -> &'s [Hold] {
        self.inherited.get(&*secret.name).map_or(secret.holds(), |inherited| &inherited.holds)
    }

    pub fn recorded<'s>(&'s self, secret: &'s SecretInfo, identity: HoldId) -> Option<&'s Hold> {
        Hold::find(self.holds(secret), identity)
    }

    /// The recorded summary that has this hold as a member.
    pub fn summary_with<'s>(&'s self, secret: &'s SecretInfo, hold: &Hold) -> Option<&'s Hold> {
        let summary = self.recorded(secret, (&hold.summary_holder(), hold.guard.as_deref(), hold.profile()))?;
        summary.stands_for(&hold.holder.name).then_some(summary)
    }

    /// The consumers among which the holder would be.
    pub fn source(&self, hold: &Hold) -> Option<&'a Consumers> {
        let claim = hold.claim()?;
        let source = self.snapshot.view.consumers(&claim.profile).ok()?;
        source.has_kind_of(claim).then_some(source)
    }

    /// An edited profile that misses a reference must not be taken for a consumer that dropped it.
    pub fn no_longer_read(&self, hold: &Hold) -> Option<String> {
        let claim = hold.claim()?;
        let profile = &self.snapshot.view.consumers(&claim.profile).ok()?.profile;
        if self.source(hold).is_none() {
            return Some(unread(claim, &hold.holder.kind));
        }
        (!profile.reads(claim)).then(|| unread(claim, &claim.path))
    }

    /// The answer to a lookup. The plan notes that it depends on it, so that it is made.
    pub fn listing(&self, plan: &mut Plan, lookup: Option<Lookup>) -> Known<&'a Listing> {
        let answer = lookup.and_then(|lookup| {
            let answer = self.snapshot.listings.get(&lookup);
            plan.lookups.insert(lookup);
            answer
        });
        let listing = answer.ok_or_else(|| Failure::new(GuardReason::Loading, "it has yet to be looked up"))?;
        listing.as_ref().map_err(Clone::clone)
    }

    /// Whether the holder exists, where no profile shows it.
    pub fn presence(&self, plan: &mut Plan, hold: &Hold) -> Known<Presence> {
        let listing = self.listing(plan, Lookup::of(hold))?;
        let found = match hold.summary() {
            Some(_) => listing.iter().filter(|(name, _)| hold.stands_for(name)).map(|(_, presence)| presence).max(),
            None => listing.get(&hold.holder.name),
        };
        Ok(found.copied().unwrap_or(Presence::Gone))
    }

    /// When a consumer that has no hold of its own in the record had ceased to name the Secret, at the latest.
    pub fn left_by(&self, hold: &Hold, source: &Consumers, consumer: &Consumer) -> Option<Cutoff> {
        let is_read = self.no_longer_read(hold).is_none() && consumer.unreadable.is_none();
        let pods = &self.group(source, &consumer.name).filter(|_| is_read)?.pods;
        let known = [self.superseded_at(hold, source, consumer), hold.until().map(|until| until.time.0)];
        // Our reading of the clock may be behind, so every pod that there is now counts as earlier.
        let by_now = || pods.iter().map(|pod| pod.created).fold(whole_second(self.now), Timestamp::max);
        let time = known.into_iter().flatten().min().unwrap_or_else(by_now);
        Some(Cutoff::new(Some(time), self.now, pods.iter().copied()))
    }

    /// Whether the consumer has held the Secret of this reference since before it named that of `hold`.
    pub fn is_older(&self, reference: &Reference, hold: &Hold) -> bool {
        self.order(reference, hold) == Some(Ordering::Less)
    }

    /// How the consumer's hold on the Secret of this reference compares in age with `hold`, if there is one.
    fn order(&self, reference: &Reference, hold: &Hold) -> Option<Ordering> {
        let other = self.recorded(self.snapshot.view.secret(&reference.secret)?, hold.identity())?.claim()?;
        hold.claim().filter(|own| own.uid == other.uid).map(|own| other.generation.cmp(&own.generation))
    }

    /// When the name that took this hold's place was written. The apiserver does not date a removal.
    pub fn superseded_at(&self, hold: &Hold, source: &Consumers, consumer: &Consumer) -> Option<Timestamp> {
        let paths = &source.profile.secret_paths;
        let index = paths.iter().position(|path| hold.claim().is_some_and(|claim| claim.path == path.as_str()))?;
        let is_new = |reference: &Reference| {
            let is_summarized = |secret| self.summary_with(secret, hold).is_some();
            let is_unrecorded =
                || !self.snapshot.view.secret(&reference.secret).is_some_and(|secret| is_summarized(secret));
            self.order(reference, hold).map_or_else(is_unrecorded, Ordering::is_gt)
        };
        // Under a wildcard, a name that was there before may be the neighbour of a removed one.
        let mut at_path = consumer.named.iter().filter(|reference| reference.path == index);
        let successor = at_path.find(|reference| !paths[index].has_wildcard() || is_new(reference))?;
        let others = consumer.named.iter().filter_map(|reference| reference.written_at);
        Some(others.fold(successor.written_at?, Timestamp::max))
    }

    /// The holds of whichever members of a summary can be named. The summary's own decision is for the others.
    pub fn members(&self, secret: &SecretInfo, hold: &Hold) -> Vec<Hold> {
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
                let workloads = self.snapshot.view.workloads.iter().flat_map(Workloads::all);
                let holders = users.chain(workloads.filter(|workload| workload.rolling).map(|workload| &workload.id));
                names.extend(holders.filter(|holder| holder.kind == hold.holder.kind).map(|holder| &*holder.name));
            }
        }
        let member = |name| {
            let mut member = hold.member(name);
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
}

/// The command that frees one Secret, as messages advise it.
pub const RELEASE: &str = "`ac-finalizer release --namespace NAMESPACE SECRET`";

/// Says that a profile has been edited so that it misses what a hold was placed for.
pub fn unread(claim: &Claim, what: &str) -> String {
    format!("ConsumerProfile {} no longer reads {what}; restore it, or use {RELEASE}", claim.profile)
}

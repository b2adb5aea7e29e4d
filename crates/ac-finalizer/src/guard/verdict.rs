//! Whether a hold may go. Every path that lacks a fact ends in [`Verdict::Blocked`].

use std::cmp::Ordering;

use handover_runtime::whole_second;
use jiff::{SignedDuration, Timestamp};

use super::{
    evidence::{Group, is_unrolled, predates},
    holds::{Basis, Claim, Hold},
    plan::{Plan, Verdict},
    planner::Planner,
    policy::Policy,
};
use crate::{
    api::Cutoff,
    cluster::{
        Consumer, Consumers, Failure, Inquiry, Known, Pod, Presence, Reason, Reference, Roster, Runtime, SecretInfo,
        Workload,
    },
};

/// Helm deletes a Secret, its guard and its consumer in that order. The consumer gets this long to follow.
const TEARDOWN_GRACE: SignedDuration = SignedDuration::from_secs(10);

fn blocked(why: impl ToString) -> Verdict {
    Verdict::Blocked(why.to_string())
}

impl<'a> Planner<'a> {
    pub(super) fn judge(&self, plan: &mut Plan, secret: &SecretInfo, hold: &mut Hold) -> Verdict {
        if hold.is_login() {
            return self.judge_login(plan, secret, hold);
        }
        let Some(policy) = self.policies.iter().find(|policy| policy.covers(secret, hold)) else {
            return self.judge_unguarded(plan, secret, hold);
        };
        if let Some(failure) = policy.blindness() {
            // If the whole namespace is going, which only a live read tells, the policy no longer applies.
            plan.asks_after_namespace |= secret.deleted.is_some();
            return blocked(failure);
        }
        let verdict = match (hold.claim(), self.source(hold)) {
            (None, _) => self.judge_workload(hold),
            (Some(_), Some(source)) => match source.get(&hold.holder.name) {
                Some(consumer) => self.judge_superseded(secret, hold, source, consumer),
                None => self.judge_deleted(hold, source),
            },
            (Some(claim), None) => match self.inquire(plan, hold) {
                Ok(Presence::Gone) => Verdict::Release,
                Ok(_) => blocked(unread(claim, &hold.holder.kind)),
                Err(failure) => blocked(failure),
            },
        };
        if let Some(why) = self.no_longer_read(hold).filter(|_| verdict != Verdict::Release)
            && let Some(report) = policy.name().and_then(|name| plan.reports.get_mut(name))
        {
            report.failures.push(Failure::new(Reason::ProfileChanged, why));
        }
        verdict
    }

    /// The issuer lifts each resource's own hold. The one that the others share goes last, when none names the Secret.
    fn judge_login(&self, plan: &mut Plan, secret: &SecretInfo, hold: &Hold) -> Verdict {
        if hold.basis == Basis::Login || secret.holds().iter().any(|other| other.basis == Basis::Login) {
            return Verdict::InUse;
        }
        match self.roster(plan, Some(Inquiry::Logins)) {
            Ok(logins) if logins.contains_key(&secret.name) => Verdict::InUse,
            Ok(_) => Verdict::Release,
            Err(failure) => blocked(failure),
        }
    }

    /// The consumers among which the holder would be.
    pub(super) fn source(&self, hold: &Hold) -> Option<&'a Consumers> {
        let claim = hold.claim()?;
        let source = self.snapshot.consumers(&claim.profile).ok()?;
        claim.is_on(source).then_some(source)
    }

    /// An edited profile that misses a reference must not pass for a consumer that dropped it.
    fn no_longer_read(&self, hold: &Hold) -> Option<String> {
        let claim = hold.claim()?;
        let profile = &self.snapshot.consumers(&claim.profile).ok()?.profile;
        if self.source(hold).is_none() {
            return Some(unread(claim, &hold.holder.kind));
        }
        (!claim.is_read_by(profile)).then(|| unread(claim, &claim.path))
    }

    fn roster(&self, plan: &mut Plan, inquiry: Option<Inquiry>) -> Known<&'a Roster> {
        let answer = inquiry.and_then(|inquiry| {
            let answer = self.snapshot.presence.get(&inquiry);
            plan.inquiries.insert(inquiry);
            answer
        });
        let roster = answer.ok_or_else(|| Failure::new(Reason::Loading, "it has yet to be looked up"))?;
        roster.as_ref().map_err(Clone::clone)
    }

    fn inquire(&self, plan: &mut Plan, hold: &Hold) -> Known<Presence> {
        let roster = self.roster(plan, hold.inquiry())?;
        let found = match hold.summary() {
            Some(_) => roster.iter().filter(|(name, _)| hold.stands_for(name)).map(|(_, presence)| presence).max(),
            None => roster.get(&hold.holder.name),
        };
        Ok(found.copied().unwrap_or(Presence::Gone))
    }

    /// Nothing of the workload refers to the Secret any more, but a rollback would until the rollout has succeeded.
    fn judge_workload(&self, hold: &Hold) -> Verdict {
        match self.whole_runtime().map(|runtime| runtime.workload(&hold.holder)) {
            Err(failure) => blocked(failure),
            Ok(Some(workload)) if workload.rolling => blocked("its rollout is not finished"),
            Ok(_) => Verdict::Release,
        }
    }

    fn judge_deleted(&self, hold: &Hold, source: &Consumers) -> Verdict {
        let shared = !source.items.is_empty() && source.profile.group_of_consumer(&hold.holder.name).is_empty();
        let pods = self.group(source, &hold.holder.name).zip(self.snapshot.runtime.as_ref().ok());
        match pods.and_then(|(group, runtime)| group.departing(runtime, shared)) {
            Some(pod) if hold.summary().is_some() => blocked(format!("Pod/{} is not yet gone", pod.name)),
            Some(pod) => blocked(format!("it is deleted, but Pod/{} is not yet gone", pod.name)),
            None => Verdict::Release,
        }
    }

    /// The consumer exists and names the Secret no more. Notes in the hold when that began.
    pub(super) fn judge_superseded(
        &self,
        secret: &SecretInfo,
        hold: &mut Hold,
        source: &Consumers,
        consumer: &Consumer,
    ) -> Verdict {
        if let Some(why) = self.no_longer_read(hold).or_else(|| consumer.unreadable.clone()) {
            return blocked(why);
        }
        let group = self.group(source, &consumer.name);
        let superseded_at = self.superseded_at(hold, source, consumer);
        let returned = !consumer.named.is_empty() && consumer.named.iter().all(|r| self.is_older(r, hold));
        let Basis::Claim(claim) = &mut hold.basis else { return Verdict::InUse };
        if let Some(group) = group {
            claim.until.get_or_insert_with(|| Cutoff::new(superseded_at, self.now, group.pods.iter().copied()));
        }
        if consumer.terminating {
            return blocked("it is being deleted, and keeps its Secrets until it is gone");
        }
        if let Some(why) = &consumer.unready {
            return blocked(why);
        }
        if let Some(missing) = consumer.named.iter().find(|named| self.snapshot.secret(&named.secret).is_none()) {
            return blocked(format!("Secret {}, which it names now, does not exist", missing.secret));
        }
        let (group, until, runtime) = match (group.zip(claim.until.as_ref()), self.whole_runtime()) {
            (Some((group, until)), Ok(runtime)) => (group, until, runtime),
            (_, Err(failure)) if source.profile.finds_pods() => return blocked(failure),
            _ => return Verdict::Release,
        };
        let from = claim.from.as_ref().filter(|_| returned);
        let referrer = group.referrer(&secret.name).map(|referrer| format!("{referrer} still refers to it"));
        referrer.or_else(|| leftover(group, from, until, runtime)).map_or(Verdict::Release, Verdict::Blocked)
    }

    /// When a consumer that has no hold of its own in the record had ceased to name the Secret, at the latest.
    pub(super) fn left_by(&self, hold: &Hold, source: &Consumers, consumer: &Consumer) -> Option<Cutoff> {
        let is_read = self.no_longer_read(hold).is_none() && consumer.unreadable.is_none();
        let pods = &self.group(source, &consumer.name).filter(|_| is_read)?.pods;
        let known = [self.superseded_at(hold, source, consumer), hold.until().map(|until| until.time.0)];
        // Our reading of the clock may be behind, so every pod that there is now counts as earlier.
        let by_now = || pods.iter().map(|pod| pod.created).fold(whole_second(self.now), Timestamp::max);
        let time = known.into_iter().flatten().min().unwrap_or_else(by_now);
        Some(Cutoff::new(Some(time), self.now, pods.iter().copied()))
    }

    /// Whether the consumer has held the Secret of this reference since before it named that of `hold`.
    fn is_older(&self, reference: &Reference, hold: &Hold) -> bool {
        self.order(reference, hold) == Some(Ordering::Less)
    }

    /// How the consumer's hold on the Secret of this reference compares in age with `hold`, if there is one.
    fn order(&self, reference: &Reference, hold: &Hold) -> Option<Ordering> {
        let other = self.recorded(self.snapshot.secret(&reference.secret)?, hold.identity())?.claim()?;
        hold.claim().filter(|own| own.uid == other.uid).map(|own| other.generation.cmp(&own.generation))
    }

    /// When the name that took this hold's place was written. The apiserver does not date a removal.
    fn superseded_at(&self, hold: &Hold, source: &Consumers, consumer: &Consumer) -> Option<Timestamp> {
        let paths = &source.profile.secret_paths;
        let index = paths.iter().position(|path| hold.claim().is_some_and(|claim| claim.path == path.as_str()))?;
        let is_new = |reference: &Reference| {
            let is_summarized = |secret| self.summary_with(secret, hold).is_some();
            let is_unrecorded = || !self.snapshot.secret(&reference.secret).is_some_and(|secret| is_summarized(secret));
            self.order(reference, hold).map_or_else(is_unrecorded, Ordering::is_gt)
        };
        // Under a wildcard, a name that was there before may be the neighbour of a removed one.
        let mut at_path = consumer.named.iter().filter(|reference| reference.path == index);
        let successor = at_path.find(|reference| !paths[index].has_wildcard() || is_new(reference))?;
        let others = consumer.named.iter().filter_map(|reference| reference.written_at);
        Some(others.fold(successor.written_at?, Timestamp::max))
    }

    /// No guard asks for this hold any more. It lasts for a holder that is on its way out, or is leaving the Secret:
    /// a guard that comes later could not tell that it ever had it.
    fn judge_unguarded(&self, plan: &mut Plan, secret: &SecretInfo, hold: &mut Hold) -> Verdict {
        // A copy of a held Secret has its record, and no finalizer.
        if !secret.has_finalizer(&hold.finalizer) {
            return Verdict::Waived;
        }
        // A guard that cannot read one of its profiles may be asking for this hold under that name.
        let guards = || self.policies.iter().filter(|policy| policy.guard.is_some() && hold.guard.is_some());
        let own = guards().find(|policy| policy.name() == hold.guard.as_deref());
        let of_heirs = || guards().filter(|_| hold.claim().is_some()).find_map(Policy::blindness);
        if let Some(failure) = own.map_or_else(of_heirs, Policy::blindness) {
            plan.asks_after_namespace |= secret.deleted.is_some();
            return with_way_out(blocked(failure));
        }
        let presence = match (hold.claim(), self.source(hold)) {
            (Some(_), Some(source)) => match source.get(&hold.holder.name) {
                None => return self.judge_deleted(hold, source),
                Some(consumer) if consumer.terminating => Ok(Presence::Terminating),
                Some(consumer) if consumer.names(&secret.name) => {
                    hold.claim_mut().into_iter().for_each(|claim| claim.until = None);
                    Ok(Presence::Present)
                }
                Some(consumer) if consumer.unreadable.is_some() || self.no_longer_read(hold).is_some() => {
                    Ok(Presence::Present)
                }
                Some(_) if self.snapshot.terminating => Ok(Presence::Present),
                Some(consumer) => return with_way_out(self.judge_superseded(secret, hold, source, consumer)),
            },
            (Some(_), None) => self.inquire(plan, hold),
            (None, _) => match (self.uses.get(&(&*secret.name, hold.holder.clone())), self.whole_runtime()) {
                (_, Err(failure)) => Err(failure.clone()),
                (None, _) => return with_way_out(self.judge_workload(hold)),
                (Some(used), _) if used.leaving => Ok(Presence::Terminating),
                (Some(used), _) => match used.remnant() {
                    Some(why) => return with_way_out(blocked(why)),
                    None => Ok(Presence::Present),
                },
            },
        };
        match presence {
            Ok(Presence::Gone) => return Verdict::Release,
            Ok(Presence::Terminating) => return blocked("it is being deleted, and keeps its Secrets until it is gone"),
            Ok(Presence::Present) => {}
            // These never pass by themselves, and must not trap a user who has opted out.
            Err(Failure { reason: Reason::Forbidden | Reason::KindNotServed, .. }) => {}
            Err(failure) => return blocked(failure),
        }
        if self.snapshot.terminating {
            return blocked("its namespace is being deleted, and it keeps its Secrets until it is gone");
        }
        // Nobody chose to delete this guard: it went with its definition.
        if self.snapshot.guards_undefined && hold.guard.is_some() {
            return with_way_out(blocked("the CRD of its guard was deleted, which frees nothing that is in use"));
        }
        // The Secret that it moves to is kept as well, with what the hold knows of the pods that have had it.
        if self.leaving.contains(&hold.identity()) {
            return with_way_out(blocked("its rotation is not known to be over"));
        }
        if secret.deleted.is_some_and(|deleted| self.now.duration_since(deleted) < TEARDOWN_GRACE) {
            plan.counts_down = true;
            return blocked("the Secret was deleted a moment ago, and the holder may be next");
        }
        if own.is_some() {
            Verdict::Release
        } else if self.awaits_heir && hold.guard.is_some() {
            plan.counts_down = true;
            blocked("its guard was deleted a moment ago, and another may take its place")
        } else {
            Verdict::Waived
        }
    }
}

/// The command that frees one Secret, as messages advise it.
pub(super) const RELEASE: &str = "`ac-finalizer release -n NAMESPACE SECRET`";

/// Tells the way out of a hold that outlasts the user's wish for it.
pub(super) fn with_way_out(verdict: Verdict) -> Verdict {
    match verdict {
        Verdict::Blocked(why) => blocked(format!("{why}; no guard asks for it now, and {RELEASE} frees it")),
        verdict => verdict,
    }
}

/// What may be left of the time before `until`.
///
/// After A to B to A, `from` is when B began. What is older never had B, and nothing will ever replace it.
fn leftover(group: &Group, from: Option<&Cutoff>, until: &Cutoff, runtime: &Runtime) -> Option<String> {
    // A restart is dated by the node's clock, and a cutoff by the apiserver's.
    const NODE_CLOCK_ERROR: SignedDuration = SignedDuration::from_mins(15);
    let never_had_it = |pod: &Pod| {
        let is_long_before = |from: &Cutoff, at| from.time.0.duration_since(at) > NODE_CLOCK_ERROR;
        from.is_some_and(|from| predates(pod, from, runtime) && pod.restarted.is_none_or(|at| is_long_before(from, at)))
    };
    if let Some(pod) = group.pods.iter().find(|pod| predates(pod, until, runtime) && !never_had_it(pod)) {
        return Some(format!("Pod/{} is from before the change", pod.name));
    }
    let never_gave_it = |maker: &Workload| from.zip(maker.written).is_some_and(|(from, at)| at < from.time.0);
    let young = group.pods.iter().filter(|pod| !never_had_it(pod));
    let mut makers = young.filter_map(|pod| runtime.maker(pod));
    match makers.find(|maker| is_unrolled(maker, until) && !never_gave_it(maker)) {
        Some(maker) => Some(format!("{} has not been rolled since the change", maker.id)),
        None => group.unsettled(),
    }
}

fn unread(claim: &Claim, what: &str) -> String {
    format!("ConsumerProfile {} no longer reads {what}; restore it, or use {RELEASE}", claim.profile)
}

//! Whether a hold may go. Every path that lacks a fact ends in [`Verdict::Blocked`].

use std::cmp::Ordering;

use jiff::{SignedDuration, Timestamp};

use super::{
    evidence::{Group, is_unrolled, predates},
    holds::{Basis, Claim, Hold},
    plan::{Plan, Planner, Verdict, recorded},
};
use crate::{
    api::Cutoff,
    cluster::{Consumer, Consumers, Failure, Known, Pod, Presence, Reason, Reference, Runtime, SecretInfo, Workload},
};

/// Helm deletes a Secret, its guard and its consumer in that order. The consumer gets this long to follow.
const TEARDOWN_GRACE: SignedDuration = SignedDuration::from_secs(10);

fn blocked(why: impl ToString) -> Verdict {
    Verdict::Blocked(why.to_string())
}

impl<'a> Planner<'a> {
    pub(super) fn judge(&self, plan: &mut Plan, secret: &SecretInfo, hold: &mut Hold) -> Verdict {
        if hold.basis == Basis::Login {
            return Verdict::InUse;
        }
        let Some(policy) = self.policies.iter().find(|policy| policy.covers(secret, hold)) else {
            return self.judge_unguarded(plan, secret, hold);
        };
        if let Some(failure) = policy.blindness() {
            // If the whole namespace is going, which only a live read tells, the policy no longer applies.
            plan.must_poll |= secret.deleted.is_some();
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

    /// The consumers among which the holder would be.
    fn source(&self, hold: &Hold) -> Option<&'a Consumers> {
        let claim = hold.claim()?;
        let source = self.snapshot.consumers(&claim.profile).ok()?;
        (source.profile.spec.group == claim.group && source.resource == claim.resource).then_some(source)
    }

    /// An edited profile that misses a reference must not pass for a consumer that dropped it.
    fn no_longer_read(&self, hold: &Hold) -> Option<String> {
        let claim = hold.claim()?;
        let profile = &self.snapshot.consumers(&claim.profile).ok()?.profile;
        if self.source(hold).is_none() {
            return Some(unread(claim, &hold.holder.kind));
        }
        (!profile.secret_paths.iter().any(|path| path.as_str() == claim.path)).then(|| unread(claim, &claim.path))
    }

    fn inquire(&self, plan: &mut Plan, hold: &Hold) -> Known<Presence> {
        plan.must_poll = true;
        let answer = hold.inquiry().and_then(|inquiry| {
            plan.inquiries.insert(inquiry.clone());
            self.snapshot.presence.get(&inquiry).cloned()
        });
        answer.unwrap_or_else(|| Err(Failure::new(Reason::Loading, "it has yet to be looked up")))
    }

    /// Nothing of the workload refers to the Secret any more, but a rollback would until the rollout has succeeded.
    fn judge_workload(&self, hold: &Hold) -> Verdict {
        match self.snapshot.runtime.as_ref().map(|runtime| runtime.workload(&hold.holder)) {
            Err(failure) => blocked(failure),
            Ok(Some(workload)) if workload.rolling => blocked("its rollout is not finished"),
            Ok(_) => Verdict::Release,
        }
    }

    fn judge_deleted(&self, hold: &Hold, source: &Consumers) -> Verdict {
        let shared = !source.items.is_empty() && source.profile.group_of_consumer(&hold.holder.name).is_empty();
        let pods = self.group(source, &hold.holder.name).zip(self.snapshot.runtime.as_ref().ok());
        match pods.and_then(|(group, runtime)| group.departing(runtime, shared)) {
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
        let (group, until, runtime) = match (group.zip(claim.until.as_ref()), &self.snapshot.runtime) {
            (Some((group, until)), Ok(runtime)) => (group, until, runtime),
            (_, Err(failure)) if source.profile.finds_pods() => return blocked(failure),
            _ => return Verdict::Release,
        };
        let from = claim.from.as_ref().filter(|_| returned);
        let referrer = group.referrer(&secret.name).map(|referrer| format!("{referrer} still refers to it"));
        referrer.or_else(|| leftover(group, from, until, runtime)).map_or(Verdict::Release, Verdict::Blocked)
    }

    /// Whether the consumer has held the Secret of this reference since before it named that of `hold`.
    fn is_older(&self, reference: &Reference, hold: &Hold) -> bool {
        self.order(reference, hold) == Some(Ordering::Less)
    }

    /// How the consumer's hold on the Secret of this reference compares in age with `hold`, if there is one.
    fn order(&self, reference: &Reference, hold: &Hold) -> Option<Ordering> {
        let other = recorded(self.snapshot.secret(&reference.secret)?, hold.identity())?.claim()?;
        hold.claim().filter(|own| own.uid == other.uid).map(|own| other.generation.cmp(&own.generation))
    }

    /// When the name that took this hold's place was written. The apiserver does not date a removal.
    fn superseded_at(&self, hold: &Hold, source: &Consumers, consumer: &Consumer) -> Option<Timestamp> {
        let paths = &source.profile.secret_paths;
        let index = paths.iter().position(|path| hold.claim().is_some_and(|claim| claim.path == path.as_str()))?;
        let is_new = |reference| self.order(reference, hold).is_none_or(Ordering::is_gt);
        // Under a wildcard, a name that was there before may be the neighbour of a removed one.
        let mut at_path = consumer.named.iter().filter(|reference| reference.path == index);
        let successor = at_path.find(|reference| !paths[index].has_wildcard() || is_new(reference))?;
        let others = consumer.named.iter().filter_map(|reference| reference.written_at);
        Some(others.fold(successor.written_at?, Timestamp::max))
    }

    /// The guard is gone or no longer asks for this hold. It lasts only for a holder that is itself on its way out.
    fn judge_unguarded(&self, plan: &mut Plan, secret: &SecretInfo, hold: &Hold) -> Verdict {
        let source = self.source(hold);
        let presence = match (hold.claim(), source) {
            (Some(_), Some(source)) => Ok(match source.get(&hold.holder.name) {
                None => return self.judge_deleted(hold, source),
                Some(consumer) if consumer.terminating => Presence::Terminating,
                Some(_) => Presence::Present,
            }),
            (Some(_), None) => self.inquire(plan, hold),
            (None, _) => self.snapshot.runtime.as_ref().map_err(Clone::clone).map(|_| {
                match self.uses.get(&(&*secret.name, hold.holder.clone())) {
                    None => Presence::Gone,
                    Some(used) if used.leaving => Presence::Terminating,
                    Some(_) => Presence::Present,
                }
            }),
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
        if secret.deleted.is_some_and(|deleted| self.now.duration_since(deleted) < TEARDOWN_GRACE) {
            plan.must_poll = true;
            return blocked("the Secret was deleted a moment ago, and the holder may be next");
        }
        Verdict::Release
    }
}

/// What may be left of the time before `until`.
///
/// After A to B to A, `from` is when B began. What is older never had B, and nothing will ever replace it.
fn leftover(group: &Group, from: Option<&Cutoff>, until: &Cutoff, runtime: &Runtime) -> Option<String> {
    let never_had_it = |pod: &Pod| {
        from.is_some_and(|from| predates(pod, from, runtime) && pod.restarted.is_none_or(|at| at < from.time.0))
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
    format!("ConsumerProfile {} no longer reads {what}; restore it, or use `ac-finalizer release`", claim.profile)
}

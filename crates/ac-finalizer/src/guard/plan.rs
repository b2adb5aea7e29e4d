//! Which holds each Secret should have.
//!
//! **A hold is placed as soon as a consumer names a Secret, or a pod or a workload refers to it. It is released only
//! when the holder has moved on, is ready, and has no pod left that may have read the Secret; or when the holder and
//! its pods are gone.** Whatever could not be read blocks the release. A user who stops guarding gives up the holds
//! that are at rest, and none of a rotation that is under way.
//!
//! The plan is made from the caches to place holds and to report, and made again from live reads to release them.

mod decision;
mod fit;
mod in_use;
mod inherit;
mod output;
mod planner;
mod policy;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::{SignedDuration, Timestamp};

pub use self::{
    decision::{Decision, Origin, PlannedHold},
    output::{ConsumerKey, ConsumerState, Plan, Report, SecretPlan},
};
use self::{
    planner::{Planner, RELEASE, unread},
    policy::Policy,
};
use super::snapshot::Snapshot;
use crate::{
    api::{Basis, Cutoff, DEFAULT_FINALIZER, GuardReason, Hold},
    cluster::{Consumer, Consumers, Failure, Group, Lookup, Pod, Presence, SecretInfo, Workload, Workloads, rollout},
};

/// Helm deletes a Secret, its guard and its consumer in that order. The consumer gets this long to follow.
const TEARDOWN_GRACE: SignedDuration = SignedDuration::from_secs(10);

pub fn plan(snapshot: &Snapshot, now: Timestamp) -> Plan {
    let policies = Policy::all(snapshot);
    let (planner, mut plan) = (&Planner::new(snapshot, &policies, now), Plan::default());
    for policy in &policies {
        let mut report = Report { failures: policy.failures.clone(), ..Report::default() };
        for source in &policy.sources {
            for consumer in &source.items {
                in_use::hold_named(planner, &mut plan, &mut report, policy, source, consumer);
                hold_remembered(planner, &mut plan, policy, source, consumer);
            }
        }
        in_use::hold_referenced(planner, &mut plan, &mut report, policy);
        plan.is_incomplete |= policy.read_failure().is_some();
        plan.reports.extend(policy.name().map(|name| (name.to_owned(), report)));
    }
    for secret in snapshot.view.secrets.iter().filter(|secret| secret.is_marked()) {
        review(planner, &mut plan, secret);
    }
    let mut users = BTreeMap::new();
    for pod in snapshot.view.workloads.iter().flat_map(|workloads| &workloads.pods) {
        pod.secrets.iter().for_each(|secret| _ = users.entry(secret).or_insert(&*pod.name));
    }
    for (name, planned) in &mut plan.secrets {
        keep_for_pods(planner, planned, users.get(name).copied());
        planned.entries.retain(|_, entry| entry.origin == Origin::Own || !entry.decision.is_released());
        for hold in planner.inherited.get(&**name).into_iter().flat_map(|inherited| &inherited.replaced) {
            planned.add(hold.clone(), Decision::Waived, Origin::Own);
        }
        planned.compare();
    }
    plan
}

/// A rotation that began before the guard did shows only in the consumer's status.
fn hold_remembered(planner: &Planner, plan: &mut Plan, policy: &Policy, source: &Consumers, consumer: &Consumer) {
    let view = &planner.snapshot.view;
    let Some(first) = consumer.named.first().filter(|_| view.workloads.is_ok()) else { return };
    let remembered = consumer.remembered.iter().filter(|name| !consumer.names(name));
    for secret in remembered.filter_map(|name| view.secret(name)).filter(|secret| policy.applies_to(secret)) {
        let mut hold = in_use::consumer_hold(planner, policy, source, consumer, first.path, (0, None));
        let is_new =
            planner.recorded(secret, hold.identity()).or_else(|| planner.summary_with(secret, &hold)).is_none();
        if is_new && secret.unreadable().is_none() && secret.can_carry(&hold.finalizer) {
            let decision = decide_superseded(planner, secret, &mut hold, source, consumer);
            plan.of(secret).add(hold, decision, Origin::New);
        }
    }
}

/// Decides on each recorded hold that is not in use.
fn review(planner: &Planner, plan: &mut Plan, secret: &Arc<SecretInfo>) {
    let own = planner.holds(secret).iter().map(|hold| (hold.clone(), Origin::Own));
    let members = planner.holds(secret).iter().flat_map(|hold| planner.members(secret, hold));
    for (mut hold, origin) in own.chain(members.map(|hold| (hold, Origin::Summary))) {
        if !plan.of(secret).has(&hold) {
            let decision = decide(planner, plan, secret, &mut hold);
            plan.of(secret).add(hold, decision, origin);
        }
    }
    if !planner.holds(secret).is_empty() || plan.of(secret).entries().any(|entry| !entry.decision.is_released()) {
        return;
    }
    // Someone erased or garbled the record, so there is no telling whom the finalizer is for.
    let is_unwanted = !planner.policies.iter().any(|policy| policy.applies_to(secret));
    plan.of(secret).abandoned = is_unwanted && !planner.snapshot.awaits_successor && !planner.snapshot.guards_undefined;
    plan.has_timer |= is_unwanted && planner.snapshot.awaits_successor;
    let why = secret.unreadable().map_or(format!("it has {DEFAULT_FINALIZER} but no record of holds"), str::to_owned);
    let message = format!("Secret {}: {why}; {RELEASE} frees it", secret.name);
    for report in plan.reports.values_mut() {
        report.failures.push(Failure::new(GuardReason::UnreadableRecord, &message));
    }
}

/// Whether a hold that is not in use may go.
fn decide(planner: &Planner, plan: &mut Plan, secret: &SecretInfo, hold: &mut Hold) -> Decision {
    if hold.is_login() {
        return decide_login(planner, plan, secret, hold);
    }
    let Some(policy) = planner.policies.iter().find(|policy| policy.covers(secret, hold)) else {
        return decide_unguarded(planner, plan, secret, hold);
    };
    if let Some(failure) = policy.read_failure() {
        // If the whole namespace is going, which only a live read tells, the policy no longer applies.
        plan.needs_namespace |= secret.deleted.is_some();
        return blocked(failure);
    }
    let decision = match (hold.claim(), planner.source(hold)) {
        (None, _) => decide_workload(planner, hold),
        (Some(_), Some(source)) => match source.get(&hold.holder.name) {
            Some(consumer) => decide_superseded(planner, secret, hold, source, consumer),
            None => decide_deleted(planner, hold, source),
        },
        (Some(claim), None) => match planner.presence(plan, hold) {
            Ok(Presence::Gone) => Decision::Release,
            Ok(_) => blocked(unread(claim, &hold.holder.kind)),
            Err(failure) => blocked(failure),
        },
    };
    if let Some(why) = planner.no_longer_read(hold).filter(|_| decision != Decision::Release)
        && let Some(report) = policy.name().and_then(|name| plan.reports.get_mut(name))
    {
        report.failures.push(Failure::new(GuardReason::ProfileChanged, why));
    }
    decision
}

/// The issuer releases each resource's own hold. The one that the others share goes last, when none names the Secret.
fn decide_login(planner: &Planner, plan: &mut Plan, secret: &SecretInfo, hold: &Hold) -> Decision {
    if hold.basis == Basis::Login || secret.holds().iter().any(|other| other.basis == Basis::Login) {
        return Decision::InUse;
    }
    match planner.listing(plan, Some(Lookup::Logins)) {
        Ok(logins) if logins.contains_key(&secret.name) => Decision::InUse,
        Ok(_) => Decision::Release,
        Err(failure) => blocked(failure),
    }
}

/// Nothing of the workload refers to the Secret any more, but a rollback would until the rollout has succeeded.
fn decide_workload(planner: &Planner, hold: &Hold) -> Decision {
    match planner.complete_workloads().map(|workloads| workloads.get(&hold.holder)) {
        Err(failure) => blocked(failure),
        Ok(Some(workload)) if workload.rolling => blocked("its rollout is not finished"),
        Ok(_) => Decision::Release,
    }
}

/// The consumer is gone, and its pods must be too.
fn decide_deleted(planner: &Planner, hold: &Hold, source: &Consumers) -> Decision {
    let shared = !source.items.is_empty() && source.profile.group_of_consumer(&hold.holder.name).is_empty();
    let pods = planner.group(source, &hold.holder.name).zip(planner.snapshot.view.workloads.as_ref().ok());
    match pods.and_then(|(group, workloads)| group.departing(workloads, shared)) {
        Some(pod) if hold.summary().is_some() => blocked(format!("Pod/{} is not yet gone", pod.name)),
        Some(pod) => blocked(format!("it is deleted, but Pod/{} is not yet gone", pod.name)),
        None => Decision::Release,
    }
}

/// The consumer exists and names the Secret no more. Notes in the hold when that began.
fn decide_superseded(
    planner: &Planner,
    secret: &SecretInfo,
    hold: &mut Hold,
    source: &Consumers,
    consumer: &Consumer,
) -> Decision {
    if let Some(why) = planner.no_longer_read(hold).or_else(|| consumer.unreadable.clone()) {
        return blocked(why);
    }
    let group = planner.group(source, &consumer.name);
    let superseded_at = planner.superseded_at(hold, source, consumer);
    let returned = !consumer.named.is_empty() && consumer.named.iter().all(|r| planner.is_older(r, hold));
    let Basis::Claim(claim) = &mut hold.basis else { return Decision::InUse };
    if let Some(group) = group {
        claim.until.get_or_insert_with(|| Cutoff::new(superseded_at, planner.now, group.pods.iter().copied()));
    }
    if consumer.terminating {
        return blocked("it is being deleted, and keeps its Secrets until it is gone");
    }
    if let Some(why) = &consumer.unready {
        return blocked(why);
    }
    if let Some(missing) = consumer.named.iter().find(|named| planner.snapshot.view.secret(&named.secret).is_none()) {
        return blocked(format!("Secret {}, which it names now, does not exist", missing.secret));
    }
    let (group, until, workloads) = match (group.zip(claim.until.as_ref()), planner.complete_workloads()) {
        (Some((group, until)), Ok(workloads)) => (group, until, workloads),
        (_, Err(failure)) if source.profile.finds_pods() => return blocked(failure),
        _ => return Decision::Release,
    };
    let from = claim.from.as_ref().filter(|_| returned);
    let referrer = group.referrer(&secret.name).map(|referrer| format!("{referrer} still refers to it"));
    referrer.or_else(|| leftover(group, from, until, workloads)).map_or(Decision::Release, Decision::Blocked)
}

/// No guard asks for this hold any more. It lasts for a holder that is on its way out, or is leaving the Secret:
/// a guard that comes later could not tell that it ever had it.
fn decide_unguarded(planner: &Planner, plan: &mut Plan, secret: &SecretInfo, hold: &mut Hold) -> Decision {
    // A copy of a held Secret has its record, and no finalizer.
    if !secret.has_finalizer(&hold.finalizer) {
        return Decision::Waived;
    }
    // A guard that cannot read one of its profiles may be asking for this hold under that name.
    let guards = || planner.policies.iter().filter(|policy| policy.guard.is_some() && hold.guard.is_some());
    let own = guards().find(|policy| policy.name() == hold.guard.as_deref());
    let of_successors = || guards().filter(|_| hold.claim().is_some()).find_map(Policy::read_failure);
    if let Some(failure) = own.map_or_else(of_successors, Policy::read_failure) {
        plan.needs_namespace |= secret.deleted.is_some();
        return with_advice(blocked(failure));
    }
    let presence = match (hold.claim(), planner.source(hold)) {
        (Some(_), Some(source)) => match source.get(&hold.holder.name) {
            None => return decide_deleted(planner, hold, source),
            Some(consumer) if consumer.terminating => Ok(Presence::Terminating),
            Some(consumer) if consumer.names(&secret.name) => {
                hold.claim_mut().into_iter().for_each(|claim| claim.until = None);
                Ok(Presence::Present)
            }
            Some(consumer) if consumer.unreadable.is_some() || planner.no_longer_read(hold).is_some() => {
                Ok(Presence::Present)
            }
            Some(_) if planner.snapshot.view.terminating => Ok(Presence::Present),
            Some(consumer) => return with_advice(decide_superseded(planner, secret, hold, source, consumer)),
        },
        (Some(_), None) => planner.presence(plan, hold),
        (None, _) => match (planner.uses.get(&(&*secret.name, hold.holder.clone())), planner.complete_workloads()) {
            (_, Err(failure)) => Err(failure.clone()),
            (None, _) => return with_advice(decide_workload(planner, hold)),
            (Some(used), _) if used.leaving => Ok(Presence::Terminating),
            (Some(used), _) => match used.leftover() {
                Some(why) => return with_advice(blocked(why)),
                None => Ok(Presence::Present),
            },
        },
    };
    match presence {
        Ok(Presence::Gone) => return Decision::Release,
        Ok(Presence::Terminating) => return blocked("it is being deleted, and keeps its Secrets until it is gone"),
        Ok(Presence::Present) => {}
        // These never end by themselves, and must not trap a user who has opted out.
        Err(failure) if matches!(failure.reason, GuardReason::Forbidden | GuardReason::KindNotServed) => {}
        Err(failure) => return blocked(failure),
    }
    if planner.snapshot.view.terminating {
        return blocked("its namespace is being deleted, and it keeps its Secrets until it is gone");
    }
    // Nobody chose to delete this guard: it went with its definition.
    if planner.snapshot.guards_undefined && hold.guard.is_some() {
        return with_advice(blocked("the CRD of its guard was deleted, which frees nothing that is in use"));
    }
    // The Secret that it moves to is kept as well, with what the hold knows of the pods that have had it.
    if planner.leaving.contains(&hold.identity()) {
        return with_advice(blocked("its rotation may not have finished"));
    }
    if secret.deleted.is_some_and(|deleted| planner.now.duration_since(deleted) < TEARDOWN_GRACE) {
        plan.has_timer = true;
        return blocked("the Secret was deleted a moment ago, and the holder may be next");
    }
    if own.is_some() {
        Decision::Release
    } else if planner.snapshot.awaits_successor && hold.guard.is_some() {
        plan.has_timer = true;
        blocked("its guard was deleted a moment ago, and another may take its place")
    } else {
        Decision::Waived
    }
}

/// Whatever profiles and selectors say, a guard keeps a hold while a pod refers to the Secret.
///
/// One hold is enough. Otherwise the pods of each consumer of a shared Secret would block all the others.
fn keep_for_pods(planner: &Planner, planned: &mut SecretPlan, pod: Option<&str>) {
    let unknown = planner.snapshot.view.workloads.as_ref().map_or_else(Some, Workloads::pods_failure);
    let Some(why) = pod.map(|pod| format!("Pod/{pod} still refers to it")).or(unknown.map(Failure::to_string)) else {
        return;
    };
    let is_kept = |entry: &&PlannedHold| entry.decision != Decision::Release && !entry.hold.is_login();
    let kept_by: BTreeSet<_> = planned.entries().filter(is_kept).map(|entry| entry.hold.guard.clone()).collect();
    let released = planned.entries.values_mut().filter(|entry| entry.decision == Decision::Release);
    for entry in released.filter(|entry| !entry.hold.is_login()) {
        if !kept_by.contains(&entry.hold.guard) && (pod.is_some() || entry.origin != Origin::New) {
            let is_asked_for = planner.policies.iter().any(|policy| policy.covers(&planned.secret, &entry.hold));
            let decision = Decision::Blocked(why.clone());
            entry.decision = if is_asked_for { decision } else { with_advice(decision) };
        }
    }
}

/// What may be left of the time before `until`.
///
/// After A to B to A, `from` is when B began. What is older never had B, and nothing will ever replace it.
fn leftover(group: &Group, from: Option<&Cutoff>, until: &Cutoff, workloads: &Workloads) -> Option<String> {
    // A restart is dated by the node's clock, and a cutoff by the apiserver's.
    const NODE_CLOCK_ERROR: SignedDuration = SignedDuration::from_mins(15);
    let never_had_it = |pod: &Pod| {
        let is_long_before = |from: &Cutoff, at| from.time.0.duration_since(at) > NODE_CLOCK_ERROR;
        from.is_some_and(|from| {
            rollout::predates(pod, from, workloads) && pod.restarted.is_none_or(|at| is_long_before(from, at))
        })
    };
    if let Some(pod) = group.pods.iter().find(|pod| rollout::predates(pod, until, workloads) && !never_had_it(pod)) {
        return Some(format!("Pod/{} is from before the change", pod.name));
    }
    let never_gave_it = |workload: &Workload| from.zip(workload.written).is_some_and(|(from, at)| at < from.time.0);
    let young = group.pods.iter().filter(|pod| !never_had_it(pod));
    let mut owners = young.filter_map(|pod| workloads.workload_of(pod));
    match owners.find(|workload| rollout::is_unrolled(workload, until) && !never_gave_it(workload)) {
        Some(workload) => Some(format!("{} has not been rolled since the change", workload.id)),
        None => group.unfinished(),
    }
}

fn blocked(why: impl ToString) -> Decision {
    Decision::Blocked(why.to_string())
}

/// Adds how to free a hold that no guard asks for any more.
fn with_advice(decision: Decision) -> Decision {
    match decision {
        Decision::Blocked(why) => blocked(format!("{why}; no guard covers it any more, and {RELEASE} frees it")),
        decision => decision,
    }
}

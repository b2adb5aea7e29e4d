//! Turns a plan into the status of one guard.

use std::collections::{BTreeMap, BTreeSet};

use handover_common::{
    conditions::{self, Because, Conditions, Finding, READY, STALLED, Status},
    one_line, truncate,
};
use handover_runtime::whole_second;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;

use crate::{
    api::{ConsumerStatus, CredentialGuard, CredentialGuardStatus, EXPIRING, GuardReason},
    cluster::Failure,
    guard::{
        plan::{ConsumerKey, ConsumerState, Decision, Plan, PlannedHold, Report},
        snapshot::expiry::Expiries,
    },
    name::printable,
    summarize,
};

/// These keep the object well under the apiserver's limit on size.
const MOST_CONSUMERS: usize = 2000;
const MOST_NAMES: usize = 200;
const LONGEST_REASON: usize = 2048;
const LARGEST_LIST: usize = 1 << 20;

/// `None` if the guard is not in force.
pub fn of(guard: &CredentialGuard, plan: &Plan, expiries: &Expiries, now: Timestamp) -> Option<CredentialGuardStatus> {
    let report = plan.reports.get(&guard.name_any())?;
    let before = guard.status.clone().unwrap_or_default();
    let mut consumers = consumers(guard, plan, report, &before.consumers);

    // A failed read must not end a warning, also if this process has never known more.
    let warned = conditions::find(&before.conditions, EXPIRING).filter(|_| expiries.is_partial).cloned();
    let mut list = before.conditions;
    let mut conditions = Conditions::new(&mut list, guard.metadata.generation, now);
    let unprotected = consumers.iter().flat_map(|consumer| {
        consumer.unprotected.iter().map(move |secret| {
            let ConsumerStatus { kind, name, .. } = consumer;
            let message = format!("{kind}/{name} names Secret {secret}, which is missing or cannot be held");
            GuardReason::Unprotected.because(message)
        })
    });
    let failures: BTreeSet<_> = report.failures.iter().map(|it| it.finding.clone()).chain(unprotected).collect();
    conditions.remove(STALLED);
    match failures.first() {
        None => _ = conditions.set(READY, true, "Guarding", "Every Secret that a consumer names is held"),
        Some(Finding { reason, .. }) => {
            let (name, message) = (format!("{reason:?}"), summarize(&failures));
            conditions.set(READY, false, &name, &message);
            if *reason == GuardReason::InvalidSpec {
                conditions.set(STALLED, true, &name, &message);
            }
        }
    }

    let expiring = consumers.iter().flat_map(|consumer| {
        consumer.held.iter().filter_map(move |secret| {
            let expiry = expiries.known.get(secret).filter(|expiry| expiry.warn_from <= now)?;
            Some(format!(
                "{}/{} holds Secret {secret}, whose credential expires at {}",
                consumer.kind, consumer.name, expiry.at
            ))
        })
    });
    match Some(summarize(expiring)).filter(|message| !message.is_empty()).or(warned.map(|old| old.message)) {
        None => conditions.remove(EXPIRING),
        Some(message) => conditions.set(EXPIRING, true, "ExpiresSoon", &message),
    };
    let held = consumers.iter().flat_map(|consumer| &consumer.held).filter_map(|secret| expiries.known.get(secret));
    let stored = before.first_expiry.filter(|_| expiries.is_partial);
    let first_expiry = held.map(|expiry| Time(whole_second(expiry.at))).chain(stored).min();

    let holds = consumers.iter().map(|consumer| consumer.held.len()).sum::<usize>().try_into().unwrap_or(i64::MAX);
    abridge(&mut consumers);
    Some(CredentialGuardStatus {
        observed_generation: guard.metadata.generation,
        conditions: list,
        holds,
        first_expiry,
        consumers,
    })
}

/// The status of a guard whose Secrets cannot be watched. It claims nothing new about them, and ends no warning.
pub fn unwatched(guard: &CredentialGuard, failure: &Failure, now: Timestamp) -> CredentialGuardStatus {
    let mut status = guard.status.clone().unwrap_or_default();
    let (generation, reason) = (guard.metadata.generation, format!("{:?}", failure.reason));
    status.observed_generation = generation;
    status.conditions.retain(|condition| [READY, EXPIRING].contains(&condition.type_.as_str()));
    status.conditions.iter_mut().for_each(|condition| condition.observed_generation = generation);
    Conditions::new(&mut status.conditions, generation, now).set(READY, Status::Unknown, &reason, &failure.message);
    status
}

/// Leaves out what a status has no room for, first the consumers with nothing to report.
fn abridge(consumers: &mut Vec<ConsumerStatus>) {
    for consumer in consumers.iter_mut() {
        consumer.held.truncate(MOST_NAMES);
        consumer.unprotected.truncate(MOST_NAMES);
    }
    let size = |consumer: &ConsumerStatus| serde_json::to_vec(consumer).map_or(0, |json| json.len());
    if consumers.len() <= MOST_CONSUMERS && consumers.iter().map(size).sum::<usize>() <= LARGEST_LIST {
        return;
    }
    consumers.sort_by_key(|consumer| consumer.blocked_by.is_none() && consumer.unprotected.is_empty());
    let mut room = LARGEST_LIST;
    consumers.retain(|consumer| room.checked_sub(size(consumer)).inspect(|left| room = *left).is_some());
    consumers.truncate(MOST_CONSUMERS);
}

fn consumers(guard: &CredentialGuard, plan: &Plan, report: &Report, before: &[ConsumerStatus]) -> Vec<ConsumerStatus> {
    let mut held: BTreeMap<ConsumerKey, Vec<(&str, &PlannedHold)>> =
        report.consumers.keys().map(|key| (key.clone(), Vec::new())).collect();
    for (secret, planned) in &plan.secrets {
        let own = planned.entries().filter(|entry| entry.hold.guard == guard.metadata.name);
        for entry in own.filter(|entry| !entry.decision.is_released()) {
            let key = (entry.hold.holder.clone(), entry.hold.profile().map(str::to_owned));
            held.entry(key).or_default().push((secret, entry));
        }
    }
    let proven_before: BTreeMap<_, _> = (before.iter())
        .map(|old| ((&*old.kind, &*old.name, &old.profile), old.application_credential_secret.as_deref()))
        .collect();
    let describe = |(key, entries): (&ConsumerKey, &Vec<(&str, &PlannedHold)>)| {
        let (holder, profile) = key;
        let state = report.consumers.get(key);
        let earlier = proven_before.get(&(&*holder.kind, &*holder.name, profile)).copied().flatten();
        let blocks = entries.iter().filter_map(|(secret, entry)| match &entry.decision {
            Decision::Blocked(why) => Some(format!("{secret}: {why}")),
            Decision::InUse | Decision::Release | Decision::Waived => None,
        });
        ConsumerStatus {
            kind: printable(&holder.kind),
            name: printable(&holder.name),
            profile: profile.as_deref().map(printable),
            application_credential_secret: proven(state, entries, earlier).map(str::to_owned),
            held: entries.iter().map(|(secret, _)| (*secret).to_owned()).collect(),
            unprotected: state.map(|state| state.unprotected.clone()).unwrap_or_default(),
            blocked_by: Some(truncate(&one_line(&summarize(blocks)), LONGEST_REASON).to_owned())
                .filter(|text| !text.is_empty()),
        }
    };
    held.iter().map(describe).collect()
}

/// A Secret is proven when the consumer is ready with it and holds nothing older. Until then, the last one is kept.
fn proven<'a>(
    state: Option<&'a ConsumerState>,
    entries: &[(&str, &PlannedHold)],
    earlier: Option<&'a str>,
) -> Option<&'a str> {
    let moved_on = entries.iter().all(|(_, entry)| entry.decision == Decision::InUse);
    let is_held = |name: &&str| entries.iter().any(|(secret, _)| secret == name);
    let ready_with = state.and_then(|state| state.ready_with.as_deref());
    ready_with.filter(|_| moved_on).filter(is_held).or(earlier.filter(is_held))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_that_is_too_large_keeps_those_with_something_to_report() {
        let idle = ConsumerStatus { held: vec!["x".repeat(253); 4], ..ConsumerStatus::default() };
        let blocked = ConsumerStatus { blocked_by: Some("a pod".to_owned()), ..idle.clone() };
        let mut consumers = [vec![idle; 1500], vec![blocked.clone()]].concat();
        abridge(&mut consumers);
        assert_eq!(consumers[0], blocked);
        assert!((900..1000).contains(&consumers.len()), "{}", consumers.len());
    }
}

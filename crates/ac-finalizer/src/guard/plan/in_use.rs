//! Holds what is in use.

use std::{collections::BTreeSet, sync::Arc};

use handover_runtime::whole_second;

use super::{
    decision::{Decision, Origin, PlannedHold},
    output::{ConsumerState, Plan, Report},
    planner::Planner,
    policy::Policy,
};
use crate::{
    api::{Basis, Claim, Cutoff, Hold, Holder},
    cluster::{Consumer, Consumers, Group, SecretInfo},
};

fn hold(planner: &Planner, policy: &Policy, holder: &Holder, basis: Basis) -> Hold {
    let (guard, finalizer) = (policy.name().map(str::to_owned), policy.finalizer().to_owned());
    Hold { holder: holder.clone(), guard, finalizer, since: whole_second(planner.now), basis }
}

/// Adds a hold that is in use, carrying over what its record knows. `None` if the Secret cannot take it.
fn place<'p>(
    planner: &Planner,
    plan: &'p mut Plan,
    secret: &Arc<SecretInfo>,
    mut hold: Hold,
) -> Option<&'p mut PlannedHold> {
    let own = planner.recorded(secret, hold.identity()).map(|own| (own, Origin::Own));
    let earlier = own.or_else(|| Some((planner.summary_with(secret, &hold)?, Origin::Summary)));
    if let Some((earlier, _)) = earlier {
        hold.since = earlier.since;
        if !secret.can_carry(&hold.finalizer) {
            hold.finalizer.clone_from(&earlier.finalizer);
        }
    }
    let possible = secret.can_carry(&hold.finalizer) && secret.unreadable().is_none();
    possible.then(|| plan.of(secret).add(hold, Decision::InUse, earlier.map_or(Origin::New, |(_, origin)| origin)))
}

/// Whatever a consumer names is held, however the consumer is doing.
pub fn hold_named(
    planner: &Planner,
    plan: &mut Plan,
    report: &mut Report,
    policy: &Policy,
    source: &Consumers,
    item: &Consumer,
) {
    let profile = &source.profile;
    let holder = Holder::new(&profile.spec.kind, &item.name);
    let identity = (&holder, policy.name(), Some(profile.name.as_str()));
    let group = planner.group(source, &item.name);
    let claim = |path, generation, from| consumer_hold(planner, policy, source, item, path, (generation, from));
    let Some(first) = item.named.first() else { return };
    let mut state = ConsumerState::default();
    let is_finished =
        || group.is_some_and(|group| group.unfinished().is_none()) && planner.complete_workloads().is_ok();
    if item.unready.is_none() && (!profile.finds_pods() || is_finished()) {
        state.ready_with = Some(first.secret.clone());
    }
    let mut unprotected = BTreeSet::new();
    for reference in &item.named {
        let secret = planner.snapshot.view.secret(&reference.secret).filter(|secret| policy.applies_to(secret));
        let placed = secret.is_some_and(|secret| {
            let recorded = planner.recorded(secret, identity).and_then(Hold::claim);
            let (generation, from) = match recorded.filter(|old| old.uid == item.uid) {
                Some(old) => (old.generation, old.from.clone()),
                // A summary has forgotten when each member began.
                None if planner.summary_with(secret, &claim(reference.path, 0, None)).is_some() => {
                    (item.generation, None)
                }
                None => {
                    let from =
                        |group: &Group| Cutoff::new(reference.written_at, planner.now, group.pods.iter().copied());
                    (item.generation, group.map(from))
                }
            };
            place(planner, plan, secret, claim(reference.path, generation, from)).is_some()
        });
        if !placed && unprotected.insert(&reference.secret) {
            state.unprotected.push(reference.secret.clone());
        }
    }
    report.consumers.insert((holder.clone(), Some(profile.name.clone())), state);
}

/// Holds each selected Secret for the pods and workloads that refer to it.
pub fn hold_referenced(planner: &Planner, plan: &mut Plan, report: &mut Report, policy: &Policy) {
    let Ok(workloads) = &planner.snapshot.view.workloads else { return };
    for ((name, holder), used) in &planner.uses {
        let Some(secret) = planner.snapshot.view.secret(name).filter(|secret| policy.selects(secret)) else { continue };
        let state = report.consumers.entry((holder.clone(), None)).or_default();
        match place(planner, plan, secret, hold(planner, policy, holder, Basis::Workload)) {
            Some(entry) => entry.decision = used.leftover().map_or(Decision::InUse, Decision::Blocked),
            None => state.unprotected.push((*name).to_owned()),
        }
        if used.current && !workloads.get(holder).is_some_and(|workload| workload.rolling) {
            state.ready_with.get_or_insert_with(|| (*name).to_owned());
        }
    }
}

/// A consumer's hold on the Secret that it has named at the profile's `path` since this generation and cutoff.
pub fn consumer_hold(
    planner: &Planner,
    policy: &Policy,
    source: &Consumers,
    item: &Consumer,
    path: usize,
    (generation, from): (i64, Option<Cutoff>),
) -> Hold {
    let Consumers { profile, resource, .. } = source;
    let claim = Claim {
        profile: profile.name.clone(),
        resource: resource.clone(),
        group: profile.spec.group.clone(),
        uid: item.uid.clone(),
        path: profile.secret_paths.get(path).map(|path| path.as_str().to_owned()).unwrap_or_default(),
        generation,
        from,
        until: None,
    };
    hold(planner, policy, &Holder::new(&profile.spec.kind, &item.name), Basis::Claim(Box::new(claim)))
}

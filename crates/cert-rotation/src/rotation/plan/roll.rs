//! The roll itself: what to write, and what to say about it.

use std::time::Duration;

use handover_common::{conditions::Finding, truncate};
use handover_runtime::whole_second;
use jiff::{SignedDuration, Timestamp};

use super::{
    planner::{Planner, after},
    pod_states::SourceState,
};
use crate::{
    api::{EventReason, record::Roll},
    material::Verdict,
};

#[derive(Debug)]
pub struct RollAction {
    pub method: Method,
    /// The note of `CertRotated`.
    pub note: String,
    /// The Warnings that go with it.
    pub warnings: Vec<Finding<EventReason>>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Method {
    /// Put this hash on the template.
    Stamp(String),
    /// The template has the right hash, and its pods do not: put this time on it.
    Touch(Timestamp),
    /// Have Argo replace the pods that were created before this time.
    Restart(Timestamp),
}

/// The roll as it is recorded, and as it is made.
pub fn roll(planner: &Planner<'_>) -> (Roll, RollAction) {
    let hash = planner.states.stamp();
    let method = if planner.policy.restart {
        // Creation times are whole seconds, and a pod of this very second must go too.
        Method::Restart(after(whole_second(planner.now), Duration::from_secs(1)))
    } else if planner.workload.stamp.as_deref() == Some(&hash) {
        Method::Touch(planner.now)
    } else {
        Method::Stamp(hash.clone())
    };
    let mut causes: Vec<SourceState<'_>> = planner.states.changed().collect();
    if causes.is_empty() {
        causes.extend(planner.states.with_content());
    }
    let describe = |state: &SourceState<'_>| match state.source.leaf() {
        Some(leaf) => format!("{} (valid until {})", state.id(), leaf.expires),
        None => state.id().to_string(),
    };
    let names: Vec<String> = causes.iter().map(describe).collect();
    let note = format!("rolling onto {}; hash {}", truncate(&names.join(", "), 900), truncate(&hash, 8));
    let roll = Roll {
        at: planner.now,
        changes: planner.record.changes,
        sources: causes.iter().map(|state| state.id().clone()).collect(),
        stamp: (!planner.policy.restart).then(|| hash.into()),
        tries: planner.roll().map_or(0, |earlier| earlier.tries).saturating_add(1),
        timeout: planner.snapshot.intervals.rollout_timeout.try_into().unwrap_or(SignedDuration::MAX),
        replicas: planner.workload.progress.desired,
        completed: false,
    };
    let warnings = causes.iter().flat_map(|state| warnings(*state, planner.now)).collect();
    (roll, RollAction { method, note, warnings })
}

fn warnings(state: SourceState<'_>, now: Timestamp) -> Vec<Finding<EventReason>> {
    let mut warnings = Vec::new();
    if let Verdict::CannotTell(doubt) = state.verdict(now) {
        let message = format!("rolling onto {} without a full check: {doubt}", state.id());
        warnings.push(Finding { reason: EventReason::CertUnverified, message });
    }
    let was_replaced = state.history.revisions.iter().rev().skip(1).any(|revision| revision.digest.is_some());
    if was_replaced && state.source.content.as_ref().is_some_and(|content| content.immutable) {
        let advice = "a kubelet may still serve its cached copy to new pods; give each new content a new name";
        let message = format!("{} is immutable and was replaced: {advice}", state.id());
        warnings.push(Finding { reason: EventReason::ImmutableReplaced, message });
    }
    warnings
}

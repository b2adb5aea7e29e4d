//! Decides whether a reconcile is repeated although every write has succeeded.

use super::delivered::{Delivered, Delivery};
use crate::{
    api::{Finding, Reason},
    publisher::snapshot::Snapshot,
};

/// Whether something is in the way that may clear without any change that a watch or a check would show. `differences`
/// is why `MatchesUpstream` is not true.
pub fn may_clear(snapshot: &Snapshot, delivery: Option<&Delivery>, differences: Option<&Finding>) -> bool {
    let in_delivery = |Delivery { delivered, rollout, .. }: &Delivery| {
        let Delivered { desired, pcrs, unrecorded, .. } = delivered;
        let deployment = rollout.as_ref().and_then(|rollout| rollout.blocker.as_ref());
        let doubts = [deployment, pcrs.as_ref().err(), desired.keep_pcrs.as_ref(), desired.keep_keys.as_ref()];
        deployment
            .is_some_and(|why| matches!(why.reason, Reason::DeploymentFailed | Reason::NotOurs | Reason::LeaseLost))
            || doubts.into_iter().flatten().any(|why| why.reason.is_unknown())
            || unrecorded.is_some()
            || differences.is_some_and(|why| why.reason != Reason::DiffersFromUpstream)
            || snapshot.approved.operator.doubt().is_some()
    };
    snapshot.awaits_crd() || snapshot.nodes.is_err() || delivery.is_some_and(in_delivery)
}

//! Decides which release serves a namespace.
//!
//! The Lease is not renewed at rest. Another release that wants the namespace marks the Lease, and takes it if the
//! holder has not removed the mark within the Lease's duration.

use std::time::Duration;

use handover_runtime::calls::{is_lost_race, is_refusal, status_code};
use kube::ResourceExt;

use super::snapshot::{Snapshot, WANTED_BY};
use crate::intervals::Intervals;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Step {
    Keep,
    /// Name this release as the holder, and remove the mark.
    Acquire,
    Mark,
    Wait(Duration),
}

pub fn plan(snapshot: &Snapshot, release: &str) -> Step {
    let Snapshot { lease, unchanged_for, .. } = snapshot;
    let is_marked = lease.annotations().contains_key(WANTED_BY);
    let seconds = lease.spec.as_ref().and_then(|spec| spec.lease_duration_seconds?.try_into().ok());
    // No release asks for longer, and one edit of the Lease must not stop withdrawals for years.
    let patience = Duration::from_secs(seconds.unwrap_or(1)).min(Intervals::DEFAULT.outage());
    let left = patience.saturating_sub(unchanged_for.unwrap_or_default());
    match snapshot.holder() {
        "" => Step::Acquire,
        own if own == release && is_marked => Step::Acquire,
        own if own == release => Step::Keep,
        _ if !is_marked && (unchanged_for.is_none() || left.is_zero()) => Step::Mark,
        _ if left.is_zero() => Step::Acquire,
        _ => Step::Wait(left),
    }
}

/// Whether the release serves the namespace although it could not acquire the Lease. The read showed no other holder.
/// A namespace that is being deleted takes no Lease, and its finalizers must go even if the holder has.
pub fn serves_without_lease(snapshot: &Snapshot, release: &str, error: &kube::Error) -> bool {
    ["", release].contains(&snapshot.holder())
        && (is_refusal(error) || (snapshot.was_ours.is_none() && !is_lost_race(error)))
}

/// What follows a failed call.
pub enum Recovery {
    Retry,
    /// Try again at the next resync.
    Wait,
    /// The namespace has gone.
    Forget,
    /// Without the right to read the Lease, the namespace must not go unserved.
    ServeAndWarn,
}

pub fn recovery(error: &kube::Error, was_seen: bool) -> Recovery {
    match status_code(error) {
        Some(404) if was_seen => Recovery::Forget,
        Some(404) => Recovery::Wait,
        _ if is_refusal(error) => Recovery::ServeAndWarn,
        _ => Recovery::Retry,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_namespace_is_taken_only_from_a_holder_that_leaves_the_mark() {
        let wait = |seconds| Step::Wait(Duration::from_secs(seconds));
        for (case, holder, is_marked, unchanged_for, expected) in [
            ("nobody has it", "", false, None, Step::Acquire),
            ("we have it", "us", false, Some(99), Step::Keep),
            ("another asks for ours", "us", true, Some(0), Step::Acquire),
            ("another has it", "them", false, None, Step::Mark),
            ("it has just removed our mark", "them", false, Some(0), wait(30)),
            ("it is time to ask again", "them", false, Some(30), Step::Mark),
            ("our mark is fresh", "them", true, Some(10), wait(20)),
            ("our mark has stayed, whatever duration the Lease claims", "them", true, Some(30), Step::Acquire),
        ] {
            let annotations = is_marked.then(|| json!({WANTED_BY: "someone"}));
            let spec = json!({"holderIdentity": holder, "leaseDurationSeconds": i32::MAX});
            let lease =
                serde_json::from_value(json!({"metadata": {"annotations": annotations}, "spec": spec})).unwrap();
            let snapshot = Snapshot { lease, was_ours: None, unchanged_for: unchanged_for.map(Duration::from_secs) };
            assert_eq!(plan(&snapshot, "us"), expected, "{case}");
        }
    }
}

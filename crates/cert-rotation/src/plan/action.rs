//! The roll itself: what to write, and what to say about it.

use std::time::Duration;

use handover_common::truncate;
use handover_runtime::whole_second;
use jiff::{SignedDuration, Timestamp};

use super::{Case, after, census::Tracked};
use crate::{
    gate::Ticket,
    material::Verdict,
    record::{Pending, Roll},
};

#[derive(Debug)]
pub struct Action {
    pub method: Method,
    /// What the gate must admit. `None` if the certificate in use is about to expire.
    pub ticket: Option<Ticket>,
    /// The note of `CertRotated`.
    pub note: String,
    /// The reasons and notes of the Warnings that go with it.
    pub warnings: Vec<(&'static str, String)>,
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

impl Case<'_> {
    pub(super) fn make_roll(&self, pending: Pending) -> (Roll, Action) {
        let hash = self.census.stamp();
        let method = if self.snapshot.policy.restart {
            // Creation times are whole seconds, and a pod of this very second must go too.
            Method::Restart(after(whole_second(self.now), Duration::from_secs(1)))
        } else if self.snapshot.stamp == Some(&hash) {
            Method::Touch(self.now)
        } else {
            Method::Stamp(hash.clone())
        };
        let mut causes: Vec<Tracked<'_>> = self.census.changed().collect();
        if causes.is_empty() {
            causes.extend(self.census.with_content());
        }
        let describe = |tracked: &Tracked<'_>| match tracked.source.leaf() {
            Some(leaf) => format!("{} (valid until {})", tracked.id(), leaf.expires),
            None => tracked.id().to_string(),
        };
        let names: Vec<String> = causes.iter().map(describe).collect();
        let note = format!("rolling onto {}; hash {}", truncate(&names.join(", "), 900), truncate(&hash, 8));
        let roll = Roll {
            at: self.now,
            changes: self.record.changes,
            sources: causes.iter().map(|tracked| tracked.id().clone()).collect(),
            stamp: (!self.snapshot.policy.restart).then(|| hash.into()),
            tries: self.roll().map_or(0, |earlier| earlier.tries).saturating_add(1),
            timeout: self.snapshot.pace.rollout_timeout.try_into().unwrap_or(SignedDuration::MAX),
            replicas: self.snapshot.progress.desired,
            landed: false,
        };
        let warnings = causes.iter().flat_map(|tracked| self.warnings(*tracked)).collect();
        (roll, Action { method, ticket: (!self.is_urgent()).then(|| self.ticket(pending)), note, warnings })
    }

    fn warnings(&self, tracked: Tracked<'_>) -> Vec<(&'static str, String)> {
        let mut warnings = Vec::new();
        if let Verdict::CannotTell(doubt) = tracked.verdict(self.now) {
            warnings.push(("CertUnverified", format!("rolling onto {} all the same: {doubt}", tracked.id())));
        }
        let was_replaced = tracked.history.eras.iter().rev().skip(1).any(|era| era.digest.is_some());
        if was_replaced && tracked.source.content.as_ref().is_some_and(|content| content.immutable) {
            let advice = "a kubelet may still serve its cached copy to new pods; give each new content a new name";
            warnings.push(("ImmutableReplaced", format!("{} is immutable and was replaced: {advice}", tracked.id())));
        }
        warnings
    }
}

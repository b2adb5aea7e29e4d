//! Decides what to do about one workload. No I/O, and the time is an argument.
//!
//! A roll is owed while some pod started with a content that we saw change, and no rollout is replacing it. That is a
//! statement about pods, not about events, so nothing is lost by a restart and nothing is repeated after one.

mod census;
mod history;
mod holds;
mod report;
mod rollout;
mod snapshot;
#[cfg(test)]
mod tests;

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use self::census::{Census, Standing, Tracked};
pub use self::{
    report::{Reason, Report, SourceReport, State},
    snapshot::{Pace, Served, Snapshot, Source},
};
use crate::{
    gate::{Outcome, Place, Rank, Seat, Ticket},
    material::{Digest, Verdict},
    record::{Pending, Record, Roll},
    source::SourceId,
    workload::Pod,
};

/// How often we stamp for one change while something keeps taking the stamp off.
const MOST_TRIES: u8 = 3;
/// A stamp that goes sooner than this was taken by a controller, which may let go. Later, by a person, who meant it.
const REVERT_REFLEX: Duration = Duration::from_secs(60);
/// Ordinary waits are worth an Event only when they last this long.
const BRIEF_WAIT: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct Plan {
    /// The record that the workload should carry.
    pub record: Record,
    /// Made in the same write as the record, so that the two cannot disagree.
    pub roll: Option<Action>,
    pub report: Report,
    pub seat: Seat,
    /// When to look again, if nothing changes first.
    pub wake: Option<Timestamp>,
}

#[derive(Debug)]
pub struct Action {
    pub method: Method,
    /// What the gate must admit.
    pub ticket: Ticket,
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

/// A reason, in words, and when it may cease to apply.
struct Finding {
    reason: Reason,
    message: String,
    until: Option<Timestamp>,
}

impl Finding {
    fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), until: None }
    }

    fn until(self, until: impl Into<Option<Timestamp>>) -> Self {
        Self { until: until.into(), ..self }
    }
}

/// A snapshot with its histories up to date.
struct Case<'a> {
    snapshot: &'a Snapshot<'a>,
    record: &'a Record,
    census: Census<'a>,
    now: Timestamp,
}

pub fn plan(snapshot: &Snapshot<'_>, now: Timestamp) -> Plan {
    let supposed = supposed_pod(snapshot);
    let pods = supposed.as_ref().map_or(snapshot.pods, std::slice::from_ref);
    let (mut record, changed) = updated_record(snapshot, pods, now);
    let before = record.clone();
    let census = Census::take(snapshot.sources, &before.sources, pods);
    let case = Case { snapshot, record: &before, census, now };

    let unusable = case.unusable_source();
    record.pending = (unusable.is_none() && case.owes_roll()).then(|| case.pending(changed));
    let mut action = None;
    let finding = match (unusable, record.pending) {
        (Some(finding), _) => finding,
        (None, Some(pending)) => case.hold(pending).unwrap_or_else(|| {
            let (roll, made) = case.make_roll(pending);
            (record.pending, record.roll, action) = (None, Some(roll), Some(made));
            Finding::new(Reason::Rollout, "the rollout has begun").until(after(now, snapshot.pace.rollout_timeout))
        }),
        (None, None) => case.standing(),
    };
    if finding.reason.state() != State::Waiting {
        record.request.clone_from(&snapshot.policy.request);
    }
    if action.is_some() && supposed.is_some() {
        record.sources.iter_mut().for_each(|history| history::forget_the_past(history, &[]));
    }
    record.finding = finding.reason.is_finding().then_some(finding.reason);
    case.conclude(record, action, finding)
}

/// Until its own controller has reported, we cannot tell that a workload has no pods. We suppose one as old as the
/// record.
fn supposed_pod(snapshot: &Snapshot<'_>) -> Option<Pod> {
    let since = snapshot.record?.sources.iter().filter_map(|history| Some(history.eras.first()?.since)).max()?;
    let is_unreported = snapshot.progress.observed.is_none() && snapshot.progress.desired > 0;
    (is_unreported && snapshot.pods.is_empty()).then(|| Pod::supposed(since))
}

fn updated_record(snapshot: &Snapshot<'_>, pods: &[Pod], now: Timestamp) -> (Record, bool) {
    let mut record = snapshot.record.cloned().unwrap_or_default();
    let (histories, changes): (Vec<_>, Vec<bool>) =
        snapshot.sources.iter().map(|source| history::update(snapshot, source, pods, now)).unzip();
    record.key_secret = histories.iter().any(|history| history.key.is_some()).then(|| snapshot.key_secret.into());
    record.sources = histories;
    if let Some(roll) = record.roll.as_mut().filter(|_| snapshot.undone) {
        roll.tries = MOST_TRIES;
    }
    let changed = changes.contains(&true);
    if changed {
        (record.changes, record.finding) = (record.changes.wrapping_add(1), None);
    }
    (record, changed)
}

impl Case<'_> {
    fn is_requested(&self) -> bool {
        self.snapshot.policy.request.is_some() && self.snapshot.policy.request != self.record.request
    }

    fn owes_roll(&self) -> bool {
        if self.is_requested() {
            return self
                .census
                .staying()
                .any(|(pod, standing)| standing != Standing::Fresh || self.serves_another(pod));
        }
        let may_retry =
            |roll: &Roll| self.is_reverted() && roll.tries < MOST_TRIES && self.now < after(roll.at, REVERT_REFLEX);
        self.census.changed().next().is_some() && self.roll().is_none_or(may_retry) && !self.is_covered()
    }

    fn timeout(&self) -> SignedDuration {
        self.snapshot.pace.rollout_timeout.try_into().unwrap_or(SignedDuration::MAX)
    }

    fn make_roll(&self, pending: Pending) -> (Roll, Action) {
        let hash = self.census.stamp();
        let method = if self.snapshot.policy.restart {
            // Creation times are whole seconds, and a pod of this very second must go too.
            Method::Restart(after(crate::source::whole_seconds(self.now), Duration::from_secs(1)))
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
        let note = format!("rolling onto {}; hash {}", handover_common::truncate(&names.join(", "), 900), &hash[..8]);
        let roll = Roll {
            at: self.now,
            changes: self.record.changes,
            sources: causes.iter().map(|tracked| tracked.id().clone()).collect(),
            stamp: (!self.snapshot.policy.restart).then(|| hash.into()),
            tries: self.roll().map_or(0, |earlier| earlier.tries).saturating_add(1),
            timeout: self.timeout(),
        };
        let warnings = causes.iter().flat_map(|tracked| self.warnings(*tracked)).collect();
        (roll, Action { method, ticket: self.ticket(pending), note, warnings })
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

    fn ticket(&self, pending: Pending) -> Ticket {
        let expires = self.census.changed().filter_map(Tracked::earliest_expiry).min().unwrap_or(Timestamp::MAX);
        // Whoever asks for a roll has seen that others failed.
        let onto = self.census.changed().filter(|_| !self.is_requested()).map(|tracked| tracked.id());
        Ticket { rank: Rank { expires, since: pending.since }, onto: self.contents(onto) }
    }

    fn contents<'s>(&self, ids: impl Iterator<Item = &'s SourceId>) -> Vec<(SourceId, Digest)> {
        // A pair's own digest, so that workloads which follow it in different scopes learn from each other.
        let digest = |source: &Source| source.material().and_then(|material| material.digest).or(source.digest());
        let find = |id: &SourceId| self.snapshot.sources.iter().find(|source| source.follow.id == *id);
        ids.filter_map(|id| Some((id.clone(), digest(find(id)?)?))).collect()
    }

    fn conclude(&self, record: Record, roll: Option<Action>, finding: Finding) -> Plan {
        let reason = finding.reason;
        let holds_until = if roll.is_some() { finding.until } else { self.holds_place_until(&finding) };
        let place = match (holds_until, record.pending) {
            (Some(_), _) => Place::Holding,
            // Those that are about to be due count too, or the order of a storm would be that of its timers.
            (None, Some(pending)) if [Reason::Settling, Reason::Queued].contains(&reason) => {
                Place::Waiting(self.ticket(pending).rank)
            }
            _ if reason == Reason::HeldBack => Place::HeldBack,
            _ => Place::None,
        };
        let outcome = self.roll().filter(|_| reason == Reason::Stalled || reason.state() == State::Current);
        let outcome =
            outcome.map(|roll| Outcome { failed: reason == Reason::Stalled, onto: self.contents(roll.sources.iter()) });

        let is_ordinary = [Reason::Settling, Reason::Queued, Reason::AwaitingStatus].contains(&reason);
        let brief_until = record.pending.filter(|_| is_ordinary).map(|pending| after(pending.since, BRIEF_WAIT));
        let brief_until = brief_until.filter(|until| self.now < *until);
        let expiry = self
            .snapshot
            .sources
            .iter()
            .filter_map(|source| Some(after(source.leaf()?.expires, Duration::from_secs(1))));
        let wakes = [finding.until, holds_until, brief_until].into_iter().flatten().chain(expiry);
        let report = Report {
            occasion: brief_until.is_none().then(|| self.occasion(&finding)),
            reason,
            message: finding.message,
            pods: self.snapshot.pods.len(),
            old_pods: self.snapshot.pods.len().min(self.pods_in_doubt()),
            sources: (self.census.sources.iter())
                .map(|tracked| tracked.report(self.now))
                .zip(self.snapshot.sources)
                .filter(|(report, source)| {
                    source.digest().is_some() || source.content.is_none() || report.rejected.is_some()
                })
                .map(|(report, _)| report)
                .collect(),
        };
        Plan { record, roll, report, seat: Seat { place, outcome }, wake: wakes.filter(|wake| *wake > self.now).min() }
    }

    fn pods_in_doubt(&self) -> usize {
        self.census
            .pods
            .iter()
            .filter(|(pod, standing)| *standing != Standing::Fresh || self.serves_another(pod))
            .count()
    }

    /// Counts and times in a message are no news. Another fault in a source is.
    fn occasion(&self, finding: &Finding) -> Digest {
        let is_about_a_source = [Reason::Rejected, Reason::SourceMissing].contains(&finding.reason);
        let detail = if is_about_a_source { finding.message.as_str() } else { "" };
        Digest::of([format!("{:?} {} {detail}", finding.reason, self.record.changes)])
    }
}

/// Times and spans come from annotations, so the sum must not overflow.
fn after(time: Timestamp, span: Duration) -> Timestamp {
    time.checked_add(span).unwrap_or(Timestamp::MAX)
}

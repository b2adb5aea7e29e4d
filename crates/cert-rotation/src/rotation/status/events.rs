//! Which Events a reconcile deserves. The workload's memory learns of them, so that each is sent once.

use handover_runtime::process::EventType::{self, Normal, Warning};

use crate::{
    api::{
        EventReason, Finding, Reason, Report, State,
        annotations::{self, MOST_SOURCES},
    },
    cluster::releases::{LEASE, Liveness},
    material::Digest,
    rotation::{
        Snapshot,
        memory::{Memory, Unrecorded},
        plan::RollAction,
        snapshot::OtherRelease,
    },
};

pub struct Event {
    pub type_: EventType,
    pub reason: EventReason,
    pub note: String,
}

fn warning(reason: EventReason, note: String) -> Event {
    Event { type_: Warning, reason, note }
}

/// The Events for a plan that was carried out.
pub fn update(report: &Report, roll: Option<RollAction>, snapshot: &mut Snapshot<'_>) -> Vec<Event> {
    let mut events = Vec::new();
    if snapshot.is_anothers() {
        let note = "the release that served it does not answer, so this one serves it from now on".to_owned();
        events.push(Event { type_: Normal, reason: EventReason::TakenOver, note });
    }
    if let Some(roll) = roll {
        events.push(Event { type_: Normal, reason: EventReason::CertRotated, note: roll.note });
        events.extend(roll.warnings.into_iter().map(|finding| warning(finding.reason, finding.message)));
    }
    if let Some(key) = report.event_key
        && let before = snapshot.memory.last_state_event.replace(key)
        && before != Some(key)
    {
        // A restart of ours is no news about a healthy workload, and nor is the adoption of one.
        let is_news =
            before.is_some() || (snapshot.record.is_none() && report.finding.reason.state() != State::Current);
        events.extend(state_event(&report.finding).filter(|event| is_news || event.type_ == Warning));
    }
    let warnings = warnings(report, snapshot);
    let key = Digest::of(warnings.iter().map(|event| &event.note));
    if snapshot.memory.last_warnings.replace(key) != Some(key) {
        events.extend(warnings);
    }
    events
}

/// The Event for a reconcile that failed, unless it was the last one sent.
pub fn failure(reason: Reason, cause: &str, memory: &mut Memory) -> Option<Event> {
    warn_once(Digest::of([format!("{reason:?}")]), reason, cause, memory)
}

/// Likewise for a workload that is left to another release. It is news when that can no longer be asked.
pub fn stand_by(reason: Reason, Snapshot { other_release, memory, .. }: &mut Snapshot<'_>) -> Option<Event> {
    const WHOSE: &str = "another release of cert-rotation serves this workload";
    if let Some(OtherRelease::Named(Liveness::Unknown { cause, .. }, _)) = other_release {
        let cause = format!("{WHOSE}, and this one cannot ask through the Lease {LEASE} whether it runs: {cause}");
        return failure(reason, &cause, memory);
    }
    warn_once(Digest::of([WHOSE]), reason, &format!("{WHOSE}; this one takes over once it is gone"), memory)
}

fn warn_once(key: Digest, reason: Reason, cause: &str, memory: &mut Memory) -> Option<Event> {
    let name = if reason.state() == State::Waiting { EventReason::RollWaiting } else { EventReason::PodsUnknown };
    (memory.last_state_event.replace(key) != Some(key)).then(|| warning(name, format!("{reason:?}: {cause}")))
}

fn state_event(finding: &Finding) -> Option<Event> {
    let (type_, reason) = match (finding.reason, finding.reason.state()) {
        // `CertRotated` has said it.
        (Reason::Rollout, _) => return None,
        (Reason::Rejected, _) => return Some(warning(EventReason::CertRejected, finding.message.clone())),
        (Reason::SourceMissing | Reason::HeldBack, _) => (Warning, EventReason::RollWaiting),
        (Reason::StartedBeforeLastWrite | Reason::AddressRefused, _) => (Warning, EventReason::PodsUnknown),
        (_, State::Waiting) => (Normal, EventReason::RollWaiting),
        (_, State::Rolling) => (Normal, EventReason::PodsRolling),
        (_, State::Current) => (Normal, EventReason::PodsCurrent),
        (_, State::Unknown) => (Normal, EventReason::PodsUnknown),
        (_, State::Stale) => (Warning, EventReason::PodsStale),
    };
    Some(Event { type_, reason, note: format!("{:?}: {}", finding.reason, finding.message) })
}

/// What is wrong with the workload's annotations or its record, whatever its state.
fn warnings(report: &Report, snapshot: &Snapshot<'_>) -> Vec<Event> {
    let (Some((_, opt_in)), memory) = (snapshot.followed(), &snapshot.memory) else { return Vec::new() };
    let mut events: Vec<Event> =
        opt_in.warnings.iter().map(|note| warning(EventReason::InvalidAnnotation, note.clone())).collect();
    if snapshot.has_too_many_sources {
        events
            .push(warning(EventReason::TooManySources, format!("only its first {MOST_SOURCES} sources are followed")));
    }
    // Of the drivers that we know, this one alone can copy what it mounts into a Secret.
    let is_synced = |driver: &str| driver.contains("secrets-store") && !report.sources.is_empty();
    if let Some(driver) = opt_in.csi_driver.as_deref().filter(|driver| !is_synced(driver)) {
        let remedy = format!("sync it to a Secret and name that in {}secrets", annotations::PREFIX);
        events.push(warning(
            EventReason::NotCovered,
            format!("what the CSI driver {driver} mounts is not followed: {remedy}"),
        ));
    }
    let lost = |cause: &str| {
        warning(
            EventReason::RecordReverted,
            format!("{cause}; until that stops, a change can be missed while the controller is down"),
        )
    };
    events.extend(match &memory.unrecorded {
        Some(Unrecorded::Failed(reason, cause)) => {
            Some(warning(EventReason::RollWaiting, format!("{reason:?}: {cause}")))
        }
        Some(Unrecorded::Dropped(cause)) => Some(lost(cause)),
        None => memory
            .restores_paused_for(snapshot.instant)
            .map(|_| lost(&format!("something keeps erasing {}", annotations::RECORD))),
    });
    events
}

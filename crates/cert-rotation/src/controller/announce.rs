//! Which Events a reconcile deserves. Pure.

use handover_runtime::{
    output::causes,
    process::EventType::{self, Normal, Warning},
};

use super::{
    memory::{Memory, Unrecorded},
    presence::LEASE,
};
use crate::{
    annotation,
    material::Digest,
    optin::{MOST_SOURCES, OptIn},
    plan::{Plan, Reason, Report, State},
};

pub struct Event {
    pub type_: EventType,
    pub reason: &'static str,
    pub note: String,
}

/// What is known about a workload besides its plan.
pub struct Circumstances<'a> {
    pub opt_in: &'a OptIn,
    /// It had no record before this reconcile.
    pub is_new: bool,
    /// Its record named another release before this reconcile.
    pub is_taken_over: bool,
    pub too_many_sources: bool,
}

/// The Events for a plan that was carried out. `memory` learns of them, so that each is told once.
pub fn events(plan: &Plan, circumstances: &Circumstances<'_>, memory: &mut Memory) -> Vec<Event> {
    let mut events = Vec::new();
    if circumstances.is_taken_over {
        let note = "the release that served it does not answer, so this one serves it from now on".to_owned();
        events.push(Event { type_: Normal, reason: "TakenOver", note });
    }
    if let Some(action) = &plan.roll {
        events.push(Event { type_: Normal, reason: "CertRotated", note: action.note.clone() });
        events.extend(action.warnings.iter().map(|(reason, note)| Event {
            type_: Warning,
            reason,
            note: note.clone(),
        }));
    }
    if let Some(occasion) = plan.report.occasion
        && let before = memory.announced.replace(occasion)
        && before != Some(occasion)
    {
        // A restart of ours is no news about a workload that is well, and nor is the adoption of one.
        let is_news = before.is_some() || (circumstances.is_new && plan.report.reason.state() != State::Current);
        events.extend(state_event(&plan.report).filter(|event| is_news || event.type_ == Warning));
    }
    let complaints = complaints(&plan.report, circumstances, memory);
    let occasion = Some(Digest::of(complaints.iter().map(|event| &event.note)));
    if std::mem::replace(&mut memory.complained, occasion) != occasion {
        events.extend(complaints);
    }
    events
}

/// The Event for a reconcile that failed, unless it was the last thing told.
pub fn failure(reason: Reason, cause: &str, memory: &mut Memory) -> Option<Event> {
    warn_once(Digest::of([format!("{reason:?}")]), reason, cause, memory)
}

/// Likewise for a workload that is left to another release. It is news when that can no longer be asked.
pub fn standby(reason: Reason, unasked: Option<&kube::Error>, memory: &mut Memory) -> Option<Event> {
    const WHOSE: &str = "its record is that of another release of cert-rotation; this one stands by";
    if let Some(error) = unasked {
        let cause = format!("{WHOSE}, and cannot ask by the Lease {LEASE} whether that one runs: {}", causes(error));
        return failure(reason, &cause, memory);
    }
    warn_once(Digest::of([WHOSE]), reason, &format!("{WHOSE}, and takes over once that one is gone"), memory)
}

fn warn_once(occasion: Digest, reason: Reason, cause: &str, memory: &mut Memory) -> Option<Event> {
    let name = if reason.state() == State::Waiting { "RollWaiting" } else { "PodsUnknown" };
    (memory.announced.replace(occasion) != Some(occasion)).then(|| Event {
        type_: Warning,
        reason: name,
        note: format!("{reason:?}: {cause}"),
    })
}

fn state_event(report: &Report) -> Option<Event> {
    let (type_, reason) = match (report.reason, report.reason.state()) {
        // `CertRotated` has said it.
        (Reason::Rollout, _) => return None,
        (Reason::Rejected, _) => {
            return Some(Event { type_: Warning, reason: "CertRejected", note: report.message.clone() });
        }
        (Reason::SourceMissing | Reason::HeldBack, _) => (Warning, "RollWaiting"),
        (Reason::StartedBeforeLastWrite | Reason::AddressRefused, _) => (Warning, "PodsUnknown"),
        (_, State::Waiting) => (Normal, "RollWaiting"),
        (_, State::Rolling) => (Normal, "PodsRolling"),
        (_, State::Current) => (Normal, "PodsCurrent"),
        (_, State::Unknown) => (Normal, "PodsUnknown"),
        (_, State::Stale) => (Warning, "PodsStale"),
    };
    Some(Event { type_, reason, note: format!("{:?}: {}", report.reason, report.message) })
}

fn complaints(report: &Report, circumstances: &Circumstances<'_>, memory: &Memory) -> Vec<Event> {
    let warning = |reason, note| Event { type_: Warning, reason, note };
    let opt_in = circumstances.opt_in;
    let mut events: Vec<Event> =
        opt_in.complaints.iter().map(|note| warning("InvalidAnnotation", note.clone())).collect();
    if circumstances.too_many_sources {
        events.push(warning("TooManySources", format!("only its first {MOST_SOURCES} sources are followed")));
    }
    // Of the drivers that we know, this one alone can copy what it mounts into a Secret.
    let is_synced = |driver: &str| driver.contains("secrets-store") && !report.sources.is_empty();
    if let Some(driver) = opt_in.csi_driver.as_deref().filter(|driver| !is_synced(driver)) {
        let remedy = format!("sync it to a Secret and name that in {}secrets", annotation::PREFIX);
        events.push(warning("NotCovered", format!("what the CSI driver {driver} mounts is not followed: {remedy}")));
    }
    let lost = |cause: &str| {
        warning("RecordReverted", format!("{cause}; until that stops, a restart of ours can miss a change"))
    };
    events.extend(match &memory.unrecorded {
        Some(Unrecorded::Failed(reason, cause)) => Some(warning("RollWaiting", format!("{reason:?}: {cause}"))),
        Some(Unrecorded::Dropped(cause)) => Some(lost(cause)),
        None => memory.is_fought().then(|| lost(&format!("something keeps erasing {}", annotation::RECORD))),
    });
    events
}

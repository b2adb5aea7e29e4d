//! Compares a prediction with a real event log, and names the first event that differs.

use serde::Serialize;

use super::{
    event::{Digest, Event, Pcr, UKI_ADDITIONS, kind},
    eventlog::{Logged, RETURNING},
};

/// How one PCR compares.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PcrComparison {
    /// The PCR.
    pub id: u8,
    /// Its predicted value when the kernel starts. What systemd measures later is in no firmware log.
    pub predicted: Digest,
    /// The value that the log replays to.
    pub logged: Digest,
    /// Where the two part, if they do.
    pub first_difference: Option<Mismatch>,
}

/// The first place where a log and a prediction differ.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Mismatch {
    /// How many events of this PCR agree before it.
    pub index: usize,
    /// The predicted event, unless the prediction has ended.
    pub predicted: Option<Event>,
    /// The logged event, unless the log has ended.
    pub logged: Option<LoggedEvent>,
    /// The difference in words, with its likely cause.
    pub message: String,
}

/// An event of the log.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct LoggedEvent {
    /// Its place in the whole log.
    pub number: usize,
    /// Its type.
    pub name: String,
    /// What it says of itself.
    pub label: String,
    /// Its digest.
    pub hash: Digest,
}

/// Compares each predicted PCR with the log.
pub fn compare(pcrs: &[Pcr], log: &[Logged]) -> Vec<PcrComparison> {
    pcrs.iter().map(|pcr| compare_one(pcr, log)).collect()
}

/// The difference that came first in the boot.
pub fn earliest(comparisons: &[PcrComparison]) -> Option<&Mismatch> {
    let differences = comparisons.iter().filter_map(|comparison| comparison.first_difference.as_ref());
    differences.min_by_key(|difference| difference.logged.as_ref().map_or(usize::MAX, |seen| seen.number))
}

fn compare_one(pcr: &Pcr, log: &[Logged]) -> PcrComparison {
    let predicted: Vec<&Event> = pcr.events.iter().filter(|event| event.name != kind::USERSPACE).collect();
    let mut logged: Vec<&Logged> = log.iter().filter(|entry| entry.pcr == u32::from(pcr.id)).collect();
    // A log that was merged with systemd's own ends in its separator.
    logged.pop_if(|last| last.digest == Digest::of("os-separator"));
    let index = predicted.iter().zip(&logged).take_while(|(event, entry)| event.hash == entry.digest).count();
    let first_difference = (index < predicted.len().max(logged.len())).then(|| {
        let (remaining, found) = (&predicted[index..], &logged[index..]);
        let seen = found.first().map(|entry| LoggedEvent {
            number: entry.number,
            name: entry.name(),
            label: entry.label(),
            hash: entry.digest,
        });
        let expected = remaining.first().map_or("no more events".to_owned(), |e| format!("{} ({})", e.id, e.hash));
        let actual = seen.as_ref().map_or("no more".to_owned(), |s| format!("{} \"{}\" ({})", s.name, s.label, s.hash));
        let cause = cause(remaining, found);
        let message =
            format!("PCR {}, event {}: predicted {expected}, but the log has {actual}: {cause}", pcr.id, index + 1);
        Mismatch { index, predicted: remaining.first().copied().cloned(), logged: seen, message }
    });
    PcrComparison {
        id: pcr.id,
        predicted: super::event::replay(predicted),
        logged: logged.iter().fold(Digest::default(), |value, entry| value.extend(entry.digest)),
        first_difference,
    }
}

/// The likely cause, given both sequences from where they part.
fn cause(remaining: &[&Event], found: &[&Logged]) -> &'static str {
    let id = remaining.first().map_or("", |event| event.id.as_str());
    let same =
        |event: Option<&&Event>, entry: Option<&&Logged>| event.zip(entry).is_some_and(|(a, b)| a.hash == b.digest);
    if found.iter().any(|entry| entry.label().to_ascii_lowercase().ends_with("fbx64.efi")) {
        "this boot went through the fallback loader, which is never approved; boot the machine again"
    } else if id == "Pcr4EfiReturn" || found.first().is_some_and(|entry| entry.digest == Digest::of(RETURNING)) {
        "another number of boot options failed first; see --failed-boot-options"
    } else if id.starts_with("Pcr12") || found.first().is_some_and(|entry| entry.pcr == u32::from(UKI_ADDITIONS)) {
        "the machine adds something else to the UKI than is declared; see --uki-addition, and a platform's ukiAdditions"
    } else if same(remaining.first(), found.get(1)) {
        "the machine measures an event that is not modelled"
    } else if same(remaining.get(1), found.first()) {
        "the machine leaves this event out"
    } else if id == "Pcr7SbatLevel" {
        "the machine has stored another level; see --sbat-level"
    } else if id.starts_with("Pcr14") {
        "keys are enrolled, or another shim is installed; see --mok-list"
    } else if id.starts_with("Pcr7") {
        "the firmware's variables or a binary's signer differ; see --efivars"
    } else if remaining.is_empty() || found.is_empty() {
        "the chain, or how often it measures the kernel, differs; see --chain, --secure-boot and --kernel-events"
    } else {
        "the machine booted another binary than the image holds"
    }
}

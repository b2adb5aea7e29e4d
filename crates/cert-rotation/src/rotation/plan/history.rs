//! Brings a record up to date with what its sources contain now.

use handover_runtime::whole_second;
use jiff::Timestamp;

use super::planner::MOST_TRIES;
use crate::{
    api::{
        Reason, Workload,
        annotations::TlsProbe,
        record::{History, Record, Revision},
    },
    rotation::{Snapshot, Source, memory::Served},
    source::LastWrite,
    workload::Pod,
};

const MOST_REVISIONS: usize = 8;

/// The revision of a source that had no content when we first read it.
const NOTHING_YET: Revision =
    Revision { digest: None, since: Timestamp::UNIX_EPOCH, before: Vec::new(), values: 0, leaf: None };

/// The record with its histories up to date, and whether a content has changed.
pub fn updated_record(
    snapshot: &Snapshot<'_>,
    workload: &Workload,
    sources: &[Source],
    pods: &[Pod],
    now: Timestamp,
) -> (Record, bool) {
    let mut record = snapshot.record.as_deref().cloned().unwrap_or_default();
    record.correct_future_times(now);
    let probed = workload.opt_in.as_ref().and_then(|opt_in| opt_in.policy.probe.as_deref()).zip(snapshot.served());
    let (histories, changes): (Vec<_>, Vec<bool>) =
        sources.iter().map(|source| update(&record, source, pods, probed, now)).unzip();
    record.key_secret = histories.iter().any(|history| history.key.is_some()).then(|| snapshot.release.into());
    record.served_by = Some(snapshot.release.into());
    record.sources = histories;
    if let Some(roll) = record.roll.as_mut().filter(|_| snapshot.undone) {
        roll.tries = MOST_TRIES;
    }
    if record.finding.is_some_and(Reason::is_rollout_blocker) && workload.progress.blocker.is_none() {
        record.resumed = Some(now);
    }
    let changed = changes.contains(&true);
    if changed {
        (record.changes, record.finding) = (record.changes.wrapping_add(1), None);
    }
    (record, changed)
}

/// The new history, and whether the content changed since the old one.
fn update(
    record: &Record,
    source: &Source,
    pods: &[Pod],
    probed: Option<(&TlsProbe, &Served)>,
    now: Timestamp,
) -> (History, bool) {
    let recorded = record.history(&source.follow.id);
    let Some(mut history) = recorded.cloned().and_then(|history| rebase(history, source, pods)) else {
        return (adopt(source, pods, now), false);
    };
    // No pod starts while a required source is gone, so that time gets no revision.
    let changed = history.digest() != source.digest() && (source.content.is_some() || !source.is_required());
    if changed {
        let is_first_content = history.revisions == [NOTHING_YET];
        // After the removal of a value, the last write that has a date may still be the creation that we know.
        let is_new_object =
            source.write().and_then(|write| write.at) > history.revisions.last().map(|revision| revision.since);
        let revision = match history.revisions.last().filter(|previous| **previous != NOTHING_YET) {
            Some(previous) => next_revision(source, previous, pods, now),
            None => first_revision(source, pods, now),
        };
        history.revisions.push(revision);
        prune(&mut history, pods);
        // Within the second of a re-creation, a pod may have started with what was there before.
        let is_clear =
            |pod: &Pod| is_first_content || pod.started.is_none() || pod.started > source.write().and_then(|w| w.at);
        if is_new_object && was_awaited(source, pods) && pods.iter().all(is_clear) {
            mark_all_current(&mut history, pods);
        }
    }
    if probed.is_some_and(|(probe, served)| is_proven_by_probes(probe, served, source, &history, pods)) {
        mark_all_current(&mut history, pods);
    }
    (history, changed)
}

/// Says that all of `pods` have the latest content.
pub fn mark_all_current(history: &mut History, pods: &[Pod]) {
    if let Some(latest) = history.revisions.pop() {
        history.revisions = vec![including(latest, pods)];
    }
}

fn including(revision: Revision, pods: &[Pod]) -> Revision {
    let since = pods.iter().map(|pod| pod.created).fold(revision.since, Timestamp::min);
    Revision { since, before: Vec::new(), ..revision }
}

/// The first reading of a source rolls nothing: there is no earlier content to compare with.
fn adopt(source: &Source, pods: &[Pod], now: Timestamp) -> History {
    let has_content = source.digest().is_some() || source.material().is_some();
    let revision = match has_content {
        true if was_awaited(source, pods) => including(first_revision(source, pods, now), pods),
        true => first_revision(source, pods, now),
        false => NOTHING_YET,
    };
    History {
        source: source.follow.id.clone(),
        scope: source.follow.scope,
        key: source.key(),
        revisions: vec![revision],
    }
}

/// Carries a history over to a new key or scope, under which its digests cannot be compared. The latest revision is of
/// the present content if the source has not been written since. `None` if we cannot tell: the pods are then in doubt.
fn rebase(mut history: History, source: &Source, pods: &[Pod]) -> Option<History> {
    let basis = (source.follow.scope, source.key());
    if source.content.is_none() || basis == (history.scope, history.key) {
        return Some(history);
    }
    let latest = history.revisions.last()?.clone();
    if latest != NOTHING_YET && source.digest().is_some() {
        let write = source.write()?;
        let has_changed = latest.leaf.zip(source.leaf()).is_some_and(|(old, new)| old != new)
            || (history.scope == source.follow.scope && (latest.digest.is_none() || latest.values != write.values));
        if !has_changed && write.at.is_some_and(|written| written <= latest.since) {
            let is_latest = |revision: &&mut Revision| {
                **revision == latest || (revision.digest.is_some() && revision.digest == latest.digest)
            };
            for revision in history.revisions.iter_mut().filter(is_latest) {
                (revision.digest, revision.values) = (source.digest(), write.values);
            }
        } else if !has_changed && !pods.iter().any(|pod| history.is_outdated(pod)) {
            return None;
        }
        // Otherwise the old digests stay, which makes it a change. If that is wrong, a roll was owed anyway.
    }
    (history.scope, history.key) = basis;
    Some(history)
}

/// A second by which the source had its present content, by the apiserver's clock.
fn seen_at(source: &Source, now: Timestamp) -> Timestamp {
    whole_second(source.content.as_ref().map_or(now, |content| content.read_at))
}

fn first_revision(source: &Source, pods: &[Pod], now: Timestamp) -> Revision {
    revision(source, source.write().and_then(|write| write.at).unwrap_or(seen_at(source, now)), pods)
}

fn next_revision(source: &Source, previous: &Revision, pods: &[Pod], now: Timestamp) -> Revision {
    // A revision must not begin before its change, or old pods would pass for new. When the object does not date the
    // change, as after the removal of a key, all we know is that it has happened by now.
    let dated = source.write().filter(|write| write.first || write.values >= previous.values);
    let dated_at = dated.and_then(|write| write.at).filter(|written| *written > previous.since);
    revision(source, dated_at.unwrap_or(seen_at(source, now).max(previous.since)), pods)
}

/// Whether all pods were waiting for the source to be created, as they do with cert-manager.
fn was_awaited(source: &Source, pods: &[Pod]) -> bool {
    let creation = source.write().filter(|write| write.first && source.is_required()).and_then(|write| write.at);
    let waited = |created| pods.iter().all(|pod| pod.started.is_none_or(|started| started >= created));
    !pods.is_empty() && creation.is_some_and(waited)
}

fn revision(source: &Source, since: Timestamp, pods: &[Pod]) -> Revision {
    // Timestamps are whole seconds. Within one, resourceVersions tell the order: both kinds are in one etcd.
    let (version, values) = source.write().map_or((None, 0), |LastWrite { version, values, .. }| (version, values));
    let came_after = |pod: &&Pod| {
        pod.created_version.zip(version).is_some_and(|(created_version, written)| created_version > written)
    };
    let before = pods.iter().filter(|pod| pod.created == since && !came_after(pod)).map(|pod| pod.uid_prefix).collect();
    Revision { digest: source.digest(), since, before, values, leaf: source.leaf() }
}

/// Drops the revisions that no pod is of. The last two stay, in case a pod has yet to reach our cache.
fn prune(history: &mut History, pods: &[Pod]) {
    let mut wanted = vec![false; history.revisions.len()];
    wanted.iter_mut().rev().take(2).for_each(|keep| *keep = true);
    pods.iter().for_each(|pod| wanted[history.revision_of(pod).unwrap_or(0)] = true);
    let mut wanted = wanted.into_iter();
    history.revisions.retain(|_| wanted.next() == Some(true));
    while history.revisions.len() > MOST_REVISIONS {
        // The two oldest become one of no particular content, so their pods stay old whatever comes back.
        history.revisions.remove(1);
        history.revisions[0].digest = None;
    }
}

/// Whether probes show that pods which started without the present content have it all the same.
fn is_proven_by_probes(probe: &TlsProbe, served: &Served, source: &Source, history: &History, pods: &[Pod]) -> bool {
    let Some(leaf) = source.leaf() else { return false };
    let proves = |pod: &Pod| match history.is_outdated(pod) {
        true => probe.reload_timeout.is_some() && is_visible_to_a_probe(source, history, pod),
        // The write that we did not see may have been to another value, unless there is none or the pod must have
        // reloaded.
        false => source.write().is_some_and(|write| write.values == 2) || source.is_newer_than(pod),
    };
    let is_doubted =
        |pod: &&Pod| pod.deleted.is_none() && (history.is_outdated(pod) || history.revision_of(pod).is_none());
    let mut doubted = pods.iter().filter(is_doubted).peekable();
    doubted.peek().is_some() && doubted.all(|pod| served.get(&pod.uid_prefix) == Some(&Ok(leaf.id)) && proves(pod))
}

/// A change that leaves the leaf alone, such as a new `ca.crt`, cannot be seen from outside.
pub fn is_visible_to_a_probe(source: &Source, history: &History, pod: &Pod) -> bool {
    source.leaf().is_some() && history.started_with(pod).is_some_and(|revision| revision.leaf != source.leaf())
}

//! Brings a source's history up to date with what it holds now.

use handover_runtime::whole_second;
use jiff::Timestamp;

use super::{Snapshot, Source};
use crate::{
    record::{Era, History, Record},
    source::Write,
    workload::Pod,
};

const MOST_ERAS: usize = 8;

/// The era of a source that had no content when we first looked.
const NOTHING_YET: Era = Era { digest: None, since: Timestamp::UNIX_EPOCH, before: Vec::new(), values: 0, leaf: None };

/// The new history, and whether the content changed since the old one.
pub(super) fn update(
    snapshot: &Snapshot<'_>,
    record: &Record,
    source: &Source,
    pods: &[Pod],
    now: Timestamp,
) -> (History, bool) {
    let recorded = record.history(&source.follow.id);
    let Some(mut history) = recorded.cloned().and_then(|history| rebase(history, source, pods)) else {
        return (adopt(source, pods, now), false);
    };
    // No pod starts while a required source is gone, so that time is nobody's era.
    let changed = history.digest() != source.digest() && (source.content.is_some() || !source.is_required());
    if changed {
        let is_first_content = history.eras == [NOTHING_YET];
        // After the removal of a value, the last write that has a date may still be the creation that we know.
        let is_new_object = source.write().and_then(|write| write.at) > history.eras.last().map(|era| era.since);
        let era = match history.eras.last().filter(|previous| **previous != NOTHING_YET) {
            Some(previous) => next_era(source, previous, pods, now),
            None => first_era(source, pods, now),
        };
        history.eras.push(era);
        prune(&mut history, pods);
        // Within the second of a re-creation, a pod may have started with what was there before.
        let is_clear =
            |pod: &Pod| is_first_content || pod.started.is_none() || pod.started > source.write().and_then(|w| w.at);
        if is_new_object && was_awaited(source, pods) && pods.iter().all(is_clear) {
            forget_the_past(&mut history, pods);
        }
    }
    if is_proven_on_the_wire(snapshot, source, &history, pods) {
        forget_the_past(&mut history, pods);
    }
    (history, changed)
}

/// Says that all of `pods` hold the latest content.
pub(super) fn forget_the_past(history: &mut History, pods: &[Pod]) {
    if let Some(latest) = history.eras.pop() {
        history.eras = vec![including(latest, pods)];
    }
}

fn including(era: Era, pods: &[Pod]) -> Era {
    let since = pods.iter().map(|pod| pod.created).fold(era.since, Timestamp::min);
    Era { since, before: Vec::new(), ..era }
}

/// The first look at a source rolls nothing: there is no earlier content to compare with.
fn adopt(source: &Source, pods: &[Pod], now: Timestamp) -> History {
    let has_content = source.digest().is_some() || source.material().is_some();
    let era = match has_content {
        true if was_awaited(source, pods) => including(first_era(source, pods, now), pods),
        true => first_era(source, pods, now),
        false => NOTHING_YET,
    };
    History { source: source.follow.id.clone(), scope: source.follow.scope, key: source.key(), eras: vec![era] }
}

/// Carries a history over to a new key or scope, under which its digests cannot be compared. The latest era is of the
/// present content if the source has not been written since. `None` if we cannot tell: the pods are then in doubt.
fn rebase(mut history: History, source: &Source, pods: &[Pod]) -> Option<History> {
    let basis = (source.follow.scope, source.key());
    if source.content.is_none() || basis == (history.scope, history.key) {
        return Some(history);
    }
    let latest = history.eras.last()?.clone();
    if latest != NOTHING_YET && source.digest().is_some() {
        let write = source.write()?;
        let has_changed = latest.leaf.zip(source.leaf()).is_some_and(|(old, new)| old != new)
            || (history.scope == source.follow.scope && (latest.digest.is_none() || latest.values != write.values));
        if !has_changed && write.at.is_some_and(|written| written <= latest.since) {
            let is_latest = |era: &&mut Era| **era == latest || (era.digest.is_some() && era.digest == latest.digest);
            for era in history.eras.iter_mut().filter(is_latest) {
                (era.digest, era.values) = (source.digest(), write.values);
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

fn first_era(source: &Source, pods: &[Pod], now: Timestamp) -> Era {
    era(source, source.write().and_then(|write| write.at).unwrap_or(seen_at(source, now)), pods)
}

fn next_era(source: &Source, previous: &Era, pods: &[Pod], now: Timestamp) -> Era {
    // An era must not begin before its change, or old pods would pass for new. When the object does not date the
    // change, as after the removal of a key, all we know is that it has happened by now.
    let dated = source.write().filter(|write| write.first || write.values >= previous.values);
    let told = dated.and_then(|write| write.at).filter(|written| *written > previous.since);
    era(source, told.unwrap_or(seen_at(source, now).max(previous.since)), pods)
}

/// Whether all pods were waiting for the source to be created, as they do with cert-manager.
fn was_awaited(source: &Source, pods: &[Pod]) -> bool {
    let creation = source.write().filter(|write| write.first && source.is_required()).and_then(|write| write.at);
    let waited = |created| pods.iter().all(|pod| pod.started.is_none_or(|started| started >= created));
    !pods.is_empty() && creation.is_some_and(waited)
}

fn era(source: &Source, since: Timestamp, pods: &[Pod]) -> Era {
    // Timestamps are whole seconds. Within one, resourceVersions tell the order: both kinds are in one etcd.
    let (revision, values) = source.write().map_or((None, 0), |Write { revision, values, .. }| (revision, values));
    let came_after = |pod: &&Pod| pod.born.zip(revision).is_some_and(|(born, written)| born > written);
    let before = pods.iter().filter(|pod| pod.created == since && !came_after(pod)).map(|pod| pod.tag).collect();
    Era { digest: source.digest(), since, before, values, leaf: source.leaf() }
}

/// Drops the eras that no pod is of. The last two stay, in case a pod has yet to reach our cache.
fn prune(history: &mut History, pods: &[Pod]) {
    let mut wanted = vec![false; history.eras.len()];
    wanted.iter_mut().rev().take(2).for_each(|keep| *keep = true);
    pods.iter().for_each(|pod| wanted[history.era_of(pod).unwrap_or(0)] = true);
    let mut wanted = wanted.into_iter();
    history.eras.retain(|_| wanted.next() == Some(true));
    while history.eras.len() > MOST_ERAS {
        // The two oldest become one of no particular content, so their pods stay old whatever comes back.
        history.eras.remove(1);
        history.eras[0].digest = None;
    }
}

/// Whether the wire shows that pods which started without the present content have it all the same.
fn is_proven_on_the_wire(snapshot: &Snapshot<'_>, source: &Source, history: &History, pods: &[Pod]) -> bool {
    let (Some(wire), Some(served), Some(leaf)) = (&snapshot.policy.wire, snapshot.served, source.leaf()) else {
        return false;
    };
    let proves = |pod: &Pod| match history.is_outdated(pod) {
        true => wire.reload_timeout.is_some() && shows_on_the_wire(source, history, pod),
        // The write that we did not see may have been to another value, unless there is none or the pod must have
        // reloaded.
        false => source.write().is_some_and(|write| write.values == 2) || source.is_newer_than(pod),
    };
    let is_doubted = |pod: &&Pod| pod.deleted.is_none() && (history.is_outdated(pod) || history.era_of(pod).is_none());
    let mut doubted = pods.iter().filter(is_doubted).peekable();
    doubted.peek().is_some() && doubted.all(|pod| served.get(&pod.tag) == Some(&Ok(leaf.id)) && proves(pod))
}

/// A change that leaves the leaf alone, such as a new `ca.crt`, cannot be seen from outside.
pub(super) fn shows_on_the_wire(source: &Source, history: &History, pod: &Pod) -> bool {
    source.leaf().is_some() && history.held_by(pod).is_some_and(|era| era.leaf != source.leaf())
}

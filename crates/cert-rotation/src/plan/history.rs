//! Brings a source's history up to date with what it holds now.

use jiff::Timestamp;

use super::{Snapshot, Source};
use crate::{
    record::{Era, History},
    source::{Write, whole_seconds},
    workload::Pod,
};

const MOST_ERAS: usize = 8;

/// The era of a source that had no content when we first looked.
const NOTHING_YET: Era = Era { digest: None, since: Timestamp::UNIX_EPOCH, before: Vec::new(), leaf: None };

/// The new history, and whether the content changed since the old one.
pub(super) fn update(snapshot: &Snapshot<'_>, source: &Source, pods: &[Pod], now: Timestamp) -> (History, bool) {
    let recorded = snapshot.record.and_then(|record| record.history(&source.follow.id));
    let Some(mut history) = recorded.cloned().and_then(|history| rebase(history, source)) else {
        return (adopt(source, pods, now), false);
    };
    // No pod starts while a required source is gone, so that time is nobody's era.
    let changed = history.digest() != source.digest() && (source.content.is_some() || !source.is_required());
    if changed {
        let era = match history.eras.last().filter(|previous| **previous != NOTHING_YET) {
            Some(previous) => next_era(source, previous, pods, now),
            None => first_era(source, pods, now),
        };
        history.eras.push(era);
        prune(&mut history, pods);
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
    let era = if has_content { first_era(source, pods, now) } else { NOTHING_YET };
    History { source: source.follow.id.clone(), scope: source.follow.scope, key: source.key(), eras: vec![era] }
}

/// Carries a history over to a new key or scope, if the source has provably not been written since.
fn rebase(mut history: History, source: &Source) -> Option<History> {
    let basis = (source.follow.scope, source.key());
    if source.content.is_none() || basis == (history.scope, history.key) {
        return Some(history);
    }
    let latest = history.eras.last()?.clone();
    if latest != NOTHING_YET {
        let (old, new) = (latest.digest?, source.digest()?);
        source.write()?.at.filter(|written| *written <= latest.since)?;
        history.eras.iter_mut().filter(|era| era.digest == Some(old)).for_each(|era| era.digest = Some(new));
    }
    (history.scope, history.key) = basis;
    Some(history)
}

fn first_era(source: &Source, pods: &[Pod], now: Timestamp) -> Era {
    let write = source.write();
    let era = era(source, write.and_then(|write| write.at).unwrap_or(whole_seconds(now)), pods);
    // Pods that were created before their Secret, as they are with cert-manager, waited for it.
    let waited = |pod: &Pod| pod.started.is_none_or(|started| started >= era.since);
    let is_first_content = source.is_required() && write.is_some_and(|write| write.first);
    if is_first_content && pods.iter().all(waited) { including(era, pods) } else { era }
}

fn next_era(source: &Source, previous: &Era, pods: &[Pod], now: Timestamp) -> Era {
    // An era must not begin before its change, or old pods would pass for new. When the object does not date the
    // change, as after the removal of a key, all we know is that it has happened by now.
    let told = source.write().and_then(|write| write.at).filter(|written| *written > previous.since);
    era(source, told.unwrap_or(whole_seconds(now).max(previous.since)), pods)
}

fn era(source: &Source, since: Timestamp, pods: &[Pod]) -> Era {
    // Timestamps are whole seconds. Within one, resourceVersions tell the order: both kinds are in one etcd.
    let revision = source.write().and_then(|Write { revision, .. }| revision);
    let came_after = |pod: &&Pod| pod.born.zip(revision).is_some_and(|(born, written)| born > written);
    let before = pods.iter().filter(|pod| pod.created == since && !came_after(pod)).map(|pod| pod.tag).collect();
    Era { digest: source.digest(), since, before, leaf: source.leaf() }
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
    let is_old = |pod: &Pod| history.held_by(pod).is_some_and(|era| era.digest != history.digest());
    let mut doubted =
        pods.iter().filter(|pod| !pod.terminating && (is_old(pod) || history.era_of(pod).is_none())).peekable();
    doubted.peek().is_some()
        && doubted.all(|pod| {
            let may_reload = wire.reload_timeout.is_some() && shows_on_the_wire(source, history, pod);
            served.get(&pod.tag) == Some(&Ok(leaf.id)) && (may_reload || !is_old(pod))
        })
}

/// A change that leaves the leaf alone, such as a new `ca.crt`, cannot be seen from outside.
pub(super) fn shows_on_the_wire(source: &Source, history: &History, pod: &Pod) -> bool {
    source.leaf().is_some() && history.held_by(pod).is_some_and(|era| era.leaf != source.leaf())
}

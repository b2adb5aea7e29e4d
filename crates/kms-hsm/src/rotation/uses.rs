//! What the plugins' own counts say of a key, and whose uses they are.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::{
    clocks::{READING_ERROR, corrected, node_ahead},
    evidence::{Roll, Survey},
    members::Members,
    proof,
};
use crate::{
    api::{EncryptionStatus, KeyStatus, OutsideUse, ReportSpec},
    report::KeyUse,
};

/// The uses of `key`, by node, that its status has yet to take in. A stale report counts too.
pub fn new_uses<'a>(key: &KeyStatus, reports: &'a BTreeMap<String, ReportSpec>) -> Vec<(&'a String, &'a KeyUse)> {
    let latest = |report: &'a ReportSpec| report.plugin.as_ref()?.uses.as_ref()?.iter().find(|it| it.key == key.url);
    (reports.iter().filter_map(|(node, report)| Some((node, latest(report)?))))
        .filter(|(node, latest)| key.last_uses.get(*node) != Some(&latest.last_used_at))
        .collect()
}

/// Takes the new uses in, and tells the apiservers' own from those of other clients. The survey must be of every
/// apiserver, later than the roll, and taken in already. Outside uses up to `rewritten_at` have been dealt with.
///
/// Returns whether a key has come to be held for another client. Its later uses are no news.
pub(super) fn take_in(
    status: &mut EncryptionStatus,
    roll: &Roll,
    members: &Members,
    survey: &Survey,
    rewritten_at: Option<Timestamp>,
) -> bool {
    let verified_at = status.proof.as_ref().and_then(|proof| proof.verified_at);
    let any_failed = survey.visits.iter().any(|visit| !visit.counters.failed_reads.is_empty());
    let seen = proof::identify(&members.leases, survey);
    let mut newly_held = false;
    for key in &mut status.keys {
        let was_held = key.outside_use.is_some();
        // A use that an apiserver counts has just cleared both of these.
        let quiet_since = key.unused_since.or(verified_at);
        let (url, last_read) = (key.url.to_string(), proof::last_read(survey, &key.url));
        let copies = roll.reports.values().filter_map(|report| report.outside_uses.get(&url));
        let mut outside: Vec<OutsideUse> = copies.cloned().chain(key.outside_use.take()).collect();
        for (node, latest) in new_uses(key, &roll.reports) {
            // A node that has left had an apiserver of its own.
            let last_read = last_read.filter(|_| members.names().any(|member| member == node));
            let ahead = roll.reports.get(node).map(|report| node_ahead(node, report, &seen)).unwrap_or_default();
            let at = corrected(latest.last_used_at, ahead);
            // The error of that correction must not make an apiserver's own use another's.
            let earliest = if ahead.is_zero() { at } else { corrected(at, READING_ERROR) };
            let is_later = [quiet_since, last_read].into_iter().flatten().any(|time| time < earliest);
            // An apiserver counts a failure without its key. None has counted one since the data was verified.
            let is_counted = latest.failed && any_failed && verified_at.is_none_or(|time| earliest <= time);
            if is_later && !is_counted {
                outside.push(OutsideUse { node: node.clone(), at });
            }
            key.unused_since = None;
            key.last_uses.insert(node.clone(), latest.last_used_at);
        }
        key.last_uses.retain(|node, _| roll.reports.contains_key(node));
        key.outside_use = outside.into_iter().max_by_key(|found| found.at).filter(|last| Some(last.at) > rewritten_at);
        key.unused_since.take_if(|_| key.outside_use.is_some());
        newly_held |= !was_held && key.outside_use.is_some();
    }
    newly_held
}

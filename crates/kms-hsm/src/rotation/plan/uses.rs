//! What the plugins' own counts say of a key, and whose uses they are.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};

use super::{members::Members, proof};
use crate::{
    api::{EncryptionStatus, KeyStatus, OutsideUse, ReportSpec},
    apiserver::{
        ApiServerMetrics, Scrape,
        clocks::{READING_ERROR, corrected, significant},
    },
    heartbeat::Lease,
    report::KeyUse,
    rotation::snapshot::Membership,
};

/// The uses of `key`, by node, that its status has yet to take in. A stale report counts too.
pub fn new_uses<'a>(key: &KeyStatus, reports: &'a BTreeMap<String, ReportSpec>) -> Vec<(&'a String, &'a KeyUse)> {
    let latest = |report: &'a ReportSpec| report.plugin.as_ref()?.uses.as_ref()?.iter().find(|it| it.key == key.url);
    (reports.iter().filter_map(|(node, report)| Some((node, latest(report)?))))
        .filter(|(node, latest)| key.last_uses.get(*node) != Some(&latest.last_used_at))
        .collect()
}

/// Records the new uses, and tells the apiservers' own from those of other clients. The scrape must be of every
/// apiserver, later than the reports, and recorded already. Outside uses up to `rewritten_at` have been dealt with.
///
/// Returns whether a key has come to be needed by another client. That client's later uses change nothing.
pub(super) fn record(
    status: &mut EncryptionStatus,
    membership: &Membership,
    members: &Members,
    scrape: &Scrape,
    rewritten_at: Option<Timestamp>,
) -> bool {
    let verified_at = status.proof.as_ref().and_then(|proof| proof.verified_at);
    let any_failed = scrape.servers.iter().any(|server| !server.counters.failed_reads.is_empty());
    let seen = proof::identify(&members.leases, scrape);
    let mut is_newly_needed = false;
    for key in &mut status.keys {
        let was_needed = key.outside_use.is_some();
        // A use that an apiserver counts has just cleared both of these.
        let quiet_since = key.unused_since.or(verified_at);
        let (url, last_read) = (key.url.to_string(), proof::last_read(scrape, &key.url));
        let copies = membership.reports.values().filter_map(|report| report.outside_uses.get(&url));
        let mut outside: Vec<OutsideUse> = copies.cloned().chain(key.outside_use.take()).collect();
        for (node, latest) in new_uses(key, &membership.reports) {
            // A node that has left had an apiserver of its own.
            let last_read = last_read.filter(|_| members.names().any(|member| member == node));
            let ahead = membership.reports.get(node).map(|report| node_ahead(node, report, &seen)).unwrap_or_default();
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
        key.last_uses.retain(|node, _| membership.reports.contains_key(node));
        key.outside_use = outside.into_iter().max_by_key(|found| found.at).filter(|last| Some(last.at) > rewritten_at);
        key.unused_since.take_if(|_| key.outside_use.is_some());
        is_newly_needed |= !was_needed && key.outside_use.is_some();
    }
    is_newly_needed
}

/// How far a node's clock is ahead of the cluster's.
fn node_ahead(node: &str, report: &ReportSpec, seen: &[(&Lease, &ApiServerMetrics)]) -> SignedDuration {
    // An agent compares its clock with any one apiserver's, which says little if they differ.
    let differ = seen.iter().any(|(_, server)| !server.ahead.is_zero());
    match seen.iter().find(|(lease, _)| differ && lease.is_on(node)) {
        Some((_, server)) => server.ahead,
        None => significant(report.by_node_clock().duration_since(report.reported_at)),
    }
}

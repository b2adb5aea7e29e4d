//! Brings the nodes' clocks to one. Each apiserver has its own, and the middle one of them is the cluster's.

use jiff::{SignedDuration, Timestamp};

use super::evidence::{Lease, Visit};
use crate::api::ReportSpec;

/// Another's clock is read from a `Date` header, so a smaller difference cannot be told from none.
pub(super) const READING_ERROR: SignedDuration = SignedDuration::from_secs(3);

fn significant(difference: SignedDuration) -> SignedDuration {
    if difference.abs() < READING_ERROR { SignedDuration::ZERO } else { difference }
}

/// Takes visits whose `ahead` is measured against this machine's clock, and measures it against the cluster's.
/// If the apiservers' clocks differ, returns how far the cluster's is ahead of this machine's.
pub(super) fn agree(visits: &mut [Visit]) -> Option<SignedDuration> {
    let mut clocks = Vec::from_iter(visits.iter().map(|visit| visit.ahead));
    clocks.sort();
    let middle = *clocks.get(clocks.len().checked_sub(1)? / 2)?;
    visits.iter_mut().for_each(|visit| visit.ahead = significant(visit.ahead - middle));
    visits.iter().any(|visit| !visit.ahead.is_zero()).then_some(middle)
}

/// How far a node's clock is ahead of the cluster's.
pub(super) fn node_ahead(node: &str, report: &ReportSpec, seen: &[(&Lease, &Visit)]) -> SignedDuration {
    // An agent compares its clock with any one apiserver's, which says little if they differ.
    let differ = seen.iter().any(|(_, visit)| !visit.ahead.is_zero());
    match seen.iter().find(|(lease, _)| differ && lease.is_on(node)) {
        Some((_, visit)) => visit.ahead,
        None => significant(report.by_node_clock().duration_since(report.reported_at)),
    }
}

/// The cluster's time when a clock that is `ahead` of it showed `stamp`.
pub(super) fn corrected(stamp: Timestamp, ahead: SignedDuration) -> Timestamp {
    stamp.checked_sub(ahead).unwrap_or(stamp)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_wrong_clock_among_the_apiservers_does_not_set_the_clusters() {
        for (measured, cluster, ahead) in [
            (vec![300, 301, 299], None, vec![0, 0, 0]),
            (vec![600, 10, 11], Some(11), vec![589, 0, 0]),
            (vec![-600, 10, 11], Some(10), vec![-610, 0, 0]),
            (vec![], None, vec![]),
        ] {
            let visit = |seconds| Visit { ahead: SignedDuration::from_secs(seconds), ..Visit::default() };
            let mut visits = Vec::from_iter(measured.into_iter().map(visit));
            assert_eq!(agree(&mut visits).map(|cluster| cluster.as_secs()), cluster);
            assert!(visits.iter().map(|visit| visit.ahead.as_secs()).eq(ahead));
        }
    }
}

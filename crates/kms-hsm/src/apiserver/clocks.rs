//! Converts the nodes' times to one clock. Each apiserver has its own, and the middle one of them is the cluster's.

use jiff::{SignedDuration, Timestamp};

use super::metrics::ApiServerMetrics;

/// Another's clock is read from a `Date` header, so a smaller difference cannot be told from none.
pub(crate) const READING_ERROR: SignedDuration = SignedDuration::from_secs(3);

pub(crate) fn significant(difference: SignedDuration) -> SignedDuration {
    if difference.abs() < READING_ERROR { SignedDuration::ZERO } else { difference }
}

/// Takes apiservers whose `ahead` is measured against this machine's clock, and measures it against the cluster's.
/// If the apiservers' clocks differ, returns how far the cluster's is ahead of this machine's.
pub(crate) fn agree(servers: &mut [ApiServerMetrics]) -> Option<SignedDuration> {
    let mut clocks = Vec::from_iter(servers.iter().map(|server| server.ahead));
    clocks.sort();
    let middle = *clocks.get(clocks.len().checked_sub(1)? / 2)?;
    servers.iter_mut().for_each(|server| server.ahead = significant(server.ahead - middle));
    servers.iter().any(|server| !server.ahead.is_zero()).then_some(middle)
}

/// The cluster's time when a clock that is `ahead` of it showed `stamp`.
pub(crate) fn corrected(stamp: Timestamp, ahead: SignedDuration) -> Timestamp {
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
            let server =
                |seconds| ApiServerMetrics { ahead: SignedDuration::from_secs(seconds), ..ApiServerMetrics::default() };
            let mut servers = Vec::from_iter(measured.into_iter().map(server));
            assert_eq!(agree(&mut servers).map(|cluster| cluster.as_secs()), cluster);
            assert!(servers.iter().map(|server| server.ahead.as_secs()).eq(ahead));
        }
    }
}

//! The heartbeats of agents and apiservers, which tell who is alive.

use std::{collections::BTreeSet, fmt};

use jiff::{SignedDuration, Timestamp};

/// Agents report every 15 s and apiservers renew every 10 s.
pub(crate) const FRESH_FOR: SignedDuration = SignedDuration::from_secs(60);

/// Whether a heartbeat is recent. One from the future counts for no longer than one from the past. The clock that
/// stamped it may be wrong, so one that was `heard` to arrive counts too.
pub(crate) fn is_fresh(member: &Member, at: Timestamp, heard: &BTreeSet<Member>, now: Timestamp) -> bool {
    now.duration_since(at).abs() < FRESH_FOR || heard.contains(member)
}

/// One that sends heartbeats.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Member {
    /// By the name of its report.
    Agent(String),
    /// By the name of its Lease.
    ApiServer(String),
}

/// An apiserver's identity Lease.
#[derive(Debug, Clone, PartialEq)]
pub struct Lease {
    /// Its name.
    pub name: String,
    /// The apiserver's host name.
    pub host: Option<String>,
    /// When it was last renewed.
    pub renewed: Timestamp,
}

impl Lease {
    /// Whether its apiserver has the host name `node`.
    pub fn is_on(&self, node: &str) -> bool {
        self.host.as_ref().is_some_and(|host| host.eq_ignore_ascii_case(node))
    }
}

impl fmt::Display for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.host.as_ref().unwrap_or(&self.name))
    }
}

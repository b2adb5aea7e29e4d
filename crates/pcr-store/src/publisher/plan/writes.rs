//! Decides which reference values and policies to write, and in which order.

use std::collections::BTreeMap;

use super::contents::Contents;
use crate::{
    api::{Finding, Trustee},
    boot::event::Digest,
    trustee::{
        client::Stored,
        record::{Owner, Record},
        selftest::Observation,
        values::{ACCESS, NAMES, TUPLES, Values, is_private},
    },
};

/// By name, why a value is not proven to be in Trustee.
pub type Failures = BTreeMap<&'static str, Finding>;

/// The writes that bring Trustee in step.
#[derive(Debug, PartialEq, Eq)]
pub struct ValueWrites {
    /// The record to store first, so that a write which is cut short is still known as ours.
    pub record: Record,
    /// The values to write.
    pub values: Vec<&'static str>,
    /// The values whose copies to write.
    pub copies: Vec<&'static str>,
    /// The values that differ and are someone else's.
    pub foreign: Vec<&'static str>,
}

/// Decides what to write. With `take_over`, what someone else wrote is overwritten.
pub fn values(desired: &Values, contents: &Contents, owner: &Owner, take_over: bool) -> ValueWrites {
    // A name that is left alone for now is still ours for as long as it holds what we wrote.
    let mut earlier = contents.record.as_ref().map(|record| record.values.clone()).unwrap_or_default();
    earlier.retain(|name, _| NAMES.contains(&name.as_str()) && !desired.contains_key(name.as_str()));
    let mut writes =
        ValueWrites { record: Record::new(owner, earlier), values: vec![], copies: vec![], foreign: vec![] };
    for (name, value) in NAMES.into_iter().filter_map(|name| Some((name, desired.get(name)?))) {
        let (stored, recorded) = (contents.values.get(name), contents.recorded(name));
        let (old, new) = (stored.and_then(Stored::text).map(Digest::of), Digest::of(value));
        let is_ours = match (stored, old) {
            _ if take_over || is_private(name) => true,
            (Some(Stored::Absent), _) => true,
            (_, Some(old)) => recorded.contains(&old),
            (_, None) => !recorded.is_empty(),
        };
        // With takeOver, values are not read to compare them: unless a test has proven them, all are written.
        let differs = old != Some(new) || (take_over && !contents.is_proven);
        if differs && !is_ours {
            writes.foreign.push(name);
            continue;
        }
        writes.values.extend(differs.then_some(name));
        writes.copies.extend((differs || !contents.is_proven).then_some(name));
        if is_ours {
            let digests = old.filter(|old| *old != new).into_iter().chain([new]);
            writes.record.values.insert(name.to_owned(), digests.collect());
        }
    }
    writes
}

/// One of our two policies.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum PolicyKind {
    Attestation,
    Resource,
}

/// The policies to send, in order, or why they have to wait. `failures` are those of the writes just before.
pub fn policies(
    trustee: &Trustee,
    before: &Observation,
    has_resource_policy: bool,
    failures: &Failures,
) -> Result<Vec<PolicyKind>, Finding> {
    let attestation = trustee.is_ours_alone() && !before.proves_attestation_policy();
    let resource = trustee.takes_our_resource_policy() && !has_resource_policy;
    // A new policy that came before its values would refuse every node. Even that is better than serving anyone.
    let can_wait = attestation && !before.recognises_policy() && !before.admits_strangers();
    if let Some(why) = [ACCESS, TUPLES].iter().find_map(|name| failures.get(name)).filter(|_| can_wait) {
        return Err(why.clone());
    }
    // Our resource policy serves nothing under another attestation policy. So it comes first if strangers may be
    // served, and otherwise last, so that no node is denied between the two.
    let denies_strangers = before.results.is_ok() && !before.admits_strangers();
    let mut both = [attestation.then_some(PolicyKind::Attestation), resource.then_some(PolicyKind::Resource)];
    if !denies_strangers {
        both.reverse();
    }
    Ok(both.into_iter().flatten().collect())
}

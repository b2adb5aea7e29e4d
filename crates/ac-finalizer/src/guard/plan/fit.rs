//! Keeps a record small, however many hold the Secret, by merging holds into summaries.

use std::borrow::Cow;

use super::decision::{Decision, Origin, PlannedHold};
use crate::{
    api::{Basis, Claim, Cutoff, Hold, Members, Summary, record},
    cluster::SecretInfo,
};

/// No hold takes fewer bytes.
const SMALLEST_HOLD: usize = 80;

/// The holds to store for these entries: themselves if they fit, and otherwise summaries of as many as need be.
pub fn fit<'a>(secret: &SecretInfo, entries: &[&'a PlannedHold]) -> Vec<Cow<'a, Hold>> {
    let allowance = record::allowance(secret.room);
    // A larger record, such as an earlier release stored, may stay as large as it is.
    let limit = allowance.max(secret.record_size());
    let fits = |holds: &[&Hold]| holds.len() * SMALLEST_HOLD <= limit && record::text(holds).len() <= limit;
    let plain: Vec<&Hold> = entries.iter().map(|entry| &entry.hold).collect();
    if plain.iter().copied().eq(secret.holds()) || fits(&plain) {
        return plain.into_iter().map(Cow::Borrowed).collect();
    }

    // A holder that is leaving keeps its own hold while there is room, as only that tells exactly when it began to.
    let mut entries = entries.to_vec();
    entries.sort_by_key(|entry| (entry.decision != Decision::InUse, entry.origin != Origin::Own));
    let mut room = allowance / 2;
    let (own, rest): (Vec<&PlannedHold>, Vec<&PlannedHold>) =
        entries.into_iter().partition(|PlannedHold { hold, .. }| match &hold.basis {
            Basis::Login | Basis::Logins => true,
            Basis::Claim(claim) if claim.until.is_some() && room > SMALLEST_HOLD => {
                room.checked_sub(record::text(&[hold]).len()).inspect(|left| room = *left).is_some()
            }
            Basis::Claim(_) | Basis::Workload | Basis::Summary(_) => false,
        });
    let mut holds =
        Hold::merged(own.iter().map(|entry| entry.hold.clone()).chain(rest.into_iter().map(alone)).collect());
    for digits in Members::DIGITS {
        for hold in &mut holds {
            if let Basis::Summary(summary) = &mut hold.basis {
                summary.members.shorten(digits);
            }
        }
        if fits(&Vec::from_iter(&holds)) {
            break;
        }
    }
    holds.into_iter().map(Cow::Owned).collect()
}

/// A summary of this entry alone.
fn alone(PlannedHold { hold, origin, .. }: &PlannedHold) -> Hold {
    if hold.summary().is_some() {
        return hold.clone();
    }
    // A summary has no room for a cutoff's pods. Only that of a member can be made again from its time.
    let until = hold.until().filter(|_| *origin == Origin::Summary);
    let until = until.map(|until| Cutoff { time: until.time.clone(), tied_pods: Vec::new() });
    let claim =
        hold.claim().map(|claim| Claim { uid: String::new(), generation: 0, from: None, until, ..claim.clone() });
    let basis = Basis::Summary(Box::new(Summary { claim, members: Members::of(&hold.holder.name) }));
    Hold { holder: hold.summary_holder(), basis, ..hold.clone() }
}

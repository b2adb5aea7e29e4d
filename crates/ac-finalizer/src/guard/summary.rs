//! Keeps a record small, however many hold the Secret.
//!
//! Holds that differ only in their holder become one summary, which has a short digest of each holder's name. A digest
//! may match an object that never held the Secret. That can delay a release, and never hastens one.

use std::{borrow::Cow, collections::BTreeSet};

use aws_lc_rs::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use super::{
    holds::{Basis, Claim, Hold, find},
    plan::{Entry, Origin, Verdict},
    record,
};
use crate::{
    api::Cutoff,
    cluster::{Holder, SecretInfo},
};

/// The hex digits of a digest, from the most to the fewest. With none, a summary stands for its whole kind.
const DIGITS: [u32; 6] = [8, 6, 5, 4, 3, 0];
/// No hold takes fewer bytes.
const SMALLEST_HOLD: usize = 80;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    /// What the members' claims share, with an `until` by which all had left. None for workloads.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claim: Option<Claim>,
    pub members: Members,
}

/// The first digits of the SHA-256 of each name. Stored in hex, with spaces between.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Members {
    digits: u32,
    digests: BTreeSet<u32>,
}

impl Members {
    fn of(name: &str) -> Self {
        Self { digits: DIGITS[0], digests: [digest_of(name)].into() }
    }

    pub fn contains(&self, name: &str) -> bool {
        self.digests.contains(&cut(digest_of(name), DIGITS[0], self.digits))
    }

    pub fn count(&self) -> usize {
        self.digests.len()
    }

    fn shorten(&mut self, digits: u32) {
        if digits < self.digits {
            self.digests = self.digests.iter().map(|digest| cut(*digest, self.digits, digits)).collect();
            self.digits = digits;
        }
    }

    fn add(&mut self, other: &Self) {
        self.shorten(other.digits);
        self.digests.extend(other.digests.iter().map(|digest| cut(*digest, other.digits, self.digits)));
    }
}

fn digest_of(name: &str) -> u32 {
    digest(&SHA256, name.as_bytes()).as_ref().first_chunk().map_or(0, |bytes| u32::from_be_bytes(*bytes))
}

fn cut(digest: u32, from: u32, to: u32) -> u32 {
    digest.checked_shr(4 * (from - to)).unwrap_or(0)
}

impl From<Members> for String {
    fn from(Members { digits, digests }: Members) -> Self {
        let texts = digests.iter().filter(|_| digits > 0).map(|digest| format!("{digest:00$x}", digits as usize));
        texts.collect::<Vec<_>>().join(" ")
    }
}

impl TryFrom<String> for Members {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let width = text.find(' ').unwrap_or(text.len());
        let parse = |part: &str| match part {
            _ if part.len() != width => None,
            "" => Some(0),
            _ => u32::from_str_radix(part, 16).ok(),
        };
        let digits = u32::try_from(width).ok().filter(|digits| *digits <= DIGITS[0]);
        let digests = text.split(' ').map(parse).collect();
        digits.zip(digests).map(|(digits, digests)| Self { digits, digests }).ok_or("the digests are malformed")
    }
}

/// The holder of the summary that would have this hold. No object can have its name.
pub fn holder_for(hold: &Hold) -> Holder {
    Holder::new(&hold.holder.kind, &hold.claim().map_or("*".to_owned(), |claim| format!("*@{}", claim.path)))
}

/// The hold that a summary keeps for one member.
pub fn member(summary: &Hold, name: &str) -> Hold {
    Hold {
        holder: Holder::new(&summary.holder.kind, name),
        guard: summary.guard.clone(),
        finalizer: summary.finalizer.clone(),
        since: summary.since,
        basis: summary.claim().map_or(Basis::Workload, |claim| Basis::Claim(Box::new(claim.clone()))),
    }
}

/// Makes one hold of all that have the same identity, in the order of the record. Of each, the first has the last word,
/// except on what could hasten a release.
pub fn merged(mut holds: Vec<Hold>) -> Vec<Hold> {
    holds.sort_by(|a, b| a.identity().cmp(&b.identity()));
    holds.dedup_by(|other, kept| {
        if other.identity() != kept.identity() {
            return false;
        }
        kept.since = kept.since.min(other.since);
        let until = kept.until().zip(other.until()).map(|(a, b)| if b.time > a.time { b } else { a }).cloned();
        kept.claim_mut().into_iter().for_each(|claim| claim.until.clone_from(&until));
        if let (Basis::Summary(kept), Some(other)) = (&mut kept.basis, other.summary()) {
            kept.members.add(&other.members);
        }
        true
    });
    holds
}

/// The holds to store for these entries: themselves if they fit, and otherwise summaries of as many as need be.
pub fn fit<'a>(secret: &SecretInfo, entries: &[&'a Entry]) -> Vec<Cow<'a, Hold>> {
    let allowance = record::allowance(secret);
    // A larger record, such as an earlier release stored, may stay as large as it is.
    let limit = allowance.max(secret.record_size());
    let fits = |holds: &[&Hold]| holds.len() * SMALLEST_HOLD <= limit && record::text(holds).len() <= limit;
    let plain: Vec<&Hold> = entries.iter().map(|entry| &entry.hold).collect();
    if plain.iter().copied().eq(secret.holds()) || fits(&plain) {
        return plain.into_iter().map(Cow::Borrowed).collect();
    }

    // A holder that is leaving keeps its own hold while there is room, as only that tells exactly when it began to.
    let mut entries = entries.to_vec();
    entries.sort_by_key(|entry| (entry.verdict != Verdict::InUse, entry.origin != Origin::Own));
    let mut room = allowance / 2;
    let (own, rest): (Vec<&Entry>, Vec<&Entry>) =
        entries.into_iter().partition(|Entry { hold, .. }| match &hold.basis {
            Basis::Login | Basis::Logins => true,
            Basis::Claim(claim) if claim.until.is_some() && room > SMALLEST_HOLD => {
                room.checked_sub(record::text(&[hold]).len()).inspect(|left| room = *left).is_some()
            }
            Basis::Claim(_) | Basis::Workload | Basis::Summary(_) => false,
        });
    let mut holds = merged(own.iter().map(|entry| entry.hold.clone()).chain(rest.into_iter().map(alone)).collect());
    for digits in DIGITS {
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

/// The holds to store for the issuer. Once logins have half of the record, each new one joins a hold that they share.
pub fn fit_logins(secret: &SecretInfo, holds: &[&Hold]) -> Vec<Hold> {
    let logins = Vec::from_iter(holds.iter().copied().filter(|hold| hold.is_login()));
    let is_full = record::text(&logins).len() > record::allowance(secret) / 2;
    let fitted = |hold: &&Hold| match hold.basis {
        Basis::Login if is_full && find(secret.holds(), hold.identity()).is_none() => {
            Hold { holder: Holder::new(&hold.holder.kind, "*"), basis: Basis::Logins, ..Hold::clone(hold) }
        }
        _ => Hold::clone(hold),
    };
    merged(holds.iter().map(fitted).collect())
}

/// A summary of this entry alone.
fn alone(Entry { hold, origin, .. }: &Entry) -> Hold {
    if hold.summary().is_some() {
        return hold.clone();
    }
    // A summary has no room for a cutoff's pods. Only that of a member can be made again from its time.
    let until = hold.until().filter(|_| *origin == Origin::Summary);
    let until = until.map(|until| Cutoff { time: until.time.clone(), tied_pods: Vec::new() });
    let claim =
        hold.claim().map(|claim| Claim { uid: String::new(), generation: 0, from: None, until, ..claim.clone() });
    let basis = Basis::Summary(Box::new(Summary { claim, members: Members::of(&hold.holder.name) }));
    Hold { holder: holder_for(hold), basis, ..hold.clone() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_member_is_lost_however_short_the_digests() {
        let names = Vec::from_iter((0..500).map(|number| format!("heat-{number}")));
        let mut members = Members::of(&names[0]);
        names.iter().for_each(|name| members.add(&Members::of(name)));
        assert!(!members.contains("stranger"));
        for digits in DIGITS {
            members.shorten(digits);
            let stored = Members::try_from(String::from(members.clone())).unwrap();
            assert!(stored == members && names.iter().all(|name| stored.contains(name)), "{digits}");
        }
        for garbage in ["a bb", "xyz", "000000001", "a "] {
            assert!(Members::try_from(garbage.to_owned()).is_err(), "{garbage}");
        }
    }
}

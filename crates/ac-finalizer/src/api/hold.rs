//! Who holds a Secret. The record of that lives on the Secret, and changes in the same write as the finalizers.

use std::{collections::BTreeSet, fmt};

use aws_lc_rs::digest::SHA256;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::credential::Cutoff;

/// The holder, the guard and the profile: what tells the holds on one Secret apart, and the order of the record.
pub type HoldId<'a> = (&'a Holder, Option<&'a str>, Option<&'a str>);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Hold {
    #[serde(flatten)]
    pub holder: Holder,
    /// The `CredentialGuard` behind it. Holds that come from issuing have none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub guard: Option<String>,
    pub finalizer: String,
    pub since: Timestamp,
    pub basis: Basis,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Basis {
    /// A pod or a pod template refers to the Secret.
    Workload,
    /// An `ApplicationCredential` needs the login in it to revoke what it has issued.
    Login,
    /// It stands for each `ApplicationCredential` whose own hold on its login has no room in the record.
    Logins,
    /// A consumer names it, or did.
    Claim(Box<Claim>),
    /// It stands for more holds than the record has room for.
    Summary(Box<Summary>),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    pub profile: String,
    /// With the group, this finds the consumer even when the profile is gone.
    pub resource: String,
    pub group: String,
    pub uid: String,
    /// The profile's path at which the consumer named the Secret.
    pub path: String,
    /// The first generation that was seen to name it.
    pub generation: i64,
    /// When the consumer began to name it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from: Option<Cutoff>,
    /// When the consumer ceased to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until: Option<Cutoff>,
}

impl Hold {
    pub fn claim(&self) -> Option<&Claim> {
        match &self.basis {
            Basis::Claim(claim) => Some(claim),
            Basis::Summary(summary) => summary.claim.as_ref(),
            Basis::Workload | Basis::Login | Basis::Logins => None,
        }
    }

    pub fn claim_mut(&mut self) -> Option<&mut Claim> {
        match &mut self.basis {
            Basis::Claim(claim) => Some(claim),
            Basis::Summary(summary) => summary.claim.as_mut(),
            Basis::Workload | Basis::Login | Basis::Logins => None,
        }
    }

    pub fn summary(&self) -> Option<&Summary> {
        if let Basis::Summary(summary) = &self.basis { Some(summary) } else { None }
    }

    pub fn is_login(&self) -> bool {
        matches!(self.basis, Basis::Login | Basis::Logins)
    }

    /// Whether it is this `ApplicationCredential`'s own hold on its login.
    pub fn is_login_of(&self, resource: &str) -> bool {
        self.basis == Basis::Login && *self.holder.name == *resource
    }

    /// When its consumer ceased to name the Secret, if that was noted.
    pub fn until(&self) -> Option<&Cutoff> {
        self.claim()?.until.as_ref()
    }

    /// Whether it is, or may be, the hold of the object of its kind that has this name.
    pub fn stands_for(&self, name: &str) -> bool {
        self.summary().map_or(*self.holder.name == *name, |summary| summary.members.contains(name))
    }

    pub fn profile(&self) -> Option<&str> {
        self.claim().map(|claim| claim.profile.as_str())
    }

    pub fn identity(&self) -> HoldId<'_> {
        (&self.holder, self.guard.as_deref(), self.profile())
    }

    /// The hold with this identity, among holds in the order of the record.
    pub fn find<'a>(holds: &'a [Self], identity: HoldId) -> Option<&'a Self> {
        holds.get(holds.binary_search_by(|hold| hold.identity().cmp(&identity)).ok()?)
    }

    /// Makes one hold of all that have the same identity, in the order of the record. Of each, the first prevails,
    /// except on what could hasten a release.
    pub fn merged(mut holds: Vec<Self>) -> Vec<Self> {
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

    /// The holder of the summary that would have this hold. No object can have its name.
    pub fn summary_holder(&self) -> Holder {
        Holder::new(&self.holder.kind, &self.claim().map_or("*".to_owned(), |claim| format!("*@{}", claim.path)))
    }

    /// The hold that this summary keeps for one member.
    pub fn member(&self, name: &str) -> Self {
        Self {
            holder: Holder::new(&self.holder.kind, name),
            guard: self.guard.clone(),
            finalizer: self.finalizer.clone(),
            since: self.since,
            basis: self.claim().map_or(Basis::Workload, |claim| Basis::Claim(Box::new(claim.clone()))),
        }
    }
}

/// An object in the namespace at hand.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Holder {
    pub kind: Box<str>,
    pub name: Box<str>,
}

impl Holder {
    pub fn new(kind: &str, name: &str) -> Self {
        Self { kind: kind.into(), name: name.into() }
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.kind, self.name)
    }
}

/// Holds that differ only in their holder, with a short digest of each holder's name. A digest may match an object that
/// never held the Secret. That can delay a release, and never hastens one.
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
    /// The hex digits of a digest, from the most to the fewest. With none, a summary stands for its whole kind.
    pub const DIGITS: [u32; 6] = [8, 6, 5, 4, 3, 0];

    pub fn of(name: &str) -> Self {
        Self { digits: Self::DIGITS[0], digests: [digest_of(name)].into() }
    }

    pub fn contains(&self, name: &str) -> bool {
        self.digests.contains(&cut(digest_of(name), Self::DIGITS[0], self.digits))
    }

    pub fn count(&self) -> usize {
        self.digests.len()
    }

    pub fn shorten(&mut self, digits: u32) {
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
    aws_lc_rs::digest::digest(&SHA256, name.as_bytes())
        .as_ref()
        .first_chunk()
        .map_or(0, |bytes| u32::from_be_bytes(*bytes))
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
        let digits = u32::try_from(width).ok().filter(|digits| *digits <= Self::DIGITS[0]);
        let digests = text.split(' ').map(parse).collect();
        digits.zip(digests).map(|(digits, digests)| Self { digits, digests }).ok_or("the digests are malformed")
    }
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
        for digits in Members::DIGITS {
            members.shorten(digits);
            let stored = Members::try_from(String::from(members.clone())).unwrap();
            assert!(stored == members && names.iter().all(|name| stored.contains(name)), "{digits}");
        }
        for garbage in ["a bb", "xyz", "000000001", "a "] {
            assert!(Members::try_from(garbage.to_owned()).is_err(), "{garbage}");
        }
    }
}

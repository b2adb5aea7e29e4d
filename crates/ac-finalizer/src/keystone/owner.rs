//! Whose a credential is. No I/O.
//!
//! The ledger can be restored anywhere, or edited. So the owner is recorded in the credential's description in
//! Keystone, which nobody can change, and that record decides.

use handover_common::{one_line, truncate};
use handover_runtime::{CLAIM, cache::Key};
use kube::ResourceExt;

use super::session::Issued;
use crate::api::{ApplicationCredential, ApplicationCredentialStatus, Intent};

/// Begins the description of every credential that any release has made.
const MADE_BY_US: &str = "Managed by ac-finalizer for ApplicationCredential ";
const OWNER_FOLLOWS: &str = "; owner ";
/// Stands for the owner of a credential that has no record, and whose name shows another resource.
const UNKNOWN: &str = "unknown";
const LONGEST_ID: usize = 330;

/// An `ApplicationCredential`, as the owner of what it issues.
#[derive(Debug, Clone)]
pub struct Owner {
    /// The UID of its Namespace and its name, so that it stays the owner when it is created again in place.
    pub id: String,
    namespace_uid: String,
    key: Key,
    /// Whether it has the annotation that claims what it inherited.
    claims: bool,
}

/// What Keystone's record allows.
#[derive(Debug, PartialEq, Eq)]
pub enum Ownership {
    Own(Owned),
    /// It is this other owner's.
    Inherited(String),
    /// It is not what the ledger says, or no issuer made it. A claim does not reach it.
    Foreign,
}

/// The ID of a credential that Keystone has shown to be this resource's. Nothing else can be deleted there.
#[derive(Debug, PartialEq, Eq)]
pub struct Owned(String);

impl Owned {
    pub fn id(&self) -> &str {
        &self.0
    }
}

impl Owner {
    pub fn new(resource: &ApplicationCredential, namespace_uid: &str) -> Self {
        let (key, claim) = (Key::of(&resource.metadata), resource.annotations().get(CLAIM));
        Self {
            id: format!("{namespace_uid}/{}", key.name),
            namespace_uid: namespace_uid.to_owned(),
            claims: claim.is_some_and(|claim| claim.trim().eq_ignore_ascii_case(namespace_uid)),
            key,
        }
    }

    /// The name of a new credential.
    pub fn name(&self, unique: &str) -> String {
        format!("handover.{}.{}.{unique}", self.key.namespace, truncate(&self.key.name, 128))
    }

    /// Whether a credential's name shows this resource.
    fn is_shown_by(&self, name: &str) -> bool {
        name.rsplit_once('.').is_some_and(|(_, unique)| self.name(unique) == name)
    }

    /// The record, as the description of a new credential.
    pub fn description(&self) -> String {
        format!("{MADE_BY_US}{}{OWNER_FOLLOWS}{}", self.key, self.id)
    }

    /// Gives an owner to each entry from before there were owners. Its record cannot be added to, so the ledger keeps
    /// the answer, and takes it along when it is restored elsewhere.
    pub fn assign(&self, status: &mut ApplicationCredentialStatus) {
        let published = status.previous.iter_mut().chain(&mut status.current).map(|entry| &mut entry.origin);
        for origin in published.chain(&mut status.pending).filter(|origin| origin.owner.is_none()) {
            origin.owner = Some(if self.is_shown_by(&origin.name) { &self.id } else { UNKNOWN }.to_owned());
        }
    }

    /// Whether the ledger says that this resource issued it.
    pub fn has_issued(&self, origin: &Intent) -> bool {
        origin.owner.as_ref() == Some(&self.id)
    }

    /// Whether the ledger says that it is another's, and there is no claim.
    pub fn has_inherited(&self, origin: &Intent) -> bool {
        !self.has_issued(origin) && !self.claims
    }

    /// Whether the ledger names the other resource that issued it. No claim takes it from that one in Keystone.
    pub fn has_other_owner(&self, origin: &Intent) -> bool {
        !self.has_issued(origin) && origin.owner.as_deref() != Some(UNKNOWN)
    }

    /// Judges what Keystone has `found` for an entry of the ledger.
    pub fn ownership(&self, origin: &Intent, found: &Issued) -> Ownership {
        let Some(record) = found.description.strip_prefix(MADE_BY_US).filter(|_| found.name == origin.name) else {
            return Ownership::Foreign;
        };
        let owner = match record.split_once(OWNER_FOLLOWS) {
            Some((_, recorded)) => recorded,
            None => origin.owner.as_deref().filter(|_| self.is_shown_by(&found.name)).unwrap_or(UNKNOWN),
        };
        if owner == self.id || self.claims {
            Ownership::Own(Owned(found.id.clone()))
        } else {
            Ownership::Inherited(truncate(owner, LONGEST_ID).to_owned())
        }
    }

    /// Why an inherited credential stays.
    pub fn claim_required(&self, origin: &Intent) -> String {
        format!(
            "it belongs to another ApplicationCredential ({}), so it is not revoked. If this resource replaces that \
             one, annotate it with {CLAIM}={}",
            one_line(truncate(origin.owner.as_deref().unwrap_or(UNKNOWN), LONGEST_ID)),
            self.namespace_uid
        )
    }
}

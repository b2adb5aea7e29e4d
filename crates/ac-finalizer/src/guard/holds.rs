//! Who holds a Secret. The record of that lives on the Secret, and changes in the same write as the finalizers.

use handover_common::finalizer::{self, Edit};
use handover_runtime::calls::patched_by;
use jiff::Timestamp;
use kube::{
    Client,
    api::{Patch, PatchParams},
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    record,
    summary::{self, Summary},
};
use crate::{
    NAME,
    api::{Cutoff, DEFAULT_FINALIZER, HOLDS_ANNOTATION},
    cluster::{Consumers, Holder, Inquiry, Profile, SecretInfo, live},
};

/// Why a write that succeeded did not take effect.
pub const UNDONE: &str = "admission changed the finalizers or the record of holds";

/// The holder, the guard and the profile: what tells the holds on one Secret apart, and the order of the record.
pub type Identity<'a> = (&'a Holder, Option<&'a str>, Option<&'a str>);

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

impl Claim {
    /// Whether the holder would be among these consumers.
    pub fn is_on(&self, source: &Consumers) -> bool {
        source.profile.spec.group == self.group && source.resource == self.resource
    }

    pub fn is_read_by(&self, profile: &Profile) -> bool {
        profile.secret_paths.iter().any(|path| path.as_str() == self.path)
    }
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

    pub fn identity(&self) -> Identity<'_> {
        (&self.holder, self.guard.as_deref(), self.profile())
    }

    pub fn inquiry(&self) -> Option<Inquiry> {
        let Claim { group, resource, .. } = self.claim()?;
        Some(Inquiry::Holders { group: group.clone(), resource: resource.clone(), kind: self.holder.kind.clone() })
    }
}

/// The hold with this identity, among holds in the order of the record.
pub fn find<'a>(holds: &'a [Hold], identity: Identity) -> Option<&'a Hold> {
    holds.get(holds.binary_search_by(|hold| hold.identity().cmp(&identity)).ok()?)
}

/// The patch that leaves exactly these holds on the Secret, if it needs one. Others' finalizers stay as they are.
pub fn patch(secret: &SecretInfo, holds: &[&Hold]) -> Result<Option<Value>, finalizer::Error> {
    let (annotation, labels) = record::encode(secret, holds);
    let ours = secret.holds().iter().map(|hold| hold.finalizer.as_str()).chain([DEFAULT_FINALIZER]);
    let cleared = ours.fold(Edit::default().annotate(HOLDS_ANNOTATION, annotation), Edit::without);
    let edit = (holds.iter().filter(|hold| can_carry(secret, &hold.finalizer)))
        .fold(cleared, |edit, hold| edit.with(&hold.finalizer));
    let mut seen = secret.precondition();
    if !labels.is_empty() {
        // `Edit` knows no labels, and must make a patch even if nothing else changes.
        seen.annotations = Some([(HOLDS_ANNOTATION.to_owned(), String::new())].into());
    }
    let mut patch = edit.patch(&seen)?;
    if let Some(patch) = patch.as_mut().filter(|_| !labels.is_empty()) {
        patch["metadata"]["labels"] = labels.into();
    }
    Ok(patch)
}

/// The apiserver takes no new finalizer on an object that is being deleted.
pub fn can_carry(secret: &SecretInfo, finalizer: &str) -> bool {
    secret.deleted.is_none() || secret.has_finalizer(finalizer)
}

/// Applies [`patch`] for the issuer, unless the Secret has changed since it was seen.
pub async fn write(
    client: &Client,
    namespace: &str,
    secret: &SecretInfo,
    holds: &[&Hold],
) -> Result<(), finalizer::Error> {
    let holds = summary::fit_logins(secret, holds);
    if holds == secret.holds() && holds.iter().all(|hold| secret.has_finalizer(&hold.finalizer)) {
        return Ok(());
    }
    let is_kept = send(client, namespace, secret, &Vec::from_iter(&holds), false).await?;
    is_kept.then_some(()).ok_or_else(|| finalizer::Error::Undone(secret.name.to_string()))
}

/// Applies [`patch`], or makes a dry run of it. False if the apiserver accepted it but admission undid some of it.
pub async fn send(
    client: &Client,
    namespace: &str,
    secret: &SecretInfo,
    holds: &[&Hold],
    dry_run: bool,
) -> Result<bool, finalizer::Error> {
    let Some(patch) = patch(secret, holds)? else { return Ok(true) };
    let params = PatchParams { dry_run, ..patched_by(NAME) };
    let stored = match live::secret_metadata(client, namespace).patch(&secret.name, &params, &Patch::Merge(patch)).await
    {
        Ok(stored) => SecretInfo::new(&stored.metadata),
        // A Secret that is gone has been released.
        Err(kube::Error::Api(status)) if status.is_not_found() && holds.is_empty() => return Ok(true),
        Err(error) => return Err(error.into()),
    };
    let is_wanted = |name: &str| holds.iter().any(|hold| hold.finalizer == name) && can_carry(secret, name);
    let mut ours = holds.iter().copied().chain(secret.holds()).map(|hold| hold.finalizer.as_str());
    Ok(holds.len() == stored.holds().len()
        && holds.is_empty() != stored.is_marked()
        && holds.iter().all(|hold| find(stored.holds(), hold.identity()) == Some(hold))
        && ours.all(|name| stored.has_finalizer(name) == is_wanted(name)))
}

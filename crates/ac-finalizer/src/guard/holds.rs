//! The record of who holds a Secret. It lives on the Secret, and changes in the same write as the finalizers.

use handover_common::finalizer::{self, Edit};
use jiff::Timestamp;
use kube::Client;
use serde::{Deserialize, Serialize};

use crate::{
    NAME,
    api::{Cutoff, DEFAULT_FINALIZER, HOLDS_ANNOTATION},
    cluster::{Holder, Inquiry, SecretInfo, live},
};

const VERSION: u32 = 1;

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
    /// A consumer names it, or did.
    Claim(Box<Claim>),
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
            Basis::Workload | Basis::Login => None,
        }
    }

    pub fn profile(&self) -> Option<&str> {
        self.claim().map(|claim| claim.profile.as_str())
    }

    /// What tells the holds on one Secret apart.
    pub fn identity(&self) -> (&Holder, Option<&str>, Option<&str>) {
        (&self.holder, self.guard.as_deref(), self.profile())
    }

    pub fn inquiry(&self) -> Option<Inquiry> {
        let Claim { group, resource, .. } = self.claim()?;
        Some(Inquiry { group: group.clone(), resource: resource.clone(), holder: self.holder.clone() })
    }
}

#[derive(Serialize, Deserialize)]
struct Record<T> {
    version: u32,
    holds: T,
}

pub fn decode(text: &str) -> Result<Vec<Hold>, String> {
    let garbled = |error: serde_json::Error| format!("its record of holds is garbled at column {}", error.column());
    let Record::<serde::de::IgnoredAny> { version, .. } = serde_json::from_str(text).map_err(garbled)?;
    if version != VERSION {
        return Err(format!("its record of holds has version {version}, and this release reads {VERSION}"));
    }
    let mut record: Record<Vec<Hold>> = serde_json::from_str(text).map_err(garbled)?;
    record.holds.sort_by(|a, b| a.identity().cmp(&b.identity()));
    record.holds.shrink_to_fit();
    Ok(record.holds)
}

/// The change that leaves exactly these holds on the Secret. Finalizers that are not ours stay as they are.
pub fn edit(secret: &SecretInfo, holds: &[&Hold]) -> Edit {
    let record = serde_json::to_string(&Record { version: VERSION, holds }).ok().filter(|_| !holds.is_empty());
    let ours = secret.holds().iter().map(|hold| hold.finalizer.as_str()).chain([DEFAULT_FINALIZER]);
    let cleared = ours.fold(Edit::default().annotate(HOLDS_ANNOTATION, record), Edit::without);
    (holds.iter().filter(|hold| can_carry(secret, &hold.finalizer)))
        .fold(cleared, |edit, hold| edit.with(&hold.finalizer))
}

/// The apiserver takes no new finalizer on an object that is being deleted.
pub fn can_carry(secret: &SecretInfo, finalizer: &str) -> bool {
    secret.deleted.is_none() || secret.has_finalizer(finalizer)
}

/// Applies [`edit`], unless the Secret has changed since it was seen.
pub async fn write(
    client: &Client,
    namespace: &str,
    secret: &SecretInfo,
    holds: &[&Hold],
) -> Result<(), finalizer::Error> {
    edit(secret, holds).apply(&live::secret_metadata(client, namespace), &secret.precondition(), NAME).await.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_one_stays_readable() {
        let holds = decode(
            r#"{"version":1,"holds":[
                {"kind":"Pod","name":"p","finalizer":"a/b","since":"2030-01-01T00:00:00Z","basis":"workload"},
                {"kind":"Heat","name":"heat","guard":"g","finalizer":"a/b","since":"2030-01-01T00:00:00Z",
                 "basis":{"claim":{"profile":"heat","resource":"heats","group":"heat.openstack.org","uid":"1",
                 "path":"spec.x","generation":1,"until":{"time":"2030-01-02T00:00:00Z","tiedPods":["2"]}}}}]}"#,
        )
        .unwrap();
        assert_eq!(holds[0].claim().unwrap().until.as_ref().unwrap().tied_pods, ["2"]);
        assert_eq!(holds[1].basis, Basis::Workload);
    }

    #[test]
    fn another_version_or_garbage_is_not_an_empty_record() {
        assert!(decode(r#"{"version":2,"holds":{}}"#).unwrap_err().contains("version 2"));
        assert!(decode("").unwrap_err().contains("garbled"));
    }
}

//! Reads and writes the objects of a managed Trustee, and never anyone else's.

use handover_common::conditions::Because;
use handover_runtime::{
    calls::{patched_by, status_code},
    output::causes,
    process::lost_lease,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, Patch, PatchParams, Preconditions},
};
use serde_json::{Value, json};

use crate::{
    api::{Finding, Reason, TRUSTEE_LABEL, Trustee},
    cluster::Namespaced,
};

pub struct Objects<'a> {
    pub client: Client,
    pub trustee: &'a Trustee,
}

pub fn failed(error: kube::Error) -> Finding {
    let reason = if lost_lease(&error) { Reason::LeaseLost } else { Reason::DeploymentFailed.unless_throttled(&error) };
    reason.because(causes(&error))
}

impl Objects<'_> {
    pub fn api<K: Namespaced>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.trustee.namespace().unwrap_or_default())
    }

    /// The object of this kind and name, if there is one.
    pub async fn find<K: Namespaced>(&self, name: &str) -> Result<Option<K>, Finding> {
        const RIGHTS: &str = ". The rights to deploy a Trustee come with the chart's trusteeImage, or from \
                              deploy/pcr-store/managed";
        self.api().get_opt(name).await.map_err(|error| {
            let advice = if status_code(&error) == Some(403) { RIGHTS } else { "" };
            let message = format!("cannot read {} {name}: {}{advice}", K::kind(&()), causes(&error));
            Reason::ReadFailed.unless_throttled(&error).because(message)
        })
    }

    /// The same, and an error if we did not make it.
    pub async fn ours<K: Namespaced>(&self, name: &str) -> Result<Option<K>, Finding> {
        match self.find::<K>(name).await? {
            Some(object) if !owns(name, self.trustee, &object) => Err(Reason::NotOurs.because(format!(
                "{} {name} exists, and pcr-store did not make it for this Trustee: choose another name, or use external",
                K::kind(&()),
            ))),
            found => Ok(found),
        }
    }

    /// Only the very object that was found to be ours is overwritten by force.
    pub async fn apply<K: Namespaced>(&self, seen: Option<K>, mut desired: Value) -> Result<K, Finding> {
        let name = desired["metadata"]["name"].as_str().unwrap_or_default().to_owned();
        let mut params = PatchParams::apply(crate::NAME);
        if let Some(seen) = seen {
            let seen = self.disown(seen, &desired["metadata"]["ownerReferences"][0]["uid"]).await?;
            desired["metadata"]["uid"] = json!(seen.uid());
            if desired["metadata"].get("resourceVersion").is_some() {
                desired["metadata"]["resourceVersion"] = json!(seen.resource_version());
            }
            params = params.force();
        } else {
            // No object has this version, so one that was made since we read it is a conflict, and is not merged.
            desired["metadata"]["resourceVersion"] = json!("1");
        }
        self.api().patch(&name, &params, &Patch::Apply(desired)).await.map_err(failed)
    }

    /// Drops any other Trustee from the owners. After a restore that reference is not ours to apply away.
    async fn disown<K: Namespaced>(&self, seen: K, owner: &Value) -> Result<K, Finding> {
        let mut owners = seen.owner_references().to_vec();
        owners.retain(|it| it.kind != "Trustee" || *owner == it.uid);
        if owners.len() == seen.owner_references().len() {
            return Ok(seen);
        }
        let patch = json!({"metadata": {"resourceVersion": seen.resource_version(), "ownerReferences": owners}});
        self.api().patch(&seen.name_any(), &patched_by(crate::NAME), &Patch::Merge(patch)).await.map_err(failed)
    }

    pub async fn delete<K: Namespaced>(&self, seen: &K) -> Result<(), Finding> {
        let params =
            DeleteParams::background().preconditions(Preconditions { uid: seen.uid(), resource_version: None });
        match self.api::<K>().delete(&seen.name_any(), &params).await {
            Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
            result => result.map(drop).map_err(failed),
        }
    }
}

/// Whether we made `object` under this name for a Trustee. The label tells even after a restore, or that Trustee's
/// deletion. The controller tells if someone has removed the label; a plain owner is how users have their own
/// objects collected.
pub fn owns(name: &str, trustee: &Trustee, object: &impl Resource) -> bool {
    let controller = object.owner_references().iter().find(|owner| owner.controller == Some(true));
    object.labels().get(TRUSTEE_LABEL).is_some_and(|label| label == name)
        || controller.is_some_and(|owner| Some(&owner.uid) == trustee.meta().uid.as_ref())
}

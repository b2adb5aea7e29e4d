//! Writes to the `ApplicationCredential` itself, and Events about it.

use handover_common::{conditions::Because, finalizer::Edit};
use handover_runtime::{calls::store_status, process::EventType};
use kube::Resource;

use crate::{
    NAME,
    api::{ApplicationCredentialStatus, IssuerReason},
    events,
    issuer::{
        context::Clients,
        error::{Error, Result},
        plan::Amendment,
        snapshot::Snapshot,
    },
};

pub const LEFT_IN_KEYSTONE: &str = "LeftInKeystone";

pub async fn amend(clients: &Clients<'_>, snapshot: &mut Snapshot, amendment: &Amendment) -> Result<()> {
    amendment.apply_to(&mut snapshot.status);
    save(clients, snapshot).await?;
    if let Amendment::Foreign(id) = amendment {
        let note = format!("Credential {id} is not the one that the status described, and was not revoked");
        warn(clients, snapshot, LEFT_IN_KEYSTONE, &note).await;
    }
    Ok(())
}

pub async fn edit_finalizers(clients: &Clients<'_>, snapshot: &mut Snapshot, edit: Edit) -> Result<()> {
    let edited = edit.apply(&clients.resources, &snapshot.resource.metadata, NAME).await;
    if let Some(edited) = edited.map_err(|error| Error::of_finalizer("this resource", error))? {
        snapshot.resource = edited;
    }
    Ok(())
}

/// Stores the status, provided that nobody has written the resource since it was read.
pub async fn save(clients: &Clients<'_>, snapshot: &mut Snapshot) -> Result<()> {
    if let Some(stored) = store_status(&clients.resources, &snapshot.resource, snapshot.status.clone(), NAME).await? {
        snapshot.resource = stored;
    }
    let owners = |status: &ApplicationCredentialStatus| status.ledger().filter(|it| it.owner.is_some()).count();
    if snapshot.resource.status.as_ref().map_or(0, owners) < owners(&snapshot.status) {
        let why = "the apiserver drops the owners from the status: apply the CRDs of this release";
        return Err(IssuerReason::ApiserverRefused.because(why).into());
    }
    Ok(())
}

pub async fn announce(clients: &Clients<'_>, snapshot: &Snapshot, reason: &str, note: &str) {
    events::publish(clients.context.manager, snapshot.resource.object_ref(&()), EventType::Normal, reason, note).await;
}

pub async fn warn(clients: &Clients<'_>, snapshot: &Snapshot, reason: &str, note: &str) {
    events::publish(clients.context.manager, snapshot.resource.object_ref(&()), EventType::Warning, reason, note).await;
}

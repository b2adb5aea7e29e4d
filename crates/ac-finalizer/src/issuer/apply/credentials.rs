//! The steps that change which credentials exist: in Keystone, and then in the ledger.

use handover_runtime::output::causes;
use k8s_openapi::api::core::v1::Secret;

use super::{
    resource::{LEFT_IN_KEYSTONE, amend, announce, save, warn},
    secrets,
};
use crate::{
    api::{Credential, Intent, Target},
    issuer::{
        context::Clients,
        error::{Error, Result},
        plan::{Amendment, Deletion, Renewal, Revocation},
        snapshot::Snapshot,
        target,
    },
    keystone::Session,
};

pub async fn store_intent(
    clients: &Clients<'_>,
    snapshot: &mut Snapshot,
    renewal: Renewal,
    spec_hash: String,
    request: Option<String>,
    session: &Session,
) -> Result<()> {
    let (spec, owner, unique) = (&snapshot.resource.spec, snapshot.owner()?, secrets::random_hex::<5>()?);
    let Target { name, immutable, .. } = &spec.target;
    snapshot.status.pending = Some(Intent {
        name: owner.name(&unique),
        reason: format!("{renewal:?}"),
        secret_name: if *immutable { format!("{name}-{unique}") } else { name.clone() },
        auth_secret_ref: spec.auth_secret_ref.clone(),
        auth_url: session.endpoint.url.clone(),
        user_id: session.user_id.clone(),
        owner: Some(owner.id.clone()),
        spec_hash,
        renew: request,
    });
    save(clients, snapshot).await
}

pub async fn record(clients: &Clients<'_>, snapshot: &mut Snapshot, credential: Credential) -> Result<()> {
    let Credential { id, origin, .. } = &credential;
    secrets::unstage(clients, &target::staging_name(origin)).await?;
    let note = format!("Published credential {id} in Secret {} ({})", origin.secret_name, origin.reason);
    let issued = clients.context.metrics.issued.with_label_values(&[&origin.reason]);
    snapshot.status.promote(credential);
    save(clients, snapshot).await?;
    issued.inc();
    announce(clients, snapshot, "Issued", &note).await;
    Ok(())
}

/// The Secret goes first, and only as it was seen, so that a hold placed meanwhile stops the revocation.
pub async fn revoke(
    clients: &Clients<'_>,
    snapshot: &mut Snapshot,
    why: Revocation,
    credential: &Credential,
    secret: Option<Secret>,
    deletion: Option<Deletion>,
) -> Result<()> {
    if let Some(secret) = secret {
        secrets::withdraw(clients, secret).await?;
    }
    match deletion {
        Some(deletion) => delete(clients, &deletion).await?,
        None => clients.context.dispatcher.revoked.note(clients.key, &credential.origin, &credential.id),
    }
    // One that gave way was counted then.
    if !credential.gave_way {
        tell(clients, snapshot, why, &credential.id).await;
    }
    snapshot.status.remove(&credential.id);
    save(clients, snapshot).await
}

pub async fn leave_in_keystone(
    clients: &Clients<'_>,
    snapshot: &mut Snapshot,
    credential: &Credential,
    secret: Option<Secret>,
    error: &Error,
) -> Result<()> {
    tracing::warn!(id = credential.id, error = causes(error), "leaving an expired credential in Keystone");
    if let Some(secret) = secret {
        secrets::withdraw(clients, secret).await?;
    }
    snapshot.status.remove(&credential.id);
    save(clients, snapshot).await
}

pub async fn delete_for_quota(clients: &Clients<'_>, snapshot: &mut Snapshot, deletion: &Deletion) -> Result<()> {
    delete(clients, deletion).await?;
    tell(clients, snapshot, Revocation::GaveWay, deletion.owned.id()).await;
    amend(clients, snapshot, &Amendment::DeletedForQuota(deletion.owned.id().to_owned())).await
}

pub async fn cancel_pending(clients: &Clients<'_>, snapshot: &mut Snapshot, deletion: Option<Deletion>) -> Result<()> {
    if let Some(deletion) = deletion {
        delete(clients, &deletion).await?;
        count(clients, Revocation::Abandoned);
    }
    drop_pending(clients, snapshot).await
}

/// Its secret was never published and goes here, so nothing can use it.
pub async fn forget(clients: &Clients<'_>, snapshot: &mut Snapshot, why: &str) -> Result<()> {
    let Some(Intent { name, .. }) = &snapshot.status.pending else { return Ok(()) };
    let note = format!("Keystone may have the unpublished credential {name} until it expires: {why}");
    drop_pending(clients, snapshot).await?;
    warn(clients, snapshot, LEFT_IN_KEYSTONE, &note).await;
    Ok(())
}

pub async fn drop_pending(clients: &Clients<'_>, snapshot: &mut Snapshot) -> Result<()> {
    if let Some(intent) = &snapshot.status.pending {
        secrets::unstage(clients, &target::staging_name(intent)).await?;
    }
    snapshot.status.pending = None;
    save(clients, snapshot).await
}

pub async fn delete(clients: &Clients<'_>, Deletion { session, origin, owned }: &Deletion) -> Result<()> {
    clients.keystone.delete(session, &origin.user_id, owned).await?;
    clients.context.dispatcher.revoked.note(clients.key, origin, owned.id());
    Ok(())
}

async fn tell(clients: &Clients<'_>, snapshot: &Snapshot, why: Revocation, id: &str) {
    count(clients, why);
    announce(clients, snapshot, "Revoked", &format!("Revoked credential {id} ({why:?})")).await;
}

fn count(clients: &Clients<'_>, why: Revocation) {
    clients.context.metrics.revoked.with_label_values(&[format!("{why:?}")]).inc();
}

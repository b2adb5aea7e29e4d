//! Carries out one step of a plan. Each write to the cluster names the version that was seen.

mod credentials;
mod logins;
mod resource;
mod secrets;
mod workloads;

use std::sync::Arc;

use handover_common::finalizer::Edit;

use self::resource::LEFT_IN_KEYSTONE;
pub use self::{
    logins::release_logins,
    resource::{save, warn},
    secrets::remove_returned,
};
use super::{
    context::Clients,
    error::{Error, Result},
    plan::{Action, Step},
    snapshot::{Snapshot, Task, read},
};
use crate::api::ISSUER_FINALIZER;

/// Notes in the snapshot what came of it.
pub async fn apply(clients: &mut Clients<'_>, snapshot: &mut Snapshot, Action { task, step, then }: Action) {
    let result = take(clients, snapshot, &task, step).await;
    snapshot.note_step(task, result, then);
}

async fn take(clients: &mut Clients<'_>, snapshot: &mut Snapshot, task: &Task, step: Step) -> Result<()> {
    match step {
        Step::End => {}
        Step::Read(what) => read::answer(clients, snapshot, task, what).await?,
        Step::Amend(amendment) => resource::amend(clients, snapshot, &amendment).await?,
        Step::NoteBlockers(blockers) => snapshot.note_blockers(blockers),
        Step::Warn(note) => warn(clients, snapshot, LEFT_IN_KEYSTONE, &note).await,
        Step::AddFinalizer => {
            resource::edit_finalizers(clients, snapshot, Edit::default().with(ISSUER_FINALIZER)).await?;
        }
        Step::RemoveFinalizer => {
            resource::edit_finalizers(clients, snapshot, Edit::default().without(ISSUER_FINALIZER)).await?;
            snapshot.is_gone = true;
        }

        Step::LogIn(login) => {
            let session = logins::log_in(clients, snapshot, &login).await?;
            snapshot.progress(task).session = Some(Arc::new(session));
        }
        Step::RefreshRefusal(login) => {
            logins::refresh_refusal(clients, snapshot, &login).await?;
            snapshot.progress(task).is_refusal_refreshed = true;
        }
        Step::HoldLogin(login) => {
            logins::hold(clients, &login.secret).await?;
            snapshot.progress(task).is_login_held = true;
        }
        Step::ReleaseLogins(unneeded) => release_logins(clients, &unneeded).await?,

        Step::StoreIntent { renewal, spec_hash, request, session } => {
            credentials::store_intent(clients, snapshot, renewal, spec_hash, request, &session).await?;
        }
        Step::Stage(name) => {
            let staging = secrets::stage(clients, &snapshot.resource, &name).await?;
            snapshot.progress(task).secrets.insert(name, Some(staging));
        }
        Step::Unstage(name) => secrets::unstage(clients, &name).await?,
        Step::Create { session, name, secret, expires_at } => {
            let (description, spec) = (snapshot.owner()?.description(), &snapshot.resource.spec);
            let created = clients.keystone.create(&session, &name, &description, &secret, spec, expires_at).await;
            // The plan decides what a refusal leads to.
            snapshot.progress(task).created = Some(created.map_err(Error::from));
        }
        Step::AskForRoom(user_id) => clients.context.dispatcher.ask_for_room(clients.key, &user_id),
        Step::KeepOriginals(existing, composed) => {
            secrets::keep_originals(clients, snapshot, &existing, &composed.originals).await?;
            snapshot.progress(task).are_originals_kept = true;
        }
        Step::Publish { existing, intent, issued, composed } => {
            let immutable = snapshot.resource.spec.target.immutable;
            let written = secrets::publish(clients, existing, immutable, &intent, &issued, &composed).await?;
            snapshot.progress(task).written = Some(written);
            clients.note_test();
        }
        Step::Record(credential) => credentials::record(clients, snapshot, credential).await?,
        Step::Restart(due, id) => workloads::restart_all(clients, snapshot, &due, &id).await?,

        Step::Revoke { why, credential, secret, deletion } => {
            credentials::revoke(clients, snapshot, why, &credential, secret, deletion).await?;
        }
        Step::LeaveInKeystone { credential, secret, error } => {
            credentials::leave_in_keystone(clients, snapshot, &credential, secret, &error).await?;
        }
        Step::DeleteForQuota(deletion) => {
            credentials::delete_for_quota(clients, snapshot, &deletion).await?;
            // There is room now, so a create that was refused may be repeated.
            snapshot.progress(task).created = None;
        }
        Step::DeleteFailedPending(deletion) => credentials::delete(clients, &deletion).await?,
        Step::CancelPending(deletion) => credentials::cancel_pending(clients, snapshot, deletion).await?,
        Step::Supersede(credential) => {
            snapshot.status.previous.push(credential);
            credentials::drop_pending(clients, snapshot).await?;
        }
        Step::Forget(why) => credentials::forget(clients, snapshot, &why).await?,

        Step::Disown(secret) => secrets::disown(clients, secret).await?,
        Step::RemoveReturned(secret) => remove_returned(clients, secret).await?,
    }
    Ok(())
}

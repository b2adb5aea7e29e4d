//! Logs in to Keystone within the limits of `plan/lockout.rs`, and holds the Secrets that logins are in.

use std::sync::Arc;

use handover_common::conditions::Because;
use handover_runtime::{clock, whole_second};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::Api;
use tokio::sync::OwnedMutexGuard;

use super::resource::save;
use crate::{
    api::{Basis, DEFAULT_FINALIZER, Hold, Holder, IssuerReason, RefusedLogin},
    cluster::{SecretInfo, holds},
    issuer::{
        context::Clients,
        error::{Error, Result},
        login::Login,
        plan::{FirstTry, Password, Refusal},
        snapshot::Snapshot,
    },
    keystone::Session,
};

/// Logs in, unless Keystone has refused this password of late.
pub async fn log_in(clients: &Clients<'_>, snapshot: &mut Snapshot, login: &Login) -> Result<Session> {
    let (keystone, Login { endpoint, cloud, .. }) = (&clients.keystone, login);
    // A CA that is unusable must not count as a try.
    keystone.http(endpoint).await?;
    let Some(mut password) = password_of(clients, snapshot, login).await else {
        return Ok(keystone.log_in(endpoint, cloud).await?);
    };
    let mut session = None;
    password.note_secret(login.uid(), login.digest);
    if password.may_be_tried(login.uid(), login.digest, clock::now()) {
        if password.first_try != FirstTry::Noted {
            password.first_try = FirstTry::Begun;
            note_refusal(clients, snapshot, login, Some(&password.after_try(None, clock::now()))).await?;
            password.first_try = FirstTry::Noted;
        }
        // A wrong project gets the same answer as a wrong password, and must not stop this user's other logins.
        match keystone.check_password(endpoint, cloud).await.map_err(Error::from) {
            Ok(()) => {
                password.accept();
                session = Some(keystone.log_in(endpoint, cloud).await.map_err(|error| blame_project(error.into())));
            }
            Err(error) if error.reason() == IssuerReason::LoginRefused => {
                password.refuse(login.uid(), login.digest, error.to_string(), clock::now());
            }
            Err(error) => session = Some(Err(error)),
        }
    }
    let refusal = password.refusal.clone();
    drop(password);

    note_refusal(clients, snapshot, login, refusal.as_ref()).await?;
    let refused = refusal.map(|refusal| Err(refusal.error(&login.reference.name)));
    session.or(refused).unwrap_or(Err(Error::Overtaken))
}

/// Brings the note of a refusal up to date, also if this resource needs no login now.
pub async fn refresh_refusal(clients: &Clients<'_>, snapshot: &mut Snapshot, login: &Login) -> Result<()> {
    let refusal = password_of(clients, snapshot, login).await.and_then(|password| password.refusal.clone());
    note_refusal(clients, snapshot, login, refusal.as_ref()).await
}

/// Waits until no other reconcile is using this login's password, if it has one.
async fn password_of(clients: &Clients<'_>, snapshot: &Snapshot, login: &Login) -> Option<OwnedMutexGuard<Password>> {
    let (account, passwords) = (login.cloud.account()?, &clients.context.passwords);
    // What could not be read is asked for again before the next login.
    _ = passwords.recalled.get_or_try_init(|| recall_refusals(clients)).await;
    let mut password = clients.keystone.wait_for(passwords.of(account).lock_owned()).await;
    snapshot.status.refused_logins.iter().for_each(|noted| password.recall(noted, login, clock::now()));
    Some(password)
}

async fn note_refusal(
    clients: &Clients<'_>,
    snapshot: &mut Snapshot,
    login: &Login,
    refusal: Option<&Refusal>,
) -> Result<()> {
    let note = refusal.map(|refusal| RefusedLogin {
        auth_secret_ref: login.reference.clone(),
        secret_version: login.version.clone(),
        tries: refusal.tries,
        retry_at: Time(refusal.retry_at),
        answer: refusal.answer.clone(),
    });
    let all = &mut snapshot.status.refused_logins;
    if all.iter().find(|noted| noted.auth_secret_ref == login.reference) == note.as_ref() {
        return Ok(());
    }
    all.retain(|noted| noted.auth_secret_ref != login.reference);
    all.extend(note);
    save(clients, snapshot).await
}

/// Learns what earlier processes were refused, before this one tries any password.
async fn recall_refusals(clients: &Clients<'_>) -> Result<()> {
    let mut outcome = Ok(());
    for (namespace, noted) in clients.context.dispatcher.refused_logins() {
        let secrets = Api::namespaced(clients.kube.clone(), &namespace);
        match Login::read(&secrets, &noted.auth_secret_ref).await.map(|login| (login.cloud.account(), login)) {
            Ok((Some(account), login)) => {
                clients.context.passwords.of(account).lock().await.recall(&noted, &login, clock::now());
            }
            Err(error) if error.reason().is_transient() => outcome = Err(error),
            _ => {}
        }
    }
    outcome
}

fn blame_project(error: Error) -> Error {
    if error.reason() != IssuerReason::LoginRefused {
        return error;
    }
    IssuerReason::NoProject
        .because(format!("the password is right, but the project is unknown or not the user's: {error}"))
        .into()
}

pub async fn hold(clients: &Clients<'_>, secret: &SecretInfo) -> Result<()> {
    let hold = Hold {
        holder: Holder::new("ApplicationCredential", &clients.key.name),
        guard: None,
        finalizer: DEFAULT_FINALIZER.to_owned(),
        since: whole_second(clock::now()),
        basis: Basis::Login,
    };
    let is_recorded = secret.holds().iter().any(|hold| hold.is_login_of(&clients.key.name));
    write(clients, secret, &Vec::from_iter(secret.holds().iter().chain((!is_recorded).then_some(&hold)))).await
}

pub async fn release_logins(clients: &Clients<'_>, secrets: &[Arc<SecretInfo>]) -> Result<()> {
    for secret in secrets {
        let others = Vec::from_iter(secret.holds().iter().filter(|hold| !hold.is_login_of(&clients.key.name)));
        write(clients, secret, &others).await?;
    }
    Ok(())
}

async fn write(clients: &Clients<'_>, secret: &SecretInfo, all: &[&Hold]) -> Result<()> {
    let written = holds::write_logins(&clients.kube, &clients.key.namespace, secret, all).await;
    written.map_err(|error| Error::of_finalizer(&format!("Secret {}", secret.name), error))
}

//! Writes the holds of a Secret: its finalizers and the record of them, in one patch that names the version seen.

use handover_common::finalizer::{self, Edit};
use handover_runtime::calls::patched_by;
use kube::{
    Client,
    api::{Patch, PatchParams},
};
use serde_json::Value;

use super::{live, secret::SecretInfo};
use crate::{
    NAME,
    api::{Basis, DEFAULT_FINALIZER, HOLDS_ANNOTATION, Hold, Holder, record},
};

/// Why a write that succeeded did not take effect.
pub const UNDONE: &str = "admission changed the finalizers or the record of holds";

/// The patch that leaves exactly these holds on the Secret, if it needs one. Others' finalizers stay as they are.
pub fn patch(secret: &SecretInfo, holds: &[&Hold]) -> Result<Option<Value>, finalizer::Error> {
    let (annotation, labels) = record::encode(holds, &secret.labels, secret.room);
    let ours = secret.holds().iter().map(|hold| hold.finalizer.as_str()).chain([DEFAULT_FINALIZER]);
    let cleared = ours.fold(Edit::default().annotate(HOLDS_ANNOTATION, annotation), Edit::without);
    let edit = (holds.iter().filter(|hold| secret.can_carry(&hold.finalizer)))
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

/// Applies [`patch`] for the issuer, unless the Secret has changed since it was seen.
pub async fn write_logins(
    client: &Client,
    namespace: &str,
    secret: &SecretInfo,
    holds: &[&Hold],
) -> Result<(), finalizer::Error> {
    let holds = fit_logins(secret, holds);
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
    let is_wanted = |name: &str| holds.iter().any(|hold| hold.finalizer == name) && secret.can_carry(name);
    let mut ours = holds.iter().copied().chain(secret.holds()).map(|hold| hold.finalizer.as_str());
    Ok(holds.len() == stored.holds().len()
        && holds.is_empty() != stored.is_marked()
        && holds.iter().all(|hold| Hold::find(stored.holds(), hold.identity()) == Some(hold))
        && ours.all(|name| stored.has_finalizer(name) == is_wanted(name)))
}

/// The holds to store for the issuer. Once logins have half of the record, each new one joins a hold that they share.
pub fn fit_logins(secret: &SecretInfo, holds: &[&Hold]) -> Vec<Hold> {
    let logins = Vec::from_iter(holds.iter().copied().filter(|hold| hold.is_login()));
    let is_full = record::text(&logins).len() > record::allowance(secret.room) / 2;
    let fitted = |hold: &&Hold| match hold.basis {
        Basis::Login if is_full && Hold::find(secret.holds(), hold.identity()).is_none() => {
            Hold { holder: Holder::new(&hold.holder.kind, "*"), basis: Basis::Logins, ..Hold::clone(hold) }
        }
        _ => Hold::clone(hold),
    };
    Hold::merged(holds.iter().map(fitted).collect())
}

//! Writes to the Secrets that credentials wait in and are published in.

use handover_common::{conditions::Because, truncate};
use handover_runtime::calls::written_by;
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{
    Resource, ResourceExt,
    api::{DeleteParams, ObjectMeta, PostParams, Preconditions},
};
use serde_json::json;
use tracing::info;

use super::resource::announce;
use crate::{
    NAME,
    adopt::{Composed, Pair},
    api::{ApplicationCredential, ISSUED, Intent, IssuerReason, Stamp, stamp},
    issuer::{context::Clients, error::Result, snapshot::Snapshot},
    keystone::Issued,
    render::{Data, SECRET_KEY},
    summarize,
};

/// Apart from the guard's, so that placing a hold does not move the time at which the data was written.
const MANAGER: &str = "ac-finalizer-issuer";

/// Returns the staging Secret, which has the secret of a new credential.
pub async fn stage(clients: &Clients<'_>, resource: &ApplicationCredential, name: &str) -> Result<Secret> {
    let owner_references = Some(resource.owner_ref(&()).into_iter().collect());
    let staging = Secret {
        metadata: ObjectMeta { name: Some(name.to_owned()), owner_references, ..ObjectMeta::default() },
        // Keystone ignores all but the first 72 bytes.
        data: Some([(SECRET_KEY.to_owned(), ByteString(random_hex::<32>()?.into()))].into()),
        immutable: Some(true),
        ..Secret::default()
    };
    clients.secrets.create(&written_by(NAME), &staging).await?;
    Ok(staging)
}

pub async fn unstage(clients: &Clients<'_>, name: &str) -> Result<()> {
    match clients.secrets.delete(name, &DeleteParams::default()).await {
        Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
        deleted => Ok(deleted.map(drop)?),
    }
}

/// Saves the originals in a Secret of the user's, unless one has them already. Its name, which an Event shows, is only
/// numbered: guesses of the password could be tested against a digest.
pub async fn keep_originals(clients: &Clients<'_>, snapshot: &Snapshot, of: &Secret, originals: &Data) -> Result<()> {
    let (source, keys) = (of.name_any(), summarize(originals.keys()));
    let data = Some(originals.iter().map(|(key, bytes)| (key.clone(), ByteString(bytes.clone()))).collect());
    let mut backup = Secret { data, immutable: Some(true), ..Secret::default() };
    for number in 1_u64.. {
        let name = format!("{}-original-{number}", truncate(&source, 200).trim_end_matches(['-', '.']));
        backup.metadata.name = Some(name.clone());
        match clients.secrets.get_opt(&name).await? {
            Some(other) if other.data != backup.data || other.metadata.deletion_timestamp.is_some() => continue,
            Some(_) => {}
            None => _ = clients.secrets.create(&written_by(NAME), &backup).await?,
        }
        break;
    }
    // Also if it was there, since the attempt that made it may have ended before it could say so.
    let name = backup.name_any();
    let note = format!("The credential replaces a login in Secret {source}. Secret {name} has the original of: {keys}");
    announce(clients, snapshot, "Adopted", &note).await;
    Ok(())
}

/// Writes over the Secret as it was seen. Returns it as stored.
pub async fn publish(
    clients: &Clients<'_>,
    existing: Option<Secret>,
    immutable: bool,
    intent: &Intent,
    issued: &Issued,
    Composed { data, keys, shared, .. }: &Composed,
) -> Result<Secret> {
    let replaced = existing.is_some();
    let mut secret = existing.unwrap_or_default();
    secret.data = Some(data.iter().map(|(key, bytes)| (key.clone(), ByteString(bytes.clone()))).collect());
    let stamp = Stamp {
        version: Stamp::VERSION,
        owner: clients.key.name.to_string(),
        name: intent.name.clone(),
        id: issued.id.clone(),
        expires_at: issued.expires_at,
        replaced,
        digest: stamp::digest(&secret, keys),
        keys: keys.clone(),
        shared: shared.clone(),
    };
    secret.metadata.name = Some(intent.secret_name.clone());
    secret.immutable = immutable.then_some(true);
    secret.labels_mut().insert(ISSUED.to_owned(), "true".to_owned());
    secret.annotations_mut().insert(ISSUED.to_owned(), json!(stamp).to_string());
    let store = async |dry_run| {
        let params = PostParams { dry_run, ..written_by(MANAGER) };
        if replaced {
            clients.secrets.replace(&intent.secret_name, &params, &secret).await
        } else {
            clients.secrets.create(&params, &secret).await
        }
    };
    // What admission has changed would look like an edit, and each edit leads to another credential.
    let admitted = store(true).await?;
    if !Stamp::of(&admitted).is_some_and(|stored| stored.id == issued.id && stored.is_intact(&admitted)) {
        let name = &intent.secret_name;
        let why = format!(
            "admission changes the issuer's keys in Secret {name}, or removes its label or annotation {ISSUED}"
        );
        return Err(IssuerReason::ApiserverRefused.because(why).into());
    }
    Ok(store(false).await?)
}

/// Deletes the Secret as it was seen or, if it has keys of the user's too, takes only our part out.
pub async fn withdraw(clients: &Clients<'_>, mut secret: Secret) -> Result<()> {
    remove_our_part(&mut secret);
    if secret.data.as_ref().is_some_and(|data| !data.is_empty()) {
        return disown(clients, secret).await;
    }
    let seen = Preconditions { uid: secret.uid(), resource_version: secret.resource_version() };
    clients.secrets.delete(&secret.name_any(), &DeleteParams::default().preconditions(seen)).await?;
    Ok(())
}

/// Makes it an ordinary Secret.
pub async fn disown(clients: &Clients<'_>, mut secret: Secret) -> Result<()> {
    secret.labels_mut().remove(ISSUED);
    secret.annotations_mut().remove(ISSUED);
    clients.secrets.replace(&secret.name_any(), &written_by(MANAGER), &secret).await?;
    Ok(())
}

fn remove_our_part(secret: &mut Secret) {
    let (Some(stamp), Some(mut data)) = (Stamp::of(secret), secret.data.clone()) else { return };
    data.retain(|key, _| !stamp.keys.contains(key));
    for (_, file) in data.iter_mut().filter(|(key, _)| stamp.shared.contains_key(*key)) {
        file.0 = stamp.credential(secret).replace_in(&file.0, Pair("", ""));
    }
    secret.data = Some(data);
}

pub async fn remove_returned(clients: &Clients<'_>, secret: Secret) -> Result<()> {
    let name = secret.name_any();
    withdraw(clients, secret).await?;
    info!(secret = name, "deleted a Secret that came back with a revoked credential");
    Ok(())
}

/// `N` random bytes.
pub fn random_hex<const N: usize>() -> Result<String> {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes)
        .map_err(|_| IssuerReason::InternalError.because("the system gave no random bytes"))?;
    Ok(hex::encode(bytes))
}

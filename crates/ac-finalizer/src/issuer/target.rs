//! The Secrets that credentials are published in.

use handover_common::{calls::written_by, hash::sha256_fields};
use jiff::Timestamp;
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, Preconditions},
};
use serde::{Deserialize, Serialize};

use super::{
    error::{Cause, Result},
    keystone::Issued,
    render::Data,
};
use crate::api::{ISSUED, Intent, Target};

/// Apart from the guard's, so that placing a hold does not move the time at which the data was written.
const MANAGER: &str = "ac-finalizer-issuer";
/// keystone-operator collects the Secrets that have these.
const KEYSTONE_OPERATOR_LABELS: [&str; 2] = ["application-credentials", "application-credential-service"];
const VERSION: u32 = 1;

/// What an issued Secret says of itself, in the same write as its data.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Stamp {
    version: u32,
    /// The name of the `ApplicationCredential`.
    pub owner: String,
    /// The credential's name in Keystone.
    pub name: String,
    pub id: String,
    pub expires_at: Timestamp,
    /// Whether the Secret was there before this credential.
    pub replaced: bool,
    /// The keys that are ours, and a digest of them.
    keys: Vec<String>,
    digest: String,
}

impl Stamp {
    pub fn of(secret: &Secret) -> Option<Self> {
        serde_json::from_str(secret.annotations().get(ISSUED)?).ok().filter(|stamp: &Self| stamp.version == VERSION)
    }

    /// Whether the Secret is as we wrote it.
    pub fn is_intact(&self, secret: &Secret) -> bool {
        self.digest == digest(secret, &self.keys) && secret.labels().contains_key(ISSUED)
    }

    /// Whether it also has no key of anyone else's.
    pub fn is_all_ours(&self, secret: &Secret) -> bool {
        self.is_intact(secret) && secret.data.iter().flatten().all(|(key, _)| self.keys.contains(key))
    }
}

pub fn value<'a>(secret: &'a Secret, key: &str) -> Option<&'a [u8]> {
    Some(&secret.data.as_ref()?.get(key)?.0)
}

fn digest(secret: &Secret, keys: &[String]) -> String {
    hex::encode(sha256_fields(keys.iter().map(|key| value(secret, key).unwrap_or_default())))
}

/// Refuses an existing Secret that is not this resource's to write.
pub fn check_writable(secret: &Secret, owner: &str, target: &Target) -> Result<()> {
    let why = match Stamp::of(secret) {
        Some(stamp) if stamp.owner != owner => format!("belongs to ApplicationCredential {}", stamp.owner),
        _ if secret.immutable == Some(true) => "exists and is immutable".to_owned(),
        _ if KEYSTONE_OPERATOR_LABELS.iter().any(|label| secret.labels().contains_key(*label)) => {
            "has the labels by which keystone-operator collects Secrets".to_owned()
        }
        None if !target.adopt => "exists already; set target.adopt to take it over".to_owned(),
        _ => return Ok(()),
    };
    Err(Cause::TargetConflict.because(format!("Secret {} {why}", secret.name_any())))
}

/// Writes a credential, keeping any keys that are not ours. Returns the Secret as stored.
pub async fn publish(
    api: &Api<Secret>,
    owner: &str,
    target: &Target,
    intent: &Intent,
    issued: &Issued,
    data: Data,
) -> Result<Secret> {
    let existing = api.get_opt(&intent.secret_name).await?;
    existing.iter().try_for_each(|secret| check_writable(secret, owner, target))?;
    let replaced = existing.is_some();
    let mut secret = existing.unwrap_or_default();
    remove_our_keys(&mut secret);
    let keys: Vec<String> = data.keys().cloned().collect();
    secret.data.get_or_insert_default().extend(data.into_iter().map(|(key, bytes)| (key, ByteString(bytes))));
    let stamp = Stamp {
        version: VERSION,
        owner: owner.to_owned(),
        name: intent.name.clone(),
        id: issued.id.clone(),
        expires_at: issued.expires_at,
        replaced,
        digest: digest(&secret, &keys),
        keys,
    };
    secret.metadata.name = Some(intent.secret_name.clone());
    secret.immutable = target.immutable.then_some(true);
    secret.labels_mut().insert(ISSUED.to_owned(), "true".to_owned());
    secret.annotations_mut().insert(ISSUED.to_owned(), serde_json::json!(stamp).to_string());
    Ok(if replaced {
        api.replace(&intent.secret_name, &written_by(MANAGER), &secret).await?
    } else {
        api.create(&written_by(MANAGER), &secret).await?
    })
}

/// Deletes the Secret as it was seen or, if it has keys of the user's too, takes only ours out.
pub async fn withdraw(api: &Api<Secret>, mut secret: Secret) -> Result<()> {
    remove_our_keys(&mut secret);
    if secret.data.as_ref().is_some_and(|data| !data.is_empty()) {
        return disown(api, secret).await;
    }
    let seen = Preconditions { uid: secret.uid(), resource_version: secret.resource_version() };
    api.delete(&secret.name_any(), &DeleteParams::default().preconditions(seen)).await?;
    Ok(())
}

/// Makes it an ordinary Secret.
pub async fn disown(api: &Api<Secret>, mut secret: Secret) -> Result<()> {
    secret.labels_mut().remove(ISSUED);
    secret.annotations_mut().remove(ISSUED);
    api.replace(&secret.name_any(), &written_by(MANAGER), &secret).await?;
    Ok(())
}

fn remove_our_keys(secret: &mut Secret) {
    if let Some((stamp, data)) = Stamp::of(secret).zip(secret.data.as_mut()) {
        data.retain(|key, _| !stamp.keys.contains(key));
    }
}

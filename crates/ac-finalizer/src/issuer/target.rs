//! The Secrets that credentials are published in.

use std::collections::BTreeMap;

use handover_common::hash::sha256_fields;
use handover_runtime::calls::written_by;
use jiff::Timestamp;
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, ObjectMeta, PostParams, Preconditions},
};
use serde::{Deserialize, Serialize};

use super::{
    adopt::{self, Composed, Earlier, Pair, Share},
    error::{Cause, Result},
    keystone::Issued,
    render::{Data, ID_KEY, SECRET_KEY, check_size},
};
use crate::{
    api::{ISSUED, Intent, Target},
    cluster::FieldPath,
};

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
    /// The user's keys that we have a part in.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    shared: BTreeMap<String, Share>,
}

impl Stamp {
    pub fn of(secret: &Secret) -> Option<Self> {
        Self::in_metadata(&secret.metadata)
    }

    pub fn in_metadata(meta: &ObjectMeta) -> Option<Self> {
        let text = meta.annotations.as_ref()?.get(ISSUED)?;
        serde_json::from_str(text).ok().filter(|stamp: &Self| stamp.version == VERSION)
    }

    /// Whether our part of the Secret is as we wrote it.
    pub fn is_intact(&self, secret: &Secret) -> bool {
        let credential = self.credential(secret);
        let has_share =
            |(key, share): (&String, &Share)| share.is_intact(value(secret, key).unwrap_or_default(), credential);
        self.digest == digest(secret, &self.keys)
            && secret.labels().contains_key(ISSUED)
            && self.shared.iter().all(has_share)
    }

    fn credential<'a>(&'a self, secret: &'a Secret) -> Pair<'a> {
        Pair(&self.id, text(secret, SECRET_KEY))
    }

    /// Whether it also has no key of anyone else's.
    pub fn is_all_ours(&self, secret: &Secret) -> bool {
        self.is_intact(secret) && secret.data.iter().flatten().all(|(key, _)| self.keys.contains(key))
    }
}

pub fn value<'a>(secret: &'a Secret, key: &str) -> Option<&'a [u8]> {
    Some(&secret.data.as_ref()?.get(key)?.0)
}

fn text<'a>(secret: &'a Secret, key: &str) -> &'a str {
    value(secret, key).and_then(|bytes| str::from_utf8(bytes).ok()).unwrap_or_default().trim()
}

/// Whether a pod that starts now can read this credential in a key that we write.
pub fn offers(secret: &Secret, id: &str) -> bool {
    let written =
        Stamp::of(secret).into_iter().flat_map(|stamp| stamp.keys.into_iter().chain(stamp.shared.into_keys()));
    let has_it = |key: String| value(secret, &key).is_some_and(|bytes| adopt::contains(bytes, id));
    written.chain([ID_KEY.to_owned()]).any(has_it)
}

/// The apiserver's time for the last write of its credential.
pub fn written_at(secret: &Secret) -> Option<Timestamp> {
    let managers = secret.metadata.managed_fields.as_deref().unwrap_or_default();
    let of = |path| FieldPath::parse(path).ok()?.written_at(managers);
    if value(secret, ID_KEY).is_some() { of("data.AC_ID") } else { of("data") }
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

/// What the Secret will have with this credential. With `adopt`, the user's edits of our own keys are kept too.
pub fn compose(existing: Option<&Secret>, adopt: bool, rendered: Data, new: Pair) -> Result<Composed> {
    let data = existing.iter().flat_map(|secret| secret.data.iter().flatten());
    let data: Data = data.map(|(key, bytes)| (key.clone(), bytes.0.clone())).collect();
    let stamp = existing.and_then(Stamp::of);
    let earlier = existing.map(|secret| match &stamp {
        Some(stamp) => Earlier {
            credential: Some(stamp.credential(secret)),
            keys: &stamp.keys,
            shared: stamp.shared.clone(),
            keeps_edits: adopt && stamp.digest != digest(secret, &stamp.keys),
        },
        // It may have been ours once, and been orphaned.
        None => {
            Earlier { credential: Some(Pair(text(secret, ID_KEY), text(secret, SECRET_KEY))), ..Earlier::default() }
        }
    });
    let composed = adopt::compose(&data, &earlier.unwrap_or_default(), rendered, new).map_err(|why| {
        Cause::TargetConflict
            .because(format!("Secret {} {why}", existing.map(ResourceExt::name_any).unwrap_or_default()))
    })?;
    check_size(&composed.data).map(|()| composed)
}

/// Writes over the Secret as it was seen. Returns it as stored.
pub async fn write(
    api: &Api<Secret>,
    existing: Option<Secret>,
    owner: &str,
    immutable: bool,
    (intent, issued): (&Intent, &Issued),
    Composed { data, keys, shared, .. }: Composed,
) -> Result<Secret> {
    let replaced = existing.is_some();
    let mut secret = existing.unwrap_or_default();
    secret.data = Some(data.into_iter().map(|(key, bytes)| (key, ByteString(bytes))).collect());
    let stamp = Stamp {
        version: VERSION,
        owner: owner.to_owned(),
        name: intent.name.clone(),
        id: issued.id.clone(),
        expires_at: issued.expires_at,
        replaced,
        digest: digest(&secret, &keys),
        keys,
        shared,
    };
    secret.metadata.name = Some(intent.secret_name.clone());
    secret.immutable = immutable.then_some(true);
    secret.labels_mut().insert(ISSUED.to_owned(), "true".to_owned());
    secret.annotations_mut().insert(ISSUED.to_owned(), serde_json::json!(stamp).to_string());
    let store = async |dry_run| {
        let params = PostParams { dry_run, ..written_by(MANAGER) };
        if replaced {
            api.replace(&intent.secret_name, &params, &secret).await
        } else {
            api.create(&params, &secret).await
        }
    };
    // What admission has changed would look like an edit, and each edit leads to another credential.
    let admitted = store(true).await?;
    if !Stamp::of(&admitted).is_some_and(|stored| stored.id == issued.id && stored.is_intact(&admitted)) {
        let name = &intent.secret_name;
        let why = format!("admission changes our keys in Secret {name}, or removes its label or annotation {ISSUED}");
        return Err(Cause::ApiserverRefused.because(why));
    }
    Ok(store(false).await?)
}

/// Deletes the Secret as it was seen or, if it has keys of the user's too, takes only our part out.
pub async fn withdraw(api: &Api<Secret>, mut secret: Secret) -> Result<()> {
    remove_our_part(&mut secret);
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

fn remove_our_part(secret: &mut Secret) {
    let (Some(stamp), Some(mut data)) = (Stamp::of(secret), secret.data.clone()) else { return };
    data.retain(|key, _| !stamp.keys.contains(key));
    for (_, file) in data.iter_mut().filter(|(key, _)| stamp.shared.contains_key(*key)) {
        file.0 = stamp.credential(secret).replace_in(&file.0, Pair("", ""));
    }
    secret.data = Some(data);
}
